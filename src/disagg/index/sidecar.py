"""The coordinator's index. It has a process of its own, so that no flood of events can delay a pairing.

It takes commands on standard input, a socket, and exits when that closes.
"""

import asyncio
import contextlib
import logging
import os
import socket

import msgspec
import uvloop
import zmq

from disagg.config.schema import IndexConfig
from disagg.index.prefixes import Match, PrefixIndex
from disagg.index.protocol import (
    Command,
    Follow,
    IndexStatuses,
    MatchReply,
    MatchRequest,
    SidecarSettings,
    encode_ranks,
    read,
    write,
)
from disagg.index.rank_blocks import spare_memory
from disagg.index.recovery import Recovery
from disagg.index.subscription import Subscription

REFINED = 16  # ranks with several groups whose usable hit is worked out, of those whose main group matches best
_REPORT_SECONDS = 0.25


class Sidecar:
    def __init__(self, config: IndexConfig) -> None:
        self._recovery = Recovery(config)
        self._indexes: dict[int, PrefixIndex] = {}  # by block size
        self._subscriptions: dict[int, Subscription] = {}  # by row

    def follow(self, command: Follow) -> None:
        if earlier := self._subscriptions.pop(command.row, None):
            earlier.close()
        if command.endpoints:
            index = self._indexes.setdefault(command.block_size, PrefixIndex(command.block_size))
            with contextlib.suppress(zmq.ZMQError):  # it then has no status, and is routed by load
                self._subscriptions[command.row] = Subscription(
                    index, command.endpoints, self._recovery, bit=1 << command.row
                )
        self._indexes = {size: index for size, index in self._indexes.items() if index.ranks}

    def answer(self, ask: MatchRequest) -> MatchReply:
        lookups = [found for index in self._indexes.values() for found in index.look_up(ask.tokens, salt=ask.salt)]
        main: list[Match] = [match for lookup in lookups for match in lookup.main()]
        is_hybrid = any(index.hybrid_ranks for index in self._indexes.values())
        usable = [match for lookup in lookups for match in lookup.usable(most=REFINED)] if is_hybrid else main
        return MatchReply(ask.number, encode_ranks(main), encode_ranks(usable))

    async def report(self, writer: asyncio.StreamWriter) -> None:
        told: dict[int, str] = {}
        while True:
            if told != (statuses := {row: each.status[0] for row, each in self._subscriptions.items()}):
                write(writer, IndexStatuses(told := statuses))
            await asyncio.sleep(_REPORT_SECONDS)


async def _serve() -> None:
    reader, writer = await asyncio.open_connection(sock=socket.socket(fileno=0))
    sidecar = Sidecar(
        IndexConfig.model_validate_json((await read(reader, msgspec.msgpack.Decoder(SidecarSettings))).config)
    )
    reporting, decoder = asyncio.create_task(sidecar.report(writer)), msgspec.msgpack.Decoder(Command)
    while not reporting.done():
        if isinstance(command := await read(reader, decoder), MatchRequest):
            write(writer, sidecar.answer(command))
        else:
            sidecar.follow(command)


if __name__ == "__main__":
    logging.basicConfig(format="%(asctime)s index: %(message)s", datefmt="%H:%M:%S")
    spare_memory()
    with contextlib.suppress(EOFError, ConnectionError):
        uvloop.new_event_loop().run_until_complete(_serve())
    os._exit(0)  # it holds nothing that outlives it
