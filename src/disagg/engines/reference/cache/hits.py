"""Finds what a prefix cache can give a request. Nothing here changes the cache."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from disagg.contract.layout import Group
from disagg.contract.reachable import HitRule, longest_hit
from disagg.engines.reference.cache.block_pool import BlockPool


@dataclass(frozen=True)
class Hit:
    length: int = 0  # tokens
    blocks: Mapping[str, Mapping[int, int]] = field(default_factory=dict)  # by group and ordinal
    junction: int = 0  # how far the full-attention groups alone match: where this prompt leaves an earlier one


class HitFinder:
    """`hashes` are those of the request's whole blocks, as far as a hit may go."""

    def __init__(self, pools: Mapping[str, BlockPool], hashes: Sequence[bytes], block_size: int) -> None:
        self._pools, self._hashes, self._size = pools, hashes, block_size

    def to_compute(self, groups: Sequence[Group]) -> Hit:
        """The longest prefix after which the model can go on: it needs each window, and a checkpoint of the state."""
        length, full = self._longest(groups), [g for g in groups if not g.is_state and g.window is None]
        blocks = {group.name: self._blocks(group, HitRule.of(group, self._size).used(length)) for group in groups}
        return Hit(length, blocks, self._longest(full) if full else 0)

    def to_receive(self, groups: Sequence[Group], cut: int) -> Hit:
        """The longest prefix that a handoff can skip. It brings the state, and the only window needed is the cut's."""
        firsts, end = {g.name: g.first_ordinal(cut) for g in groups if not g.is_state}, len(self._hashes)
        for name, first in firsts.items():
            end = next((i for i in range(first, end) if self._hashes[i] not in self._pools[name].published), end)
        blocks = {g.name: self._blocks(g, range(firsts[g.name], end)) for g in groups if not g.is_state}
        return Hit(end * self._size, blocks) if any(blocks.values()) else Hit()

    def _longest(self, groups: Sequence[Group]) -> int:
        reaches, published = (
            [HitRule.of(g, self._size) for g in groups],
            [self._pools[g.name].published for g in groups],
        )
        return longest_hit(reaches, len(self._hashes) * self._size, lambda g, i: self._hashes[i] in published[g])

    def _blocks(self, group: Group, ordinals: range) -> dict[int, int]:
        return {ordinal: self._pools[group.name].published[self._hashes[ordinal]] for ordinal in ordinals}
