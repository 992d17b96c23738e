"""Times decode's token gaps as long prompts arrive, disaggregated and not: python scripts/measure_latency.py AIPERF

AIPERF is the `aiperf` command, which is best installed in an environment of its own. One run of it holds two streams
with short prompts open, and is the one reported. Another sends a 1,024-token prompt every 8 seconds.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.commands import up, write_config
from support.oracle import SMOL

from disagg.config.schema import ModelConfig
from disagg.engines.checkpoint import Checkpoint

SECONDS = 50
LOCAL = {"routing": {"local_prefill_tokens": 10**6}}
SETUPS = {
    "disaggregated, a core each": {"prefill": {"threads": 1}, "decode": {"threads": 1}},
    "two whole workers, a core each": LOCAL | {"decode": {"workers": 2, "threads": 1}},
    "one whole worker, both cores": LOCAL | {"decode": {"threads": 2}},
}
LOADS = {
    "streams": ["--isl", 32, "--osl", 100, "--concurrency", 2],
    "long": ["--isl", 1024, "--osl", 1, "--request-rate", 1 / 8, "--arrival-pattern", "constant"],
}

for name, sections in SETUPS.items():
    with tempfile.TemporaryDirectory() as folder, up(write_config(Path(folder), **sections)) as (_, url):
        common = [
            sys.argv[1],
            "profile",
            "--model",
            SMOL,
            "--url",
            url,
            "--endpoint-type",
            "completions",
            "--streaming",
        ]
        common += ["--extra-inputs", "ignore_eos:true", "--benchmark-duration", SECONDS, "--random-seed", 1]
        common += ["--tokenizer", Checkpoint(ModelConfig(), weights=False).folder]
        common += ["--no-gpu-telemetry", "--no-server-metrics", "--ui-type", "none", "--workers-max", 1]
        clients = [
            subprocess.Popen(
                list(map(str, [*common, *load, "--artifact-dir", f"{folder}/{kind}"])), stdout=subprocess.DEVNULL
            )
            for kind, load in LOADS.items()
        ]
        if any([client.wait() for client in clients]):  # noqa: C419 (all must end)
            sys.exit("aiperf failed")
        streams, long = (json.loads(Path(folder, kind, "profile_export_aiperf.json").read_text()) for kind in LOADS)
    gaps = streams["inter_chunk_latency"]
    print(
        f"{name}: token gaps p50 {gaps['p50']:.0f} ms, p99 {gaps['p99']:.0f} ms; "
        f"{streams['output_token_throughput']['avg']:.1f} tokens/s; "
        f"{long['request_count']['avg']:.0f} long prompts, TTFT {long['time_to_first_token']['p50']:.0f} ms",
        flush=True,
    )
