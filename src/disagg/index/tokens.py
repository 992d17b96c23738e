"""Token ids as little-endian uint32, and the content hashes that Dynamo's indexer gives their blocks."""

import array
import contextlib
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated

import msgspec
from xxhash import xxh3_64_intdigest

UINT64_MASK = 2**64 - 1
_DIGEST = re.compile("[0-9a-fA-F]{64}")
_Ids = list[Annotated[int, msgspec.Meta(ge=0, lt=2**32)]]

try:
    from disagg.index import _ids
except ImportError:  # with no compiler, long prompts are read several times slower
    _ids = None  # type: ignore[assignment]


def pack(tokens: Iterable[int]) -> bytes:
    return array.array("I", tokens).tobytes()


def from_json(raw: msgspec.Raw) -> bytes:
    packed = _ids.from_json(raw) if _ids else None
    return pack(msgspec.json.decode(raw, type=_Ids)) if packed is None else packed


def from_msgpack(raw: msgspec.Raw) -> tuple[bytes, bool]:
    """Also whether they were [token, next] pairs, as SGLang sends under EAGLE. Those give one token more."""
    if (packed := _ids.from_msgpack(raw) if _ids else None) is not None:
        return packed, False
    with contextlib.suppress(msgspec.ValidationError):
        return pack(msgspec.msgpack.decode(raw, type=_Ids)), False
    pairs = msgspec.msgpack.decode(raw, type=list[Annotated[_Ids, msgspec.Meta(min_length=2, max_length=2)]])
    return pack([*(pair[0] for pair in pairs), pairs[-1][1]]), True


def salt_hash(salt: str | None) -> int:
    """What a salt adds to the seed. The index keeps this, and never the salt."""
    return xxh3_64_intdigest(salt.encode(), 1) if salt else 0


def seed_of(lora: str | None = None, salt: str | None = None) -> int:
    lora_hash = xxh3_64_intdigest(lora.encode()) if lora else 0
    return (1337 + lora_hash + salt_hash(salt)) & UINT64_MASK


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
    step = 4 * block_size
    length = step + 4 if bigram else step
    starts = range(0, len(packed) - length + 1, step)
    for start, hashes in zip(starts, media, strict=False):
        suffix = array.array("Q", sorted(hashes)).tobytes()
        yield xxh3_64_intdigest(packed[start : start + length] + suffix, seed)
    for start in starts[len(media) :]:
        yield xxh3_64_intdigest(packed[start : start + length], seed)
