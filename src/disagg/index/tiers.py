"""Counts the copies of blocks, since vLLM announces each one that it makes and each one that it evicts."""

import itertools
from dataclasses import dataclass, field

from disagg.contract.reachable import HitRule
from disagg.index.changes import DEVICE, TIERS, Removed, Stored

MAX_OFFLOADED = 2**21  # blocks of one rank and group in a lower tier. LMCache and Mooncake announce no evictions


@dataclass(slots=True)
class Tier:
    """One group's blocks in one tier, by engine hash. Its owner chooses what to keep with each."""

    blocks: dict[int, int | None] = field(default_factory=dict)
    extra: dict[int, int] = field(default_factory=dict)  # copies beyond the first

    def copies_of(self, block: int) -> int:
        return 1 + self.extra.get(block, 0)

    def add_copies(self, block: int, copies: int) -> None:
        """The first copy of a new block is its entry in `blocks`, which the caller makes afterwards."""
        if block not in self.blocks:
            copies -= 1
        if copies:
            self.extra[block] = self.extra.get(block, 0) + copies

    def drop_extra(self, block: int) -> bool:
        """False if there is no copy beyond the first."""
        extra = self.extra.pop(block, 0)
        if extra > 1:
            self.extra[block] = extra - 1
        return extra > 0

    def overflow(self) -> list[int]:
        """The oldest blocks, once there are too many. It gives some to spare, so that this is seldom needed."""
        excess = len(self.blocks) - MAX_OFFLOADED
        if excess <= 0:
            return []
        return list(itertools.islice(self.blocks, excess + MAX_OFFLOADED // 256))

    def copy(self) -> "Tier":
        return Tier(self.blocks.copy(), self.extra.copy())


@dataclass(slots=True)
class OtherGroup:
    """A group other than the main one. With each block it keeps the hash of the one before."""

    hit_rule: HitRule
    tiers: list[Tier] = field(default_factory=lambda: [Tier() for _ in TIERS])

    def holds(self, block: int | None, steps_back: int = 0, tiers: int = len(TIERS)) -> bool:
        """A block smaller than the main group's is found by stepping back from the one that ends with it."""
        held = [tier.blocks for tier in self.tiers[:tiers]]
        for _ in range(steps_back):
            block = next((blocks[block] for blocks in held if block in blocks), None)
        return any(block in blocks for blocks in held)

    def store(self, change: Stored) -> None:
        tier = self.tiers[change.tier]
        before = change.parent
        for block in change.hashes:
            if change.tier != DEVICE:  # offloading seldom names the true parent
                before = self.tiers[DEVICE].blocks.get(block, before)
            tier.add_copies(block, change.copies)
            tier.blocks[block] = before
            before = block
        if change.tier != DEVICE:
            for block in tier.overflow():
                del tier.blocks[block]
                tier.extra.pop(block, None)

    def remove(self, change: Removed) -> None:
        tier = self.tiers[change.tier]
        for block in change.hashes:
            if not tier.drop_extra(block):
                tier.blocks.pop(block, None)

    def copy(self) -> "OtherGroup":
        return OtherGroup(self.hit_rule, [tier.copy() for tier in self.tiers])
