"""Asks a coordinator for its cluster's status."""

import contextlib

import grpc

from disagg.config.schema import Config
from disagg.errors import UnavailableError
from disagg.net import rpc
from disagg.v1 import coordinator_pb2 as pb
from disagg.v1.coordinator_pb2_grpc import CoordinatorStub

_TIMEOUT_SECONDS = 5.0


def fetch_status(config: Config) -> pb.StatusReply:
    try:
        with contextlib.closing(rpc.Network.of(config).channel(address := config.coordinator.address)) as channel:
            reply: pb.StatusReply = CoordinatorStub(channel).Status(
                pb.StatusRequest(refresh=True), timeout=_TIMEOUT_SECONDS
            )
    except grpc.RpcError as error:
        if error.code() == grpc.StatusCode.UNAUTHENTICATED:
            raise UnavailableError(f"The coordinator at {address} wants its security.token, or DISAGG_TOKEN.") from None
        raise UnavailableError(
            f"No coordinator answers at {address} ({error.code().name}). Is it running, with the same security.tls?"
        ) from None
    return reply


def ready_workers(status: pb.StatusReply) -> set[str]:
    return {worker.worker.peer.id for worker in status.workers if worker.state == "ready"}
