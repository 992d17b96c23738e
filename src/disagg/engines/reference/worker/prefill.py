"""A prefill worker: computes one prompt at a time, in chunks, and sends each chunk while it computes the next."""

import asyncio
import functools
import itertools
import time
from collections.abc import Callable

import grpc

from disagg.contract.slices import Slice, Ticket
from disagg.engines.membership import LISTED_HANDOFFS
from disagg.engines.reference.cache.block_table import BlockTable
from disagg.engines.reference.cache.pin import BlockPin
from disagg.engines.reference.cache.storage import digest
from disagg.engines.reference.worker import commands
from disagg.engines.reference.worker.engine import ReferenceEngine, fence
from disagg.engines.reference.worker.ranks import MultiRankHandoff
from disagg.engines.reference.worker.stored_prefixes import StoredPrefixes, StoreProgress
from disagg.errors import ContractError, DisaggError, OverloadedError, PeerLostError, Violation
from disagg.net import wire
from disagg.v1 import coordinator_pb2
from disagg.v1 import worker_pb2 as pb
from disagg.v1 import worker_pb2_grpc as service


class PrefillService(service.PrefillServicer):
    def __init__(self, engine: ReferenceEngine, peer: coordinator_pb2.Peer, changed: Callable[[], None]) -> None:
        self._engine, self._peer, self._changed = engine, peer, changed
        self._cache, self._config = engine.cache, engine.config.prefill
        self._tickets: dict[BlockTable, Ticket] = {}  # of every request here, queued or not
        self._places = asyncio.Semaphore(self._config.max_requests)
        self._turn = asyncio.Lock()
        self._freed = asyncio.Event()
        self._store = StoredPrefixes(engine, shelf.client) if (shelf := engine.ranks.own.store) else None

    def attach(self, server: grpc.aio.Server) -> None:
        service.add_PrefillServicer_to_server(self, server)

    async def run(self) -> None:
        """All work is done within calls."""
        await asyncio.Event().wait()

    def load(self) -> coordinator_pb2.Load:
        load = self._engine.load()
        load.requests, load.blocks_pinned = len(self._tickets), load.blocks_in_use
        load.store.update(self._store.counts if self._store else {})
        load.queued_tokens = sum(ticket.cut - table.computed for table, ticket in self._tickets.items())
        for table, ticket in itertools.islice(self._tickets.items(), LISTED_HANDOFFS):
            stage = "queue" if not table.blocks else "prefill" if table.computed < ticket.cut else "transfer"
            load.handoffs.add(handoff_id=ticket.handoff_id, cut=ticket.cut, computed=table.computed, stage=stage)
        return load

    async def Prefill(self, request: pb.PrefillRequest, context: object) -> pb.PrefillReply:
        ticket, table = wire.decode_ticket(request.ticket), BlockTable(request.cache_salt)
        self._tickets[table], arrived = ticket, time.monotonic()
        self._changed()
        try:
            if request.incarnation != self._peer.incarnation:
                raise PeerLostError(f"{self._peer.id} has restarted since the ticket was minted, so it is stale")
            if len(self._tickets) > self._config.capacity:
                raise OverloadedError(f"The queue of {self._peer.id} is full, at prefill.max_queued.")
            if not 1 <= ticket.cut <= len(request.tokens):
                raise ContractError(Violation.BAD_RANGE, "the ticket's cut", ticket.cut, f"1 to {len(request.tokens)}")
            self._engine.check_request(request.tokens[: ticket.cut], 0, request.audit)
            async with self._places:
                began, computed, visit = await self._hand_off(ticket, table, list(request.tokens))
            sent = digest(await self._engine.read(table, request.audit_from, ticket.cut)) if request.audit else None
            queue_ms, prefill_ms = (began - arrived) * 1e3, (computed - began) * 1e3
            reply = pb.PrefillReply(audit_digest=sent, queue_ms=queue_ms, prefill_ms=prefill_ms, store_miss=visit.miss)
            reply.cached_tokens, reply.store_tokens = table.reused, visit.loaded
            return reply
        except DisaggError as error:
            return pb.PrefillReply(failure=wire.encode_failure(error))
        finally:
            self._cache.release(table)
            del self._tickets[table]
            self._freed.set()
            self._changed()

    async def _hand_off(
        self, ticket: Ticket, table: BlockTable, tokens: list[int]
    ) -> tuple[float, float, StoreProgress]:
        """When computing began and ended. However this ends, nothing is using the table's blocks afterwards."""
        send = None
        try:
            async with self._turn:
                await self._until(admit := lambda: self._cache.admit(table, tokens, ticket.cut, ticket.cut))
                began, visit = (
                    time.monotonic(),
                    await self._store.load(table, tokens, ticket.cut) if self._store else StoreProgress(),
                )
                if not table.blocks:
                    await self._until(admit)
                kv_slice = Slice.of(self._engine.layout, tokens, table.blocks, cut=ticket.cut, salt=table.salt)
                pin = BlockPin(self._cache, kv_slice, table.root, tokens)
                send = MultiRankHandoff(self._engine.ranks, commands.StartSend(ticket, kv_slice, table.computed), pin)
                await self._compute(send, table, tokens, visit)
            computed = time.monotonic()
            await send
            return began, computed, visit
        finally:
            if send is not None:
                await fence(send)

    async def _compute(
        self, send: MultiRankHandoff, table: BlockTable, tokens: list[int], visit: StoreProgress
    ) -> None:
        cut, store = send.ticket.cut, self._store
        if store and table.computed == cut:  # its own cache has what the store may have lost
            await store.save(table, visit, cut, cut)
        while (start := table.computed) < cut and not send.done():
            stop = self._cache.chunk_end(table, cut, self._config.chunk_tokens, stored=bool(store))
            stop = store.chunk_end(start, stop) if store else stop
            await self._until(functools.partial(self._cache.claim, table, start, stop))
            try:
                await self._engine.step([table], [tokens[start:stop]])
                if store:
                    await store.save(table, visit, stop, cut)
            except DisaggError as error:
                send.cancel(str(error))
                return
            self._cache.advance(table, tokens, stop)
            send.advance(stop)

    async def _until(self, claim: Callable[[], bool]) -> None:
        """Only the request whose turn it is waits here, and the others' blocks come back without a turn."""
        while not claim():
            self._freed.clear()
            await self._freed.wait()
