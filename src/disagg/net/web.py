"""What the HTTP servers here have in common: an API key, a limit on bodies, and a life that the caller controls."""

import asyncio
import contextlib
import socket
from collections.abc import Iterator

import uvicorn
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from disagg.errors import RequestError
from disagg.net import bearer

_REFUSAL = {"message": "Send the API key, as `Authorization: Bearer KEY`.", "type": "invalid_request_error"}


class KeyGuard:
    """Every route but /health needs the key, if there is one."""

    def __init__(self, app: ASGIApp, key: str | None) -> None:
        self._app, self._key = app, key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        is_guarded = self._key and scope["type"] != "lifespan" and scope["path"] != "/health"
        if is_guarded and not bearer.admits(self._key, Headers(scope=scope).get("authorization", "")):
            body = {"error": _REFUSAL | {"param": None, "code": "invalid_api_key"}}
            app = JSONResponse(body, 401, {"WWW-Authenticate": "Bearer"})
        await app(scope, receive, send)


async def read_body(request: Request, limit: int) -> bytes:
    pieces, size = [], int(request.headers.get("content-length", 0))
    if size <= limit:
        size = 0
        async for piece in request.stream():
            pieces.append(piece)
            if (size := size + len(piece)) > limit:
                break
    if size > limit:
        raise RequestError(f"The body is over the limit of {limit} bytes.")
    return b"".join(pieces)


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # signals are the caller's


async def serve(app: ASGIApp, listener: socket.socket, leave: asyncio.Event | None = None, grace: float = 0.0) -> None:
    """Until cancelled, or until `leave` is set and the requests have ended or had `grace` seconds."""
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it; answers are small
    settings = uvicorn.Config(app, log_config=None, access_log=False, lifespan="off", ws="none", proxy_headers=False)
    server = _Server(settings)
    serving, leaving = map(asyncio.create_task, (server.serve([listener]), (leave or asyncio.Event()).wait()))
    try:
        await asyncio.wait([serving, leaving], return_when=asyncio.FIRST_COMPLETED)
        server.should_exit = True
        await asyncio.wait([serving], timeout=grace)
    finally:
        server.should_exit = True
        await asyncio.wait([serving], timeout=1)
        server.force_exit = True
        for task in (leaving, *server.server_state.tasks):
            task.cancel()
        for connection in list(server.server_state.connections):
            connection.transport.abort()
        await serving
