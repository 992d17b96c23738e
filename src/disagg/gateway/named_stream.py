"""Relays a stream of /v1/responses or /v1/messages. Its events have names, and no token ids to resume from."""

from disagg.errors import PeerLostError
from disagg.gateway import events
from disagg.gateway.attempts import Attempts
from disagg.gateway.client import HttpClient
from disagg.gateway.exchange import Exchange
from disagg.gateway.metrics import Timer
from disagg.gateway.reports import correct_usage, describe_choice

_WITH_USAGE = {b"message_start", b"message_delta", b"response.completed", b"response.incomplete"}
_LAST = {b"message_stop", b"response.completed", b"response.incomplete", b"response.failed", b"error"}


async def relay_named_events(exchange: Exchange, attempts: Attempts, client: HttpClient, timer: Timer) -> None:
    has_ended = False
    async for batch in events.read_events(exchange):
        output = []
        for event in batch:
            name = event.partition(b"\n")[0].removeprefix(b"event: ")
            if name == b"error":
                await exchange.raise_cause()
            if name.endswith((b".delta", b"block_delta")):
                timer.count(0, 1)
            has_ended = has_ended or name in _LAST
            if name in _WITH_USAGE:
                output.append(await _completed(event, name, exchange, attempts))
            else:
                output.append(event + events.END)
        if not client.has_headers:
            await client.begin_stream(exchange.headers)
        await client.write(b"".join(output))
    if not has_ended:
        raise PeerLostError(f"{exchange.pairing.decode.id} ended the answer early")
    await client.end(b"")


async def _completed(event: bytes, name: bytes, exchange: Exchange, attempts: Attempts) -> bytes:
    data = events.parse(event)
    if data is None:
        return event + events.END
    reply = data.get("response") or data.get("message") or data
    if name != b"message_start":  # which must not keep the first token waiting
        await exchange.until_reported(range(1))
        reply["disagg"] = describe_choice(exchange, attempts, 0)
    correct_usage(reply.get("usage") or {}, exchange)
    return events.encode(data, name)
