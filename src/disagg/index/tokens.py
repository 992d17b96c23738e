"""Token ids as little-endian uint32, and the content hashes that Dynamo's indexer gives their blocks."""

import array
import contextlib
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated

import msgspec
from xxhash import xxh3_64_intdigest

UINT64_MASK = 2**64 - 1
TOKEN_BYTES = 4
_DYNAMO_SEED = 1337
_DIGEST = re.compile("[0-9a-fA-F]{64}")
_TokenIds = list[Annotated[int, msgspec.Meta(ge=0, lt=2**32)]]
_Bigram = Annotated[_TokenIds, msgspec.Meta(min_length=2, max_length=2)]

try:
    from disagg.index import _ids
except ImportError:  # it was not compiled. ids.c says what that costs
    _ids = None  # type: ignore[assignment]


def pack(tokens: Iterable[int]) -> bytes:
    return array.array("I", tokens).tobytes()


def from_json(raw: msgspec.Raw) -> bytes:
    packed = _ids.from_json(raw) if _ids else None
    if packed is not None:
        return packed
    return pack(msgspec.json.decode(raw, type=_TokenIds))  # which also says what is wrong with a bad list


def from_msgpack(raw: msgspec.Raw) -> tuple[bytes, bool]:
    """Also whether they were [token, next] pairs, as SGLang sends under EAGLE. Those give one token more."""
    packed = _ids.from_msgpack(raw) if _ids else None
    if packed is not None:
        return packed, False
    with contextlib.suppress(msgspec.ValidationError):
        return pack(msgspec.msgpack.decode(raw, type=_TokenIds)), False
    pairs = msgspec.msgpack.decode(raw, type=list[_Bigram])
    tokens = [pair[0] for pair in pairs]
    tokens.append(pairs[-1][1])
    return pack(tokens), True


def salt_hash(salt: str | None) -> int:
    """What a salt adds to the seed. The index keeps this, and never the salt."""
    return xxh3_64_intdigest(salt.encode(), 1) if salt else 0


def seed_of(lora: str | None = None, salt: str | None = None) -> int:
    lora_hash = xxh3_64_intdigest(lora.encode()) if lora else 0
    return (_DYNAMO_SEED + lora_hash + salt_hash(salt)) & UINT64_MASK


def media_hash(identifier: object) -> int:
    """Of an image, or of whatever else sets a block apart from others with its tokens."""
    if not isinstance(identifier, str):
        return xxh3_64_intdigest(msgspec.msgpack.encode(identifier))
    if _DIGEST.fullmatch(identifier):
        return int(identifier[:16], 16)
    return xxh3_64_intdigest(identifier.encode())


def content_hashes(
    packed: bytes, block_size: int, seed: int, *, bigram: bool = False, media: Sequence[Sequence[int]] = ()
) -> Iterator[int]:
    """Of each whole block, unchained. `media` has the media hashes of each block, or of the first few."""
    step = TOKEN_BYTES * block_size
    length = step + TOKEN_BYTES if bigram else step
    starts = range(0, len(packed) - length + 1, step)
    for start, hashes in zip(starts, media, strict=False):
        suffix = array.array("Q", sorted(hashes)).tobytes()
        yield xxh3_64_intdigest(packed[start : start + length] + suffix, seed)
    for start in starts[len(media) :]:
        yield xxh3_64_intdigest(packed[start : start + length], seed)
