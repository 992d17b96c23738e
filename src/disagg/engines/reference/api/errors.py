"""Errors in OpenAI's shape."""

from starlette.responses import JSONResponse

from disagg.engines.reference.api.replies import Json, event
from disagg.errors import ContractError, DisaggError, OverloadedError, PeerLostError, RequestError, UnavailableError


def error_body(status: int, message: str, *, param: str | None = None, code: str | None = None) -> Json:
    if status == 429:
        kind = "rate_limit_error"
    elif status < 500:
        kind = "invalid_request_error"
    else:
        kind = "server_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def error_response(error: DisaggError) -> JSONResponse:
    status, body = _describe(error)
    headers = {"Retry-After": "1"} if status in (429, 503) else None
    return JSONResponse(body, status, headers)


def error_event(error: DisaggError) -> bytes:
    """A stream has sent its status already, so the event says if the worker is lost."""
    status, body = _describe(error)
    if status == 503:
        body["error"]["code"] = status
    return event(body)


def _describe(error: DisaggError) -> tuple[int, Json]:
    """The HTTP status and body."""
    if isinstance(error, RequestError):
        return 400, error_body(400, str(error), param=error.param)
    if isinstance(error, ContractError):
        return 500, error_body(500, f"The handoff was refused. {error}.", code=error.violation)
    if isinstance(error, OverloadedError):
        status = 429
    elif isinstance(error, UnavailableError | PeerLostError):
        status = 503
    else:
        status = 500
    return status, error_body(status, str(error))
