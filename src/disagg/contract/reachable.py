"""Which blocks a prefix hit needs, and the longest hit that every cache group can serve."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

from disagg.contract.layout import Group


@dataclass(frozen=True)
class HitRule:
    """One cache group, as far as hits go. Block `i` of a state group is the checkpoint after `i + 1` blocks."""

    block_size: int
    window: int | None = None
    is_state: bool = False
    lookahead: bool = False  # it holds draft layers, which must match one block past the hit and compute it again

    @classmethod
    def of(cls, group: Group, block_size: int) -> Self:
        return cls(group.block_size or block_size, group.window, group.is_state)

    @property
    def tail_blocks(self) -> int | None:
        """How many blocks before a hit's end it needs, or None for all of them."""
        return 1 if self.is_state else self.window and -(-(self.window - 1) // self.block_size)

    @property
    def lookahead_blocks(self) -> int:
        return int(self.lookahead and not self.is_state)

    def used(self, length: int) -> range:
        """The blocks that a hit of `length` tokens reads."""
        end = length // self.block_size
        return range(0 if self.tail_blocks is None else max(0, end - self.tail_blocks), end)

    def needed(self, length: int) -> range:
        """The blocks that must be present for it."""
        used = self.used(length)
        return range(used.start, used.stop + self.lookahead_blocks) if length else used

    def mask(
        self, blocks: range, alignment: int | None, retention: int | None = None, prompt_tokens: int | None = None
    ) -> list[bool] | None:
        """Which of these blocks a hit can need, or None for all of them.

        With no `retention` a hit may end at any multiple of `alignment`, which gives the lookup mask. With one, it may
        end only at its multiples, and where a repeat of the prompt would.
        """
        if self.tail_blocks is None or alignment is None or (self.is_state and retention is None):
            return None
        kept, period = (
            self.tail_blocks + self.lookahead_blocks,
            (alignment if retention is None else retention) // self.block_size,
        )
        if 0 < period <= kept:
            return None
        repeat = 0
        if retention is not None and prompt_tokens is not None:
            repeat = (prompt_tokens - 1) // alignment * alignment // self.block_size + self.lookahead_blocks
        return [
            (
                period > 0
                and block >= self.lookahead_blocks
                and (block - self.lookahead_blocks) % period >= period - kept
            )
            or repeat - kept <= block < repeat
            for block in blocks
        ]


def alignment(groups: Sequence[HitRule]) -> int:
    return math.lcm(*(group.block_size for group in groups))


def longest_hit(groups: Sequence[HitRule], limit: int, present: Callable[[int, int], bool]) -> int:
    """In tokens, at most `limit`. `present` takes a group's index and a block's.

    A window or state group that can serve one length may not serve a shorter one, so this is not the least of the
    groups' own hits. A missing block rules out every length past its start, and the search goes on from there.
    """
    return longest_within(groups, last_boundary(groups, limit), alignment(groups), present)


def last_boundary(groups: Sequence[HitRule], limit: int) -> int:
    """The longest hit that `limit` tokens allow, if every block is there."""
    step = alignment(groups)
    return (
        max(0, limit - max((group.lookahead_blocks * group.block_size for group in groups), default=0)) // step * step
    )


def longest_within(groups: Sequence[HitRule], length: int, step: int, present: Callable[[int, int], bool]) -> int:
    """The largest multiple of `step`, up to `length`, that these groups accept."""

    def lowered(index: int, length: int) -> int:
        group = groups[index]
        missing = next((block for block in group.needed(length) if not present(index, block)), None)
        return length if missing is None else max(0, missing - group.lookahead_blocks) * group.block_size // step * step

    for index in (index for index, group in enumerate(groups) if group.tail_blocks is None):
        length = lowered(index, length)
    tails = [index for index, group in enumerate(groups) if group.tail_blocks is not None]
    while (shorter := min((lowered(index, length) for index in tails), default=length)) < length:
        length = shorter
    return length
