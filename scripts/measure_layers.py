"""Times a served first token with and without `debug.layer_wise`. Run it as root, on a shaped link:

unshare --net sh -c 'ip link set lo up && tc qdisc add dev lo root tbf rate 1gbit burst 512kb latency 20ms &&
    HF_HUB_OFFLINE=1 .venv/bin/python scripts/measure_layers.py'
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import httpx

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.commands import up, write_config
from support.local import greedy
from support.oracle import prompt_of

TOKENS = 512  # one chunk
REPEATS = 5


def measure(url):
    """Milliseconds to the first token, and from the end of prefill until decode has its bytes."""
    first_token = []
    left = []
    for seed in range(1 + REPEATS):
        began = time.monotonic()
        reply = httpx.post(
            f"{url}/v1/completions", json=greedy(prompt_of(TOKENS, seed), 1), timeout=600, trust_env=False
        )
        first_token.append(1e3 * (time.monotonic() - began))
        left.append(reply.json()["disagg"]["transfer_ms"])
    return statistics.median(first_token[1:]), statistics.median(left[1:])


for layer_wise in (True, False):
    with tempfile.TemporaryDirectory() as folder:
        sections = {"debug": {"layer_wise": layer_wise}, "prefill": {"threads": 1}, "decode": {"threads": 1}}
        with up(write_config(Path(folder), transfer={"path": "tcp"}, **sections)) as (_, url):
            first_token, left = measure(url)
    print(f"layer_wise {layer_wise}: first token after {first_token:.0f} ms; transfer_ms {left:.1f}", flush=True)
