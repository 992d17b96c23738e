"""`disagg simulate`."""

from pathlib import Path
from typing import Any

import numpy as np
from rich.progress import track

from disagg.cli.output import console, print_json, print_table
from disagg.sizing.simulation import SimulatedPool, Simulation, SimulationResult
from disagg.sizing.trace import Trace, read_trace

_PERCENTILES = (50, 90, 99)


def load_trace(path: Path, block_size: int | None, time_unit: str | None) -> Trace:
    """Reads it, and says how."""
    trace = read_trace(path, block_size, time_unit)
    progress = console(progress=True)
    for problem in trace.problems:
        progress.print(f"{problem}. It is left out.")
    progress.print(
        f"Read {len(trace.arrivals)} requests over {trace.arrivals[-1].time:g} s, "
        f"with --time-unit {trace.time_unit} --block-size {trace.block_size}."
    )
    return trace


def run_simulate(name: str, trace: Trace, cluster: SimulatedPool, plot: Path | None, as_json: bool) -> None:
    progress = console(progress=True)
    shown = track(trace.arrivals, "replaying", console=progress, transient=True, disable=not progress.is_terminal)
    outcome = Simulation(cluster).run(shown)
    waits = [1e3 * wait for _, wait in outcome.waits]
    work = np.array(outcome.work)
    busy = work.sum() / cluster.rate + len(waits) * cluster.overhead
    report: dict[str, Any] = {
        "policy": cluster.policy,
        "prefill_workers": cluster.workers,
        "cache_tokens": cluster.cache_tokens,
        "requests": len(trace.arrivals),
        "malformed_lines": trace.malformed,
        "problems": trace.problems,
        "refusals": outcome.refusals.total(),
        "refusals_by_cause": dict(outcome.refusals),
        "hit_rate": round(outcome.cached_tokens / max(1, outcome.prompt_tokens), 4),
        "load_imbalance": round(float(work.max() / work.mean()), 4) if work.any() else 1.0,
        "utilization": round(float(busy / cluster.workers / outcome.seconds), 4) if outcome.seconds else 0.0,
        "ttft_ms": {f"p{p}": round(float(np.percentile(waits, p)), 1) if waits else None for p in _PERCENTILES},
        "cost_model": {
            "tokens_per_second": cluster.rate,
            "overhead_ms": cluster.overhead * 1e3,
            "description": "one prompt at a time in each worker; TTFT = wait + overhead + uncached tokens / rate",
        },
    }
    if as_json:
        print_json(report)
    else:
        hidden = ("problems", "refusals_by_cause", "ttft_ms", "cost_model")
        rows = [(key, value) for key, value in report.items() if key not in hidden]
        rows += [(f"refused: {cause}", count) for cause, count in outcome.refusals.items()]
        print_table(("", name), [*rows, *((f"TTFT {p}, ms", ms) for p, ms in report["ttft_ms"].items())])
        print(
            "\nCost model: {description}, at {tokens_per_second:g} tokens/s and {overhead_ms:g} ms.".format(
                **report["cost_model"]
            )
        )
    if plot:
        _draw(outcome, report, plot)


def _draw(outcome: SimulationResult, report: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    waits, work = (figure := Figure(figsize=(9, 3.2), layout="constrained")).subplots(1, 2)
    figure.suptitle(
        "{policy}: hit rate {hit_rate}, load imbalance {load_imbalance}, {refusals} refusals".format(**report)
    )
    seconds = np.sort([wait for _, wait in outcome.waits])
    waits.semilogx(seconds, np.linspace(0, 100, len(seconds)))
    waits.set(xlabel="time to first token, s", ylabel="% of requests")
    work.stairs(np.array(outcome.work) / 1e6, np.arange(len(outcome.work) + 1) - 0.5, fill=True)
    work.set(xlabel="prefill worker", ylabel="million tokens computed")
    for axes in (waits, work):
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
