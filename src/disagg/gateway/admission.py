"""The limit on requests at once, and each one's deadline."""

import asyncio
import contextlib
from collections.abc import Callable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from disagg.config.schema import GatewayConfig
from disagg.errors import DeadlineError, DisaggError, OverloadedError
from disagg.gateway.replies import DONE, Json, error_response, event

_LAST_WORD_SECONDS = 1.0  # for a client that may have stopped reading


class Admission:
    """`describe` counts an error, and gives its status and body."""

    def __init__(
        self, app: ASGIApp, config: GatewayConfig, describe: Callable[[DisaggError], tuple[int, Json]]
    ) -> None:
        self._app, self._config, self._describe = app, config, describe
        self._requests = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            await self._app(scope, receive, send)
        elif self._requests >= self._config.max_requests:
            error = OverloadedError(f"The gateway has {self._requests} requests, which is gateway.max_requests.")
            await error_response(*self._describe(error))(scope, receive, send)
        else:
            self._requests += 1
            try:
                await self._within_deadline(scope, receive, send)
            finally:
                self._requests -= 1

    async def _within_deadline(self, scope: Scope, receive: Receive, send: Send) -> None:
        latest: Message = {}

        async def noting(message: Message) -> None:
            nonlocal latest
            await send(latest := message)

        try:
            async with asyncio.timeout(seconds := self._config.request_timeout):
                await self._app(scope, receive, noting)
        except TimeoutError:
            status, body = self._describe(
                DeadlineError(f"The request ran past gateway.request_timeout, {seconds:g} s.")
            )
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LAST_WORD_SECONDS):
                    if not latest:
                        await error_response(status, body)(scope, receive, send)
                    elif latest.get("more_body"):
                        await send({"type": "http.response.body", "body": event(body) + DONE})
