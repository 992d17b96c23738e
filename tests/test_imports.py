"""An engine that embeds the library does not pay for the reference engine or the gateway."""

import subprocess
import sys

PROGRAM = """
import sys

import disagg

assert "numpy" not in sys.modules
from disagg import *
from disagg.kda import *

import torch

layout = Layout("w", [Group("kda", [0], [TensorSpec("state", "float32", {"k": 4, "v": 4})], 2, kind="state")])
states = torch.zeros(1, 2, 1, 4, 4)
ReplayCaches(states, torch.zeros(1, 2, 12, 3), state_order="kv", max_requests=1, max_drafts=1).seed(0, 0)
with Agent(Pool(layout, {"kda": {"state": states}})) as agent:
    assert agent.address
print(*sys.modules)
"""


def test_the_library_loads_neither_transformers_nor_the_web_stack():
    result = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    loaded = set(result.stdout.split())
    assert {"disagg.transfer.agent", "disagg.kda.replay"} <= loaded
    assert not loaded & {"transformers", "fastapi", "starlette", "uvicorn", "aiohttp", "httpx", "disagg.engines"}
