"""The gateway's calls to the coordinator and the workers.

A reference decode worker calls a reference prefill worker itself. With vLLM on either side, the gateway calls both.
"""

import contextlib
import logging
from collections.abc import AsyncGenerator

import grpc

from disagg.config.schema import Config
from disagg.errors import (
    DisaggError,
    PeerLostError,
    RequestError,
    UnavailableError,
)
from disagg.gateway.vllm_workers import VllmWorkers
from disagg.net import rpc, versions, wire
from disagg.v1 import coordinator_pb2 as pb
from disagg.v1.coordinator_pb2_grpc import CoordinatorStub
from disagg.v1.worker_pb2 import GenerateReply, GenerateRequest, Report
from disagg.v1.worker_pb2_grpc import DecodeStub

log = logging.getLogger(__name__)


class RetryableHandoffError(DisaggError):
    """A handoff failed, but the decode worker is well and its blocks are free. Another prefill worker may be tried."""


class ClusterClient:
    def __init__(self, config: Config) -> None:
        self._coordinator, self._timeout = config.coordinator.address, config.transfer.stall_timeout
        self._channels = rpc.Channels(rpc.Network.of(config))
        self._vllm = VllmWorkers(config, self._channels)
        self._logged_version: str | None = None  # of the latest coordinator that ran another one
        self.watching = self._vllm.watching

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
        try:
            offer = await self._vllm.prefill(request, known) if pairing.prefill.http_address else None
        except RequestError:
            raise
        except DisaggError as error:
            raise RetryableHandoffError(str(error)) from None
        replies = self._vllm.decode(request, offer) if pairing.decode.http_address else self._decode(request)
        try:
            async with contextlib.aclosing(replies):
                async for reply in replies:
                    if reply.HasField("retry"):
                        raise RetryableHandoffError(reply.retry.message)
                    if reply.HasField("token"):
                        offer = None
                        reply.token.report.MergeFrom(known)
                    yield reply
        finally:
            if offer:  # decode may never have seen it
                self._vllm.release(pairing)

    async def close(self) -> None:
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

    def _stub(self) -> CoordinatorStub:
        return CoordinatorStub(self._channels.to(pb.Peer(address=self._coordinator)))

    def _unavailable(self, error: grpc.RpcError) -> UnavailableError:
        version = versions.server_version(error)
        if not version:
            return UnavailableError(f"No coordinator answers at {self._coordinator} ({error.code().name}).")
        message = versions.mismatch(f"The coordinator at {self._coordinator}", version) + "."
        if version != self._logged_version:
            self._logged_version = version
            log.error("%s", message)
        return UnavailableError(message)
