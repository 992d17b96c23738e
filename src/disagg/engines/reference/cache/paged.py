"""Which request holds which blocks of a worker's cache. It is kept once, by the leader, for all ranks.

The prefix cache is these same blocks. One is published when it is full, never before a step or a commit has vouched
for it, and is not written again. Recurrent state changes with every token, so it is published as checkpoints: copies
of a slot, taken at block edges.
"""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Protocol

from disagg.contract.layout import Group, Layout
from disagg.engines.reference.cache.block_pool import BlockPool
from disagg.engines.reference.cache.block_table import NO_BLOCK, BlockTable
from disagg.engines.reference.cache.hits import Hit, HitFinder


class BlockTensors(Protocol):
    """The tensors behind the blocks, on every rank."""

    def recycle(self, group: str, blocks: list[int]) -> None:
        """What these blocks held is no longer wanted."""

    def copy_state(self, group: str, source: int, target: int, position: int) -> None:
        """Give slot `target` the state that `source` had after `position` tokens."""


class CacheListener(Protocol):
    def stored(self, group: str, table: BlockTable, tokens: Sequence[int], ordinals: range) -> None:
        """These whole blocks of a request, or the checkpoints at their ends, have been published."""

    def evicted(self, group: str, content: bytes) -> None: ...


class PagedCache:
    """Not thread-safe: one thread claims and releases, and never blocks that a step or a handoff is using."""

    def __init__(self, layout: Layout, block_size: int, contents: BlockTensors, *, prefixes: bool = True) -> None:
        self.layout, self.block_size, self._contents, self._prefixes = layout, block_size, contents, prefixes
        self.blocks = {g.name: BlockPool(g.blocks, functools.partial(self._evicted, g.name)) for g in layout.groups}
        self.listener: CacheListener | None = None
        self._states = [group.name for group in layout.groups if group.is_state]

    def admit(self, table: BlockTable, tokens: Sequence[int], cut: int, stop: int, *, receiving: bool = False) -> bool:
        """Give an empty table what is cached of `tokens[:cut]` and what it takes to compute [cut, stop), or nothing.

        It then stands at the hit's end, unless it is `receiving` the rest of `tokens[:cut]` in a handoff.
        """
        size, groups = self.block_size, self.layout.groups
        table.hash_up_to(tokens, cut, size)
        finder = HitFinder(self.blocks, table.hashes[: cut // size], size)
        found = finder.to_receive(groups, cut) if receiving else finder.to_compute(groups)
        # A hit can need more room than a miss: its checkpoint, and a window of its own.
        hit = next((hit for hit in (found, Hit()) if self._claim(table, cut, stop, hit)), None)
        if hit is None:
            return False
        table.reused, table.checkpoint_positions = hit.length, (found.junction, cut // size * size)
        if hit.length and not receiving:
            table.computed = hit.length
            for name in self._states:
                self.blocks[name].set_content(table.blocks[name][0], table.content_at(tokens, hit.length, size))
        return True

    def claim(self, table: BlockTable, start: int, stop: int) -> bool:
        """Give `table` what it takes to compute tokens [start, stop): all of it, or nothing."""
        return self._claim(table, start, stop, Hit())

    def chunk_end(self, table: BlockTable, end: int, most: int, *, stored: bool = False) -> int:
        """Where the next chunk of a prompt should stop, so that state can be checkpointed, or `stored`, after it."""
        start, stop = table.computed, min(end, table.computed + most)
        if not (self._states and (self._prefixes or stored)):
            return stop
        edge = stop // self.block_size * self.block_size if stop < end else end
        return min(place for place in (stop, edge, *table.checkpoint_positions) if place > start)

    def commit(self, table: BlockTable, tokens: Sequence[int], cut: int) -> None:
        """Record that a handoff has brought `tokens[:cut]`."""
        table.received = cut
        self.advance(table, tokens, cut)

    def advance(self, table: BlockTable, tokens: Sequence[int], computed: int, *, drafted: bool = False) -> None:
        """Record that the blocks now hold `tokens[:computed]`, and let go of those that have left the window.

        After a `drafted` step the state at each of its tokens can still be had, not only that at its last.
        """
        size, before, table.computed = self.block_size, table.computed, computed
        table.hash_up_to(tokens, computed, size)
        ends = {i: min(computed, (i + 1) * size) for i in range(before // size, -(-computed // size))}
        stamps = {ordinal: table.content_at(tokens, end, size) for ordinal, end in ends.items()}
        for group in self.layout.groups:
            ids, blocks = table.blocks[group.name], self.blocks[group.name]
            if group.is_state:
                blocks.set_content(ids[0], stamps[max(stamps)])
                continue
            whole_from = group.window_start(table.received)  # a handoff may fill its oldest block only in part
            published = []
            for ordinal, stamp in stamps.items():
                final = self._prefixes and not stamp.position % size and ordinal * size >= whole_from
                if ids[ordinal] != NO_BLOCK and blocks.set_content(ids[ordinal], stamp, final=final):
                    published.append(ordinal)
            self._stored(group.name, table, tokens, published)
            behind = slice(group.first_ordinal(before), group.first_ordinal(computed))
            self._give_back(group.name, ids[behind])
            ids[behind] = [NO_BLOCK] * len(ids[behind])
        if self._prefixes and (edge := computed // size * size) > before and (drafted or edge == computed):
            self._checkpoint(table, tokens, edge)

    def release(self, table: BlockTable) -> None:
        """Give back every block. The table can be admitted again."""
        for name, ids in table.blocks.items():
            self._give_back(name, ids)
        table.blocks, table.computed, table.received = {}, 0, 0

    def audit(self, tables: Iterable[BlockTable]) -> None:
        """Raise unless `tables` hold exactly the blocks that are in use."""
        tables = list(tables)
        for name, blocks in self.blocks.items():
            blocks.audit(block for table in tables for block in table.held(name))

    def _claim(self, table: BlockTable, start: int, stop: int, hit: Hit) -> bool:
        lacking = {group.name: _lacking(group, table, start, stop, hit) for group in self.layout.groups}
        shared = {name: hit.blocks.get(name, {}) for name in lacking}
        if any(len(lacking[n]) + pool.cost(shared[n].values()) > pool.available for n, pool in self.blocks.items()):
            return False
        for name, pool in self.blocks.items():
            for block in shared[name].values():  # first, so that taking cannot evict them
                pool.share(block)
            placed = dict(zip(lacking[name], pool.take(len(lacking[name])), strict=True))
            ids = table.blocks.setdefault(name, [])
            if placed:
                self._contents.recycle(name, list(placed.values()))
            if name not in self._states:
                placed |= shared[name]
            elif checkpoints := list(shared[name].values()):
                self._contents.copy_state(name, checkpoints[0], placed[0], hit.length)
                pool.give_back(checkpoints)
            ids.extend([NO_BLOCK] * (max(placed, default=-1) + 1 - len(ids)))
            for ordinal, block in placed.items():
                ids[ordinal] = block
        return True

    def _checkpoint(self, table: BlockTable, tokens: Sequence[int], position: int) -> None:
        stamp, previous = table.content_at(tokens, position, self.block_size), position - self.block_size
        for name in self._states:
            pool = self.blocks[name]
            if previous > max(table.checkpoint_positions):  # of what it generates, a request keeps only the latest
                pool.evict(table.content_at(tokens, previous, self.block_size).hash)
            if stamp.hash not in pool.published and pool.available:
                self._contents.copy_state(name, table.blocks[name][0], slot := pool.take(1)[0], position)
                pool.set_content(slot, stamp, final=True)
                pool.give_back([slot])
                self._stored(name, table, tokens, [position // self.block_size - 1])

    def _stored(self, group: str, table: BlockTable, tokens: Sequence[int], ordinals: list[int]) -> None:
        for _, run in itertools.groupby(enumerate(ordinals), lambda pair: pair[1] - pair[0]):
            if self.listener:
                self.listener.stored(group, table, tokens, range((pairs := list(run))[0][1], pairs[-1][1] + 1))

    def _evicted(self, group: str, content: bytes) -> None:
        if self.listener:
            self.listener.evicted(group, content)

    def _give_back(self, group: str, ids: list[int]) -> None:
        if freed := self.blocks[group].give_back([block for block in ids if block != NO_BLOCK]):
            self._contents.recycle(group, freed)


def _lacking(group: Group, table: BlockTable, start: int, stop: int, hit: Hit) -> list[int]:
    ids = table.blocks.get(group.name, [])
    if group.is_state:
        return [] if ids else [0]
    first = max(group.first_ordinal(start, hit.length), len(ids) if group.window is None else 0)  # it has no gaps
    return [i for i in range(first, group.blocks_for(stop)) if i >= len(ids) or ids[i] == NO_BLOCK]
