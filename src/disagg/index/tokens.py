"""Token ids as little-endian uint32, and the content hashes that Dynamo's indexer gives their blocks."""

import array
import contextlib
from collections.abc import Iterable, Iterator
from typing import Annotated

import msgspec
from xxhash import xxh3_64_intdigest

WORD = 2**64 - 1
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


def seed_of(lora: str | None = None, salt: str | None = None) -> int:
    parts = (xxh3_64_intdigest(name.encode(), seed) for seed, name in enumerate((lora, salt)) if name)
    return (1337 + sum(parts)) & WORD


def content_hashes(packed: bytes, block_size: int, seed: int, *, bigram: bool = False) -> Iterator[int]:
    """Of each whole block, unchained. An image's blocks are hashed from their tokens like any other."""
    step, length = 4 * block_size, 4 * (block_size + bigram)
    return (xxh3_64_intdigest(packed[at : at + length], seed) for at in range(0, len(packed) - length + 1, step))
