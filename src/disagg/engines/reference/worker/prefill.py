"""A prefill worker: computes one prompt at a time, in chunks, and sends each chunk while it computes the next."""

import asyncio
import functools
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import grpc

from disagg.contract.slices import Slice, Ticket
from disagg.engines.membership import LISTED_HANDOFFS
from disagg.engines.reference.cache.block_table import BlockTable
from disagg.engines.reference.cache.pin import BlockPin
from disagg.engines.reference.cache.values import digest
from disagg.engines.reference.worker import commands
from disagg.engines.reference.worker.engine import ReferenceEngine
from disagg.engines.reference.worker.multi_rank_handoff import MultiRankHandoff
from disagg.engines.reference.worker.stored_prefixes import StoredPrefixes, StoreProgress
from disagg.errors import ContractError, DisaggError, OverloadedError, PeerLostError, Violation
from disagg.net import wire
from disagg.v1 import coordinator_pb2
from disagg.v1 import worker_pb2 as pb
from disagg.v1 import worker_pb2_grpc as service


@dataclass(eq=False)
class _PrefillJob:
    """One request. Its times are monotonic, in seconds."""

    ticket: Ticket
    tokens: list[int]
    table: BlockTable
    arrived_at: float
    admitted_at: float = 0.0
    computed_at: float = 0.0
    store: StoreProgress = field(default_factory=StoreProgress)

    @property
    def stage(self) -> str:
        if not self.table.blocks:
            return "queue"
        return "prefill" if self.table.computed < self.ticket.cut else "transfer"


class PrefillService(service.PrefillServicer):
    """It calls `on_load_change` when a request comes or goes."""

    def __init__(self, engine: ReferenceEngine, peer: coordinator_pb2.Peer, on_load_change: Callable[[], None]) -> None:
        self._engine = engine
        self._cache = engine.cache
        self._config = engine.config.prefill
        self._peer = peer
        self._on_load_change = on_load_change
        self._jobs: list[_PrefillJob] = []  # every request here, queued or not
        self._running = asyncio.Semaphore(self._config.max_requests)  # held until a request's handoff is done
        self._computing = asyncio.Lock()
        self._blocks_freed = asyncio.Event()
        rank_store = engine.ranks.own.store
        self._store = StoredPrefixes(engine, rank_store.client) if rank_store else None

    def attach(self, server: grpc.aio.Server) -> None:
        service.add_PrefillServicer_to_server(self, server)

    async def run(self) -> None:
        """All work is done within calls."""
        await asyncio.Event().wait()

    def load(self) -> coordinator_pb2.Load:
        load = self._engine.load()
        load.requests = len(self._jobs)
        load.blocks_pinned = load.blocks_in_use
        load.queued_tokens = sum(job.ticket.cut - job.table.computed for job in self._jobs)
        if self._store:
            load.store.update(self._store.counts)
        for job in self._jobs[:LISTED_HANDOFFS]:
            load.handoffs.add(
                handoff_id=job.ticket.handoff_id, cut=job.ticket.cut, computed=job.table.computed, stage=job.stage
            )
        return load

    async def Prefill(self, request: pb.PrefillRequest, context: object) -> pb.PrefillReply:
        job = _PrefillJob(
            ticket=wire.decode_ticket(request.ticket),
            tokens=list(request.tokens),
            table=BlockTable(request.cache_salt),
            arrived_at=time.monotonic(),
        )
        self._jobs.append(job)
        self._on_load_change()
        try:
            self._check(request, job.ticket.cut)
            async with self._running:
                await self._hand_off(job)
            return await self._reply(request, job)
        except DisaggError as error:
            return pb.PrefillReply(failure=wire.encode_failure(error))
        finally:
            self._cache.release(job.table)
            self._jobs.remove(job)
            self._blocks_freed.set()
            self._on_load_change()

    def _check(self, request: pb.PrefillRequest, cut: int) -> None:
        if request.incarnation != self._peer.incarnation:
            raise PeerLostError(f"{self._peer.id} has restarted since the ticket was minted, so it is stale")
        if len(self._jobs) > self._config.capacity:
            raise OverloadedError(f"The queue of {self._peer.id} is full, at prefill.max_queued.")
        if not 1 <= cut <= len(request.tokens):
            raise ContractError(Violation.BAD_RANGE, "the ticket's cut", cut, f"1 to {len(request.tokens)}")
        self._engine.check_request(request.tokens[:cut], 0, request.audit)

    async def _hand_off(self, job: _PrefillJob) -> None:
        """However this ends, nothing is using the job's blocks afterwards."""
        send = None
        try:
            async with self._computing:
                await self._admit(job)
                send = self._start_send(job)
                await self._compute(job, send)
            job.computed_at = time.monotonic()
            await send
        finally:
            if send is not None:
                await send.fence()

    async def _admit(self, job: _PrefillJob) -> None:
        """Give it its blocks, and all that the prefix cache and the store have of its prompt."""
        cut = job.ticket.cut
        admit = functools.partial(self._cache.admit, job.table, job.tokens, cut, cut)
        await self._wait_for_blocks(admit)
        job.admitted_at = time.monotonic()
        if self._store:
            job.store = await self._store.load(job.table, job.tokens, cut)
        if not job.table.blocks:  # a failed load has released them
            await self._wait_for_blocks(admit)

    def _start_send(self, job: _PrefillJob) -> MultiRankHandoff:
        table = job.table
        kv_slice = Slice.of(self._engine.layout, job.tokens, table.blocks, cut=job.ticket.cut, salt=table.salt)
        pin = BlockPin(self._cache, kv_slice, table.root, job.tokens)
        return MultiRankHandoff(self._engine.ranks, commands.StartSend(job.ticket, kv_slice, table.computed), pin)

    async def _compute(self, job: _PrefillJob, send: MultiRankHandoff) -> None:
        table = job.table
        cut = job.ticket.cut
        if self._store and table.computed == cut:  # its own cache has what the store may have lost
            await self._store.save(table, job.store, cut, cut)
        while table.computed < cut and not send.done():
            start = table.computed
            stop = self._chunk_end(table, cut)
            await self._wait_for_blocks(functools.partial(self._cache.claim, table, start, stop))
            try:
                await self._engine.step([table], [job.tokens[start:stop]])
                if self._store:
                    await self._store.save(table, job.store, stop, cut)
            except DisaggError as error:
                send.cancel(str(error))
                return
            self._cache.advance(table, job.tokens, stop)
            send.advance(stop)

    def _chunk_end(self, table: BlockTable, cut: int) -> int:
        stop = self._cache.chunk_end(table, cut, self._config.chunk_tokens, stored=self._store is not None)
        if self._store:
            return self._store.chunk_end(table.computed, stop)
        return stop

    async def _wait_for_blocks(self, claim: Callable[[], bool]) -> None:
        """Only the request that is computing waits here. The others free their blocks without taking that lock."""
        while not claim():
            self._blocks_freed.clear()
            await self._blocks_freed.wait()

    async def _reply(self, request: pb.PrefillRequest, job: _PrefillJob) -> pb.PrefillReply:
        reply = pb.PrefillReply(
            cached_tokens=job.table.reused,
            queue_ms=(job.admitted_at - job.arrived_at) * 1e3,
            prefill_ms=(job.computed_at - job.admitted_at) * 1e3,
            store_tokens=job.store.loaded,
            store_miss=job.store.miss,
        )
        if request.audit:
            sent = await self._engine.read(job.table, request.audit_from, job.ticket.cut)
            reply.audit_digest = digest(sent)
        return reply
