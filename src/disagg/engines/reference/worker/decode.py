"""A decode worker: reserves blocks for a request, has a prefill worker fill them, and streams the tokens."""

import contextlib
import logging
import time
from collections.abc import Callable
from typing import TypeAlias

import grpc

from disagg.engines.membership import LISTED_HANDOFFS
from disagg.engines.reference.worker.batching import Batcher
from disagg.engines.reference.worker.engine import ReferenceEngine
from disagg.engines.reference.worker.generation import Generation
from disagg.engines.reference.worker.incoming_handoff import IncomingHandoff
from disagg.errors import (
    ContractError,
    DisaggError,
    HandoffError,
    HandoffTimeoutError,
    OverloadedError,
    PeerLostError,
    UnavailableError,
)
from disagg.net import rpc, wire
from disagg.transfer.receipts import transfer_report
from disagg.v1 import contract_pb2, coordinator_pb2
from disagg.v1 import worker_pb2 as pb
from disagg.v1 import worker_pb2_grpc as service

log = logging.getLogger(__name__)
_GenerateContext: TypeAlias = "grpc.aio.ServicerContext[pb.GenerateRequest, pb.GenerateReply]"


class _RetryError(Exception):
    """A handoff has lost its peer, and the caller may try another prefill worker."""

    def __init__(self, reason: HandoffError) -> None:
        super().__init__(reason)
        self.reason = reason


class DecodeService(service.DecodeServicer):
    """It calls `on_load_change` when a request comes or goes."""

    def __init__(self, engine: ReferenceEngine, peer: coordinator_pb2.Peer, on_load_change: Callable[[], None]) -> None:
        self._engine = engine
        self._config = engine.config
        self._peer = peer
        self._on_load_change = on_load_change
        self._batcher = Batcher(engine)
        self._channels = rpc.Channels(rpc.Network.of(engine.config))
        self._fallbacks = 0
        self._tickets: dict[Generation, contract_pb2.Ticket] = {}  # of every request here, queued or not

    def attach(self, server: grpc.aio.Server) -> None:
        service.add_DecodeServicer_to_server(self, server)

    async def run(self) -> None:
        try:
            await self._batcher.run()
        finally:
            await self._channels.close()

    def load(self) -> coordinator_pb2.Load:
        scheduler = self._batcher.scheduler
        remote = [request for request in scheduler.requests if request.remote]
        load = self._engine.load()
        load.requests = len(scheduler.requests)
        load.preemptions = scheduler.preemptions
        load.fallbacks = self._fallbacks
        load.queued_tokens = sum(request.pending for request in scheduler.requests if not request.remote)
        for group in self._engine.layout.groups:
            if not group.is_state:
                pinned = {block for request in remote for block in request.table.held(group.name)}
                load.blocks_pinned += len(pinned)
        for request in remote[:LISTED_HANDOFFS]:
            ticket = self._tickets[request]
            load.handoffs.add(handoff_id=ticket.handoff_id, cut=ticket.cut)
        return load

    async def Generate(self, request: pb.GenerateRequest, context: _GenerateContext) -> None:
        try:
            await self._generate(request, context)
        except _RetryError as retry:
            await context.write(pb.GenerateReply(retry=wire.encode_failure(retry.reason)))
        except DisaggError as error:
            await context.write(pb.GenerateReply(failure=wire.encode_failure(error)))

    async def _generate(self, request: pb.GenerateRequest, context: _GenerateContext) -> None:
        report = pb.Report(decode_worker=self._peer.id)
        generation = self._accept(request, report)
        arrived_at = time.monotonic()
        self._tickets[generation] = request.pairing.ticket
        self._batcher.add(generation)
        self._on_load_change()
        try:
            await generation.admitted.wait()
            report.queue_ms = _milliseconds(time.monotonic() - arrived_at)
            if generation.remote:
                audit = await self._hand_off(request, generation, report)
                if audit is not None:
                    await context.write(pb.GenerateReply(audit=audit))
            await _stream_tokens(generation, report, context, with_logits=request.audit)
        finally:
            self._batcher.remove(generation)
            del self._tickets[generation]
            self._on_load_change()

    def _accept(self, request: pb.GenerateRequest, report: pb.Report) -> Generation:
        if request.pairing.decode.incarnation != self._peer.incarnation:
            raise PeerLostError(f"{self._peer.id} has restarted since the request was paired")
        generation = Generation.of(request, self._engine)
        if len(self._tickets) >= self._config.decode.capacity:
            raise OverloadedError(f"The queue of {self._peer.id} is full, at decode.max_queued.")
        if request.pairing.HasField("fallback"):
            self._fall_back(UnavailableError(request.pairing.fallback), generation, report)
        return generation

    async def _hand_off(
        self, request: pb.GenerateRequest, generation: Generation, report: pb.Report
    ) -> pb.Audit | None:
        """Run the handoff, and start the generation from what it brought or, after a fallback, from nothing."""
        report.handoff_id = request.pairing.ticket.handoff_id
        report.prefill_worker = request.pairing.prefill.id
        handoff = IncomingHandoff(self._engine, self._channels, request, generation.table)
        with contextlib.closing(handoff):
            try:
                receipt = await handoff.commit()
            except HandoffError as error:
                log.warning("handoff %r from %r failed: %s", report.handoff_id, report.prefill_worker, error)
                if not isinstance(error, ContractError | HandoffTimeoutError):
                    raise _RetryError(error) from None
                self._fall_back(error, generation, report)
                self._batcher.start(generation, received=0)
                return None
            audit = await handoff.audit() if request.audit else None
            self._batcher.start(generation, received=handoff.ticket.cut)
            report.MergeFrom(transfer_report(receipt))
            report.commit_ms = _milliseconds(handoff.seconds_since_received())
            prefill_reply = await handoff.prefill_reply()
        report.MergeFrom(wire.prefill_report(prefill_reply, report.queue_ms))
        if audit is not None:
            audit.prefill_digest = prefill_reply.audit_digest
        return audit

    def _fall_back(self, error: DisaggError, generation: Generation, report: pb.Report) -> None:
        """Note that this worker will compute the prompt itself because of `error`, or raise if it may not."""
        if isinstance(error, ContractError) or self._config.transfer.on_failure == "fail":
            raise error
        recomputing = sum(1 for other in self._tickets if other.is_recomputing_prompt)
        if recomputing >= self._config.decode.max_recomputes:
            limit = f"{self._peer.id} has {recomputing} prompts to compute itself, which is decode.max_recomputes"
            raise OverloadedError(f"There was no handoff ({error}), and {limit}.")
        report.fallback = str(error)
        generation.is_fallback = True
        self._fallbacks += 1


async def _stream_tokens(
    generation: Generation, report: pb.Report, context: _GenerateContext, *, with_logits: bool
) -> None:
    """Each token carries the report as it then stands."""
    while True:
        output = await generation.outputs.get()
        if isinstance(output, DisaggError):
            raise output
        if output.was_drafted:
            report.accepted_draft_tokens += 1
        generation.update_report(report)
        await context.write(pb.GenerateReply(token=output.encode(report, with_logits=with_logits)))
        if output.finish_reason is not None:
            return


def _milliseconds(seconds: float) -> float:
    return round(seconds * 1e3, 3)
