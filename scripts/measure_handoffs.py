"""Runs `disagg bench --peers` on every shape and path, and draws docs/handoffs.png."""

import itertools
import json
import subprocess
import sys
from pathlib import Path

from disagg.bench.plot import plot
from disagg.bench.workload import SHAPES

COLUMNS = ("disagg", "disagg, checksum on", "NIXL", "NIXL + staging", "ucxx", "raw socket", "memcpy")

reports = []
print("| path | shape |", " | ".join(COLUMNS), "| speed over NIXL | with checksum | NIXL's best |")
for path, shape in itertools.product(("shm", "tcp"), SHAPES):
    command = [
        sys.executable,
        "-m",
        "disagg",
        "bench",
        "--shape",
        shape,
        "--path",
        path,
        "--no-checksum",
        "--peers",
        "--json",
    ]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    reports.append(report)
    times = [report["contenders"][name]["median_ms"] for name in COLUMNS]
    nixl = report["contenders"]["NIXL"]
    cells = [path, shape, *(f"{ms:.3g}" for ms in times), *(f"{nixl['median_ms'] / ms:.2f}" for ms in times[:2])]
    print("|", " | ".join(cells), f"| {nixl['mode']} {nixl['ucx']} |", flush=True)
plot(reports, Path(__file__).parents[1] / "docs" / "handoffs.png")
