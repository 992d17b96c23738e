"""A decode worker: reserves blocks for a request, has a prefill worker fill them, and streams the tokens."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Callable

import grpc

from disagg.contract.slices import Slice
from disagg.engines.membership import LISTED_HANDOFFS
from disagg.engines.reference.cache.block_table import BlockTable
from disagg.engines.reference.cache.storage import digest
from disagg.engines.reference.worker import commands
from disagg.engines.reference.worker.batching import Batcher, Generation
from disagg.engines.reference.worker.engine import ReferenceEngine, fence
from disagg.engines.reference.worker.ranks import MultiRankHandoff
from disagg.engines.reference.worker.sampling import SampledToken, Sampler
from disagg.errors import (
    ContractError,
    DisaggError,
    HandoffCancelledError,
    HandoffError,
    HandoffTimeoutError,
    OverloadedError,
    PeerLostError,
    RequestError,
    UnavailableError,
    Violation,
)
from disagg.net import rpc, wire
from disagg.transfer.handoff import Receipt
from disagg.transfer.receipts import transfer_report
from disagg.v1 import contract_pb2, coordinator_pb2
from disagg.v1 import worker_pb2 as pb
from disagg.v1 import worker_pb2_grpc as service

log = logging.getLogger(__name__)
Context = grpc.aio.ServicerContext


class _RetryError(Exception):
    """A handoff has failed, and the caller would rather try another prefill worker."""


class DecodeService(service.DecodeServicer):
    def __init__(self, engine: ReferenceEngine, peer: coordinator_pb2.Peer, changed: Callable[[], None]) -> None:
        self._engine, self._peer, self._changed = engine, peer, changed
        self._transfer = engine.config.transfer
        self._batcher = Batcher(engine)
        self._channels = rpc.Channels(rpc.Network.of(engine.config))
        self._fallbacks = 0
        self._tickets: dict[Generation, contract_pb2.Ticket] = {}

    def attach(self, server: grpc.aio.Server) -> None:
        service.add_DecodeServicer_to_server(self, server)

    async def run(self) -> None:
        try:
            await self._batcher.run()
        finally:
            await self._channels.close()

    def load(self) -> coordinator_pb2.Load:
        load, scheduler = self._engine.load(), self._batcher.scheduler
        load.requests, load.preemptions, load.fallbacks = (
            len(scheduler.requests),
            scheduler.preemptions,
            self._fallbacks,
        )
        load.queued_tokens = sum(request.pending for request in scheduler.requests if not request.remote)
        remote = [request for request in scheduler.requests if request.remote]
        paged = [group.name for group in self._engine.layout.groups if not group.is_state]
        load.blocks_pinned = sum(len({block for r in remote for block in r.table.held(name)}) for name in paged)
        for ticket in (self._tickets[request] for request in remote[:LISTED_HANDOFFS]):
            load.handoffs.add(handoff_id=ticket.handoff_id, cut=ticket.cut)
        return load

    async def Generate(
        self, request: pb.GenerateRequest, context: "Context[pb.GenerateRequest, pb.GenerateReply]"
    ) -> None:
        try:
            generation, report = self._accept(request), pb.Report(decode_worker=self._peer.id)
            if len(self._tickets) >= self._engine.config.decode.capacity:
                raise OverloadedError(f"The queue of {self._peer.id} is full, at decode.max_queued.")
            if request.pairing.HasField("fallback"):
                self._fall_back(UnavailableError(request.pairing.fallback), generation, report)
            self._tickets[generation], arrived = request.pairing.ticket, time.monotonic()
            self._batcher.add(generation)
            self._changed()
            try:
                await generation.admitted.wait()
                report.queue_ms = _ms_since(arrived)
                if generation.remote and (audit := await self._fetch(request, generation, report)):
                    await context.write(pb.GenerateReply(audit=audit))
                reason = None
                while reason is None:
                    if isinstance(output := await generation.outputs.get(), DisaggError):
                        raise output
                    choice, reason, was_drafted = output
                    report.accepted_draft_tokens += was_drafted
                    _count(report, generation)
                    await context.write(pb.GenerateReply(token=_encode_token(choice, reason, report, request.audit)))
            finally:
                self._batcher.remove(generation)
                del self._tickets[generation]
                self._changed()
        except _RetryError as retry:
            await context.write(pb.GenerateReply(retry=wire.encode_failure(*retry.args)))
        except DisaggError as error:
            await context.write(pb.GenerateReply(failure=wire.encode_failure(error)))

    def _accept(self, request: pb.GenerateRequest) -> Generation:
        tokens, sampling, pairing = list(request.tokens), request.sampling, request.pairing
        if pairing.decode.incarnation != self._peer.incarnation:
            raise PeerLostError(f"{self._peer.id} has restarted since the request was paired")
        self._engine.check_request(tokens, max(1, sampling.max_tokens), request.audit)
        if not (0 <= sampling.temperature < math.inf and 0 <= sampling.top_p <= 1 and sampling.logprobs >= 0):
            raise RequestError("temperature, top_p or logprobs is out of range.")
        if (remote := pairing.HasField("prefill")) and pairing.ticket.cut != len(tokens) - 1:
            wanted = f"{len(tokens) - 1}, which leaves decode the prompt's last token"
            raise ContractError(Violation.END_MISMATCH, "the ticket's cut", pairing.ticket.cut, wanted)
        seed = sampling.seed if sampling.HasField("seed") else None
        return Generation(
            tokens,
            BlockTable(request.cache_salt),
            remote,
            sampler=Sampler(
                sampling.temperature,
                sampling.top_p or 1.0,
                seed,
                sampling.logprobs,
                min(request.generated, len(tokens)),
            ),
            prompt_tokens=len(tokens),
            max_length=len(tokens) + sampling.max_tokens if sampling.max_tokens > 0 else self._engine.max_tokens,
            stop_tokens=frozenset() if sampling.ignore_eos else self._engine.model.eos,
        )

    async def _fetch(self, request: pb.GenerateRequest, generation: Generation, report: pb.Report) -> pb.Audit | None:
        """Run the handoff, and start the generation from what it brought or, failing that, from nothing."""
        prefill, ticket = request.pairing.prefill, wire.decode_ticket(request.pairing.ticket)
        report.handoff_id, report.prefill_worker = ticket.handoff_id, prefill.id
        engine, table, skip = self._engine, generation.table, generation.table.reused
        kv_slice = Slice.of(engine.layout, request.tokens, table.blocks, cut=ticket.cut, skip=skip, salt=table.salt)
        receive = MultiRankHandoff(
            engine.ranks, commands.StartReceive(ticket, kv_slice, list(prefill.transfer_addresses))
        )
        call = asyncio.create_task(self._call_prefill(request, skip))
        try:
            try:
                receipt = await _commit(receive, call)
            except HandoffError as error:
                log.warning("handoff %r from %r failed: %s", ticket.handoff_id, prefill.id, error)
                if not isinstance(error, ContractError | HandoffTimeoutError):
                    raise _RetryError(error) from None
                self._fall_back(error, generation, report)
                self._batcher.start(generation, 0)
                return None
            whole, fresh = [await engine.read(table, start, ticket.cut) if request.audit else {} for start in (0, skip)]
            self._batcher.start(generation, ticket.cut)
            report.MergeFrom(transfer_report(receipt))
            report.commit_ms = _ms_since(receive.landed_at)
            await asyncio.wait([call], timeout=self._transfer.stall_timeout)
            reply = call.result() if call.done() else pb.PrefillReply()
        finally:
            call.cancel()
        report.MergeFrom(wire.prefill_report(reply, report.queue_ms))
        if not request.audit:
            return None
        floats = {name: tensor.float().numpy().tobytes() for name, tensor in whole.items()}
        return pb.Audit(prefill_digest=reply.audit_digest, decode_digest=digest(fresh), values=floats)

    async def _call_prefill(self, request: pb.GenerateRequest, skip: int) -> pb.PrefillReply:
        prefill = request.pairing.prefill
        if prefill.http_address:  # a vLLM server, which the gateway has called already
            return pb.PrefillReply()
        message = wire.prefill_request(request, skip)
        stub = service.PrefillStub(self._channels.to(prefill))
        try:
            reply: pb.PrefillReply = await stub.Prefill(message)
        except grpc.RpcError as error:
            lost = PeerLostError(f"{prefill.id} was lost: {rpc.describe(error)}")
            return pb.PrefillReply(failure=wire.encode_failure(lost))
        return reply

    def _fall_back(self, error: DisaggError, generation: Generation, report: pb.Report) -> None:
        if isinstance(error, ContractError) or self._transfer.on_failure == "fail":
            raise error
        waiting = sum(other.is_fallback and len(other.tokens) == other.prompt_tokens for other in self._tickets)
        if waiting >= self._engine.config.decode.max_recomputes:
            limit = f"{self._peer.id} has {waiting} prompts to compute itself, which is decode.max_recomputes"
            raise OverloadedError(f"There was no handoff ({error}), and {limit}.")
        report.fallback, generation.is_fallback = str(error), True
        self._fallbacks += 1


async def _commit(receive: MultiRankHandoff, call: "asyncio.Task[pb.PrefillReply]") -> Receipt:
    """Wait for the commit, or for either side to fail. However this ends, nothing is writing the blocks afterwards."""
    landing = asyncio.ensure_future(receive)
    try:
        await asyncio.wait([landing, call], return_when=asyncio.FIRST_COMPLETED)
        if call.done() and call.result().HasField("failure"):
            error = wire.decode_failure(call.result().failure)
            # A source reports a cancel when this side has stopped it, in which case `receive` knows the real cause.
            if not isinstance(error, HandoffCancelledError) and receive.cancel():
                with contextlib.suppress(HandoffCancelledError):
                    await receive
                raise error
        return await receive
    finally:
        landing.add_done_callback(lambda done: done.cancelled() or done.exception())  # reported through `receive`
        await fence(receive)


def _ms_since(start: float) -> float:
    return round((time.monotonic() - start) * 1e3, 3)


def _count(report: pb.Report, generation: Generation) -> None:
    report.decode_cached_tokens, report.recomputed_tokens = generation.reused or 0, generation.recomputed
    report.draft_tokens, report.preemptions = generation.drafted, generation.preemptions


def _encode_token(choice: SampledToken, reason: str | None, report: pb.Report, audit: bool) -> pb.Token:
    return pb.Token(
        id=choice.token,
        logprob=choice.logprob,
        top=[pb.Logprob(token=token, logprob=logprob) for token, logprob in choice.top],
        finish_reason=reason,
        report=report,
        audit_logits=choice.logits.numpy().tobytes() if audit else None,
    )
