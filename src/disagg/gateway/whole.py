"""Relays a reply that is not a stream."""

import asyncio
import secrets
from typing import Any

import msgspec

from disagg.errors import DisaggError
from disagg.gateway.attempts import Attempts
from disagg.gateway.body import Fields
from disagg.gateway.exchange import Exchange
from disagg.gateway.failures import HttpReply
from disagg.gateway.reports import correct_usage, describe_choice
from disagg.gateway.request import Api, ClientRequest
from disagg.gateway.workers import Workers, gave_up
from disagg.v1.coordinator_pb2 import Pairing, Peer

_ABORTED = b'"finish_reason":"abort"'  # a completion or a chat has a client's words only in strings, escaped
_LARGE_BYTES = 2**20  # of a reply, after each pass over which other clients get their turn


async def call_alone(workers: Workers, peer: Peer, request: ClientRequest) -> HttpReply:
    """One try at a request that generates nothing. Raises RefusalError for a reply with an error's status."""
    async with Exchange(workers, request, Pairing(handoff_id=secrets.token_hex(8), decode=peer)) as exchange:
        return await exchange.read_whole()


async def read_reply(exchange: Exchange, attempts: Attempts) -> HttpReply:
    """Decode's, with the `disagg` object. Its choices are copied, and never parsed."""
    reply = await exchange.read_whole()
    if exchange.request.api is None:
        return reply
    if exchange.request.api in (Api.COMPLETIONS, Api.CHAT) and _ABORTED in reply.body:
        raise gave_up(exchange.pairing.decode)
    await exchange.until_reported(range(exchange.request.choice_count))
    try:
        fields: dict[str, Any] = msgspec.json.decode(reply.body, type=Fields)
    except msgspec.DecodeError as error:
        raise DisaggError(f"The reply of {exchange.pairing.decode.id} is not a JSON object: {error}.") from None

    if "usage" in fields:
        fields["usage"] = msgspec.json.decode(fields["usage"])
        correct_usage(fields["usage"] or {}, exchange)
    if "choices" in fields and exchange.request.choice_count > 1:
        fields["choices"] = await _describe_choices(fields["choices"], exchange, attempts)
    fields["disagg"] = describe_choice(exchange, attempts, 0)
    await _share(reply.body)
    return HttpReply(reply.status, reply.headers, msgspec.json.encode(fields))


async def _describe_choices(choices: msgspec.Raw, exchange: Exchange, attempts: Attempts) -> list[msgspec.Raw]:
    await _share(choices)
    described = []
    for index, choice in enumerate(msgspec.json.decode(choices, type=list[msgspec.Raw])):
        description = msgspec.json.encode(describe_choice(exchange, attempts, index))
        unclosed = memoryview(choice)[:-1]
        described.append(msgspec.Raw(b"".join([unclosed, b',"disagg":', description, b"}"])))
        await _share(choices)
    return described


async def _share(data: bytes | msgspec.Raw) -> None:
    if len(data) > _LARGE_BYTES:
        await asyncio.sleep(0)
