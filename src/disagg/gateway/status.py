"""The cluster's state as JSON, for `/status` and `disagg status`."""

from typing import Any

from disagg.gateway.replies import fields_of
from disagg.v1 import coordinator_pb2 as pb


def describe_status(reply: pb.StatusReply) -> dict[str, Any]:
    return {
        "can_serve": reply.can_serve,
        "workers": [
            {
                "id": status.worker.peer.id,
                "role": "prefill" if status.worker.role == pb.ROLE_PREFILL else "decode",
                "pid": status.worker.pid,
                "state": status.state,
                "address": status.worker.peer.address,
                "engine": "vllm" if status.worker.peer.http_address else "reference",
                "model": status.worker.model.name,
                "max_tokens": status.worker.max_tokens,
                "ranks": status.worker.layout.tensor_parallel * len(status.worker.layout.stages),
                **{
                    name: value
                    for name, value in fields_of(status.load).items()
                    if name not in ("handoffs", "draining")
                },
                "transports": list(status.load.transports),
                "store": dict(status.load.store) or None,
                "index": status.index or None,
                "events": {key: getattr(status.worker.events, key) or None for key in ("events", "replay", "recover")},
            }
            for status in reply.workers
        ],
        "incompatible": [
            {
                "prefill": pair.prefill,
                "decode": pair.decode,
                "field": pair.failure.field,
                "found": pair.failure.found,
                "expected": pair.failure.expected,
                "reason": pair.failure.message,
            }
            for pair in reply.mismatches
        ],
        "unreachable": [
            {"prefill": pair.prefill, "decode": pair.decode, "reason": pair.failure.message}
            for pair in reply.unreachable
        ],
        "hints_missed": reply.hints_missed,
        "moving": _moving(reply),
        "handoffs": {"validated": reply.validated, "refused": dict(reply.refused)},
    }


def _moving(reply: pb.StatusReply) -> list[dict[str, Any]]:
    """Each side lists its own handoffs. One that prefill has not heard of is still queued on decode."""
    found: dict[str, dict[str, Any]] = {}
    for status in (status for status in reply.workers if status.state != "lost"):
        for progress in status.load.handoffs:
            unknown = {"prefill": None, "decode": None, "stage": "queue", "computed": 0}
            entry = found.setdefault(progress.handoff_id, {"id": progress.handoff_id, "cut": progress.cut, **unknown})
            if status.worker.role == pb.ROLE_PREFILL:
                entry |= {"prefill": status.worker.peer.id, "stage": progress.stage, "computed": progress.computed}
            else:
                entry["decode"] = status.worker.peer.id
    return list(found.values())
