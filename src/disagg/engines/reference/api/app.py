"""A worker's HTTP routes."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol, TypeVar

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from disagg.config.schema import Config, Role
from disagg.engines.reference.api.choices import Choice, ChoiceTasks
from disagg.engines.reference.api.errors import error_body, error_event, error_response
from disagg.engines.reference.api.outputs import Delta
from disagg.engines.reference.api.reader import ReadRequest, RequestReader
from disagg.engines.reference.api.replies import DONE, ChatReply, CompletionReply, Reply, event
from disagg.engines.reference.api.requests import MAX_BODY_BYTES
from disagg.engines.reference.api.text import LONG_TEXT, Tokenizer
from disagg.errors import DisaggError, UnavailableError
from disagg.net.web import read_body

T = TypeVar("T")
_LARGE_BODY_THREADS = 2


class Service(Protocol):
    """A prefill or a decode worker, as its routes see it."""

    @property
    def max_tokens(self) -> int:
        """The longest sequence that a request may hope for."""

    def check(self, prompt: list[int], max_tokens: int | None) -> None:
        """Raise RequestError if it can never serve this prompt. Any thread may call it."""

    def submit(self, choices: Sequence[Choice]) -> ChoiceTasks:
        """Take all of a request's choices, or raise and take none."""


class WorkerApi:
    def __init__(self, config: Config, role: Role, tokenizer: Tokenizer, service: Service) -> None:
        self._model = config.model.name
        self._role = role
        self._service = service
        self._reader = RequestReader(config, tokenizer, service.max_tokens, service.check)
        self._created = int(time.time())
        self._large_bodies = ThreadPoolExecutor(_LARGE_BODY_THREADS, "disagg-body")  # small ones never wait for them
        self._running: set[ChoiceTasks] = set()
        self._is_stopping = False
        self.app = Starlette(
            routes=[
                Route("/v1/completions", _with_body(self._completions), methods=["POST"]),
                Route("/v1/chat/completions", _with_body(self._chat), methods=["POST"]),
                Route("/tokenize", _with_body(self._tokenize), methods=["POST"]),
                Route("/detokenize", _with_body(self._detokenize), methods=["POST"]),
                Route("/v1/models", self._models),
                Route("/health", self._health),
            ],
            exception_handlers={
                DisaggError: _on_error,
                HTTPException: _on_http_error,
                ClientDisconnect: _on_disconnect,
            },
        )

    def stop(self) -> None:
        """Every request, now and later, ends in 503."""
        self._is_stopping = True
        self._large_bodies.shutdown(wait=False)
        for tasks in self._running:
            tasks.abort(_stopping())

    async def wait_stopped(self) -> None:
        """Until no request holds blocks."""
        if self._running:
            await asyncio.wait([tasks.ended for tasks in self._running])

    async def _completions(self, body: bytes) -> Response:
        read = await self._off_loop(self._reader.completion, body)
        return await self._answer(read, CompletionReply)

    async def _chat(self, body: bytes) -> Response:
        read = await self._off_loop(self._reader.chat, body)
        return await self._answer(read, ChatReply)

    async def _tokenize(self, body: bytes) -> Response:
        return JSONResponse(await self._off_loop(self._reader.tokenize, body))

    async def _detokenize(self, body: bytes) -> Response:
        return JSONResponse(await self._off_loop(self._reader.detokenize, body))

    async def _models(self, http: Request) -> Response:
        model = {"id": self._model, "object": "model", "created": self._created, "owned_by": "disagg"}
        return JSONResponse({"object": "list", "data": [model]})

    async def _health(self, http: Request) -> Response:
        self._refuse_if_stopping()
        return JSONResponse({"status": "ok"})

    async def _off_loop(self, read: Callable[[bytes], T], body: bytes) -> T:
        self._refuse_if_stopping()
        threads = self._large_bodies if len(body) > LONG_TEXT else None
        return await asyncio.get_running_loop().run_in_executor(threads, read, body)

    async def _answer(self, read: ReadRequest, kind: type[Reply]) -> Response:
        reply = kind(read.request, self._model, read.prompts)
        tasks = self._submit(read.choices)
        try:
            if self._role == "prefill":
                await anext(tasks, None)  # it generates nothing
                return JSONResponse(reply.without_choices())
            if read.request.stream:
                first = await anext(tasks)  # the headers wait for it, so that a refusal has its own status
                return _EventStream(_events(reply, first, tasks), tasks)
            async for delta in tasks:
                reply.add(delta)
            return StreamingResponse(_taking_turns(reply.whole()), media_type="application/json")
        except BaseException:
            tasks.cancel()
            raise

    def _submit(self, choices: Sequence[Choice]) -> ChoiceTasks:
        self._refuse_if_stopping()
        tasks = self._service.submit(choices)
        self._running.add(tasks)
        tasks.ended.add_done_callback(lambda _: self._running.remove(tasks))
        return tasks

    def _refuse_if_stopping(self) -> None:
        if self._is_stopping:
            raise _stopping()


def _stopping() -> UnavailableError:
    return UnavailableError("The worker is stopping.")


class _EventStream(StreamingResponse):
    media_type = "text/event-stream"

    def __init__(self, events: AsyncIterator[bytes], tasks: ChoiceTasks) -> None:
        super().__init__(events, headers={"Cache-Control": "no-cache"})
        self._tasks = tasks

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            self._tasks.cancel()


async def _events(reply: Reply, first: Delta, rest: ChoiceTasks) -> AsyncIterator[bytes]:
    yield event(reply.chunk(first))
    try:
        async for delta in rest:
            yield event(reply.chunk(delta))
        if reply.includes_usage:
            yield event(reply.without_choices(streaming=True))
    except DisaggError as error:
        rest.cancel()
        yield error_event(error)
    yield DONE


async def _taking_turns(pieces: Iterable[bytes]) -> AsyncIterator[bytes]:
    for piece in pieces:
        yield piece
        await asyncio.sleep(0)


def _with_body(answer: Callable[[bytes], Coroutine[Any, Any, Response]]) -> Callable[[Request], Awaitable[Response]]:
    """A route that reads the body, and cancels `answer` if the client hangs up."""

    async def route(http: Request) -> Response:
        body = await read_body(http, MAX_BODY_BYTES)
        answering = asyncio.create_task(answer(body))
        hangup = asyncio.ensure_future(http.receive())
        try:
            await asyncio.wait([answering, hangup], return_when=asyncio.FIRST_COMPLETED)
            if not answering.done():
                raise ClientDisconnect
            return answering.result()
        finally:
            answering.cancel()
            hangup.cancel()

    return route


async def _on_error(http: Request, error: Any) -> Response:
    return error_response(error)


async def _on_http_error(http: Request, error: Any) -> Response:
    return JSONResponse(error_body(error.status_code, error.detail), error.status_code, error.headers)


async def _on_disconnect(http: Request, error: Exception) -> Response:
    return Response(status_code=499)
