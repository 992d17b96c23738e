"""The blocks that one rank holds.

Theory of operation. A block's *key* chains its content hash onto its parent's key, so it stands for a whole prefix, and
the index is one flat dict from key to the ranks that hold it, as bits of an int. Engine hashes serve only to find a
parent and a removed block. What only a dump needs is kept in flat arrays, at a fraction of a dict's cost.
"""

import contextlib
import ctypes
import math
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from disagg.contract.reachable import Reach, alignment, longest_within
from disagg.index.changes import TIERS, Change, Removed, Stored

STEP, KEY_MASK = 0x9E3779B97F4A7C15, 2**60 - 1  # key = parent's * STEP + content, from 1. Python keeps 60 bits in less
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


def spare_memory() -> None:
    """For a process that is only an index. By default glibc keeps the tables that growing dicts have left behind."""
    with contextlib.suppress(AttributeError):
        for parameter, value in ((_MMAP_THRESHOLD, 2 * 2**20), (_TRIM_THRESHOLD, 8 * 2**20)):
            ctypes.CDLL(None).mallopt(parameter, value)


@dataclass(slots=True)
class _Chains:
    """The main group's blocks in one tier."""

    holders: dict[int, int]  # the index's
    keys: dict[int, int] = field(default_factory=dict)  # by engine hash
    twins: Counter[int] = field(default_factory=Counter)  # further blocks with one key: two images, say
    # Each stored block's hash, its parent's (its own, if it has none) and its content's. Removed ones linger.
    log: tuple["array[int]", ...] = field(default_factory=lambda: tuple(array("Q") for _ in range(3)))

    def copy(self) -> "_Chains":
        return _Chains({}, self.keys.copy(), log=tuple(column[:] for column in self.log))

    def records(self) -> dict[int, tuple[int, int, int]]:
        return {record[0]: record for record in zip(*self.log, strict=True) if record[0] in self.keys}

    def tidy(self) -> None:
        if len(self.log[0]) > 2 * len(self.keys) + 64:
            records = self.records().values()
            self.log = tuple(array("Q", [record[column] for record in records]) for column in range(3))


@dataclass(slots=True)
class _Group:
    reach: Reach
    tiers: list[dict[int, int | None]] = field(default_factory=lambda: [{} for _ in TIERS])  # hash: the one before


class Holdings:
    def __init__(self, block_size: int, holders: Sequence[dict[int, int]], bit: int) -> None:
        self._size, self.bit = block_size, bit
        self._main = [_Chains(tier) for tier in holders]
        self._spare: _Chains | None = _Chains({})  # in place of a main group, for as long as none has been seen
        self.groups: dict[int, _Group] = {}
        self._names: dict[int, int] = {}  # engine hashes by key, once there are other groups

    def __len__(self) -> int:
        return sum(len(chains.keys) for chains in self._main)

    @property
    def has_main(self) -> bool:
        return self._spare is None

    def apply(self, change: Change) -> bool:
        """False if its blocks follow one that is not known."""
        if isinstance(change, Stored) and change.reach and change.group is not None:
            self._store_in_group(change, change.group, change.reach)
        elif isinstance(change, Stored):
            if self._spare is not None:
                self._spare, self._names = None, {}
            return self._store(self._main[change.tier], change)
        elif isinstance(change, Removed) and change.group is None:
            self._remove(self._main[change.tier], change.hashes)
        elif isinstance(change, Removed):
            for block in change.hashes if change.group in self.groups else ():
                self.groups[change.group or 0].tiers[change.tier].pop(block, None)
            if self._spare is not None:
                self._remove(self._spare, change.hashes)
        else:
            for chains in self._all_chains():
                self._remove(chains, list(chains.keys))
            self.groups = {number: _Group(group.reach) for number, group in self.groups.items()}
        return True

    def usable(self, keys: Sequence[int], blocks: int, tiers: int) -> int:
        """How many of the tokens of these main blocks every other group can serve too, from the first `tiers`."""
        groups = list(self.groups.values())

        def present(group: int, block: int) -> bool:
            size, held = groups[group].reach.block_size, groups[group].tiers[:tiers]
            main_blocks, excess = -(-(block + 1) * size // self._size), -(block + 1) * size % self._size
            name = self._names.get(keys[main_blocks - 1])
            for _ in range(excess // size):  # a smaller block is found by stepping back from the main block's end
                name = next((tier[name] for tier in held if name in tier), None)
            return any(name in tier for tier in held)

        step = math.lcm(self._size, alignment(reaches := [group.reach for group in groups]))
        return longest_within(reaches, blocks * self._size // step * step, step, present)

    def dump(self) -> Iterator[Stored]:
        """Changes that rebuild it as it is now. Only a quick copy is made before it returns."""
        groups = {n: _Group(group.reach, [tier.copy() for tier in group.tiers]) for n, group in self.groups.items()}
        return _dump([chains.copy() for chains in self._main], self._spare and self._spare.copy(), groups)

    def _all_chains(self) -> list[_Chains]:
        return self._main if self._spare is None else [self._spare]

    def _store(self, chains: _Chains, change: Stored) -> bool:
        parent, bit, holders, keys = change.parent, self.bit, chains.holders, chains.keys
        key = 1 if parent is None else next((c.keys[parent] for c in self._all_chains() if parent in c.keys), None)
        if key is None:
            return False
        for block, content in zip(change.hashes, change.contents, strict=True):
            key = (key * STEP + content) & KEY_MASK
            if block not in keys:
                keys[block] = key
                if (others := holders.get(key)) is None:
                    holders[key] = bit
                elif others & bit:
                    chains.twins[key] += 1
                else:
                    holders[key] = others | bit
        parents = [*(change.hashes[:1] if parent is None else [parent]), *change.hashes][: len(change.hashes)]
        for column, values in zip(chains.log, (change.hashes, parents, change.contents), strict=True):
            column.fromlist(values)
        chains.tidy()
        if self.groups:
            self._names.update((keys[block], block) for block in change.hashes)
        return True

    def _remove(self, chains: _Chains, hashes: list[int]) -> None:
        for block in hashes:
            if (key := chains.keys.pop(block, None)) is None:
                continue
            if twins := chains.twins.pop(key, 0):
                chains.twins.update({key: twins - 1} if twins > 1 else ())
            elif others := chains.holders[key] ^ self.bit:
                chains.holders[key] = others
            else:
                del chains.holders[key]
            if self._names.get(key) == block and not any(block in other.keys for other in self._main):
                del self._names[key]
        chains.tidy()

    def _store_in_group(self, change: Stored, number: int, reach: Reach) -> None:
        if not self.groups:
            self._names = {key: block for chains in self._main for block, key in chains.keys.items()}
        if number not in self.groups or self.groups[number].reach != reach:
            self.groups[number] = _Group(reach)
        self.groups[number].tiers[change.tier].update(zip(change.hashes, [change.parent, *change.hashes], strict=False))
        if self._spare is not None and change.contents:
            self._store(self._spare, change)


def _dump(main: list[_Chains], spare: _Chains | None, groups: dict[int, _Group]) -> Iterator[Stored]:
    """Blocks that follow a removed one are left out, as no hit can reach them."""
    known: set[int | None] = {None}
    for tier, chains in enumerate(main):
        yield from _runs(chains, known, tier)
    for number, group in groups.items():
        yield Stored([], None, [], 0, number, group.reach)
        for run in _runs(spare, {None}, 0) if spare else ():
            if all(block in group.tiers[0] for block in run.hashes):
                yield run._replace(group=number, reach=group.reach)
        for tier, blocks in enumerate(group.tiers):
            yield from (Stored([block], before, [], tier, number, group.reach) for block, before in blocks.items())


def _runs(chains: _Chains, known: set[int | None], tier: int) -> Iterator[Stored]:
    """Each parent comes before its children. `known` has the blocks given so far."""
    children: dict[int | None, list[tuple[int, int]]] = {}
    for block, parent, content in chains.records().values():
        children.setdefault(None if parent == block else parent, []).append((block, content))
    starts = [start for start in children if start in known]
    while starts:
        start = starts.pop()
        for first in children.pop(start, ()):
            run = [first]
            while len(children.get(run[-1][0], ())) == 1:
                run += children.pop(run[-1][0])
            known.update(hashes := [block for block, _ in run])
            starts.append(hashes[-1])
            yield Stored(hashes, start, [content for _, content in run], tier)
