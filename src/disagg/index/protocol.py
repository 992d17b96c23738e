"""The messages between the coordinator and its index sidecar. A worker is known by its row in the registry."""

import math
from collections.abc import Iterable

import msgspec

from disagg.index.prefixes import Match
from disagg.index.sockets import Endpoints

EncodedMatches = list[tuple[int, bytes]]  # MessagePack has no integer wide enough for a bit of every rank


class SidecarSettings(msgspec.Struct):
    """The first message, and only the first."""

    config: str  # an IndexConfig, as JSON


class Follow(msgspec.Struct, tag=True):
    """Subscribe to this row's worker, in place of any earlier one. With no endpoints, the worker has gone."""

    row: int
    endpoints: Endpoints | None = None
    block_size: int = 0


class MatchRequest(msgspec.Struct, tag=True):
    number: int
    tokens: bytes  # little-endian uint32
    salt: str
    lora: str | None = None


class MatchReply(msgspec.Struct, tag=True):
    number: int  # the request's
    main: EncodedMatches
    usable: EncodedMatches


class IndexStatuses(msgspec.Struct, tag=True):
    """Sent unasked, whenever a subscription's status has changed."""

    by_row: dict[int, str]


ToSidecar = Follow | MatchRequest
FromSidecar = MatchReply | IndexStatuses


def encode_matches(matches: Iterable[Match]) -> EncodedMatches:
    return [(tokens, ranks.to_bytes(math.ceil(ranks.bit_length() / 8))) for tokens, ranks in matches]


def decode_matches(encoded: EncodedMatches, among: int) -> list[Match]:
    """Only the ranks whose bits are set in `among` are kept."""
    return [Match(tokens, int.from_bytes(ranks) & among) for tokens, ranks in encoded]
