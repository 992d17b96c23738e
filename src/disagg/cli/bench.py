"""`disagg bench`."""

import dataclasses
import os
import socket
from pathlib import Path
from typing import Any

from disagg.bench.ends import BenchProcess, Line
from disagg.bench.race import race
from disagg.bench.workload import Placement, Workload
from disagg.cli.output import check_plot, console, print_json, print_table
from disagg.config.schema import Config, TransferConfig
from disagg.config.values import format_size
from disagg.engines.checkpoint import Checkpoint
from disagg.errors import ConfigError
from disagg.transport.fabric import Fabric


def choose_workload(config: Config, shape: str, tokens: int, device: str, placement: Placement) -> Workload:
    if device != "cpu":
        from disagg.engines.reference.model.parallel import check_devices

        check_devices(config.decode.model_copy(update={"devices": (device,), "tensor_parallel": 1}), "decode")
    if shape != "model":
        return dataclasses.replace(Workload.of_shape(shape), device=device, placement=placement)

    from disagg.engines.reference.model.probe import plan_cache

    plan = plan_cache(Checkpoint(config.model, weights=False), config.decode, "decode")
    return dataclasses.replace(
        Workload.of_model(plan.layout, min(tokens, plan.context)), device=device, placement=placement
    )


def run_bench(
    config: Config,
    shape: str,
    workload: Workload,
    repeats: int,
    *,
    peers: bool,
    busy: bool,
    plot: Path | None,
    as_json: bool,
) -> bool:
    check_plot(plot)
    if peers and (busy or config.transfer.path == "rdma"):
        raise ConfigError("--peers cannot go with --busy or with RDMA, where the others would not run on equal terms.")
    if busy and len(os.sched_getaffinity(0)) < 2:
        raise ConfigError("--busy needs two cores.")
    Fabric(config.transfer, loopback=True, device=workload.device).close()  # so that a refusal names its line

    size, results = race(workload, config.transfer, repeats, peers=peers, busy=busy, say=console(progress=True).print)
    ours, exact = results["disagg"], all(result["exact"] for result in results.values())
    report = {"shape": config.model.name if shape == "model" else shape, "device": workload.device, **size, **ours}
    report |= {"checksum": config.transfer.checksum, "repeats": repeats, "exact": exact, "contenders": results}
    if "memcpy" in results:
        memcpy = results["memcpy"]["median_ms"]
        report |= {"memcpy_ms": memcpy, "times_memcpy": round(ours["median_ms"] / memcpy, 3)}
    if "NIXL" in results:
        report["speed_over_nixl"] = round(results["NIXL"]["median_ms"] / ours["median_ms"], 3)
    if as_json:
        print_json(report)
    else:
        _print(report)
    if plot:
        from disagg.bench.plot import plot as draw

        draw([report], plot)
    return exact


def serve_end() -> None:
    """One end of a benchmark, for the process on standard input."""
    hello = (line := Line(socket.socket(fileno=0))).receive()
    BenchProcess(line, hello["source"], TransferConfig(**hello["transfer"]), **hello["where"]).serve()
    os._exit(0)  # NIXL can hang in its own teardown


def _print(report: dict[str, Any]) -> None:
    path, checksum = report["transport"] + " (mapped pool)" * report["mapped"], "on" if report["checksum"] else "off"
    what = f"{format_size(report['bytes'])} in {report['pieces']} pieces and {report['messages']} messages"
    print(f"{report['shape']}: {what}, on {report['device']} over {path}, checksum {checksum}\n")
    print_table(
        ("", "median ms", "range", "GB/s", "disagg's speed", "bytes"),
        (
            (
                name + (f" {result['version']} ({result['mode']})" if name == "NIXL" else ""),
                f"{result['median_ms']:.2f}",
                f"{result['min_ms']:.2f}-{result['max_ms']:.2f}",
                f"{report['bytes'] / result['median_ms'] / 1e6:.2f}",
                f"{result['median_ms'] / report['median_ms']:.2f}x",
                "exact" if result["exact"] else "DIFFER",
            )
            for name, result in report["contenders"].items()
        ),
    )
