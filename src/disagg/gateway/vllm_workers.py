"""Takes a request through vLLM servers, which do not call each other as reference workers do."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Iterator
from typing import Any

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

from disagg.config.schema import Config
from disagg.engines.vllm.protocol import Offer, api_key
from disagg.errors import (
    ContractError,
    DisaggError,
    HandoffCancelledError,
    HandoffTimeoutError,
    OverloadedError,
    PeerLostError,
    UnavailableError,
)
from disagg.gateway.vllm_http import VllmClient
from disagg.gateway.vllm_seeds import must_start_over, start_over
from disagg.net import rpc, wire
from disagg.v1 import coordinator_pb2 as pb
from disagg.v1 import worker_pb2
from disagg.v1.worker_pb2 import GenerateReply, GenerateRequest, Report
from disagg.v1.worker_pb2_grpc import ConnectorStub, PrefillStub


class VllmWorkers:
    def __init__(self, config: Config, channels: rpc.Channels) -> None:
        self._channels, self._transfer, self._security = channels, config.transfer, config.security
        self._timeout, self._most_recomputes = config.transfer.stall_timeout, config.decode.max_recomputes
        self._http, self._recomputes = VllmClient(self._timeout, api_key(config.security)), Counter[str]()
        self._background: set[asyncio.Task[None]] = set()

    @contextlib.asynccontextmanager
    async def watching(self, peer: pb.Peer) -> AsyncIterator[None]:
        """HTTP has no pings, so a vLLM server that freezes is noticed by a gRPC call that is kept open beside it."""
        if not peer.http_address:
            yield
            return

        async def watch() -> None:
            with contextlib.suppress(grpc.RpcError):
                async for _ in call:
                    pass
            limit.reschedule(0)

        call = HealthStub(self._channels.to(peer)).Watch(HealthCheckRequest())
        try:
            async with asyncio.timeout(None) as limit:
                watcher = asyncio.create_task(watch())
                try:
                    yield
                finally:
                    watcher.cancel()
                    call.cancel()  # cancelling its reader does not reach a call that has only just left the interceptor
        except TimeoutError:
            raise PeerLostError(f"{peer.id} was lost: it stopped answering pings") from None

    async def prefill(self, request: GenerateRequest, report: Report) -> Offer:
        """Afterwards the pairing has vLLM's ticket."""
        pairing, started = request.pairing, time.monotonic()
        async with self.watching(pairing.prefill):
            offer = await self._http.prefill(request)
        pairing.ticket.handoff_id, report.prefill_cached_tokens = offer.remote_request_id, offer.remote_cached_tokens
        pairing.prefill.transfer_addresses[:] = offer.remote_sources
        report.prefill_ms = round((time.monotonic() - started) * 1e3, 3)
        return offer

    async def decode(self, request: GenerateRequest, offer: Offer | None) -> AsyncGenerator[GenerateReply, None]:
        pairing, call, report = request.pairing, None, None
        if pairing.HasField("prefill") and not offer:
            sources, ticket = list(pairing.prefill.transfer_addresses), pairing.ticket
            offer = Offer(remote_request_id=ticket.handoff_id, remote_num_tokens=ticket.cut, remote_sources=sources)
            call = PrefillStub(self._channels.to(pairing.prefill)).Prefill(wire.prefill_request(request))
        if must_start_over(request):
            tokens = start_over(self._http, request)
        else:
            tokens = self._http.decode(request, offer and offer.signed(self._security))
        try:
            try:
                with self._recomputing(pairing):
                    token: worker_pb2.Token | None = await _unless_refused(anext(tokens), call)
                report = await self._report(request, call)
            except DisaggError as error:
                if (cause := await self._cause(request, error)) is None:
                    raise
                if isinstance(cause, ContractError | HandoffTimeoutError | OverloadedError):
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

    def release(self, pairing: pb.Pairing) -> None:
        """Tell prefill that nobody will ask for this handoff, so that it need not wait out its lease."""

        async def tell() -> None:
            with contextlib.suppress(grpc.RpcError):
                await ConnectorStub(self._channels.to(pairing.prefill)).Release(pairing.ticket, timeout=self._timeout)

        self._background.add(task := asyncio.create_task(tell()))
        task.add_done_callback(self._background.discard)

    async def close(self) -> None:
        await asyncio.gather(*self._background)
        await self._http.close()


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
