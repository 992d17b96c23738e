"""What an event means for the index, whichever engine sent it and by whichever way it came."""

from typing import NamedTuple

from disagg.contract.reachable import HitRule
from disagg.index.tokens import UINT64_MASK

TIERS = ("device", "host_pinned", "disk", "external")
DEVICE, HOST, DISK, EXTERNAL = range(len(TIERS))
MAX_GROUPS = 256
_PART_STRIDE = 0xD6E8FEB86659FD93


class Stored(NamedTuple):
    hashes: list[int]
    parent: int | None
    contents: list[int]  # one for each hash; none if the event had no tokens, or they do not line up
    tier: int = DEVICE
    group: int | None = None  # None for the main group
    hit_rule: HitRule | None = None  # of that group, if it is not the main one
    bigram: bool = False
    salt: int = 0  # the hash of the salt that is in `contents`
    copies: int = 1  # of each block. With none, it only says which prefix each hash stands for
    parent_key: int | None = None  # a dump gives it where the rank no longer holds the parent


class Removed(NamedTuple):
    """One copy of each block."""

    hashes: list[int]
    tier: int = DEVICE
    group: int | None = None


class Cleared(NamedTuple):
    """Every block has gone."""


Change = Stored | Removed | Cleared


def block_of_chunk(chunk: int, from_end: int) -> int:
    """An offloaded chunk has one hash for several blocks. Its last block takes that, and each other one of these."""
    return (chunk + from_end * _PART_STRIDE) & UINT64_MASK
