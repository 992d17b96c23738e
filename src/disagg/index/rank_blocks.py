"""The blocks that one rank holds, in every cache group and tier.

The main group is the full-attention one, whose blocks are found by content. Any other group's block has the same engine
hash as the main block that ends at the same token, and is known by that alone, as its tokens need not line up with it.
"""

import math
from collections.abc import Iterator, Sequence

from disagg.contract.reachable import HitRule, alignment, longest_within
from disagg.index.changes import DEVICE, Change, Removed, Stored
from disagg.index.main_group import KEYS_ONLY, MainGroup
from disagg.index.snapshot import Snapshot
from disagg.index.tiers import OtherGroup


class RankBlocks:
    def __init__(self, block_size: int, holders: Sequence[dict[int, int]], bit: int) -> None:
        self.bit = bit
        self.groups: dict[int, OtherGroup] = {}
        self.has_main = False  # until it does, the other groups' tokens say which prefix each hash stands for
        self._size = block_size
        self._main = MainGroup(holders, bit)
        self._is_bigram = False

    def __len__(self) -> int:
        return sum(len(tier.blocks) for tier in self._main.tiers[:KEYS_ONLY])

    def salt_of(self, block: int) -> int:
        return self._main.salts.get(block, 0)

    def apply(self, change: Change) -> bool:
        """False if its blocks follow one that is not known."""
        if isinstance(change, Stored):
            return self._store(change)
        if isinstance(change, Removed):
            self._remove(change)
        else:
            self._main.clear()
            self.groups = {number: OtherGroup(group.hit_rule) for number, group in self.groups.items()}
        return True

    def usable(self, keys: Sequence[int], blocks: int, tiers: int) -> int:
        """How many of the tokens of these main blocks every other group can serve too, from the first `tiers`."""
        groups = list(self.groups.values())
        hit_rules = [group.hit_rule for group in groups]

        def present(group: int, block: int) -> bool:
            size = hit_rules[group].block_size
            end = (block + 1) * size
            main_blocks = math.ceil(end / self._size)
            steps_back = (main_blocks * self._size - end) // size
            names = self._main.hashes_of(keys[main_blocks - 1])
            return any(groups[group].holds(name, steps_back, tiers) for name in names)

        step = math.lcm(self._size, alignment(hit_rules))
        return longest_within(hit_rules, blocks * self._size // step * step, step, present)

    def dump(self) -> Iterator[list[Stored]]:
        """Changes that rebuild it as it is now. Only a quick copy is made before it returns, and each list is quick."""
        return Snapshot(self._main, self.groups, has_main=self.has_main, is_bigram=self._is_bigram).changes()

    def _store(self, change: Stored) -> bool:
        if change.bigram:
            self._is_bigram = True
        if change.hit_rule and change.group is not None:
            self._store_in_group(change, change.group, change.hit_rule)
            return True
        if change.tier == DEVICE and not self.has_main:
            self.has_main = True
            self._main.evict(KEYS_ONLY, list(self._main.tiers[KEYS_ONLY].blocks))
        return self._main.store(change.tier, change)

    def _store_in_group(self, change: Stored, number: int, hit_rule: HitRule) -> None:
        if not self.groups:
            self._main.track_hashes()
        if number not in self.groups or self.groups[number].hit_rule != hit_rule:
            self.groups[number] = OtherGroup(hit_rule)
        if change.copies:
            self.groups[number].store(change)
        if change.contents and not self.has_main:
            self._main.store(KEYS_ONLY, change._replace(copies=1))

    def _remove(self, change: Removed) -> None:
        if change.group is None:
            self._main.remove(change.tier, change.hashes)
            return
        if change.group in self.groups:
            self.groups[change.group].remove(change)
        if not self.has_main:
            groups = self.groups.values()
            gone = [block for block in change.hashes if not any(group.holds(block) for group in groups)]
            self._main.evict(KEYS_ONLY, gone)
