"""The JSON of the OpenAI replies, whole or in chunks."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from fastapi.sse import format_sse_event
from google.protobuf.message import Message
from starlette.responses import JSONResponse

from disagg.engines.reference.api.outputs import Delta
from disagg.engines.reference.api.requests import GenerationRequest, StreamOptions
from disagg.engines.reference.api.vocabulary import Spelling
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
DONE = format_sse_event(data_str="[DONE]")
_LEAST_LOGPROB = -9999.0  # JSON has no infinity
_STATUSES = (
    ((OverloadedError,), 429),
    ((UnavailableError, PeerLostError), 503),
    ((HandoffTimeoutError, DeadlineError), 504),
)


def fields_of(message: Message) -> Json:
    """Every field of a flat message, with null for an optional one that is unset."""
    unset = {
        field.name for field in message.DESCRIPTOR.fields if field.has_presence and not message.HasField(field.name)
    }
    return {
        field.name: None if field.name in unset else getattr(message, field.name) for field in message.DESCRIPTOR.fields
    }


def error_body(status: int, message: str, *, param: str | None = None, code: str | None = None) -> Json:
    kind = "rate_limit_error" if status == 429 else "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def describe_error(error: DisaggError) -> tuple[int, Json]:
    """The HTTP status and body."""
    if isinstance(error, RequestError):
        return 400, error_body(400, str(error), param=error.param)
    if isinstance(error, ContractError):
        return 500, error_body(500, f"The handoff was refused. {error}.", code=error.violation)
    status = next((status for kinds, status in _STATUSES if isinstance(error, kinds)), 500)
    return status, error_body(status, str(error))


def error_response(status: int, body: Json) -> JSONResponse:
    return JSONResponse(body, status, {"Retry-After": "1"} if status in (429, 503) else None)


def event(data: Json) -> bytes:
    return format_sse_event(data_str=json.dumps(data, separators=(",", ":")))


class Reply(ABC):
    """Collects one request's deltas. Choice `i` continues prompt `i // n`."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, request: GenerationRequest, model: str, prompts: list[list[int]]) -> None:
        self._request = request
        self._prompts = prompts
        self._head = {"id": f"{self.id_prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        self._deltas: list[list[Delta]] = [[] for _ in range(len(prompts) * (request.n or 1))]

    def add(self, delta: Delta) -> None:
        self._deltas[delta.index].append(delta)

    def whole(self) -> Json:
        choices = [self._choice(deltas, streaming=False, first=True) for deltas in self._deltas]
        if len(choices) > 1:
            for choice, deltas in zip(choices, self._deltas, strict=True):
                choice["disagg"] = fields_of(deltas[-1].token.report)
        return {**self._envelope(self.whole_object, choices, first=True), **self._totals()}

    def chunk(self, delta: Delta) -> Json:
        """For the delta added last."""
        first = len(self._deltas[delta.index]) == 1
        chunk = self._envelope(self.chunk_object, [self._choice([delta], streaming=True, first=first)], first=first)
        options = self._request.stream_options or StreamOptions()
        if options.include_usage:
            chunk["usage"] = self._usage() if options.continuous_usage_stats else None
        if delta.finish_reason:
            chunk["disagg"] = fields_of(delta.token.report)
        return chunk

    def usage_chunk(self) -> Json:
        return {**self._envelope(self.chunk_object, [], first=False), **self._totals()}

    def _totals(self) -> Json:
        return {"usage": self._usage(), "disagg": fields_of(self._deltas[0][-1].token.report)}

    def _usage(self) -> Json:
        prompt = sum(map(len, self._prompts))
        completion = sum(map(len, self._deltas))
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}

    def _envelope(self, kind: str, choices: list[Json], *, first: bool) -> Json:
        return {**self._head, "object": kind, "choices": choices}

    def _choice(self, deltas: Sequence[Delta], *, streaming: bool, first: bool) -> Json:
        choice = {
            "index": deltas[0].index,
            **self._content("".join(delta.text for delta in deltas), deltas[0].index, streaming=streaming, first=first),
            "logprobs": None if self._request.top_logprobs_wanted is None else self._logprobs(deltas),
            "finish_reason": deltas[-1].finish_reason,
        }
        return (
            choice | {"token_ids": [delta.token.id for delta in deltas]} if self._request.return_token_ids else choice
        )

    @abstractmethod
    def _content(self, text: str, index: int, *, streaming: bool, first: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, deltas: Sequence[Delta]) -> Json: ...


class CompletionReply(Reply):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def _content(self, text: str, index: int, *, streaming: bool, first: bool) -> Json:
        if first and self._request.return_token_ids:
            return {"text": text, "prompt_token_ids": self._prompts[index // (self._request.n or 1)]}
        return {"text": text}

    def _logprobs(self, deltas: Sequence[Delta]) -> Json:
        return {
            "tokens": [delta.spelling.name for delta in deltas],
            "token_logprobs": [_finite(delta.token.logprob) for delta in deltas],
            "top_logprobs": [self._top(delta) for delta in deltas],
            "text_offset": [delta.offset for delta in deltas],
        }

    def _top(self, delta: Delta) -> dict[str, float]:
        """The chosen token is always among them. Where two tokens read alike, the likelier stands for both."""
        top: dict[str, float] = {}
        for spelling, other in zip(delta.top, delta.token.top, strict=True):
            top.setdefault(spelling.name, _finite(other.logprob))
        top.setdefault(delta.spelling.name, _finite(delta.token.logprob))
        return top


class ChatReply(Reply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _envelope(self, kind: str, choices: list[Json], *, first: bool) -> Json:
        envelope = super()._envelope(kind, choices, first=first)
        return (
            envelope | {"prompt_token_ids": self._prompts[0]} if first and self._request.return_token_ids else envelope
        )

    def _content(self, text: str, index: int, *, streaming: bool, first: bool) -> Json:
        return {"delta" if streaming else "message": {**({"role": "assistant"} if first else {}), "content": text}}

    def _logprobs(self, deltas: Sequence[Delta]) -> Json:
        content = []
        for delta in deltas:
            others = zip(delta.top, delta.token.top, strict=True)
            top = [_chat_logprob(spelling, other.logprob) for spelling, other in others]
            content.append(_chat_logprob(delta.spelling, delta.token.logprob) | {"top_logprobs": top})
        return {"content": content}


def _chat_logprob(spelling: Spelling, logprob: float) -> Json:
    return {"token": spelling.name, "logprob": _finite(logprob), "bytes": list(spelling.data)}


def _finite(logprob: float) -> float:
    return max(logprob, _LEAST_LOGPROB)
