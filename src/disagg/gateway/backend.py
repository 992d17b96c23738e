"""The gateway's calls to the coordinator and the decode workers."""

from collections.abc import AsyncGenerator

import grpc

from disagg import rpc, wire
from disagg.errors import PeerLostError, UnavailableError
from disagg.v1 import coordinator_pb2 as pb
from disagg.v1 import worker_pb2
from disagg.v1.coordinator_pb2_grpc import CoordinatorStub
from disagg.v1.worker_pb2_grpc import DecodeStub


class Backend:
    def __init__(self, coordinator: str, timeout: float) -> None:
        self._coordinator, self._timeout = coordinator, timeout
        self._channels = rpc.Channels()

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

    async def generate(self, request: worker_pb2.GenerateRequest) -> AsyncGenerator[worker_pb2.GenerateReply, None]:
        """Closing the generator cancels the request on both workers."""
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

    async def close(self) -> None:
        await self._channels.close()

    def _stub(self) -> CoordinatorStub:
        return CoordinatorStub(self._channels.to(self._coordinator))

    def _unavailable(self, error: grpc.RpcError) -> UnavailableError:
        return UnavailableError(f"No coordinator answers at {self._coordinator} ({error.code().name}).")
