"""The contract's values and errors, to and from protobuf."""

from typing import Any, TypeVar, cast

import numpy as np
from google.protobuf.message import DecodeError, Message

from disagg import errors
from disagg.contract.layout import Group, Layout, TensorSpec
from disagg.contract.slices import Slice, Ticket
from disagg.errors import ContractError, DisaggError, HandoffError, RequestError, Violation
from disagg.v1 import contract_pb2 as pb
from disagg.v1.worker_pb2 import GenerateRequest, PrefillReply, PrefillRequest, Report

M = TypeVar("M", bound=Message)

# Limits on what a peer may declare, so that no message can make planning slow.
MAX_RANKS, MAX_TENSORS, MAX_LAYERS, MAX_HEADS, MAX_BLOCK_IDS = 256, 1024, 4096, 2**16, 2**21

_PLAIN_ERRORS: dict[int, type[DisaggError]] = {  # a subclass comes before its base
    pb.Failure.KIND_RESOURCE_EXHAUSTED: errors.ResourceExhaustedError,
    pb.Failure.KIND_PEER_LOST: errors.PeerLostError,
    pb.Failure.KIND_TIMEOUT: errors.HandoffTimeoutError,
    pb.Failure.KIND_CANCELLED: errors.HandoffCancelledError,
    pb.Failure.KIND_OVERLOADED: errors.OverloadedError,
    pb.Failure.KIND_UNAVAILABLE: errors.UnavailableError,
}


def parse_note(kind: type[M], note: bytes) -> M:
    try:
        return kind.FromString(note)
    except DecodeError:
        raise errors.PeerLostError(f"the peer sent a malformed {kind.__name__} message") from None


def encode_layout(layout: Layout) -> pb.Layout:
    def tensor(spec: TensorSpec) -> pb.TensorSpec:
        axes = [pb.Axis(name=name, size=size) for name, size in spec.axes.items()]
        return pb.TensorSpec(**{**vars(spec), "axes": axes})

    groups = [pb.Group(**{**vars(group), "tensors": map(tensor, group.tensors)}) for group in layout.groups]
    return pb.Layout(**{**vars(layout), "groups": groups})


def decode_layout(message: pb.Layout) -> Layout:
    """Raises ContractError if it is not a sound layout."""

    def tensor(spec: pb.TensorSpec) -> TensorSpec:
        axes = {axis.name: axis.size for axis in spec.axes}
        return TensorSpec(spec.name, spec.dtype, axes, spec.heads, spec.replicated, spec.block_format)

    def group(spec: pb.Group) -> Group:
        return Group(
            spec.name,
            spec.layers,
            [tensor(each) for each in spec.tensors],
            spec.blocks,
            spec.block_size,
            spec.window if spec.HasField("window") else None,
            cast(Any, spec.kind),
            spec.window_alignment,
        )

    for field, count, limit in (
        ("ranks", max(1, message.tensor_parallel) * max(1, len(message.stages)), MAX_RANKS),
        ("tensors", sum(max(1, len(spec.tensors)) for spec in message.groups), MAX_TENSORS),
        ("layers", sum(len(spec.layers) for spec in message.groups), MAX_LAYERS),
        ("heads", max((tensor.heads for spec in message.groups for tensor in spec.tensors), default=0), MAX_HEADS),
    ):
        if count > limit:
            raise ContractError(
                Violation.GEOMETRY_MISMATCH, f"the layout's count of {field}", count, f"at most {limit}"
            )
    try:
        groups = [group(spec) for spec in message.groups]
        return Layout(
            message.weights, groups, message.settings, message.tensor_parallel, message.stages, message.replica
        )
    except errors.ConfigError as error:
        raise ContractError(Violation.GEOMETRY_MISMATCH, "the layout", f"malformed ({error})", "sound") from None


def encode_ticket(ticket: Ticket) -> pb.Ticket:
    return pb.Ticket(**vars(ticket))


def decode_ticket(message: pb.Ticket) -> Ticket:
    return Ticket(message.handoff_id, message.cut, message.attempt)


def encode_slice(kv_slice: Slice) -> pb.Slice:
    blocks = {group: np.asarray(ids, "<i8").tobytes() for group, ids in kv_slice.blocks.items()}
    return pb.Slice(**{**vars(kv_slice), "blocks": blocks})


def decode_slice(message: pb.Slice) -> Slice:
    for group, ids in message.blocks.items():
        if len(ids) % 8:
            raise ContractError(Violation.BAD_BLOCK_ID, f"the {group} list", f"{len(ids)} bytes", "whole 8-byte ids")
        if len(ids) > 8 * MAX_BLOCK_IDS:
            field = f"the length of the {group} list"
            raise ContractError(Violation.LIST_TOO_LONG, field, len(ids) // 8, f"at most {MAX_BLOCK_IDS}")
    blocks = {group: np.frombuffer(ids, "<i8") for group, ids in message.blocks.items()}
    return Slice(message.cut, message.skip, message.content, blocks, message.seed_position, message.write_from)


def prefill_request(request: GenerateRequest, skip: int = 0) -> PrefillRequest:
    return PrefillRequest(
        ticket=request.pairing.ticket,
        incarnation=request.pairing.prefill.incarnation,
        tokens=request.tokens,
        cache_salt=request.cache_salt,
        audit=request.audit,
        audit_from=skip,
    )


def prefill_report(reply: PrefillReply, queued_ms: float = 0.0) -> Report:
    """Prefill's part of a report. `queued_ms` is how long the request had waited before it got there."""
    queue_ms, prefill_ms = round(queued_ms + reply.queue_ms, 3), round(reply.prefill_ms, 3)
    report = Report(queue_ms=queue_ms, prefill_ms=prefill_ms, store_miss=reply.store_miss or None)
    report.prefill_cached_tokens, report.store_tokens = reply.cached_tokens, reply.store_tokens
    return report


def encode_failure(error: DisaggError) -> pb.Failure:
    failure = pb.Failure(message=str(error))
    if isinstance(error, ContractError):
        failure.MergeFrom(pb.Failure(kind=pb.Failure.KIND_CONTRACT, **vars(error)))
    elif isinstance(error, RequestError):
        failure.MergeFrom(pb.Failure(kind=pb.Failure.KIND_REQUEST, field=error.param))
    else:
        failure.kind = cast(Any, next((kind for kind, cls in _PLAIN_ERRORS.items() if isinstance(error, cls)), 0))
    return failure


def decode_failure(message: pb.Failure) -> DisaggError:
    if message.kind == pb.Failure.KIND_CONTRACT and message.violation in Violation.__members__:
        return ContractError(Violation(message.violation), message.field, message.found, message.expected)
    if message.kind == pb.Failure.KIND_REQUEST:
        return RequestError(message.message, message.field or None)
    return _PLAIN_ERRORS.get(message.kind, HandoffError)(message.message)
