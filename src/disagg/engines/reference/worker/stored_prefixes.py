"""What a prefill worker takes from the shared store before it computes, and what it gives back afterwards."""

import asyncio
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from disagg.contract.reachable import HitRule
from disagg.engines.reference.cache.block_table import BlockTable
from disagg.engines.reference.worker import commands
from disagg.engines.reference.worker.engine import ReferenceEngine, uninterrupted
from disagg.store.backend import MissError
from disagg.store.client import StoreClient
from disagg.store.keys import group_keys_of
from disagg.store.lookup import look_up


@dataclass
class StoreProgress:
    """One request's dealings with the store."""

    loaded: int = 0  # tokens, as is the next
    saved: int = 0  # how far the store has its full-attention blocks
    miss: str | None = None  # why it could not be used


class StoredPrefixes:
    def __init__(self, engine: ReferenceEngine, client: StoreClient) -> None:
        self._engine, self._cache, self._client = engine, engine.cache, client
        self._size, self._retention, layout = engine.cache.block_size, engine.config.store.retention, engine.layout
        self._reaches = {group.name: HitRule.of(group, self._size) for group in layout.groups}
        by_group = zip(*(group_keys_of(layout, self._size, rank) for rank in range(layout.ranks)), strict=True)
        self._groups = [
            (reach, list(dict.fromkeys(names))) for reach, names in zip(self._reaches.values(), by_group, strict=True)
        ]
        self._counts = Counter[str]()

    @property
    def counts(self) -> dict[str, int]:
        """Of values saved and dropped, only the first rank's."""
        state = {"is_up": int(self._client.is_up), "is_writable": int(self._client.is_writable)}
        return {**self._counts, **self._client.counts, **state}

    async def load(self, table: BlockTable, tokens: Sequence[int], cut: int) -> StoreProgress:
        """Take an admitted table as far as the store can. After a miss it may have been released."""
        start, visit = table.computed, StoreProgress()
        try:
            asking = asyncio.to_thread(look_up, self._groups, table.hashes, cut, self._client.exists, start)
            length, visit.saved = await uninterrupted(asking)
            table.checkpoint_positions += (visit.saved,) * any(
                reach.tail_blocks is None for reach in self._reaches.values()
            )
            if length and self._cache.claim(table, length, length):
                first = start // self._size
                wanted = {name: [i for i in reach.used(length) if i >= first] for name, reach in self._reaches.items()}
                call = commands.LoadFromStore(table.hashes[: length // self._size], self._blocks(table, wanted))
                if misses := list(filter(None, await self._engine.call(call))):
                    self._cache.release(table)
                    raise MissError(misses[0])
                self._cache.advance(table, tokens, length)
                table.reused, visit.loaded = length, length - start
        except MissError as miss:
            visit = StoreProgress(miss=str(miss))
        self._counts[f"miss_{visit.miss}" if visit.miss else "hit" if visit.loaded else "no_hit"] += 1
        return visit

    def chunk_end(self, start: int, stop: int) -> int:
        """State can be saved only at the end of a chunk."""
        has_state = any(reach.is_state for reach in self._reaches.values())
        return min(stop, (start // every + 1) * every) if has_state and (every := self._retention) else stop

    async def save(self, table: BlockTable, visit: StoreProgress, stop: int, cut: int) -> None:
        """The table's blocks hold `stop` tokens, and it has not yet let go of those behind the window."""
        size, end, wanted = self._size, stop // self._size, dict[str, Sequence[int]]()
        for name, reach in self._reaches.items():
            if reach.is_state:
                ordinals = range(end - (stop > table.computed and not stop % size), end)
            elif reach.tail_blocks is None:
                ordinals = range(visit.saved // size, end)
            else:  # the window of a hit in the worker's own cache may never have been saved
                is_own_hit = table.computed == table.reused and not visit.loaded
                ordinals = range(
                    min([table.computed // size, *(reach.used(table.computed) if is_own_hit else ())]), end
                )
            mask = reach.mask(ordinals, size, self._retention, cut + 1)
            wanted[name] = (
                ordinals if mask is None else [i for i, is_kept in zip(ordinals, mask, strict=True) if is_kept]
            )
        if any(wanted.values()):
            touched = {name: end for name, reach in self._reaches.items() if reach.tail_blocks is None and stop == cut}
            await self._engine.call(commands.SaveToStore(table.hashes[:end], self._blocks(table, wanted), touched))
        visit.saved = max(visit.saved, end * size)

    def _blocks(self, table: BlockTable, ordinals: Mapping[str, Iterable[int]]) -> dict[str, dict[int, int]]:
        return {
            name: {i: table.blocks[name][0 if self._reaches[name].is_state else i] for i in wanted}
            for name, wanted in ordinals.items()
        }
