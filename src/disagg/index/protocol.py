"""What the coordinator and its index say to each other: MessagePack, each message after its length."""

import asyncio
from collections.abc import Iterable
from typing import Any

import msgspec

from disagg.index.prefixes import Match
from disagg.index.sockets import Endpoints

Ranks = list[tuple[int, bytes]]


class SidecarSettings(msgspec.Struct):
    config: str


class Follow(msgspec.Struct, tag=True):
    """With no endpoints, the row's worker has gone."""

    row: int
    endpoints: Endpoints | None = None
    block_size: int = 0


class MatchRequest(msgspec.Struct, tag=True):
    number: int
    tokens: bytes
    salt: str


class MatchReply(msgspec.Struct, tag=True):
    number: int
    main: Ranks
    usable: Ranks


class IndexStatuses(msgspec.Struct, tag=True):
    by_row: dict[int, str]


Command, Reply = Follow | MatchRequest, MatchReply | IndexStatuses


def encode_ranks(matches: Iterable[Match]) -> Ranks:
    return [(tokens, ranks.to_bytes(-(-ranks.bit_length() // 8))) for tokens, ranks in matches]


def decode_ranks(encoded: Ranks, among: int) -> list[Match]:
    return [Match(tokens, int.from_bytes(ranks) & among) for tokens, ranks in encoded]


def write(writer: asyncio.StreamWriter, message: object) -> None:
    writer.write(len(data := msgspec.msgpack.encode(message)).to_bytes(4) + data)


async def read(reader: asyncio.StreamReader, decoder: "msgspec.msgpack.Decoder[Any]") -> Any:
    return decoder.decode(await reader.readexactly(int.from_bytes(await reader.readexactly(4))))
