"""`disagg status`."""

import grpc

from disagg import rpc
from disagg.cli.output import print_json, print_table
from disagg.config.schema import Config
from disagg.errors import UnavailableError
from disagg.gateway.status import describe_status
from disagg.v1 import coordinator_pb2 as pb
from disagg.v1.coordinator_pb2_grpc import CoordinatorStub

_TIMEOUT_SECONDS = 5.0


def fetch_status(address: str) -> pb.StatusReply:
    try:
        with grpc.insecure_channel(address, rpc.OPTIONS) as channel:
            reply: pb.StatusReply = CoordinatorStub(channel).Status(
                pb.StatusRequest(refresh=True), timeout=_TIMEOUT_SECONDS
            )
    except grpc.RpcError as error:
        raise UnavailableError(
            f"No coordinator answers at {address} ({error.code().name}). Is `disagg up` running?"
        ) from None
    return reply


def run_status(config: Config, as_json: bool) -> bool:
    """Whether a request can be served."""
    status = describe_status(fetch_status(config.coordinator.address))
    if as_json:
        print_json(status)
        return bool(status["can_serve"])
    print_table(
        ("worker", "state", "pid", "requests", "blocks", "slots", "cached", "path", "fallbacks"),
        (
            (
                *(worker[key] for key in ("id", "state", "pid", "requests")),
                *(f"{worker[f'{kind}_in_use']}/{worker[f'{kind}_total']}" for kind in ("blocks", "slots")),
                worker["blocks_cached"] + worker["slots_cached"],
                "+".join(worker["transports"]) or "-",
                worker["fallbacks"],
            )
            for worker in status["workers"]
        ),
    )
    refused = ", ".join(f"{count} {violation}" for violation, count in status["handoffs"]["refused"].items())
    print(f"\nHandoffs validated: {status['handoffs']['validated']}. Refused: {refused or 'none'}.")
    for pair in status["incompatible"]:
        print(f"{pair['prefill']} and {pair['decode']} cannot pair: {pair['reason']}.")
    if not status["can_serve"]:
        print("No request can be served.")
    return bool(status["can_serve"])
