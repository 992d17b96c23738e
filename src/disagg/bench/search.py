"""Decides whether another value of one setting is faster than the present one, by more than noise.

All values first run in turns. The fastest of several is partly the luckiest, so that only picks a rival. The rival and
the present value then run again in pairs, on new links, and nothing from the first run counts. The rival must be
`MARGIN` faster in `WINS` of `PAIRS` pairs. One that gains just the margin does so 4 times in 1,000 (a sign test).
"""

import contextlib
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from disagg.bench.messages import Json
from disagg.bench.pair import ProcessPair
from disagg.bench.timings import Timings, turn_length
from disagg.errors import DisaggError

MARGIN = 0.05
WINS = 13
_LINKS = 3  # a link can be lucky for as long as it lasts
_PAIRS_PER_LINK = 5
PAIRS = _LINKS * _PAIRS_PER_LINK


@dataclass(frozen=True)
class SettingComparison:
    trials: list[Json]  # the first run's, for each value
    rival: Any = None  # the fastest value of the first run, if it gained the margin there
    wins: int = 0  # of the confirming run, as is the next
    gain: float = 0.0  # the median share of the time that the rival saved

    @property
    def is_confirmed(self) -> bool:
        return self.wins >= WINS


def compare(
    pair: ProcessPair, settings: Json, key: str, values: Sequence[Any], repeats: int, say: Callable[[str], None]
) -> SettingComparison:
    """`settings` has the present value of `key`. It raises if that does not work; other values are just left out."""
    present = settings[key]
    with contextlib.ExitStack() as stack:
        entries = {present: stack.enter_context(_opened(pair, settings, key, present))}
        for value in values:
            if value in entries:
                continue
            try:
                entries[value] = stack.enter_context(_opened(pair, settings, key, value))
            except DisaggError as error:
                say(f"{key} {value} is left out: {error}")
        turns = _run_in_turns(list(entries.values()), repeats)
        times = dict(zip(entries, turns, strict=True))
    trials = [settings | {key: value} | entry.summary() for value, entry in entries.items()]

    gains = {value: statistics.median(_gains(times[present], times[value])) for value in entries}
    if key == "path":  # `auto` is one of the others
        taken = entries[present].moves[0]["transport"]
        gains = {value: gain for value, gain in gains.items() if value != taken}
    rival = max(gains, key=lambda value: gains[value], default=present)
    if rival == present or gains[rival] <= MARGIN:
        return SettingComparison(trials)

    confirming: list[float] = []
    for _ in range(_LINKS):
        with _opened(pair, settings, key, present) as ours, _opened(pair, settings, key, rival) as theirs:
            confirming += _gains(*_run_in_turns([ours, theirs], _PAIRS_PER_LINK))
    wins = len([gain for gain in confirming if gain > MARGIN])
    return SettingComparison(trials, rival, wins, statistics.median(confirming))


@contextlib.contextmanager
def _opened(pair: ProcessPair, settings: Json, key: str, value: Any) -> Iterator[Timings]:
    """A link that has been warmed up. If the caller fails, the link is left for the pair to end."""
    entry = Timings(pair, str(value))
    try:
        pair.open(entry.name, "disagg", **settings | {key: value})
        entry.run(1)
    except DisaggError:
        pair.close(entry.name)
        raise
    yield entry
    is_clear = pair.close(entry.name)
    if not (is_clear and all(move["exact"] for move in entry.moves)):
        raise DisaggError(f"with {key} {value} the bytes that arrived were not those sent")


def _run_in_turns(entries: list[Timings], rounds: int) -> list[list[float]]:
    """Each entry's time in each round. A different one goes first each time."""
    times: list[list[float]] = [[] for _ in entries]
    for first in range(rounds):
        for place in range(len(entries)):
            index = (first + place) % len(entries)
            entry = entries[index]
            count = turn_length(entry.pair)
            entry.run(count)
            times[index].append(statistics.median(move["ms"] for move in entry.moves[-count:]))
    return times


def _gains(present: list[float], other: list[float]) -> list[float]:
    return [1 - theirs / ours for ours, theirs in zip(present, other, strict=True)]
