"""How a try at a request can fail, and how a client is told."""

from dataclasses import dataclass
from typing import Any

import msgspec

from disagg.errors import (
    ContractError,
    DeadlineError,
    DisaggError,
    HandoffTimeoutError,
    OverloadedError,
    PeerLostError,
    RequestError,
    UnavailableError,
)

Json = dict[str, Any]
Headers = list[tuple[bytes, bytes]]  # with lowercase names
JSON_TYPE = (b"content-type", b"application/json")
_STATUSES = (
    (RequestError, 400),
    (OverloadedError, 429),
    (UnavailableError, 503),
    (PeerLostError, 503),
    (HandoffTimeoutError, 504),
    (DeadlineError, 504),
)


@dataclass(frozen=True)
class HttpReply:
    status: int
    headers: Headers
    body: bytes

    @classmethod
    def of(cls, value: Json, status: int = 200) -> "HttpReply":
        return cls(status, [JSON_TYPE], msgspec.json.encode(value))


class FailedHandoffError(DisaggError):
    """The handoff failed, but the decode worker is well. Another prefill worker may be tried."""

    def __init__(self, cause: DisaggError) -> None:
        super().__init__(str(cause))
        self.cause = cause


class RefusalError(DisaggError):
    """A reply with an error's status, such as an engine's own. The client gets it as it is."""

    def __init__(self, worker: str, reply: HttpReply) -> None:
        super().__init__(f"{worker} answered {reply.status}: {reply.body[:1024].decode(errors='replace')}")
        self.reply = reply


def status_of(error: DisaggError) -> int:
    if isinstance(error, RefusalError):
        return error.reply.status
    for kind, status in _STATUSES:
        if isinstance(error, kind):
            return status
    return 500


def error_body(status: int, message: str, *, param: str | None = None, code: str | None = None) -> Json:
    """In OpenAI's shape."""
    kind = "server_error"
    if status == 429:
        kind = "rate_limit_error"
    elif status < 500:
        kind = "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def describe(error: DisaggError) -> Json:
    if isinstance(error, ContractError):
        return error_body(500, f"The handoff was refused. {error}.", code=error.violation)
    if isinstance(error, RequestError):
        return error_body(400, str(error), param=error.param)
    return error_body(status_of(error), str(error))


def error_reply(error: DisaggError) -> HttpReply:
    reply = error.reply if isinstance(error, RefusalError) else HttpReply.of(describe(error), status_of(error))
    headers = list(reply.headers)
    if reply.status in (429, 503) and b"retry-after" not in dict(headers):
        headers.append((b"retry-after", b"1"))
    if isinstance(error, ContractError):  # or the openai client would try twice more
        headers.append((b"x-should-retry", b"false"))
    return HttpReply(reply.status, headers, reply.body)
