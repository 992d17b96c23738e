"""Changes as the JSON of `/dump` and `/kv_recover`.

Dynamo's format has only the main group. The others' changes go in `group_events` beside it, which its readers ignore.
"""

import itertools
from collections.abc import Iterable
from typing import Annotated, Any, NamedTuple

import msgspec

from disagg.contract.reachable import Reach
from disagg.index.changes import MAX_GROUPS, TIERS, Change, Cleared, Removed, Stored
from disagg.index.events import MalformedError, unsigned
from disagg.index.tokens import WORD

Json = dict[str, Any]


class _Block(msgspec.Struct, gc=False):
    block_hash: int
    tokens_hash: int | None = None


class _Stored(msgspec.Struct):
    blocks: list[_Block]
    parent_hash: int | None = None


class _Removed(msgspec.Struct):
    block_hashes: list[int]


class _Data(msgspec.Struct):
    stored: _Stored | None = None
    removed: _Removed | None = None
    cleared: Any = msgspec.UNSET


class _Inner(msgspec.Struct):
    data: _Data | str


class _Event(msgspec.Struct):
    event: _Inner
    storage_tier: str = TIERS[0]
    group: Annotated[int, msgspec.Meta(ge=0, lt=MAX_GROUPS)] | None = None
    reach: Reach | None = None


class _Answer(msgspec.Struct):
    events: list[_Event]
    last_event_id: int
    group_events: list[_Event] = []


class _Reply(msgspec.Struct):
    Events: _Answer | None = None
    TreeDump: _Answer | None = None
    TooNew: Any = None


class Recovered(NamedTuple):
    changes: list[Change]
    last: int  # the sequence number that they lead up to
    is_whole: bool  # they are all that the rank holds


def decode_recovery(body: bytes) -> Recovered:
    try:
        reply = msgspec.json.decode(body, type=_Reply)
    except (msgspec.MsgspecError, ValueError, RecursionError) as error:
        raise MalformedError(f"its answer is malformed: {error}") from None
    if (answer := reply.TreeDump or reply.Events) is None:
        if reply.TooNew is not None:
            return Recovered([], -1, False)
        raise MalformedError(f"it answered {body[:200].decode(errors='replace')}")
    changes = [change for change in map(_decode, (*answer.events, *answer.group_events)) if change is not None]
    return Recovered(changes, answer.last_event_id, reply.TreeDump is not None)


def encode(changes: Iterable[tuple[int, int, int, Change]]) -> Json:
    """Each change comes with its worker, its rank and its event id."""
    lists: dict[str, list[Json]] = {"events": []}
    for worker, rank, number, change in changes:
        tier, group = (0, None) if isinstance(change, Cleared) else (change.tier, change.group)
        event = {"worker_id": worker, "storage_tier": TIERS[tier], "residency_domain": "worker"}
        event["event"] = {"event_id": number, "data": _data(change), "dp_rank": rank}
        if isinstance(change, Cleared):
            lists.pop("group_events", None)  # they are applied after the main group's
        if group is not None:
            event |= {"group": group, "reach": change.reach if isinstance(change, Stored) else None}
        lists.setdefault("events" if group is None else "group_events", []).append(event)
    return lists


def _data(change: Change) -> Json | str:
    if isinstance(change, Stored):
        pairs = itertools.zip_longest(change.hashes, change.contents)
        blocks = [{"block_hash": block, "tokens_hash": content, "mm_extra_info": None} for block, content in pairs]
        return {"stored": {"parent_hash": change.parent, "start_position": None, "blocks": blocks}}
    return {"removed": {"block_hashes": change.hashes}} if isinstance(change, Removed) else "cleared"


def _decode(event: _Event) -> Change | None:
    data, tier = event.event.data, TIERS.index(event.storage_tier) if event.storage_tier in TIERS else 0
    if isinstance(data, str) or data.cleared is not msgspec.UNSET:
        return Cleared() if not isinstance(data, str) or data.lower() == "cleared" else None
    if data.removed:
        return Removed(unsigned(data.removed.block_hashes), tier, event.group)
    if not (stored := data.stored):
        return None
    contents = [block.tokens_hash & WORD for block in stored.blocks if block.tokens_hash is not None]
    is_whole, reach = len(contents) == len(stored.blocks), event.reach
    if not (is_whole if event.group is None else reach and reach.block_size > 0 and (reach.window or 2) >= 2):
        raise MalformedError("a stored event lacks its tokens_hash, or its group's geometry")
    hashes, parent = unsigned([block.block_hash for block in stored.blocks]), stored.parent_hash
    return Stored(hashes, parent and parent & WORD, contents * is_whole, tier, event.group, reach)
