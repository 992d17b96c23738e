"""Runs contenders in turns, so that whatever else the machine does falls on all of them alike."""

import contextlib
import importlib.metadata
import importlib.util
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field

from disagg.bench import nixl_peer
from disagg.bench.contenders import Json
from disagg.bench.pair import Pair
from disagg.bench.workload import Workload
from disagg.config.schema import TransferConfig
from disagg.errors import DisaggError

_SMALL_BYTES, _SMALL_TURN = 16 * 2**20, 10  # so little moves that a turn has several repeats


@dataclass
class Entry:
    pair: Pair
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


def turn_length(pair: Pair) -> int:
    return _SMALL_TURN if pair.size["bytes"] < _SMALL_BYTES else 1


def race(
    workload: Workload, transfer: TransferConfig, repeats: int, *, peers: bool, busy: bool, say: Callable[[str], None]
) -> tuple[Json, dict[str, Json]]:
    """The workload's size, and each contender's result."""
    on_host = workload.device == "cpu"
    with contextlib.ExitStack() as stack:
        say("filling the pools")
        pair = stack.enter_context(Pair(workload, transfer, one_core=busy))
        pair.open("disagg", "disagg")
        entries = {"disagg": Entry(pair, "disagg")}
        entries["disagg"].run(1)
        if busy:
            entries["beside a busy thread"] = Entry(pair, "disagg", busy=True)
        kinds = {"memcpy": "memcpy"} | ({"raw socket": "socket"} if peers else {})
        for name, kind in kinds.items() if on_host else ():
            pair.open(name, kind)
            entries[name] = Entry(pair, name)
        if peers and on_host and importlib.util.find_spec("ucxx"):
            pair.open("ucxx", "disagg", backend="ucxx", checksum=False)
            entries["ucxx"] = Entry(pair, "ucxx")
        if peers and nixl_peer.installed():
            entries["NIXL"] = _best_nixl(workload, transfer, entries["disagg"].moves[0]["transport"], stack, say)
        if peers and not {"ucxx", "NIXL"} <= entries.keys() and on_host:
            say("NIXL or ucxx is not installed, and is left out; the `bench` extra has both")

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
) -> Entry:
    """It has processes of its own, since it brings its own UCX. It is offered disagg's TCP settings too."""
    base = {"UCX_NET_DEVICES": "lo", "NIXL_LOG_LEVEL": "WARN"} | (
        {"UCX_TLS": "tcp,cuda_copy" if workload.device != "cpu" else "tcp"} if path == "tcp" else {}
    )
    segments = dict.fromkeys(("UCX_TCP_TX_SEG_SIZE", "UCX_TCP_RX_SEG_SIZE"), "256k")
    extra = segments if path == "tcp" else {"UCX_MM_ERROR_HANDLING": "y"}
    version, best = importlib.metadata.version(str(nixl_peer.installed())), None
    for errors, settings in (("none", {}), ("none" if path == "tcp" else "peer", extra)):
        pair = stack.enter_context(Pair(workload, transfer, environment=base | settings))
        pair.open("nixl", "nixl", errors=errors)
        for mode in nixl_peer.MODES[: 3 if workload.device == "cpu" else 2]:
            notes = {"version": version, "error_handling": errors, "ucx": settings}
            (entry := Entry(pair, "nixl", mode, notes)).run(1 + 3 * turn_length(pair))
            say(f"NIXL, {mode}, error handling {errors}, {settings or 'UCX defaults'}: {entry.median:.2f} ms")
            best = entry if best is None or entry.median < best.median else best
    if best is None:
        raise DisaggError("NIXL could not be run")
    return best
