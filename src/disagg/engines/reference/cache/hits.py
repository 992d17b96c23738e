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
    common_prefix: int = 0  # how far the full-attention groups alone match: where this prompt leaves an earlier one


class HitFinder:
    """`hashes` are those of the request's whole blocks, as far as a hit may go."""

    def __init__(self, pools: Mapping[str, BlockPool], hashes: Sequence[bytes], block_size: int) -> None:
        self._pools = pools
        self._hashes = hashes
        self._block_size = block_size

    def to_compute(self, groups: Sequence[Group]) -> Hit:
        """The longest prefix after which the model can go on: it needs each window, and a checkpoint of the state."""
        length = self._longest(groups)
        blocks = {}
        for group in groups:
            ordinals = HitRule.of(group, self._block_size).used(length)
            blocks[group.name] = self._blocks(group, ordinals)
        full_attention = [group for group in groups if not group.is_state and group.window is None]
        common_prefix = self._longest(full_attention) if full_attention else 0
        return Hit(length, blocks, common_prefix)

    def to_receive(self, groups: Sequence[Group], cut: int) -> Hit:
        """The longest prefix that a handoff can skip. It brings the state, and the only window needed is the cut's."""
        paged = [group for group in groups if not group.is_state]
        end = len(self._hashes)
        for group in paged:
            end = self._first_missing(group, group.first_ordinal(cut), end)
        blocks = {group.name: self._blocks(group, range(group.first_ordinal(cut), end)) for group in paged}
        if not any(blocks.values()):
            return Hit()
        return Hit(end * self._block_size, blocks)

    def _longest(self, groups: Sequence[Group]) -> int:
        rules = [HitRule.of(group, self._block_size) for group in groups]
        published = [self._pools[group.name].published for group in groups]

        def is_present(group_index: int, ordinal: int) -> bool:
            return self._hashes[ordinal] in published[group_index]

        return longest_hit(rules, len(self._hashes) * self._block_size, is_present)

    def _first_missing(self, group: Group, start: int, stop: int) -> int:
        """The first ordinal in [start, stop) that is not cached, or `stop`."""
        published = self._pools[group.name].published
        for ordinal in range(start, stop):
            if self._hashes[ordinal] not in published:
                return ordinal
        return stop

    def _blocks(self, group: Group, ordinals: range) -> dict[int, int]:
        published = self._pools[group.name].published
        return {ordinal: published[self._hashes[ordinal]] for ordinal in ordinals}
