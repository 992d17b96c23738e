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
                **fields_of(status.load),
                "transports": list(status.load.transports),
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
        "handoffs": {"validated": reply.validated, "refused": dict(reply.refused)},
    }
