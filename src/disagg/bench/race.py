"""Runs contenders in turns, so that whatever else the machine does falls on all of them alike."""

import contextlib
import importlib.metadata
import importlib.util
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field

from disagg.bench import nixl
from disagg.bench.contenders import Json
from disagg.bench.pair import ProcessPair
from disagg.bench.workload import Workload
from disagg.config.schema import TransferConfig
from disagg.transport.fabric import UCX_SETTINGS

_SMALL_BYTES, _SMALL_TURN = 16 * 2**20, 10  # so little moves that a turn has several repeats


@dataclass
class Timings:
    pair: ProcessPair
    name: str
    mode: str | None = None
    notes: Json = field(default_factory=dict)
    busy: bool = False
    moves: list[Json] = field(default_factory=list)

    def run(self, count: int) -> None:
        if self.busy:
            self.pair.spin(True)
        self.moves += (self.pair.move(self.name, self.mode) for _ in range(count))
        if self.busy:
            self.pair.spin(False)

    @property
    def median(self) -> float:
        return float(statistics.median(move["ms"] for move in self.moves[1:]))  # the first is to warm up

    def summary(self) -> Json:
        times = [move["ms"] for move in self.moves[1:]]
        figures = {"median_ms": self.median, "min_ms": min(times), "max_ms": max(times)}
        details = {key: value for key, value in self.moves[-1].items() if key != "ms"}
        exact = all(move["exact"] for move in self.moves)
        return details | self.notes | {key: round(ms, 3) for key, ms in figures.items()} | {"exact": exact}


def turn_length(pair: ProcessPair) -> int:
    return _SMALL_TURN if pair.size["bytes"] < _SMALL_BYTES else 1


def race(
    workload: Workload, transfer: TransferConfig, repeats: int, *, peers: bool, busy: bool, say: Callable[[str], None]
) -> tuple[Json, dict[str, Json]]:
    """The workload's size, and each contender's result."""
    on_host = workload.device == "cpu"
    with contextlib.ExitStack() as stack:
        say("filling the pools")
        pair = stack.enter_context(ProcessPair(workload, transfer, one_core=busy))
        pair.open("disagg", "disagg")
        entries = {"disagg": Timings(pair, "disagg")}
        entries["disagg"].run(1)
        if busy:
            entries["beside a busy thread"] = Timings(pair, "disagg", busy=True)
        if peers:
            name = f"disagg, checksum {'off' if transfer.checksum else 'on'}"
            pair.open(name, "disagg", checksum=not transfer.checksum)
            entries[name] = Timings(pair, name)
        kinds = {"memcpy": "memcpy"} | ({"raw socket": "socket"} if peers else {})
        for name, kind in kinds.items() if on_host else ():
            pair.open(name, kind)
            entries[name] = Timings(pair, name)
        if peers and on_host and importlib.util.find_spec("ucxx"):
            pair.open("ucxx", "disagg", backend="ucxx", checksum=False)
            entries["ucxx"] = Timings(pair, "ucxx")
        if peers and nixl.installed():
            entries |= _best_nixl(workload, transfer, entries["disagg"].moves[0]["transport"], stack, say)
        for name, extra in (("NIXL", "bench"), ("ucxx", "ucxx")) if peers and on_host else ():
            if name not in entries:
                say(f"{name} is not installed, and is left out; the `{extra}` extra has it")

        say(f"timing {', '.join(entries)}")
        for entry in entries.values():
            entry.moves = []
            entry.run(1)
        for _ in range(repeats):
            for entry in entries.values():
                entry.run(turn_length(pair))
        results = {name: entry.summary() for name, entry in entries.items()}
        for name, entry in entries.items():
            results[name]["exact"] &= entry.pair.close(entry.name)
        return pair.size, results


def _best_nixl(
    workload: Workload, transfer: TransferConfig, path: str, stack: contextlib.ExitStack, say: Callable[[str], None]
) -> dict[str, Timings]:
    """It has processes of its own, since it brings its own UCX. It is offered disagg's UCX settings too.

    Staging is not one of its settings, but something that its user could write, so that is an entry of its own.
    """
    on_host, base = workload.device == "cpu", {"UCX_NET_DEVICES": "lo", "NIXL_LOG_LEVEL": "WARN"}
    other = "peer", {"UCX_MM_ERROR_HANDLING": "y"}
    if path == "tcp":
        base["UCX_TLS"] = "tcp" if on_host else "tcp,cuda_copy"
        other = "none", {name: value for key, value in UCX_SETTINGS.items() if "TCP" in (name := f"UCX_{key}")}
    elif path == "shm" and not on_host:
        base["UCX_TLS"] = "sm,cuda_copy"
    version, best = importlib.metadata.version(str(nixl.installed())), dict[str, Timings]()
    for errors, settings in (("none", {}), other):
        pair = stack.enter_context(ProcessPair(workload, transfer, environment=base | settings))
        pair.open("nixl", "nixl", errors=errors)
        for mode in nixl.MODES[: 3 if on_host else 2]:
            notes = {"version": version, "error_handling": errors, "ucx": settings}
            (entry := Timings(pair, "nixl", mode, notes)).run(1 + 3 * turn_length(pair))
            say(f"NIXL, {mode}, error handling {errors}, {settings or 'UCX defaults'}: {entry.median:.2f} ms")
            name = "NIXL + staging" if mode == "staged" else "NIXL"
            best[name] = min(best.get(name, entry), entry, key=lambda candidate: candidate.median)
    return best
