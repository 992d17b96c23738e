"""The coordinator's end of its index, which is started once there is a choice that it could inform."""

import asyncio
import contextlib
import itertools
import logging

import msgspec

from disagg.config.schema import Config
from disagg.coordinator.registry import Member, Registry
from disagg.coordinator.router import Hits
from disagg.errors import ConfigError
from disagg.index import protocol
from disagg.index.sockets import Endpoints
from disagg.net.children import spawn
from disagg.v1 import coordinator_pb2 as pb

log = logging.getLogger(__name__)
LOOKUP_SECONDS = 0.02  # seconds, after which a request is routed by load
_RESTART_SECONDS = 1.0
_UNTRUSTED = ("degraded", "misconfigured")


class IndexClient:
    def __init__(self, config: Config, registry: Registry) -> None:
        self._config, self._registry, self._numbers = config, registry, itertools.count()
        self._writer: asyncio.StreamWriter | None = None
        self._is_wanted = asyncio.Event()
        self._asked: dict[int, asyncio.Future[protocol.MatchReply | None]] = {}
        self._overdue: int | None = None  # until it is answered, nothing more is asked
        self._statuses: dict[int, str] = {}
        self._trusted, self.missed = -1, 0
        registry.on_lost = self._leaving

    def joined(self, member: Member) -> None:
        routing = self._config.routing
        has_choice = routing.local_prefill_tokens or len(self._registry.ready(member.worker.role)) > 1
        if routing.policy == "kv_aware" and has_choice:
            self._is_wanted.set()
        if not (self._writer and member.worker.HasField("events")):
            return
        source = member.worker.events
        endpoints = Endpoints(source.events, source.replay or None, source.recover or None, source.secret or None)
        try:
            endpoints.check()
        except ConfigError as error:
            log.warning("%r is routed by load: %r", member.id, str(error))
            return
        protocol.write(self._writer, protocol.Follow(member.row, endpoints, max(1, source.block_size)))

    def _leaving(self, member: Member) -> None:
        if self._writer:
            protocol.write(self._writer, protocol.Follow(member.row))

    def status_of(self, member: Member) -> str | None:
        return self._statuses.get(member.row) if member.ready else None

    async def look_up(self, request: pb.PairRequest) -> Hits:
        if not (self._writer and self._statuses and request.tokens):
            return Hits()
        answer = None
        if self._overdue is None:
            number, loop = next(self._numbers), asyncio.get_running_loop()
            self._asked[number] = waiting = loop.create_future()
            protocol.write(self._writer, protocol.MatchRequest(number, request.tokens, request.cache_salt))
            timer = loop.call_later(LOOKUP_SECONDS, self._give_up, number)
            answer = await waiting
            timer.cancel()
        self.missed += answer is None
        return Hits(
            *(protocol.decode_ranks(r, self._trusted) for r in ((answer.main, answer.usable) if answer else ()))
        )

    async def run(self) -> None:
        await self._is_wanted.wait()
        while True:
            process, ours = spawn("disagg.index.sidecar")
            try:
                with ours, contextlib.suppress(EOFError, ConnectionError):
                    await self._listen(*await asyncio.open_connection(sock=ours))
            finally:
                process.kill()
                process.wait()
            log.warning("the index has exited, so requests are routed by load until it is back")
            await asyncio.sleep(_RESTART_SECONDS)

    async def _listen(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._writer, decoder = writer, msgspec.msgpack.Decoder(protocol.Reply)
        try:
            protocol.write(writer, protocol.SidecarSettings(self._config.index.model_dump_json()))
            for member in self._registry.rows.values():
                self.joined(member)
            while True:
                if isinstance(reply := await protocol.read(reader, decoder), protocol.IndexStatuses):
                    self._statuses = reply.by_row
                    self._trusted = ~sum(1 << row for row, status in reply.by_row.items() if status in _UNTRUSTED)
                    continue
                self._answer(reply.number, reply)
                if self._overdue is not None and reply.number >= self._overdue:
                    self._overdue = None
        finally:
            self._writer, self._statuses, self._overdue = None, {}, None
            writer.transport.abort()
            for number in list(self._asked):
                self._answer(number, None)

    def _give_up(self, number: int) -> None:
        if number in self._asked:
            self._overdue = number
            self._answer(number, None)

    def _answer(self, number: int, answer: protocol.MatchReply | None) -> None:
        if (waiting := self._asked.pop(number, None)) and not waiting.done():
            waiting.set_result(answer)
