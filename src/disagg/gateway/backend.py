"""The gateway's calls to the coordinator and the workers.

A reference decode worker calls a reference prefill worker itself. With vLLM on either side, the gateway calls both.
"""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Coroutine, Iterator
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
    HandoffTimeoutError,
    OverloadedError,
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
        self._timeout, self._security = config.transfer.stall_timeout, config.security
        self._recomputes, self._most_recomputes = Counter[str](), config.decode.max_recomputes  # on vLLM workers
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
                async for _ in HealthStub(self._channels.to(peer)).Watch(HealthCheckRequest()):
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
        call = DecodeStub(self._channels.to(decode)).Generate(request)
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
        if pairing.HasField("prefill") and not offer:
            sources, ticket = list(pairing.prefill.transfer_addresses), pairing.ticket
            offer = Offer(remote_request_id=ticket.handoff_id, remote_num_tokens=ticket.cut, remote_sources=sources)
            call = PrefillStub(self._channels.to(pairing.prefill)).Prefill(wire.prefill_request(request))
        tokens = self._vllm.decode(request, offer and offer.signed(self._security))
        try:
            try:
                with self._recomputing(pairing):
                    token: worker_pb2.Token | None = await _unless_refused(anext(tokens), call)
                report = await self._report(request, call)
            except DisaggError as error:
                if (cause := await self._cause(request, error)) is None:
                    raise
                if not request.may_retry or isinstance(cause, ContractError | HandoffTimeoutError | OverloadedError):
                    raise cause from None
                yield GenerateReply(retry=wire.encode_failure(cause))
                return
            while token is not None:
                token.report.CopyFrom(report)
                yield GenerateReply(token=token)
                token = await anext(tokens, None)
        finally:
            await tokens.aclose()
            if call is not None:
                call.cancel()

    @contextlib.contextmanager
    def _recomputing(self, pairing: pb.Pairing) -> Iterator[None]:
        """What a reference worker does for itself about a fallback."""
        name, count = pairing.decode.id, int(pairing.HasField("fallback"))
        if count and self._transfer.on_failure == "fail":
            raise UnavailableError(pairing.fallback)
        if count and self._recomputes[name] >= self._most_recomputes:
            raise OverloadedError(f"There was no handoff ({pairing.fallback}), and {name} is at decode.max_recomputes.")
        self._recomputes += {name: count}
        try:
            yield
        finally:
            self._recomputes -= {name: count}

    async def _cause(self, request: GenerateRequest, error: DisaggError) -> DisaggError | None:
        """Why the handoff failed, if it did. vLLM says only that the request has; its connector may know more."""
        if isinstance(error, _RefusedError):
            return error.cause
        outcome = await self._outcome(request.pairing) if request.pairing.HasField("prefill") else None
        return wire.decode_failure(outcome.failure) if outcome and outcome.HasField("failure") else None

    async def _outcome(self, pairing: pb.Pairing) -> worker_pb2.HandoffOutcome:
        outcome = worker_pb2.HandoffOutcome()
        with contextlib.suppress(grpc.RpcError):
            connector = ConnectorStub(self._channels.to(pairing.decode))
            outcome = await connector.GetOutcome(pairing.ticket, timeout=self._timeout)
        return outcome

    async def _report(self, request: GenerateRequest, call: Any) -> Report:
        """Raises a contract violation, which vLLM may have recomputed."""
        pairing = request.pairing
        report = Report(decode_worker=pairing.decode.id, recomputed_tokens=len(request.tokens))
        if pairing.HasField("fallback"):
            report.fallback = pairing.fallback
        if not pairing.HasField("prefill"):
            return report
        report.handoff_id, report.prefill_worker = pairing.ticket.handoff_id, pairing.prefill.id
        outcome = await self._outcome(pairing)
        with contextlib.suppress(grpc.RpcError, TimeoutError):
            if call is not None and outcome.report.HasField("transport"):
                report.MergeFrom(wire.prefill_report(await asyncio.wait_for(call, self._timeout)))
        report.MergeFrom(outcome.report)
        if outcome.HasField("failure"):
            if isinstance(error := wire.decode_failure(outcome.failure), ContractError):
                raise error
            report.fallback = str(error)
        return report

    async def _release(self, pairing: pb.Pairing) -> None:
        with contextlib.suppress(grpc.RpcError):
            await ConnectorStub(self._channels.to(pairing.prefill)).Release(pairing.ticket, timeout=self._timeout)

    def _in_background(self, work: Coroutine[Any, Any, None]) -> None:
        self._background.add(task := asyncio.create_task(work))
        task.add_done_callback(self._background.discard)

    def _stub(self) -> CoordinatorStub:
        return CoordinatorStub(self._channels.to(pb.Peer(address=self._coordinator)))

    def _unavailable(self, error: grpc.RpcError) -> UnavailableError:
        return UnavailableError(f"No coordinator answers at {self._coordinator} ({error.code().name}).")


class _RefusedError(DisaggError):
    def __init__(self, cause: DisaggError) -> None:
        self.cause = cause


async def _unless_refused(first: Awaitable[worker_pb2.Token], call: Any) -> worker_pb2.Token:
    """A prefill worker that turns a request away never offers it, so decode would wait for all of `queue_timeout`."""

    async def refusal() -> DisaggError:
        try:
            reply = await asyncio.shield(call)
        except grpc.RpcError as error:
            return PeerLostError(f"the prefill worker was lost: {rpc.describe(error)}")
        failure = wire.decode_failure(reply.failure)
        if not reply.HasField("failure") or isinstance(failure, HandoffCancelledError):  # then decode knows more
            await asyncio.Event().wait()
        return failure

    if call is None:
        return await first
    token, refused = asyncio.ensure_future(first), asyncio.create_task(refusal())
    try:
        await asyncio.wait([token, refused], return_when=asyncio.FIRST_COMPLETED)
        if not token.done():
            raise _RefusedError(refused.result())
        return token.result()
    finally:
        for task in (token, refused):
            task.cancel()
        await asyncio.wait([token])
