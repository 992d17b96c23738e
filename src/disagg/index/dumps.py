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
    storage_tier: str = TIERS[DEVICE]
    group: Annotated[int, msgspec.Meta(ge=0, lt=MAX_GROUPS)] | None = None
    hit_rule: HitRule | None = msgspec.field(default=None, name="reach")
    bigram: bool = False
    salt_hash: int = 0
    copies: Annotated[int, msgspec.Meta(ge=0)] = 1
    parent_key: Annotated[int, msgspec.Meta(ge=0, le=KEY_MASK)] | None = None
    before: int | None = None  # in `group_events`, the index of the one in `events` that it precedes; else it is last


class _Answer(msgspec.Struct):
    events: list[msgspec.Raw]
    last_event_id: int
    group_events: list[msgspec.Raw] = []


class _Reply(msgspec.Struct):
    Events: _Answer | None = None
    TreeDump: _Answer | None = None
    TooNew: Any = None


_EVENT = msgspec.json.Decoder(_Event)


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
        reply = msgspec.json.decode(body, type=_Reply)
    except DECODING_ERRORS as error:
        raise MalformedError(f"its answer is malformed: {error}") from None
    answer = reply.TreeDump or reply.Events
    if answer is None:
        if reply.TooNew is not None:
            return Recovered([], -1, False, [])
        raise MalformedError(f"it answered {body[:200].decode(errors='replace')}")
    placed: list[tuple[int, Change]] = []
    problems = []
    # `group_events` are read first, so that the sort leaves each ahead of the event that it names.
    for index, raw in enumerate([*answer.group_events, *answer.events], -len(answer.group_events)):
        try:
            event = _EVENT.decode(raw)
            change = _decode(event, needs_tokens=index >= 0)
        except (*DECODING_ERRORS, MalformedError) as error:
            problems.append(str(error))
            continue
        place = index
        if index < 0:
            place = len(answer.events) if event.before is None else event.before
        if change is not None:
            placed.append((place, change))
    placed.sort(key=lambda pair: pair[0])
    return Recovered([change for _, change in placed], answer.last_event_id, reply.TreeDump is not None, problems)


def encode_history(changes: Iterable[tuple[int, Change]]) -> Json:
    """One rank's changes, whose order matters. Each comes with its batch's sequence number."""
    lists: dict[str, list[Json]] = {"events": []}
    for number, change in changes:
        event = _encode(0, 0, number, change)
        if _fits_dynamo(change):
            lists["events"].append(event)
        else:
            lists.setdefault("group_events", []).append(event | {"before": len(lists["events"])})
    return lists


def encode_dump(pieces: Iterable[RankChanges], **fields: int) -> Iterator[bytes]:
    """An object with these fields and the events, in parts that are each quick to make. A part may be empty."""
    yield b"{" + b"".join(b'"%b":%d,' % (name.encode(), value) for name, value in fields.items()) + b'"events":['
    numbers = itertools.count()
    separator = b""
    later: list[bytes] = []
    for worker, rank, changes in pieces:
        events: list[Json] = []
        group_events: list[Json] = []
        for change in changes:
            (events if _fits_dynamo(change) else group_events).append(_encode(worker, rank, next(numbers), change))
        if group_events:
            later.append(_items(group_events))
        if events:
            yield separator + _items(events)
            separator = b","
        else:
            yield b""
    separator = b'],"group_events":['
    for part in later:
        yield separator + part
        separator = b","
    yield b"]}"


def _items(events: list[Json]) -> bytes:
    return msgspec.json.encode(events)[1:-1]


def _fits_dynamo(change: Change) -> bool:
    if isinstance(change, Stored):
        return change.group is None and bool(change.contents) and change.parent_key is None
    return isinstance(change, Cleared) or change.group is None


def _encode(worker: int, rank: int, number: int, change: Change) -> Json:
    event = {
        "worker_id": worker,
        "storage_tier": TIERS[DEVICE if isinstance(change, Cleared) else change.tier],
        "residency_domain": "worker",
        "event": {"event_id": number, "data": _data(change), "dp_rank": rank},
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
    return {"removed": {"block_hashes": change.hashes}} if isinstance(change, Removed) else "cleared"


def _decode(event: _Event, *, needs_tokens: bool) -> Change | None:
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
