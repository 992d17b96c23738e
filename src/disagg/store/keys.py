"""A block's key and its value. Users keep these, so a change needs a new `VERSION` and a way to read the old."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass

from xxhash import xxh3_128

from disagg.contract.layout import Group, Layout

VERSION = "disagg-v1"
CHECKSUM_BYTES = 16


@dataclass(frozen=True)
class GroupKeys:
    """The keys of one group's blocks on one rank, in the format of vLLM's Mooncake connector.

    `hashes` are chained every `hash_block` tokens, from a root that stands for the salt and the LoRA adapter.
    """

    prefix: str
    model: str
    tp_rank: int
    pp_rank: int
    group: int

    def keys(self, hashes: Sequence[bytes], blocks: Sequence[int], hashes_per_block: int = 1) -> list[str]:
        place = f"tp_rank:{self.tp_rank}@pcp0@dcp0@pp_rank:{self.pp_rank}@group:{self.group}"
        stem = "@".join(filter(None, (self.prefix, self.model, place)))
        return [f"{stem}@{hashes[(block + 1) * hashes_per_block - 1].hex()}" for block in blocks]


def fingerprint(layout: Layout, block_size: int) -> str:
    """Of all that makes a block's bytes differ, but for its tokens. The size of the pool does not."""

    def describe(group: Group) -> list[object]:
        tensors = [
            [t.name, t.dtype, list(t.axes.items()), t.heads, t.replicated, t.block_format] for t in group.tensors
        ]
        return [group.name, group.kind, group.layers, group.block_size, group.window, tensors]

    facts = [layout.weights, sorted(layout.settings.items()), block_size, layout.tensor_parallel, layout.stages]
    return hashlib.sha256(json.dumps([*facts, *map(describe, layout.groups)]).encode()).hexdigest()[:32]


def sharers(layout: Layout, group: Group, rank: int) -> list[int]:
    """The ranks that hold the same bytes of a group as this one. They share its keys, and take turns to write."""

    def share(holder: int) -> list[object]:
        return [layout.layers_of(group, holder), *(layout.heads_of(tensor, holder) for tensor in group.tensors)]

    return [other for other in range(layout.ranks) if share(other) == share(rank)]


def group_keys_of(layout: Layout, block_size: int, rank: int) -> list[GroupKeys]:
    """For each group."""
    model = fingerprint(layout, block_size)
    group_keys = []
    for number, group in enumerate(layout.groups):
        first_sharer = sharers(layout, group, rank)[0]
        pp_rank, tp_rank = divmod(first_sharer, layout.tensor_parallel)
        group_keys.append(GroupKeys(VERSION, model, tp_rank, pp_rank, number))
    return group_keys


def add_checksum(key: str, payload: bytes) -> bytes:
    """The checksum covers the key too, so a value under another's key does not pass."""
    return _checksum(key, payload) + payload


def checked_payload(key: str, value: bytes) -> memoryview | None:
    """None if the value fails its checksum."""
    payload = memoryview(value)[CHECKSUM_BYTES:]
    return payload if value[:CHECKSUM_BYTES] == _checksum(key, payload) else None


def _checksum(key: str, payload: bytes | memoryview) -> bytes:
    digest = xxh3_128(key.encode())
    digest.update(payload)
    return digest.digest()
