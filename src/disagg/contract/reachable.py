"""Which blocks a prefix hit needs, and the longest hit that every cache group can serve."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

from disagg.contract.layout import Group


@dataclass(frozen=True)
class Reach:
    """One cache group, as far as hits go. Block `i` of a state group is the checkpoint after `i + 1` blocks."""

    block_size: int
    window: int | None = None
    is_state: bool = False
    lookahead: bool = False  # it holds draft layers, which must match one block past the hit and compute it again

    @classmethod
    def of(cls, group: Group, block_size: int) -> Self:
        return cls(group.block_size or block_size, group.window, group.is_state)

    @property
    def tail(self) -> int | None:
        """How many blocks before a hit's end it needs, or None for all of them."""
        return 1 if self.is_state else self.window and -(-(self.window - 1) // self.block_size)

    @property
    def extra(self) -> int:
        return int(self.lookahead and not self.is_state)

    def used(self, length: int) -> range:
        """The blocks that a hit of `length` tokens reads."""
        end = length // self.block_size
        return range(0 if self.tail is None else max(0, end - self.tail), end)

    def needed(self, length: int) -> range:
        """The blocks that must be present for it."""
        used = self.used(length)
        return range(used.start, used.stop + self.extra) if length else used


def alignment(groups: Sequence[Reach]) -> int:
    return math.lcm(*(group.block_size for group in groups))


def longest_hit(groups: Sequence[Reach], limit: int, present: Callable[[int, int], bool]) -> int:
    """In tokens, at most `limit`. `present` takes a group's index and a block's.

    A window or state group that can serve one length may not serve a shorter one, so this is not the least of the
    groups' own hits. A missing block rules out every length past its start, and the search goes on from there.
    """
    step = alignment(groups)

    def lowered(index: int, length: int) -> int:
        group = groups[index]
        missing = next((block for block in group.needed(length) if not present(index, block)), None)
        return length if missing is None else max(0, missing - group.extra) * group.block_size // step * step

    length = max(0, limit - max((group.extra * group.block_size for group in groups), default=0)) // step * step
    for index in (index for index, group in enumerate(groups) if group.tail is None):
        length = lowered(index, length)
    tails = [index for index, group in enumerate(groups) if group.tail is not None]
    while (shorter := min((lowered(index, length) for index in tails), default=length)) < length:
        length = shorter
    return length
