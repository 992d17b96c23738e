"""The routes that need more than a relay: one model of the list, and responses that one worker has stored."""

import asyncio
import dataclasses
from urllib.parse import quote

import msgspec

from disagg.errors import DisaggError
from disagg.gateway.coordinator_client import CoordinatorClient
from disagg.gateway.failures import HttpReply, error_body
from disagg.gateway.request import ClientRequest
from disagg.gateway.whole import call_alone
from disagg.gateway.workers import Workers
from disagg.v1 import coordinator_pb2 as pb


def pick_model(models: HttpReply, name: str) -> HttpReply:
    """vLLM has no GET /v1/models/NAME, but OpenAI's clients call it."""
    for model in msgspec.json.decode(models.body)["data"]:
        if model["id"] == name:
            return HttpReply.of(model)
    return HttpReply.of(error_body(404, "That model is not served here.", code="model_not_found"), 404)


async def find_response(
    response_id: str, request: ClientRequest, coordinator: CoordinatorClient, workers: Workers
) -> str:
    """The id of the decode worker that has stored a response, or nothing. vLLM stores them only if it is told to."""
    target = f"/v1/responses/{quote(response_id, safe='')}"
    lookup = dataclasses.replace(request, method="GET", target=target, body=b"", api=None)

    async def ask(peer: pb.Peer) -> str:
        try:
            await call_alone(workers, peer, lookup)
        except DisaggError:
            return ""
        return peer.id

    status = await coordinator.status(refresh=False)
    decodes = [each.worker for each in status.workers if each.worker.role == pb.ROLE_DECODE and each.state == "ready"]
    return max(await asyncio.gather(*(ask(worker.peer) for worker in decodes)), default="")
