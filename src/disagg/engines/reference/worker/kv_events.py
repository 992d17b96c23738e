"""Turns what a worker's prefix cache gains and loses into KV events."""

import asyncio
import time
from collections.abc import Callable, Sequence

import msgspec

from disagg.contract.layout import Group, Layout
from disagg.engines.reference.cache.block_table import BlockTable
from disagg.index.events import BlockRemoved, BlockStored, Event, StoredMap

_ALWAYS = ("parent_block_hash", "lora_id", "lora_name")


class KvEventRecorder:
    """What happens within one turn of the event loop is published as one batch."""

    def __init__(self, layout: Layout, block_size: int, publish: Callable[[bytes], None]) -> None:
        self._size, self._publish, self._loop = block_size, publish, asyncio.get_running_loop()
        groups = sorted(layout.groups, key=lambda group: group.is_state or group.window is not None)  # main is 0
        self._groups = {group.name: (number, group) for number, group in enumerate(groups)}
        self._events: list[Event] = []
        for number, group in self._groups.values():  # so that a group counts before it has stored anything
            if group.is_state or group.window:
                self._add(self._event(number, group, [], None, []))

    def stored(self, group: str, table: BlockTable, tokens: Sequence[int], ordinals: range) -> None:
        parent = _short(table.hashes[ordinals.start - 1]) if ordinals.start else None
        hashes = [_short(table.hashes[ordinal]) for ordinal in ordinals]
        event = self._event(
            *self._groups[group], hashes, parent, tokens[ordinals.start * self._size : ordinals.stop * self._size]
        )
        event.cache_salt = table.salt or None
        self._add(event)

    def evicted(self, group: str, content: bytes) -> None:
        number = self._groups[group][0]
        if not (self._events and isinstance(last := self._events[-1], BlockRemoved) and last.group_idx == number):
            self._add(last := BlockRemoved([], "GPU", number))
        last.block_hashes.append(_short(content))

    def _event(
        self, number: int, group: Group, hashes: list[int], parent: int | None, tokens: Sequence[int]
    ) -> StoredMap:
        kinds = {"state": "mamba", "mla": "sliding_window_mla" if group.window else "mla_attention"}
        kind = kinds.get(group.kind, "sliding_window" if group.window else "full_attention")
        ids = msgspec.Raw(msgspec.msgpack.encode(list(tokens)))
        return StoredMap([*hashes], parent, ids, self._size, None, "GPU", None, None, number, kind, group.window)

    def _add(self, event: Event) -> None:
        if not self._events:
            self._loop.call_soon(self._flush)
        self._events.append(event)

    def _flush(self) -> None:
        events, self._events = self._events, []
        self._publish(msgspec.msgpack.encode([time.time(), list(map(_as_vllm_does, events)), 0]))


def _short(content: bytes) -> int:
    return int.from_bytes(content[-8:])


def _as_vllm_does(event: Event) -> object:
    """It leaves out the later fields when they are unset, but never the first few."""
    if not isinstance(event, BlockStored):
        return event
    given = {name: value for name, value in msgspec.structs.asdict(event).items() if value is not None}
    return {"type": "BlockStored", **given} | {name: getattr(event, name) for name in _ALWAYS}
