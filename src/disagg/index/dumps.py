"""Changes as the JSON of `/dump` and `/kv_recover`.

Dynamo's format has only main blocks whose tokens and ancestors are known. Other changes go in `group_events` beside its
`events`. Its readers ignore that, as they do the fields that are added to an event.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, NamedTuple

import msgspec

from disagg.contract.reachable import HitRule
from disagg.index.changes import DEVICE, EXTERNAL, MAX_GROUPS, TIERS, Change, Cleared, Removed, Stored
from disagg.index.events import DECODING_ERRORS, MalformedError, unsigned
from disagg.index.main_group import KEY_MASK
from disagg.index.tokens import UINT64_MASK

Json = dict[str, Any]


class _DumpedBlock(msgspec.Struct, gc=False):
    block_hash: int
    tokens_hash: int | None = None


class _StoredData(msgspec.Struct):
    blocks: list[_DumpedBlock]
    parent_hash: int | None = None


class _RemovedData(msgspec.Struct):
    block_hashes: list[int]


class _EventData(msgspec.Struct):
    stored: _StoredData | None = None
    removed: _RemovedData | None = None
    cleared: Any = msgspec.UNSET


class _CacheEvent(msgspec.Struct):
    data: _EventData | str


class _RouterEvent(msgspec.Struct):
    event: _CacheEvent
    storage_tier: str = TIERS[DEVICE]
    group: Annotated[int, msgspec.Meta(ge=0, lt=MAX_GROUPS)] | None = None
    hit_rule: HitRule | None = msgspec.field(default=None, name="reach")
    bigram: bool = False
    salt_hash: int = 0
    copies: Annotated[int, msgspec.Meta(ge=0)] = 1
    parent_key: Annotated[int, msgspec.Meta(ge=0, le=KEY_MASK)] | None = None
    before: int | None = None  # in `group_events`, the index of the one in `events` that it precedes; else it is last


class _EventList(msgspec.Struct):
    events: list[msgspec.Raw]
    last_event_id: int
    group_events: list[msgspec.Raw] = []


class _RecoveryReply(msgspec.Struct):
    Events: _EventList | None = None
    TreeDump: _EventList | None = None
    TooNew: Any = None


_EVENT = msgspec.json.Decoder(_RouterEvent)


class Recovered(NamedTuple):
    changes: list[Change]
    last: int  # the sequence number that they lead up to
    is_whole: bool  # they are all that the rank holds
    problems: list[str]  # one for each event that is left out


class RankChanges(NamedTuple):
    worker: int
    rank: int
    changes: list[Stored]


def decode_recovery(body: bytes) -> Recovered:
    try:
        reply = msgspec.json.decode(body, type=_RecoveryReply)
    except DECODING_ERRORS as error:
        raise MalformedError(f"its answer is malformed: {error}") from None
    answer = reply.TreeDump or reply.Events
    if answer is None:
        if reply.TooNew is not None:
            return Recovered([], last=-1, is_whole=False, problems=[])
        raise MalformedError(f"it answered {body[:200].decode(errors='replace')}")
    changes, problems = _decode_in_order(answer)
    return Recovered(changes, answer.last_event_id, is_whole=reply.TreeDump is not None, problems=problems)


def encode_history(batches: Iterable[tuple[int, list[Change]]]) -> Json:
    """One rank's batches, each with its sequence number. The order of their changes is kept."""
    events: list[Json] = []
    group_events: list[Json] = []
    for sequence, changes in batches:
        for change in changes:
            event = _encode(change, worker=0, rank=0, event_id=sequence)
            if _fits_dynamo(change):
                events.append(event)
            else:
                group_events.append(event | {"before": len(events)})
    if group_events:
        return {"events": events, "group_events": group_events}
    return {"events": events}


def encode_dump(steps: Iterable[RankChanges], **fields: int) -> Iterator[bytes]:
    """An object with these fields and the events, in parts that are each quick to make. A part may be empty."""
    yield msgspec.json.encode(fields | {"events": []}).removesuffix(b"]}")
    event_ids = itertools.count()
    separator = b""
    group_parts: list[bytes] = []
    for worker, rank, changes in steps:
        events: list[Json] = []
        group_events: list[Json] = []
        for change in changes:
            event = _encode(change, worker, rank, next(event_ids))
            if _fits_dynamo(change):
                events.append(event)
            else:
                group_events.append(event)
        if group_events:
            group_parts.append(_items(group_events))
        if events:
            yield separator + _items(events)
            separator = b","
        else:
            yield b""
    separator = b'],"group_events":['
    for part in group_parts:
        yield separator + part
        separator = b","
    yield b"]}"


def _decode_in_order(answer: _EventList) -> tuple[list[Change], list[str]]:
    """The changes of both lists, and a problem for each event that is left out."""
    placed: list[tuple[int, Change]] = []  # each with its place among `events`
    problems = []

    def add(raw: msgspec.Raw, place: int, *, is_group_event: bool) -> None:
        try:
            event = _EVENT.decode(raw)
            change = _decode(event, needs_tokens=not is_group_event)
        except (*DECODING_ERRORS, MalformedError) as error:
            problems.append(str(error))
            return
        if is_group_event and event.before is not None:
            place = event.before
        if change is not None:
            placed.append((place, change))

    for raw in answer.group_events:  # first, so that the sort leaves each ahead of the event that it names
        add(raw, len(answer.events), is_group_event=True)
    for place, raw in enumerate(answer.events):
        add(raw, place, is_group_event=False)
    placed.sort(key=lambda pair: pair[0])
    return [change for _, change in placed], problems


def _items(events: list[Json]) -> bytes:
    """As JSON, without the list's brackets."""
    return msgspec.json.encode(events)[1:-1]


def _fits_dynamo(change: Change) -> bool:
    if isinstance(change, Stored):
        return change.group is None and bool(change.contents) and change.parent_key is None
    return isinstance(change, Cleared) or change.group is None


def _encode(change: Change, worker: int, rank: int, event_id: int) -> Json:
    event = {
        "worker_id": worker,
        "storage_tier": TIERS[DEVICE if isinstance(change, Cleared) else change.tier],
        "residency_domain": "worker",
        "event": {"event_id": event_id, "data": _data(change), "dp_rank": rank},
    }
    if not isinstance(change, Cleared) and change.group is not None:
        event["group"] = change.group
    if not isinstance(change, Stored):
        return event
    if change.hit_rule:
        event["reach"] = change.hit_rule
    if change.bigram:
        event["bigram"] = True
    if change.salt:
        event["salt_hash"] = change.salt
    if change.copies != 1:
        event["copies"] = change.copies
    if change.parent_key is not None:
        event["parent_key"] = change.parent_key
    return event


def _data(change: Change) -> Json | str:
    if isinstance(change, Stored):
        pairs = itertools.zip_longest(change.hashes, change.contents)
        blocks = [{"block_hash": block, "tokens_hash": content, "mm_extra_info": None} for block, content in pairs]
        return {"stored": {"parent_hash": change.parent, "start_position": None, "blocks": blocks}}
    if isinstance(change, Removed):
        return {"removed": {"block_hashes": change.hashes}}
    return "cleared"


def _decode(event: _RouterEvent, *, needs_tokens: bool) -> Change | None:
    data = event.event.data
    if isinstance(data, str):
        return Cleared() if data.lower() == "cleared" else None
    if data.cleared is not msgspec.UNSET:
        return Cleared()
    tier = TIERS.index(event.storage_tier) if event.storage_tier in TIERS else EXTERNAL
    if data.removed:
        return Removed(unsigned(data.removed.block_hashes), tier, event.group)
    if data.stored is None:
        return None
    hashes = unsigned([block.block_hash for block in data.stored.blocks])
    contents = [block.tokens_hash & UINT64_MASK for block in data.stored.blocks if block.tokens_hash is not None]
    if len(contents) < len(hashes) and (contents or needs_tokens):
        raise MalformedError("a stored block lacks its tokens_hash")
    hit_rule = event.hit_rule
    if event.group is not None and not (hit_rule and hit_rule.block_size > 0 and (hit_rule.window or 2) >= 2):
        raise MalformedError("a stored event lacks its group's geometry")
    if event.group is None and not event.copies:
        raise MalformedError("a stored event has no copies")
    parent = None if data.stored.parent_hash is None else data.stored.parent_hash & UINT64_MASK
    return Stored(
        hashes,
        parent,
        contents,
        tier,
        event.group,
        hit_rule,
        bigram=event.bigram,
        salt=event.salt_hash & UINT64_MASK,
        copies=event.copies,
        parent_key=event.parent_key,
    )
