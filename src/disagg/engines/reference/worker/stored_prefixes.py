"""What a prefill worker loads from the prefix store before it computes, and what it saves there afterwards."""

import asyncio
import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from disagg.contract.reachable import HitRule
from disagg.engines.reference.cache.block_table import BlockTable
from disagg.engines.reference.worker import commands
from disagg.engines.reference.worker.cancellation import uninterrupted
from disagg.engines.reference.worker.engine import ReferenceEngine
from disagg.store.backend import MissError
from disagg.store.client import StoreClient
from disagg.store.keys import GroupKeys, group_keys_of
from disagg.store.lookup import look_up


@dataclass
class StoreProgress:
    """What the store has done for one request."""

    loaded: int = 0  # tokens
    saved: int = 0  # up to which token the store has its full-attention blocks
    miss: str | None = None  # why it could not be used

    @property
    def outcome(self) -> str:
        """The name that it is counted under."""
        if self.miss:
            return f"miss_{self.miss}"
        return "hit" if self.loaded else "no_hit"


class StoredPrefixes:
    """The leader's side: it decides which blocks every rank loads and saves."""

    def __init__(self, engine: ReferenceEngine, client: StoreClient) -> None:
        self._engine = engine
        self._cache = engine.cache
        self._client = client
        self._block_size = engine.cache.block_size
        self._retention = engine.config.store.retention
        self._rules = {group.name: HitRule.of(group, self._block_size) for group in engine.layout.groups}
        self._full_attention = [name for name, rule in self._rules.items() if rule.tail_blocks is None]
        self._lookup_groups = self._rules_and_keys()
        self._outcomes = Counter[str]()

    @property
    def counts(self) -> dict[str, int]:
        """Of values saved and dropped, only the first rank's."""
        gauges = {"is_up": int(self._client.is_up), "is_writable": int(self._client.is_writable)}
        return {**self._outcomes, **self._client.counts, **gauges}

    async def load(self, table: BlockTable, tokens: Sequence[int], cut: int) -> StoreProgress:
        """Take an admitted table as far as the store can. After a miss it may have been released."""
        try:
            progress = await self._load(table, tokens, cut)
        except MissError as miss:
            progress = StoreProgress(miss=str(miss))
        self._outcomes[progress.outcome] += 1
        return progress

    def chunk_end(self, start: int, stop: int) -> int:
        """State can be saved only at the end of a chunk, so one must end at each multiple of `store.retention`."""
        has_state = any(rule.is_state for rule in self._rules.values())
        if not has_state or not self._retention:
            return stop
        next_multiple = (start // self._retention + 1) * self._retention
        return min(stop, next_multiple)

    async def save(self, table: BlockTable, progress: StoreProgress, stop: int, cut: int) -> None:
        """The table's blocks hold `stop` tokens, and it has not yet let go of those behind the window."""
        whole_blocks = stop // self._block_size
        wanted: dict[str, Sequence[int]] = {}
        for name, rule in self._rules.items():
            ordinals = self._unsaved(rule, table, progress, stop)
            mask = rule.mask(ordinals, self._block_size, self._retention, cut + 1)
            wanted[name] = ordinals if mask is None else list(itertools.compress(ordinals, mask))
        if any(wanted.values()):
            touched = dict.fromkeys(self._full_attention, whole_blocks) if stop == cut else {}
            call = commands.SaveToStore(table.hashes[:whole_blocks], self._blocks(table, wanted), touched)
            await self._engine.call(call)
        progress.saved = max(progress.saved, whole_blocks * self._block_size)

    def _rules_and_keys(self) -> list[tuple[HitRule, list[GroupKeys]]]:
        """Each group's rule, with its distinct keys among the ranks."""
        layout = self._engine.layout
        by_rank = [group_keys_of(layout, self._block_size, rank) for rank in range(layout.ranks)]
        groups = []
        for index, rule in enumerate(self._rules.values()):
            distinct = dict.fromkeys(keys[index] for keys in by_rank)
            groups.append((rule, list(distinct)))
        return groups

    async def _load(self, table: BlockTable, tokens: Sequence[int], cut: int) -> StoreProgress:
        start = table.computed
        lookup = asyncio.to_thread(look_up, self._lookup_groups, table.hashes, cut, self._client.exists, start)
        length, common_prefix = await uninterrupted(lookup)
        if self._full_attention:
            table.checkpoint_positions += (common_prefix,)
        if not length or not self._cache.claim(table, length, length):
            return StoreProgress(saved=common_prefix)

        first = start // self._block_size
        wanted = {}
        for name, rule in self._rules.items():
            wanted[name] = [ordinal for ordinal in rule.used(length) if ordinal >= first]
        call = commands.LoadFromStore(table.hashes[: length // self._block_size], self._blocks(table, wanted))
        for miss in await self._engine.call(call):
            if miss:
                self._cache.release(table)
                raise MissError(miss)
        self._cache.advance(table, tokens, length)
        table.reused = length
        return StoreProgress(loaded=length - start, saved=common_prefix)

    def _unsaved(self, rule: HitRule, table: BlockTable, progress: StoreProgress, stop: int) -> range:
        """The ordinals of one group's whole blocks, or its checkpoint, that the table has and the store may lack."""
        end = stop // self._block_size
        if rule.is_state:
            has_reached_edge = stop > table.computed and stop % self._block_size == 0
            first = end - 1 if has_reached_edge else end
        elif rule.tail_blocks is None:
            first = progress.saved // self._block_size
        else:
            first = table.computed // self._block_size
            is_local_hit = table.computed == table.reused and not progress.loaded
            if is_local_hit:  # the window of a hit in the worker's own cache may never have been saved
                first = rule.used(table.computed).start
        return range(first, end)

    def _blocks(self, table: BlockTable, ordinals: Mapping[str, Iterable[int]]) -> dict[str, dict[int, int]]:
        """The table's blocks at these ordinals. A checkpoint, whatever its ordinal, is in the slot."""
        blocks = {}
        for name, wanted in ordinals.items():
            if self._rules[name].is_state:
                blocks[name] = {ordinal: table.slot(name) for ordinal in wanted}
            else:
                blocks[name] = {ordinal: table.blocks[name][ordinal] for ordinal in wanted}
        return blocks
