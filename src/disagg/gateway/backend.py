"""The gateway's calls to the coordinator and the workers.

A reference decode worker calls a reference prefill worker itself. With vLLM on either side, the gateway calls both.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Coroutine
from typing import Any

import grpc

from disagg import rpc, wire
from disagg.config.schema import Config
from disagg.errors import ContractError, DisaggError, PeerLostError, RequestError, UnavailableError
from disagg.gateway.vllm import VllmClient
from disagg.v1 import coordinator_pb2 as pb
from disagg.v1 import worker_pb2
from disagg.v1.coordinator_pb2_grpc import CoordinatorStub
from disagg.v1.worker_pb2 import GenerateReply, GenerateRequest, Report
from disagg.v1.worker_pb2_grpc import ConnectorStub, DecodeStub, PrefillStub
from disagg.vllm_protocol import Offer


class Backend:
    def __init__(self, config: Config) -> None:
        self._coordinator, self._transfer = config.coordinator.address, config.transfer
        self._timeout = config.transfer.stall_timeout
        self._channels, self._vllm = rpc.Channels(), VllmClient(self._timeout)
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
        offer = await self._prefill_on_vllm(request, known) if pairing.prefill.http_address else None
        replies = self._decode_on_vllm(request, offer) if pairing.decode.http_address else self._decode(request)
        try:
            async with contextlib.aclosing(replies):
                async for reply in replies:
                    offer = None
                    if reply.HasField("token"):
                        reply.token.report.MergeFrom(known)
                    yield reply
        finally:
            if offer:  # decode may never have seen it, and only the lease would free its blocks
                self._in_background(self._release(pairing))

    async def close(self) -> None:
        await asyncio.gather(*self._background)
        await self._vllm.close()
        await self._channels.close()

    async def _decode(self, request: GenerateRequest) -> AsyncGenerator[GenerateReply, None]:
        decode = request.pairing.decode
        call = DecodeStub(self._channels.to(decode.address)).Generate(request)
        try:
            async for reply in call:
                if reply.HasField("failure"):
                    raise wire.decode_failure(reply.failure)
                yield reply
        except grpc.RpcError as error:
            raise PeerLostError(f"{decode.id} was lost: {rpc.describe(error)}") from None
        finally:
            call.cancel()

    async def _prefill_on_vllm(self, request: GenerateRequest, report: Report) -> Offer | None:
        """Afterwards the pairing has vLLM's ticket, or else says why there is none."""
        pairing, started = request.pairing, time.monotonic()
        try:
            offer = await self._vllm.prefill(request)
        except RequestError:
            raise
        except DisaggError as error:
            pairing.ClearField("prefill")
            pairing.fallback = str(error)
            return None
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
            call = PrefillStub(self._channels.to(pairing.prefill.address)).Prefill(wire.prefill_request(request))
        try:
            async with contextlib.aclosing(self._vllm.decode(request, offer)) as tokens:
                async for token in tokens:
                    report = report or await self._report(request, call)
                    token.report.CopyFrom(report)
                    yield GenerateReply(token=token)
        except DisaggError:
            if report is None:  # vLLM says only that it failed; its connector may know why
                await self._report(request, None, failed=True)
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
            connector = ConnectorStub(self._channels.to(pairing.decode.address))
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
            await ConnectorStub(self._channels.to(pairing.prefill.address)).Release(
                pairing.ticket, timeout=self._timeout
            )

    def _in_background(self, work: Coroutine[Any, Any, None]) -> None:
        self._background.add(task := asyncio.create_task(work))
        task.add_done_callback(self._background.discard)

    def _stub(self) -> CoordinatorStub:
        return CoordinatorStub(self._channels.to(self._coordinator))

    def _unavailable(self, error: grpc.RpcError) -> UnavailableError:
        return UnavailableError(f"No coordinator answers at {self._coordinator} ({error.code().name}).")
