"""vLLM's and SGLang's KV events, in every encoding that they have had, and the ZMQ frames around them."""

from collections.abc import Sequence
from typing import Annotated, Any, Generic, NamedTuple, TypeVar

import msgspec
from msgspec.msgpack import Decoder

from disagg.errors import DisaggError
from disagg.index.tokens import UINT64_MASK

SEQUENCE_BYTES = 8
END_OF_REPLAY = b"\xff" * SEQUENCE_BYTES
Hash = int | bytes
T = TypeVar("T")
Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


class MalformedError(DisaggError):
    """What a publisher sent cannot be read."""


class BlockStored(msgspec.Struct, tag=True, omit_defaults=True):
    """The fields are in the order of the arrays that older releases send. Maps have more."""

    block_hashes: list[Hash]
    parent_block_hash: Hash | None
    token_ids: msgspec.Raw
    block_size: Count
    lora_id: int | None = None
    medium: str | None = None
    lora_name: str | None = None
    extra_keys: list[list[Any] | None] | None = None
    group_idx: Count | None = None
    kv_cache_spec_kind: str | None = None
    kv_cache_spec_sliding_window: Count | None = None


class StoredMap(BlockStored, tag="BlockStored"):
    locality: Any = None
    ownership: Any = None
    session_id: Any = None
    lookahead_token_ids: Any = None
    cache_salt: Any = None
    request_cache_salt: Any = None


class BlockRemoved(msgspec.Struct, tag=True, omit_defaults=True):
    block_hashes: list[Hash]
    medium: str | None = None
    group_idx: Count | None = None


class RemovedMap(BlockRemoved, tag="BlockRemoved"):
    locality: Any = None
    ownership: Any = None


class AllBlocksCleared(msgspec.Struct, tag=True):
    pass


class _StoredArray(BlockStored, array_like=True, tag="BlockStored"):
    pass


class _RemovedArray(BlockRemoved, array_like=True, tag="BlockRemoved"):
    pass


class _ClearedArray(AllBlocksCleared, array_like=True, tag="AllBlocksCleared"):
    pass


class _Envelope(msgspec.Struct, Generic[T], array_like=True):
    ts: float
    events: list[T]
    dp_rank: Count | None = None


class _MapHeader(msgspec.Struct):
    type: str


class _ArrayHeader(msgspec.Struct, array_like=True):
    type: str


class Unreadable(NamedTuple):
    """Stands in a batch for an event that could not be decoded."""

    problem: str


class _Encoding(NamedTuple):
    """The decoders for one way of sending events."""

    batch: "Decoder[_Envelope[Any]]"  # of a batch whose events are all sound, and all in this encoding
    header: "Decoder[Any]"  # of one event's type alone
    event: "Decoder[Any]"


Event = BlockStored | BlockRemoved | AllBlocksCleared
DECODING_ERRORS = (msgspec.MsgspecError, ValueError, RecursionError)
_KNOWN_TYPES = ("BlockStored", "BlockRemoved", "AllBlocksCleared")
_MapEvent = StoredMap | RemovedMap | AllBlocksCleared
_ArrayEvent = _StoredArray | _RemovedArray | _ClearedArray
_ENCODINGS = (
    _Encoding(Decoder(_Envelope[_MapEvent]), Decoder(_MapHeader), Decoder(_MapEvent)),
    _Encoding(Decoder(_Envelope[_ArrayEvent]), Decoder(_ArrayHeader), Decoder(_ArrayEvent)),
)
_RAW_BATCH = Decoder(_Envelope[msgspec.Raw])


class Batch(NamedTuple):
    ts: float
    events: list[Event | Unreadable]
    dp_rank: int | None


def decode_batch(payload: bytes) -> Batch:
    """Unknown keys, trailing items and types of event are ignored. It raises only if nothing in it can be read."""
    for encoding in _ENCODINGS:
        try:
            envelope = encoding.batch.decode(payload)
        except DECODING_ERRORS:
            continue
        return Batch(envelope.ts, envelope.events, envelope.dp_rank)
    return _decode_event_by_event(payload)


def unsigned(hashes: Sequence[Hash]) -> list[int]:
    """As 64-bit integers. A digest is cut to its last 8 bytes, as vLLM cuts it when it sends integers."""
    return [value & UINT64_MASK if isinstance(value, int) else int.from_bytes(value[-8:]) for value in hashes]


def read_frames(frames: Sequence[bytes], *, replayed: bool = False) -> tuple[int, bytes] | None:
    """The sequence number and the payload, or None at the end of a replay."""
    counts = (3, 4) if replayed else (3,)  # only newer releases replay the topic
    if len(frames) not in counts or len(frames[-2]) != SEQUENCE_BYTES:
        raise MalformedError(f"a message has frames of {[len(frame) for frame in frames[:8]]} bytes")
    sequence, payload = frames[-2:]
    if replayed and sequence == END_OF_REPLAY:
        return None
    return int.from_bytes(sequence), payload


def _decode_event_by_event(payload: bytes) -> Batch:
    """So that an event that cannot be understood does not cost its neighbours."""
    try:
        envelope = _RAW_BATCH.decode(payload)
    except DECODING_ERRORS as error:
        raise MalformedError(str(error)) from None
    events = [event for event in map(_decode_event, envelope.events) if event is not None]
    unreadable = [event for event in events if isinstance(event, Unreadable)]
    if unreadable and len(unreadable) == len(envelope.events):
        raise MalformedError(unreadable[0].problem)
    return Batch(envelope.ts, events, envelope.dp_rank)


def _decode_event(raw: msgspec.Raw) -> Event | Unreadable | None:
    """None if it is of a type that is not known."""
    for encoding in _ENCODINGS:
        try:
            header = encoding.header.decode(raw)
        except DECODING_ERRORS:
            continue
        if header.type not in _KNOWN_TYPES:
            return None
        try:
            event: Event = encoding.event.decode(raw)
        except DECODING_ERRORS as error:
            return Unreadable(str(error))
        return event
    return Unreadable("it is neither a map with a `type` nor an array that begins with one")
