"""One contender's moves, and their figures."""

import statistics
from dataclasses import dataclass, field

from disagg.bench.messages import Json, SimulatedPrefill
from disagg.bench.pair import ProcessPair

_SMALL_BYTES = 16 * 2**20  # so little moves that a turn has several repeats
_SMALL_TURN = 10


@dataclass
class Timings:
    """The first move is to warm up, and counts in no figure."""

    pair: ProcessPair
    name: str
    mode: str | None = None
    notes: Json = field(default_factory=dict)
    busy: bool = False  # beside a busy Python thread
    prefill: SimulatedPrefill | None = None  # then a move's time is what is left after it
    moves: list[Json] = field(default_factory=list)

    def run(self, count: int) -> None:
        if self.busy:
            self.pair.spin(busy=True)
        for _ in range(count):
            move = self.pair.move(self.name, self.mode, self.prefill)
            if self.prefill:
                move["ms"] -= self.prefill.seconds * 1e3
            self.moves.append(move)
        if self.busy:
            self.pair.spin(busy=False)

    @property
    def median(self) -> float:
        return float(statistics.median(move["ms"] for move in self.moves[1:]))

    def summary(self) -> Json:
        times = [move["ms"] for move in self.moves[1:]]
        details = {key: value for key, value in self.moves[-1].items() if key != "ms"}
        return {
            **details,
            **self.notes,
            "median_ms": round(self.median, 3),
            "min_ms": round(min(times), 3),
            "max_ms": round(max(times), 3),
            "exact": all(move["exact"] for move in self.moves),
        }


def turn_length(pair: ProcessPair) -> int:
    return _SMALL_TURN if pair.size["bytes"] < _SMALL_BYTES else 1
