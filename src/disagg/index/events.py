"""vLLM's and SGLang's KV events, in every encoding that they have had, and the ZMQ frames around them."""

import contextlib
from collections.abc import Sequence
from typing import Annotated, Any, Generic, NamedTuple, TypeVar

import msgspec

from disagg.errors import DisaggError
from disagg.index.tokens import UINT64_MASK

END_OF_REPLAY = b"\xff" * 8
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


class Unreadable(NamedTuple):
    """Stands in a batch for an event that could not be decoded."""

    problem: str


Event = BlockStored | BlockRemoved | AllBlocksCleared
DECODING_ERRORS = (msgspec.MsgspecError, ValueError, RecursionError)
_KNOWN = ("BlockStored", "BlockRemoved", "AllBlocksCleared")
_Map = StoredMap | RemovedMap | AllBlocksCleared
_Array = _StoredArray | _RemovedArray | _ClearedArray
_MAP, _ARRAY, _MIXED = map(msgspec.msgpack.Decoder, (_Map, _Array, _Envelope[msgspec.Raw]))
_UNIFORM: list["msgspec.msgpack.Decoder[Any]"] = [
    msgspec.msgpack.Decoder(kind) for kind in (_Envelope[_Map], _Envelope[_Array])
]  # in one pass


class Batch(NamedTuple):
    ts: float
    events: list[Event | Unreadable]
    dp_rank: int | None


def decode_batch(payload: bytes) -> Batch:
    """Unknown keys, trailing items and kinds of event are ignored. It raises only if nothing in it can be read."""
    for decoder in _UNIFORM:
        with contextlib.suppress(*DECODING_ERRORS):
            return Batch(*msgspec.structs.astuple(decoder.decode(payload)))
    try:
        envelope = _MIXED.decode(payload)
    except DECODING_ERRORS as error:
        raise MalformedError(str(error)) from None
    events = [event for event in map(_decode_event, envelope.events) if event is not None]
    unreadable = [event for event in events if isinstance(event, Unreadable)]
    if unreadable and len(unreadable) == len(envelope.events):
        raise MalformedError(unreadable[0].problem)
    return Batch(envelope.ts, events, envelope.dp_rank)


def unsigned(hashes: Sequence[Hash]) -> list[int]:
    return [value & UINT64_MASK if isinstance(value, int) else int.from_bytes(value[-8:]) for value in hashes]


def read_frames(frames: Sequence[bytes], *, replayed: bool = False) -> tuple[int, bytes] | None:
    """The sequence number and the payload, or None at the end of a replay."""
    if len(frames) not in ((3, 4) if replayed else (3,)) or len(frames[-2]) != 8:
        raise MalformedError(f"a message has frames of {[len(frame) for frame in frames[:8]]} bytes")
    return None if replayed and frames[-2] == END_OF_REPLAY else (int.from_bytes(frames[-2]), frames[-1])


def _decode_event(raw: msgspec.Raw) -> Event | Unreadable | None:
    first = memoryview(raw)[0]
    is_array = first >> 4 == 9 or first in (0xDC, 0xDD)
    try:
        event: Event = (_ARRAY if is_array else _MAP).decode(raw)
    except DECODING_ERRORS as error:
        return None if _is_of_unknown_kind(raw) else Unreadable(str(error))
    return event


def _is_of_unknown_kind(raw: msgspec.Raw) -> bool:
    try:
        plain = msgspec.msgpack.decode(raw)
    except (*DECODING_ERRORS, TypeError):  # the last for a map whose key is a map
        return False
    match plain:
        case [str(kind), *_] | {"type": str(kind)}:
            return kind not in _KNOWN
    return False
