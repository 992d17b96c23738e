"""The coordinator's index. It has a process of its own, so that no flood of events can delay a pairing.

It exits when the coordinator closes its end of their pipe.
"""

import asyncio
import contextlib
import logging
import os

import uvloop
import zmq
from msgspec.msgpack import Decoder

from disagg.config.schema import IndexConfig
from disagg.index.prefixes import Match, PrefixIndex, PrefixLookup
from disagg.index.protocol import (
    Follow,
    IndexStatuses,
    MatchReply,
    MatchRequest,
    SidecarSettings,
    ToSidecar,
    encode_matches,
)
from disagg.index.recovery import Recovery
from disagg.index.subscription import Subscription
from disagg.net.children import parent_socket
from disagg.net.pipe import AsyncPipe, Pipe

MAX_HYBRID_RANKS = 16  # whose usable hit is worked out. They are the ones whose main group matches best
_REPORT_SECONDS = 0.25


class Sidecar:
    def __init__(self, config: IndexConfig) -> None:
        self._recovery = Recovery(config)
        self._indexes: dict[int, PrefixIndex] = {}  # by block size
        self._subscriptions: dict[int, Subscription] = {}  # by row

    def follow(self, command: Follow) -> None:
        earlier = self._subscriptions.pop(command.row, None)
        if earlier:
            earlier.close()
        if command.endpoints:
            index = self._indexes.setdefault(command.block_size, PrefixIndex(command.block_size))
            with contextlib.suppress(zmq.ZMQError):  # the worker then has no status, and is routed by load
                subscription = Subscription(index, command.endpoints, self._recovery, bit=1 << command.row)
                self._subscriptions[command.row] = subscription
        self._indexes = {size: index for size, index in self._indexes.items() if index.ranks}

    def answer(self, request: MatchRequest) -> MatchReply:
        lookups: list[PrefixLookup] = []
        for index in self._indexes.values():
            lookups += index.look_up(request.tokens, lora=request.lora, salt=request.salt)
        main: list[Match] = [match for lookup in lookups for match in lookup.main()]
        usable = main
        if any(index.hybrid_ranks for index in self._indexes.values()):
            usable = [match for lookup in lookups for match in lookup.usable(max_hybrid_ranks=MAX_HYBRID_RANKS)]
        return MatchReply(request.number, encode_matches(main), encode_matches(usable))

    async def report_statuses(self, pipe: AsyncPipe[ToSidecar]) -> None:
        reported: dict[int, str] = {}
        while True:
            statuses = {row: subscription.status for row, subscription in self._subscriptions.items()}
            if statuses != reported:
                pipe.send(IndexStatuses(statuses))
                reported = statuses
            await asyncio.sleep(_REPORT_SECONDS)


async def _serve() -> None:
    connection = parent_socket()
    settings = Pipe(connection, Decoder(SidecarSettings)).receive()
    sidecar = Sidecar(IndexConfig.model_validate_json(settings.config))
    pipe: AsyncPipe[ToSidecar] = await AsyncPipe.open(connection, Decoder(ToSidecar))
    reporting = asyncio.create_task(sidecar.report_statuses(pipe))
    while not reporting.done():
        message = await pipe.receive()
        if isinstance(message, MatchRequest):
            pipe.send(sidecar.answer(message))
        else:
            sidecar.follow(message)


if __name__ == "__main__":
    logging.basicConfig(format="%(asctime)s index: %(message)s", datefmt="%H:%M:%S")
    with contextlib.suppress(EOFError):
        uvloop.new_event_loop().run_until_complete(_serve())
    os._exit(0)  # it holds nothing that outlives it
