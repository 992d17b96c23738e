"""Who, besides the two sides, must approve a handoff before any KV moves."""

from typing import Protocol

import grpc

from disagg.config.schema import SecurityConfig
from disagg.contract.layout import Layout
from disagg.contract.slices import Slice, Ticket
from disagg.errors import PeerLostError
from disagg.net import rpc, versions, wire
from disagg.v1 import coordinator_pb2 as pb
from disagg.v1.coordinator_pb2_grpc import CoordinatorStub


class Control(Protocol):
    def validate(self, ticket: Ticket, source: tuple[Layout, Slice], destination: tuple[Layout, Slice]) -> None:
        """Return to approve, or raise HandoffError. It is called on one of the agent's threads, and may block."""


class CoordinatorControl:
    """Has the coordinator at `address` validate each handoff. Without its answer in `timeout` seconds, none moves."""

    def __init__(self, address: str, *, timeout: float = 10.0, security: SecurityConfig | None = None) -> None:
        self._address = address
        self._timeout = timeout
        self._stub = CoordinatorStub(rpc.Network(security or SecurityConfig(), timeout).channel(address))

    def validate(self, ticket: Ticket, source: tuple[Layout, Slice], destination: tuple[Layout, Slice]) -> None:
        request = pb.ValidateRequest(
            ticket=wire.encode_ticket(ticket), source=_declare(*source), destination=_declare(*destination)
        )
        try:
            reply = self._stub.Validate(request, timeout=self._timeout, wait_for_ready=True)
        except grpc.RpcError as error:
            coordinator = f"the coordinator at {self._address}"
            version = versions.server_version(error)
            if version:
                raise versions.mismatch_violation(coordinator, version) from None
            raise PeerLostError(f"{coordinator} did not validate: {rpc.describe(error)}") from None
        if reply.HasField("failure"):
            raise wire.decode_failure(reply.failure)


def _declare(layout: Layout, kv_slice: Slice) -> pb.Declaration:
    return pb.Declaration(layout=wire.encode_layout(layout), slice=wire.encode_slice(kv_slice))
