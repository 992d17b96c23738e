"""The HTTP routes."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Coroutine
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from fastapi.sse import EventSourceResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from disagg.config.schema import ROLES, Config
from disagg.engines.checkpoint import Checkpoint
from disagg.errors import DisaggError, RequestError, UnavailableError
from disagg.gateway.admission import Admission
from disagg.gateway.attempts import Attempts
from disagg.gateway.choices import Choices
from disagg.gateway.cluster_client import ClusterClient
from disagg.gateway.metrics import Metrics, Timer
from disagg.gateway.outputs import Delta, OutputProcessor, Stops
from disagg.gateway.replies import (
    DONE,
    ChatReply,
    CompletionReply,
    Json,
    Reply,
    describe_error,
    error_body,
    error_response,
    event,
)
from disagg.gateway.requests import MAX_BODY_BYTES, MAX_CHOICES, ChatRequest, CompletionRequest, GenerationRequest
from disagg.gateway.status import describe_status
from disagg.gateway.text import LONG_TEXT, Tokenizer
from disagg.gateway.vocabulary import Detokenizer
from disagg.net.web import read_body
from disagg.v1 import coordinator_pb2, worker_pb2

T = TypeVar("T")
R = TypeVar("R", bound=GenerationRequest)


class Gateway:
    def __init__(self, config: Config) -> None:
        checkpoint = Checkpoint(config.model, weights=False)
        self._config = config
        self._tokenizer = Tokenizer(checkpoint, trust_remote_code=config.trusts_remote_code)
        self._metrics = Metrics()
        self._model = coordinator_pb2.Model(name=config.model.name, config_digest=checkpoint.config_digest)
        self._created, self._was_complete = int(time.time()), False
        self.cluster = ClusterClient(config)

        self.app = FastAPI(openapi_url=None)
        self.app.post("/v1/completions")(self._completions)
        self.app.post("/v1/chat/completions")(self._chat)
        self.app.get("/v1/models")(self._models)
        self.app.get("/health")(self._health)
        self.app.get("/status")(self._status)
        self.app.get("/metrics")(self._render_metrics)
        self.app.add_middleware(Admission, config=config.gateway, describe=self._describe)
        self.app.exception_handler(DisaggError)(self._on_error)
        self.app.exception_handler(HTTPException)(_on_http_error)
        self.app.exception_handler(ClientDisconnect)(lambda *_: Response(status_code=499))

    async def _completions(self, http: Request) -> Response:
        request = self._parse(CompletionRequest, body := await read_body(http, MAX_BODY_BYTES))
        if len(request.prompt) * (request.n or 1) > MAX_CHOICES:
            raise RequestError(f"The prompts times n may be at most {MAX_CHOICES}.", "prompt")
        limit = await self._length_limit(body)
        prompts = await asyncio.to_thread(self._encode_prompts, request, limit)
        return await _while_connected(http, self._answer(request, prompts, CompletionReply))

    async def _chat(self, http: Request) -> Response:
        request = self._parse(ChatRequest, body := await read_body(http, MAX_BODY_BYTES))
        prompt = await asyncio.to_thread(self._tokenizer.encode_chat, request, await self._length_limit(body))
        return await _while_connected(http, self._answer(request, [prompt], ChatReply))

    async def _models(self) -> Json:
        model = {"id": self._model.name, "object": "model", "created": self._created, "owned_by": "disagg"}
        return {"object": "list", "data": [model]}

    async def _health(self) -> Response:
        status = await self.cluster.status(refresh=False)
        ready = [worker["role"] for worker in describe_status(status)["workers"] if worker["state"] == "ready"]
        is_full = all(ready.count(role) >= self._config.pool(role).workers for role in ROLES)
        self._was_complete |= is_full and not status.probing
        if self._was_complete and status.can_serve:
            return JSONResponse({"status": "ok"})
        return JSONResponse({"status": "unavailable" if self._was_complete else "starting"}, 503)

    async def _status(self) -> Json:
        return describe_status(await self.cluster.status(refresh=True))

    async def _render_metrics(self) -> Response:
        status = coordinator_pb2.StatusReply()
        with contextlib.suppress(UnavailableError):
            status = await self.cluster.status(refresh=True)
        return Response(self._metrics.render(status), media_type=CONTENT_TYPE_LATEST)

    async def _length_limit(self, body: bytes) -> int | None:
        """The most tokens that any worker holds, if the text may be so long that tokenizing all of it would be slow."""
        if len(body) <= LONG_TEXT:
            return None
        return max((w.worker.max_tokens for w in (await self.cluster.status(refresh=False)).workers), default=None)

    def _parse(self, kind: type[R], body: bytes) -> R:
        request = kind.parse(body)
        if request.model not in (None, "", self._model.name):
            raise HTTPException(404, f"That model is not served here. The model is {self._model.name}.")
        return request

    def _encode_prompts(self, request: CompletionRequest, limit: int | None) -> list[list[int]]:
        add_special = request.add_special_tokens is not False
        return [self._tokenizer.encode(prompt, limit, add_special=add_special) for prompt in request.prompt]

    def _output_processor(self, request: GenerationRequest, index: int, prompt: list[int]) -> OutputProcessor:
        tokenizer = self._tokenizer
        stop_tokens = set(request.stop_token_ids or ())
        if not request.ignore_eos:
            stop_tokens |= tokenizer.chat_end_tokens if isinstance(request, ChatRequest) else tokenizer.end_tokens
        stops = Stops(request.stop, stop_tokens, included=bool(request.include_stop_str_in_output))
        detokenizer = Detokenizer(tokenizer.vocabulary, prompt, skip_special=request.skip_special_tokens is not False)
        return OutputProcessor(index, detokenizer, stops)

    async def _answer(self, request: GenerationRequest, prompts: list[list[int]], kind: type[Reply]) -> Response:
        jobs: list[tuple[Attempts, OutputProcessor]] = []
        timer = self._metrics.timer()
        for prompt in prompts:  # all are paired first, so that one too long is refused before any reserves blocks
            for copy in range(request.n or 1):
                job = worker_pb2.GenerateRequest(
                    tokens=prompt, sampling=request.sampling(copy), cache_salt=request.cache_salt
                )
                attempts = Attempts(job, self._model, self._config.recovery.retries)
                attempts.begin(await self.cluster.pair(attempts.wanted()))
                jobs.append((attempts, self._output_processor(request, len(jobs), prompt)))

        reply = kind(request, self._model.name, prompts)
        choices = Choices(self.cluster, self._config.recovery, jobs)
        try:
            if request.stream:  # the headers wait for the first token, so that a refusal has its own status
                return _EventStream(self._events(request, reply, timer, await anext(choices), choices), choices)
            async for delta in choices:
                self._record(reply, timer, delta)
            return JSONResponse(reply.whole())
        except BaseException:
            choices.cancel()
            raise

    async def _events(
        self, request: GenerationRequest, reply: Reply, timer: Timer, first: Delta, rest: Choices
    ) -> AsyncIterator[bytes]:
        delta: Delta | None = first
        try:
            while delta is not None:
                self._record(reply, timer, delta)
                yield event(reply.chunk(delta))
                delta = await anext(rest, None)
            if request.stream_options and request.stream_options.include_usage:
                yield event(reply.usage_chunk())
        except DisaggError as error:
            yield event(self._describe(error)[1])
        yield DONE

    def _record(self, reply: Reply, timer: Timer, delta: Delta) -> None:
        reply.add(delta)
        timer.count(delta.index, delta.token.report)
        if delta.finish_reason:
            self._metrics.count_finished(delta.token.report)

    def _describe(self, error: DisaggError) -> tuple[int, Json]:
        status, body = describe_error(error)
        self._metrics.count_error(status, error)
        return status, body

    async def _on_error(self, http: Request, error: DisaggError) -> Response:
        status, body = describe_error(error) if http.method == "GET" else self._describe(error)
        return error_response(status, body)


class _EventStream(EventSourceResponse):
    def __init__(self, events: AsyncIterator[bytes], choices: Choices) -> None:
        super().__init__(events, headers={"Cache-Control": "no-cache"})
        self._choices = choices

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            self._choices.cancel()


async def _on_http_error(http: Request, error: HTTPException) -> Response:
    return JSONResponse(error_body(error.status_code, error.detail), error.status_code, error.headers)


async def _while_connected(http: Request, work: Coroutine[Any, Any, T]) -> T:
    """Run `work`, and cancel it if the client hangs up. The body must have been read."""
    task, hangup = asyncio.create_task(work), asyncio.ensure_future(http.receive())
    try:
        await asyncio.wait([task, hangup], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ClientDisconnect
        return task.result()
    finally:
        task.cancel()
        hangup.cancel()
