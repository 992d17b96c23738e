"""Which blocks a prefix hit needs, and the longest hit that every cache group can serve."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

from disagg.contract.layout import Group


@dataclass(frozen=True)
class HitRule:
    """Which of one cache group's blocks a prefix hit needs.

    Block `i` of a state group is the checkpoint after `i + 1` blocks of tokens.
    """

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
        if self.is_state:
            return 1
        if self.window is None:
            return None
        return -(-(self.window - 1) // self.block_size)

    @property
    def lookahead_blocks(self) -> int:
        """How many blocks past a hit's end must be present too."""
        return 1 if self.lookahead and not self.is_state else 0

    def used(self, length: int) -> range:
        """The blocks that a hit of `length` tokens reads."""
        end = length // self.block_size
        tail = self.tail_blocks
        if tail is None:
            return range(end)
        return range(max(0, end - tail), end)

    def needed(self, length: int) -> range:
        """The blocks that must be present for a hit of `length` tokens."""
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
        lookahead = self.lookahead_blocks
        kept = self.tail_blocks + lookahead  # blocks for each place where a hit may end
        period = (alignment if retention is None else retention) // self.block_size
        if 0 < period <= kept:
            return None
        repeat_end = 0
        if retention is not None and prompt_tokens is not None:
            repeat_hit = (prompt_tokens - 1) // alignment * alignment
            repeat_end = repeat_hit // self.block_size + lookahead

        def is_needed(block: int) -> bool:
            if repeat_end - kept <= block < repeat_end:
                return True
            return period > 0 and block >= lookahead and (block - lookahead) % period >= period - kept

        return [is_needed(block) for block in blocks]


def alignment(groups: Sequence[HitRule]) -> int:
    """A hit's length is a multiple of this many tokens."""
    return math.lcm(*(group.block_size for group in groups))


def longest_hit(groups: Sequence[HitRule], limit: int, present: Callable[[int, int], bool]) -> int:
    """The longest hit, in tokens, of at most `limit`. `present(group, block)` says whether a block is cached.

    A window or state group that can serve one length may not serve a shorter one, so this is not the least of the
    groups' own hits. A missing block rules out every length past its start, and the search goes on from there.
    """
    return longest_within(groups, last_boundary(groups, limit), alignment(groups), present)


def last_boundary(groups: Sequence[HitRule], limit: int) -> int:
    """The longest hit that `limit` tokens allow, if every block is there."""
    step = alignment(groups)
    lookahead_tokens = max((group.lookahead_blocks * group.block_size for group in groups), default=0)
    return max(0, limit - lookahead_tokens) // step * step


def longest_within(groups: Sequence[HitRule], length: int, step: int, present: Callable[[int, int], bool]) -> int:
    """The largest multiple of `step`, up to `length`, that these groups accept."""

    def before_first_gap(index: int, length: int) -> int:
        group = groups[index]
        for block in group.needed(length):
            if not present(index, block):
                usable_blocks = max(0, block - group.lookahead_blocks)
                return usable_blocks * group.block_size // step * step
        return length

    # A group that needs every block accepts any shorter hit too, so it is asked once.
    with_tails = []
    for index, group in enumerate(groups):
        if group.tail_blocks is None:
            length = before_first_gap(index, length)
        else:
            with_tails.append(index)
    while True:
        shorter = min((before_first_gap(index, length) for index in with_tails), default=length)
        if shorter >= length:
            return length
        length = shorter
