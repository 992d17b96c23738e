"""Which request holds which blocks of a worker's cache. It is kept once, by the leader, for all ranks.

The prefix cache is these same blocks. A block is published when it is full and a step or a commit has written it, and
is not written again. Recurrent state changes with every token, so it is published as checkpoints: copies of a slot,
taken at block edges.
"""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

from disagg.contract.layout import Group, Layout
from disagg.engines.reference.cache.block_pool import BlockContent, BlockPool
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

    def evicted(self, group: str, block_hash: bytes) -> None:
        """This block or checkpoint has left the prefix cache."""


class PagedCache:
    """Not thread-safe: one thread claims and releases, and never blocks that a step or a handoff is using."""

    def __init__(self, layout: Layout, block_size: int, tensors: BlockTensors, *, prefixes: bool = True) -> None:
        self.layout = layout
        self.block_size = block_size
        self.blocks = {
            group.name: BlockPool(group.blocks, on_evict=functools.partial(self._report_evicted, group.name))
            for group in layout.groups
        }
        self.listener: CacheListener | None = None
        self._tensors = tensors
        self._caches_prefixes = prefixes
        self._state_groups = [group.name for group in layout.groups if group.is_state]

    def admit(self, table: BlockTable, tokens: Sequence[int], cut: int, stop: int, *, receiving: bool = False) -> bool:
        """Give an empty table what is cached of `tokens[:cut]` and what it takes to compute [cut, stop), or nothing.

        `table.computed` is then the hit's length, unless it is `receiving` the rest of `tokens[:cut]` in a handoff.
        """
        whole_blocks = cut // self.block_size
        table.hash_up_to(tokens, cut, self.block_size)
        finder = HitFinder(self.blocks, table.hashes[:whole_blocks], self.block_size)
        hit = finder.to_receive(self.layout.groups, cut) if receiving else finder.to_compute(self.layout.groups)

        if self._claim(table, cut, stop, hit):
            table.reused = hit.length
        elif self.claim(table, cut, stop):  # a hit can need more room than a miss: its checkpoint, and its own window
            table.reused = 0
        else:
            return False

        table.checkpoint_positions = (hit.common_prefix, whole_blocks * self.block_size)
        if table.reused and not receiving:
            table.computed = table.reused
            content = table.content_at(tokens, table.reused, self.block_size)
            for name in self._state_groups:
                self.blocks[name].set_content(table.slot(name), content)
        return True

    def claim(self, table: BlockTable, start: int, stop: int) -> bool:
        """Give `table` what it takes to compute tokens [start, stop): all of it, or nothing."""
        return self._claim(table, start, stop, Hit())

    def chunk_end(self, table: BlockTable, end: int, chunk_tokens: int, *, stored: bool = False) -> int:
        """Where the next chunk of a prompt should stop, so that state can be checkpointed, or `stored`, after it."""
        stop = min(end, table.computed + chunk_tokens)
        keeps_state = self._caches_prefixes or stored
        if not self._state_groups or not keeps_state:
            return stop
        candidates = [stop, *table.checkpoint_positions]
        if stop < end:
            candidates.append(stop // self.block_size * self.block_size)
        return min(position for position in candidates if position > table.computed)

    def commit(self, table: BlockTable, tokens: Sequence[int], cut: int) -> None:
        """Record that a handoff has brought `tokens[:cut]`."""
        table.received = cut
        self.advance(table, tokens, cut)

    def advance(self, table: BlockTable, tokens: Sequence[int], computed: int, *, drafted: bool = False) -> None:
        """Record that the blocks now hold `tokens[:computed]`, and let go of those that have left the window.

        After a `drafted` step the state at each of its tokens can still be had, not only that at its last.
        """
        before = table.computed
        table.computed = computed
        table.hash_up_to(tokens, computed, self.block_size)
        written = self._contents_between(table, tokens, before, computed)

        for group in self.layout.groups:
            if group.is_state:
                latest = written[max(written)]
                self.blocks[group.name].set_content(table.slot(group.name), latest)
            else:
                published = self._record_written(group, table, written)
                self._report_stored(group.name, table, tokens, published)
                self._slide_window(group, table, before)

        edge = computed // self.block_size * self.block_size
        has_state_at_edge = edge > before and (drafted or edge == computed)
        if self._caches_prefixes and has_state_at_edge:
            self._checkpoint(table, tokens, edge)

    def release(self, table: BlockTable) -> None:
        """Give back every block. The table can be admitted again."""
        for name, block_ids in table.blocks.items():
            self._give_back(name, block_ids)
        table.blocks = {}
        table.computed = 0
        table.received = 0

    def audit(self, tables: Iterable[BlockTable]) -> None:
        """Raise unless `tables` hold exactly the blocks that are in use."""
        tables = list(tables)
        for name, pool in self.blocks.items():
            pool.audit(block for table in tables for block in table.held(name))

    def _claim(self, table: BlockTable, start: int, stop: int, hit: Hit) -> bool:
        lacking = {}
        for group in self.layout.groups:
            pool = self.blocks[group.name]
            lacking[group.name] = _lacking_ordinals(group, table, start, stop, hit)
            shared = hit.blocks.get(group.name, {})
            if len(lacking[group.name]) + pool.cost_of_sharing(shared.values()) > pool.available:
                return False
        for group in self.layout.groups:
            self._allocate(group, table, lacking[group.name], hit)
        return True

    def _allocate(self, group: Group, table: BlockTable, ordinals: list[int], hit: Hit) -> None:
        """Put the hit's blocks in the table, and new ones at `ordinals`. The pool has room for them."""
        pool = self.blocks[group.name]
        shared = hit.blocks.get(group.name, {})
        for block in shared.values():  # first, so that taking cannot evict them
            pool.share(block)
        taken = pool.take(len(ordinals))
        if taken:
            self._tensors.recycle(group.name, taken)

        placed = dict(zip(ordinals, taken, strict=True))
        if not group.is_state:
            placed |= shared
        elif shared:  # a request changes its state, so it gets a copy of the checkpoint
            (checkpoint,) = shared.values()
            self._tensors.copy_state(group.name, checkpoint, placed[0], hit.length)
            pool.give_back([checkpoint])

        block_ids = table.blocks.setdefault(group.name, [])
        length = max(placed, default=-1) + 1
        block_ids.extend([NO_BLOCK] * (length - len(block_ids)))
        for ordinal, block in placed.items():
            block_ids[ordinal] = block

    def _contents_between(
        self, table: BlockTable, tokens: Sequence[int], start: int, stop: int
    ) -> dict[int, BlockContent]:
        """What each block that tokens [start, stop) were written to now holds, by ordinal."""
        contents = {}
        for block_start in range(start // self.block_size * self.block_size, stop, self.block_size):
            end = min(stop, block_start + self.block_size)
            contents[block_start // self.block_size] = table.content_at(tokens, end, self.block_size)
        return contents

    def _record_written(self, group: Group, table: BlockTable, written: Mapping[int, BlockContent]) -> list[int]:
        """Returns the ordinals of the blocks that this publishes."""
        pool = self.blocks[group.name]
        block_ids = table.blocks[group.name]
        first_written = group.window_start(table.received)  # a handoff may fill its oldest block only in part
        published = []
        for ordinal, content in written.items():
            if block_ids[ordinal] == NO_BLOCK:
                continue
            is_full = content.position % self.block_size == 0 and ordinal * self.block_size >= first_written
            if pool.set_content(block_ids[ordinal], content, final=is_full and self._caches_prefixes):
                published.append(ordinal)
        return published

    def _slide_window(self, group: Group, table: BlockTable, computed_before: int) -> None:
        block_ids = table.blocks[group.name]
        behind = slice(group.first_ordinal(computed_before), group.first_ordinal(table.computed))
        dropped = block_ids[behind]
        self._give_back(group.name, dropped)
        block_ids[behind] = [NO_BLOCK] * len(dropped)

    def _checkpoint(self, table: BlockTable, tokens: Sequence[int], position: int) -> None:
        """Publish a copy of the state after `position` tokens, if a slot is available."""
        content = table.content_at(tokens, position, self.block_size)
        previous = position - self.block_size
        for name in self._state_groups:
            pool = self.blocks[name]
            if previous > max(table.checkpoint_positions):  # of what it generates, a request keeps only the latest
                pool.evict(table.content_at(tokens, previous, self.block_size).hash)
            if content.hash in pool.published or not pool.available:
                continue
            (slot,) = pool.take(1)
            self._tensors.copy_state(name, table.slot(name), slot, position)
            pool.set_content(slot, content, final=True)
            pool.give_back([slot])
            self._report_stored(name, table, tokens, [position // self.block_size - 1])

    def _give_back(self, group: str, block_ids: list[int]) -> None:
        held = [block for block in block_ids if block != NO_BLOCK]
        freed = self.blocks[group].give_back(held)
        if freed:
            self._tensors.recycle(group, freed)

    def _report_stored(self, group: str, table: BlockTable, tokens: Sequence[int], ordinals: list[int]) -> None:
        if self.listener:
            for run in _consecutive_runs(ordinals):
                self.listener.stored(group, table, tokens, run)

    def _report_evicted(self, group: str, block_hash: bytes) -> None:
        if self.listener:
            self.listener.evicted(group, block_hash)


def _lacking_ordinals(group: Group, table: BlockTable, start: int, stop: int, hit: Hit) -> list[int]:
    """Where the table needs a new block, to compute tokens [start, stop) after `hit`."""
    block_ids = table.blocks.get(group.name, [])
    if group.is_state:
        return [] if block_ids else [0]
    first = group.first_ordinal(start, hit.length)
    if group.window is None:  # its list has no gaps to look for
        first = max(first, len(block_ids))
    needed = range(first, group.blocks_for(stop))
    return [ordinal for ordinal in needed if ordinal >= len(block_ids) or block_ids[ordinal] == NO_BLOCK]


def _consecutive_runs(ordinals: list[int]) -> list[range]:
    runs: list[range] = []
    for ordinal in ordinals:
        if runs and runs[-1].stop == ordinal:
            runs[-1] = range(runs[-1].start, ordinal + 1)
        else:
            runs.append(range(ordinal, ordinal + 1))
    return runs
