"""Times DisaggConnector beside NixlConnector, on a real vLLM pair of each: python scripts/compare_vllm.py

Run it in an environment that has disagg, nixl and a vLLM that can serve. The pairs run one after the other.
"""

import re
import statistics
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import vllm
from support.oracle import SMOL, prompt_of
from support.vllm_servers import CONNECTORS, Server

TOKENS = 897
REPEATS = 7
IDLE_SECONDS = 20


def transfer_ms(connector, decode):
    """What the connector itself reports, summed over all handoffs so far."""
    if connector == "nixl":
        return 1e3 * decode.metric("nixl_xfer_time_seconds_sum")
    return sum(map(float, re.findall(r"bytes over \S+ in (\S+) ms", decode.output())))


print(f"vLLM {vllm.__version__}, {SMOL}, {TOKENS} prompt tokens, medians of {REPEATS}")
for connector in CONNECTORS:
    with Server(SMOL, connector, "kv_producer") as prefill, Server(SMOL, connector, "kv_consumer") as decode:
        prefill.wait_until_ready()
        decode.wait_until_ready()
        transfers = []
        legs = []
        for repeat in range(1 + REPEATS):
            prompt = prompt_of(TOKENS, repeat)
            params = prefill.prefill(prompt)
            before = transfer_ms(connector, decode)
            start = time.monotonic()
            decode.complete(prompt, 1, kv_transfer_params=params)
            legs.append((time.monotonic() - start) * 1e3)
            time.sleep(1)
            transfers.append(transfer_ms(connector, decode) - before)
        used = [server.cpu_seconds() for server in (prefill, decode)]
        time.sleep(IDLE_SECONDS)
        idle = [(s.cpu_seconds() - before) / IDLE_SECONDS for s, before in zip((prefill, decode), used, strict=True)]
        print(
            f"{connector:7} transfer {statistics.median(transfers[1:]):6.1f} ms, "
            f"decode's first token after {statistics.median(legs[1:]):6.1f} ms, "
            f"idle prefill {idle[0]:.1%} and decode {idle[1]:.1%} of a core"
        )
