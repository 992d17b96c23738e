"""Finds the longest stored prefix while asking for as few keys as can be.

First come the full-attention groups, which bound the hit. Then only the tails at that boundary. If one is missing, the
next few boundaries are asked for together, and four times as many each time after. All are within the lookup masks.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from disagg.contract.reachable import HitRule, alignment, last_boundary, longest_within
from disagg.store.keys import GroupKeys


class StoreHit(NamedTuple):
    """In tokens."""

    length: int = 0
    full: int = 0  # how far the full-attention groups alone go


def look_up(
    groups: Sequence[tuple[HitRule, Sequence[GroupKeys]]],
    hashes: Sequence[bytes],
    limit: int,
    exists: Callable[[list[str]], list[bool]],
    floor: int = 0,
) -> StoreHit:
    """Each group comes with its keys on every rank, all of which must have a block. No hit up to `floor` is wanted."""
    search = _HitSearch(groups, hashes, exists)
    full = search.full_attention_hit(limit)
    return StoreHit(search.hit_with_tails(full, floor), full)


class _HitSearch:
    """A group is known by its number, and lengths are in tokens."""

    def __init__(
        self,
        groups: Sequence[tuple[HitRule, Sequence[GroupKeys]]],
        hashes: Sequence[bytes],
        exists: Callable[[list[str]], list[bool]],
    ) -> None:
        self._rules = [rule for rule, _ in groups]
        self._keys_by_rank = [keys for _, keys in groups]
        self._hashes = hashes
        self._exists = exists
        self._step = alignment(self._rules)  # between the boundaries at which a hit can end
        self._tokens_per_hash = math.gcd(*(rule.block_size for rule in self._rules))

    def full_attention_hit(self, limit: int) -> int:
        length = last_boundary(self._rules, limit)
        wanted = {group: rule.needed(length) for group, rule in enumerate(self._rules) if rule.tail_blocks is None}
        for group, present in self._ask(wanted).items():
            if False in present:
                rule = self._rules[group]
                blocks = max(0, present.index(False) - rule.lookahead_blocks)
                length = min(length, blocks * rule.block_size // self._step * self._step)
        return length

    def hit_with_tails(self, length: int, floor: int) -> int:
        """The longest hit, up to `length`, whose windows and state are stored too. It is 0 unless over `floor`."""
        groups = [group for group, rule in enumerate(self._rules) if rule.tail_blocks is not None]
        rules = [self._rules[group] for group in groups]
        known: dict[int, dict[int, bool]] = {group: {} for group in groups}  # whether each block asked for is there

        def may_be_present(index: int, block: int) -> bool:
            return known[groups[index]].get(block, True)

        boundaries = 1
        while length > floor:
            if all(known[group].get(block) for group in groups for block in self._rules[group].needed(length)):
                return length
            ends = range(length, max(floor, length - boundaries * self._step), -self._step)
            wanted = {}
            for group in groups:
                needed = {block for end in ends for block in self._rules[group].needed(end)}
                wanted[group] = sorted(needed - known[group].keys())
            for group, present in self._ask(wanted).items():
                known[group].update(zip(wanted[group], present, strict=True))
            length = longest_within(rules, length, self._step, may_be_present)
            boundaries *= 4
        return 0

    def _ask(self, wanted: Mapping[int, Sequence[int]]) -> dict[int, list[bool]]:
        """In one call, whether every rank has each of these blocks of each group."""
        keys: list[str] = []
        for group, blocks in wanted.items():
            hashes_per_block = self._rules[group].block_size // self._tokens_per_hash
            for rank_keys in self._keys_by_rank[group]:
                keys += rank_keys.keys(self._hashes, blocks, hashes_per_block)
        answers = iter(self._exists(keys) if keys else ())
        present = {}
        for group, blocks in wanted.items():
            by_rank = [list(itertools.islice(answers, len(blocks))) for _ in self._keys_by_rank[group]]
            present[group] = list(map(all, zip(*by_rank, strict=True)))
        return present
