"""The gateway's calls to the coordinator and the workers.

A reference decode worker calls a reference prefill worker itself. With vLLM on either side, the gateway calls both.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterator, Coroutine
from typing import Any

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

from disagg import rpc, wire
from disagg.config.schema import Config
from disagg.errors import (
    ContractError,
    DisaggError,
    HandoffCancelledError,
    PeerLostError,
    RequestError,
    UnavailableError,
)
from disagg.gateway.vllm import VllmClient
from disagg.v1 import coordinator_pb2 as pb
from disagg.v1 import worker_pb2
from disagg.v1.coordinator_pb2_grpc import CoordinatorStub
from disagg.v1.worker_pb2 import GenerateReply, GenerateRequest, Report
from disagg.v1.worker_pb2_grpc import ConnectorStub, DecodeStub, PrefillStub
from disagg.vllm_protocol import Offer, api_key


class Backend:
    def __init__(self, config: Config) -> None:
        self._coordinator, self._transfer = config.coordinator.address, config.transfer
        self._timeout = config.transfer.stall_timeout
        self._channels, self._vllm = (
            rpc.Channels(rpc.Network.of(config)),
            VllmClient(self._timeout, api_key(config.security)),
        )
        self._background: set[asyncio.Task[None]] = set()

    async def status(self, *, refresh: bool) -> pb.StatusReply:
        try:
            reply: pb.StatusReply = await self._stub().Status(pb.StatusRequest(refresh=refresh), timeout=self._timeout)
        except grpc.RpcError as error:
            raise self._unavailable(error) from None
        return reply

    async def pair(self, request: pb.PairRequest) -> pb.Pairing:
        try:
            reply: pb.PairReply = await self._stub().Pair(request, timeout=self._timeout)
        except grpc.RpcError as error:
            raise self._unavailable(error) from None
        if reply.HasField("failure"):
            raise wire.decode_failure(reply.failure)
        return reply.pairing

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[GenerateReply, None]:
        """Closing the generator cancels the request on both workers."""
        pairing, known = request.pairing, Report()
        offer = None
        try:
            offer = await self._prefill_on_vllm(request, known) if pairing.prefill.http_address else None
        except RequestError:
            raise
        except DisaggError as error:
            if request.may_retry:
                yield GenerateReply(retry=wire.encode_failure(error))
                return
            pairing.ClearField("prefill")
            pairing.fallback = str(error)
        replies = self._decode_on_vllm(request, offer) if pairing.decode.http_address else self._decode(request)
        try:
            async with contextlib.aclosing(replies):
                async for reply in replies:
                    if reply.HasField("token"):
                        offer = None
                        reply.token.report.MergeFrom(known)
                    yield reply
        finally:
            if offer:  # decode may never have seen it, and only the lease would free its blocks
                self._in_background(self._release(pairing))

    @contextlib.asynccontextmanager
    async def watching(self, peer: pb.Peer) -> AsyncIterator[None]:
        """HTTP has no pings, so a vLLM server that freezes is noticed by a gRPC call that is kept open beside it."""
        if not peer.http_address:
            yield
            return

        async def watch() -> None:
            with contextlib.suppress(grpc.RpcError):
                async for _ in HealthStub(self._to(peer)).Watch(HealthCheckRequest()):
                    pass
            limit.reschedule(0)

        try:
            async with asyncio.timeout(None) as limit:
                watcher = asyncio.create_task(watch())
                try:
                    yield
                finally:
                    watcher.cancel()
        except TimeoutError:
            raise PeerLostError(f"{peer.id} was lost: it stopped answering pings") from None

    async def close(self) -> None:
        await asyncio.gather(*self._background)
        await self._vllm.close()
        await self._channels.close()

    async def _decode(self, request: GenerateRequest) -> AsyncGenerator[GenerateReply, None]:
        decode = request.pairing.decode
        call = DecodeStub(self._to(decode)).Generate(request)
        try:
            async for reply in call:
                if reply.HasField("failure"):
                    raise wire.decode_failure(reply.failure)
                yield reply
        except grpc.RpcError as error:
            raise PeerLostError(f"{decode.id} was lost: {rpc.describe(error)}") from None
        finally:
            call.cancel()

    async def _prefill_on_vllm(self, request: GenerateRequest, report: Report) -> Offer:
        """Afterwards the pairing has vLLM's ticket."""
        pairing, started = request.pairing, time.monotonic()
        async with self.watching(pairing.prefill):
            offer = await self._vllm.prefill(request)
        pairing.ticket.handoff_id, report.prefill_cached_tokens = offer.remote_request_id, offer.remote_cached_tokens
        pairing.prefill.transfer_addresses[:] = offer.remote_sources
        report.prefill_ms = round((time.monotonic() - started) * 1e3, 3)
        return offer

    async def _decode_on_vllm(
        self, request: GenerateRequest, offer: Offer | None
    ) -> AsyncGenerator[GenerateReply, None]:
        pairing, call, report = request.pairing, None, None
        if pairing.HasField("fallback") and self._transfer.on_failure == "fail":
            raise UnavailableError(pairing.fallback)
        if pairing.HasField("prefill") and not offer:
            sources, ticket = list(pairing.prefill.transfer_addresses), pairing.ticket
            offer = Offer(remote_request_id=ticket.handoff_id, remote_num_tokens=ticket.cut, remote_sources=sources)
            call = PrefillStub(self._to(pairing.prefill)).Prefill(wire.prefill_request(request))
        try:
            async with contextlib.aclosing(self._vllm.decode(request, offer)) as tokens:
                async for token in tokens:
                    report = report or await self._report(request, call)
                    token.report.CopyFrom(report)
                    yield GenerateReply(token=token)
        except DisaggError:
            try:
                if report is None:  # vLLM says only that it failed; its connector may know why
                    await self._report(request, None, failed=True)
            except (PeerLostError, HandoffCancelledError) as error:
                if not request.may_retry:
                    raise
                yield GenerateReply(retry=wire.encode_failure(error))
                return
            raise
        finally:
            if call is not None:
                call.cancel()

    async def _report(self, request: GenerateRequest, call: Any, *, failed: bool = False) -> Report:
        """Raises why the handoff failed, if the request has or must."""
        pairing = request.pairing
        report = Report(decode_worker=pairing.decode.id, recomputed_tokens=len(request.tokens))
        if pairing.HasField("fallback"):
            report.fallback = pairing.fallback
        if not pairing.HasField("prefill"):
            return report
        report.handoff_id, report.prefill_worker = pairing.ticket.handoff_id, pairing.prefill.id
        outcome = worker_pb2.HandoffOutcome()
        with contextlib.suppress(grpc.RpcError, TimeoutError):
            connector = ConnectorStub(self._to(pairing.decode))
            outcome = await connector.GetOutcome(pairing.ticket, timeout=self._timeout)
            if call is not None and outcome.report.HasField("transport"):
                report.MergeFrom(wire.prefill_report(await asyncio.wait_for(call, self._timeout)))
        report.MergeFrom(outcome.report)
        if outcome.HasField("failure"):
            if isinstance(error := wire.decode_failure(outcome.failure), ContractError) or failed:
                raise error
            report.fallback = str(error)
        return report

    async def _release(self, pairing: pb.Pairing) -> None:
        with contextlib.suppress(grpc.RpcError):
            await ConnectorStub(self._to(pairing.prefill)).Release(pairing.ticket, timeout=self._timeout)

    def _in_background(self, work: Coroutine[Any, Any, None]) -> None:
        self._background.add(task := asyncio.create_task(work))
        task.add_done_callback(self._background.discard)

    def _to(self, peer: pb.Peer) -> grpc.aio.Channel:
        return self._channels.to(peer.address, peer.incarnation)

    def _stub(self) -> CoordinatorStub:
        return CoordinatorStub(self._channels.to(self._coordinator))

    def _unavailable(self, error: grpc.RpcError) -> UnavailableError:
        return UnavailableError(f"No coordinator answers at {self._coordinator} ({error.code().name}).")
