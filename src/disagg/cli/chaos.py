"""`disagg verify --chaos`."""

import dataclasses
from collections.abc import Mapping

from disagg.cli.output import console, print_json, print_table, yes_or_no
from disagg.config.loading import Loaded
from disagg.config.values import format_size
from disagg.verify.chaos.results import ChaosReport, ResourceUse
from disagg.verify.chaos.run import DEADLINE_SECONDS, verify_under_chaos


def run_chaos(loaded: Loaded, requests: int, faults: int, seed: int, as_json: bool) -> bool:
    """Whether it passed."""
    report = verify_under_chaos(loaded, console(progress=True), requests=requests, faults=faults, seed=seed)
    if as_json:
        print_json({**dataclasses.asdict(report), "passed": report.passed})
    else:
        _print_report(report)
    return report.passed


def _print_report(report: ChaosReport) -> None:
    print(f"{report.requests} requests in {report.seconds:g} s: {_list_counts(report.outcomes)}.")
    slowest = f"The slowest took {report.slowest_seconds:g} s of its {DEADLINE_SECONDS:g}."
    print(f"{slowest} In all, {_list_counts(report.events)}.")
    print(f"{sum(report.faults.values())} faults: {_list_counts(report.faults)}.\n")
    rows = [_process_row(name, use) for name, use in report.processes.items()]
    print_table(("never killed", "descriptors", "segments", "memory over the second half"), rows)
    print()
    for message, count in report.errors.items():
        print(f"{count} x {message!r}")
    for name, passed in dataclasses.asdict(report.checks).items():
        print(f"{name.replace('_', ' ').capitalize()}: {yes_or_no(passed)}.")
    verdict = "PASSED" if report.passed else "FAILED"
    print(f"{verdict} on {report.model}.")


def _list_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {name.replace('_', ' ')}" for name, count in counts.items()) or "none"


def _process_row(name: str, use: ResourceUse) -> tuple[str, ...]:
    descriptors = " to ".join(map(str, use.descriptors))
    segments = " to ".join(map(str, use.segments))
    memory = " to ".join(map(format_size, use.memory))
    return name, descriptors, segments, memory
