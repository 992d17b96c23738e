"""Server-sent events, as the engines write them: an optional name, and JSON on one line."""

from collections.abc import AsyncIterator

import msgspec

from disagg.errors import DisaggError
from disagg.gateway.exchange import Exchange
from disagg.gateway.failures import Json, describe
from disagg.gateway.request import Api

END = b"\n\n"
DONE = b"data: [DONE]"


async def read_events(exchange: Exchange) -> AsyncIterator[list[bytes]]:
    """Those that have come together, each without its end. None is given before a handoff has committed."""
    await exchange.until_committed()
    rest = b""
    while True:
        data = await exchange.read()
        if not data:
            return
        *events, rest = (rest + data).split(END)
        if events:
            yield events


def parse(event: bytes) -> Json | None:
    """Its data, if that is a JSON object."""
    try:
        data = msgspec.json.decode(event.partition(b"data:")[2])
    except (msgspec.DecodeError, UnicodeError):
        return None
    return data if isinstance(data, dict) else None


def encode(data: Json, name: bytes = b"") -> bytes:
    if name:
        return b"event: %b\ndata: %b\n\n" % (name, msgspec.json.encode(data))
    return b"data: %b\n\n" % msgspec.json.encode(data)


def error_events(api: Api | None, error: DisaggError) -> bytes:
    """The end of a stream that cannot go on, as that API's clients expect it."""
    body = describe(error)
    if api is Api.MESSAGES:
        return encode({"type": "error", "error": {"type": "api_error", "message": body["error"]["message"]}}, b"error")
    if api is Api.RESPONSES:
        return encode({**body["error"], "type": "error", **body}, b"error")
    return encode(body) + DONE + END
