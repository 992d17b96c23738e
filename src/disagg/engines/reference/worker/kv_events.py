"""Turns what a worker's prefix cache gains and loses into KV events, in vLLM's format."""

import asyncio
import time
from collections.abc import Callable, Sequence

import msgspec

from disagg.contract.layout import Group, Layout
from disagg.engines.reference.cache.block_table import BlockTable
from disagg.index.events import BlockRemoved, BlockStored, Event, StoredMap

_MEDIUM = "GPU"  # vLLM's word for an engine's own cache, wherever that is
_DP_RANK = 0
_SENT_EVEN_IF_UNSET = ("parent_block_hash", "lora_id", "lora_name")


class KvEventRecorder:
    """What happens within one turn of the event loop is published as one batch."""

    def __init__(self, layout: Layout, block_size: int, publish: Callable[[bytes], None]) -> None:
        self._block_size = block_size
        self._publish = publish
        self._loop = asyncio.get_running_loop()
        self._events: list[Event] = []

        full_attention = [group for group in layout.groups if not group.is_state and group.window is None]
        others = [group for group in layout.groups if group.is_state or group.window is not None]
        self._groups = {group.name: group for group in [*full_attention, *others]}  # readers take 0 as the main group
        self._group_indices = {name: index for index, name in enumerate(self._groups)}
        for group in others:  # so that a group counts before it has stored anything
            self._add(self._stored_event(group.name, hashes=[], parent=None, tokens=[], salt=""))

    def stored(self, group: str, table: BlockTable, tokens: Sequence[int], ordinals: range) -> None:
        parent = _short_hash(table.hashes[ordinals.start - 1]) if ordinals.start else None
        hashes = [_short_hash(table.hashes[ordinal]) for ordinal in ordinals]
        stored_tokens = tokens[ordinals.start * self._block_size : ordinals.stop * self._block_size]
        self._add(self._stored_event(group, hashes, parent, stored_tokens, table.salt))

    def evicted(self, group: str, block_hash: bytes) -> None:
        """A run of evictions from one group is one event."""
        index = self._group_indices[group]
        last = self._events[-1] if self._events else None
        if isinstance(last, BlockRemoved) and last.group_idx == index:
            last.block_hashes.append(_short_hash(block_hash))
        else:
            self._add(BlockRemoved([_short_hash(block_hash)], medium=_MEDIUM, group_idx=index))

    def _stored_event(
        self, name: str, hashes: Sequence[int], parent: int | None, tokens: Sequence[int], salt: str
    ) -> StoredMap:
        group = self._groups[name]
        return StoredMap(
            block_hashes=list(hashes),
            parent_block_hash=parent,
            token_ids=msgspec.Raw(msgspec.msgpack.encode(list(tokens))),
            block_size=self._block_size,
            medium=_MEDIUM,
            group_idx=self._group_indices[name],
            kv_cache_spec_kind=_spec_kind(group),
            kv_cache_spec_sliding_window=group.window,
            cache_salt=salt or None,
        )

    def _add(self, event: Event) -> None:
        if not self._events:
            self._loop.call_soon(self._flush)
        self._events.append(event)

    def _flush(self) -> None:
        events = [_with_vllm_fields(event) for event in self._events]
        self._events = []
        self._publish(msgspec.msgpack.encode([time.time(), events, _DP_RANK]))


def _short_hash(block_hash: bytes) -> int:
    return int.from_bytes(block_hash[-8:])


def _spec_kind(group: Group) -> str:
    if group.is_state:
        return "mamba"
    if group.kind == "mla":
        return "sliding_window_mla" if group.window else "mla_attention"
    return "sliding_window" if group.window else "full_attention"


def _with_vllm_fields(event: Event) -> object:
    """vLLM leaves out a stored event's later fields when they are unset, but never the first few."""
    if not isinstance(event, BlockStored):
        return event
    fields: dict[str, object] = {"type": "BlockStored"}
    for name, value in msgspec.structs.asdict(event).items():
        if value is not None or name in _SENT_EVEN_IF_UNSET:
            fields[name] = value
    return fields
