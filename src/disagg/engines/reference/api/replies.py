"""The JSON of the OpenAI replies, whole or in chunks."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec
from fastapi.sse import format_sse_event

from disagg.engines.reference.api.outputs import Delta
from disagg.engines.reference.api.requests import GenerationRequest, StreamOptions
from disagg.engines.reference.api.vocabulary import Spelling

Json = dict[str, Any]
DONE = format_sse_event(data_str="[DONE]")
_LEAST_LOGPROB = -9999.0  # JSON has no infinity


def event(data: Json) -> bytes:
    return format_sse_event(data_str=json.dumps(data, separators=(",", ":")))


@dataclass
class _ChoiceParts:
    """Some or all of one choice's tokens."""

    text: list[str] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    logprobs: dict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))  # an entry for each token
    finish_reason: str | None = None


class Reply(ABC):
    """Give each of a request's deltas to `add`, or each to `chunk`. Choice `i` continues prompt `i // n`.

    A whole reply can have hundreds of megabytes of log-probabilities. They are encoded as each token comes, so that
    neither encoding them at the end nor the garbage collector's walks through them can hold up other requests.
    """

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, request: GenerationRequest, model: str, prompts: list[list[int]]) -> None:
        self._request = request
        self._options = request.stream_options or StreamOptions()
        self._prompts = prompts
        self._head = {"id": f"{self.id_prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        self._choices: dict[int, _ChoiceParts] = defaultdict(_ChoiceParts)  # of a whole reply
        self._begun: set[int] = set()  # the choices of a stream that have had a chunk
        self._completion_tokens = 0
        self._cached_tokens = [0] * len(prompts)

    @property
    def includes_usage(self) -> bool:
        """Whether a stream ends with a chunk for it."""
        return bool(self._options.include_usage)

    def add(self, delta: Delta) -> None:
        parts = self._choices[delta.index]
        self._collect(parts, delta)
        for name, entry in self._wanted_logprobs(delta).items():
            parts.logprobs[name].append(msgspec.Raw(msgspec.json.encode(entry)))

    def whole(self) -> Iterator[bytes]:
        """Its JSON, in a piece for each choice and one to end it."""
        envelope = self._envelope(self.whole_object, first=True)
        before = msgspec.json.encode(envelope).removesuffix(b"}") + b',"choices":['
        for index, parts in sorted(self._choices.items()):
            yield before + msgspec.json.encode(self._choice(index, parts, streaming=False, first=True))
            before = b","
        yield b'],"usage":' + msgspec.json.encode(self._usage()) + b"}"

    def chunk(self, delta: Delta) -> Json:
        parts = _ChoiceParts()
        self._collect(parts, delta)
        for name, entry in self._wanted_logprobs(delta).items():
            parts.logprobs[name].append(entry)
        first = delta.index not in self._begun
        self._begun.add(delta.index)

        chunk = self._envelope(self.chunk_object, first=first)
        chunk["choices"] = [self._choice(delta.index, parts, streaming=True, first=first)]
        if self.includes_usage:
            chunk["usage"] = self._usage() if self._options.continuous_usage_stats else None
        return chunk

    def without_choices(self, *, streaming: bool = False) -> Json:
        """The last chunk of a stream that includes usage, or all of a prefill worker's reply."""
        kind = self.chunk_object if streaming else self.whole_object
        return {**self._envelope(kind, first=False), "choices": [], "usage": self._usage()}

    def _collect(self, parts: _ChoiceParts, delta: Delta) -> None:
        parts.text.append(delta.text)
        parts.token_ids.append(delta.token.id)
        parts.finish_reason = delta.finish_reason
        self._completion_tokens += 1
        prompt, copy = divmod(delta.index, self._request.copies)
        if copy == 0:  # usage counts each prompt once
            self._cached_tokens[prompt] = delta.token.cached_tokens

    def _usage(self) -> Json:
        prompt_tokens = sum(map(len, self._prompts))
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(self._cached_tokens)},
        }

    def _envelope(self, kind: str, *, first: bool) -> Json:
        return {**self._head, "object": kind}

    def _choice(self, index: int, parts: _ChoiceParts, *, streaming: bool, first: bool) -> Json:
        choice = {
            "index": index,
            **self._content("".join(parts.text), index, streaming=streaming, first=first),
            "logprobs": parts.logprobs or None,
            "finish_reason": parts.finish_reason,
        }
        if self._request.return_token_ids:
            choice["token_ids"] = parts.token_ids
        return choice

    def _wanted_logprobs(self, delta: Delta) -> Json:
        if self._request.top_logprobs_wanted is None:
            return {}
        return self._logprobs(delta)

    @abstractmethod
    def _content(self, text: str, index: int, *, streaming: bool, first: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, delta: Delta) -> Json:
        """The token's entry in each of the lists of its choice's `logprobs`."""


class CompletionReply(Reply):
    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def _content(self, text: str, index: int, *, streaming: bool, first: bool) -> Json:
        if first and self._request.return_token_ids:
            return {"text": text, "prompt_token_ids": self._prompts[index // self._request.copies]}
        return {"text": text}

    def _logprobs(self, delta: Delta) -> Json:
        return {
            "tokens": delta.spelling.name,
            "token_logprobs": _finite(delta.token.logprob),
            "top_logprobs": self._top(delta),
            "text_offset": delta.offset,
        }

    def _top(self, delta: Delta) -> dict[str, float]:
        """The chosen token is always among them. Where two tokens read alike, the likelier stands for both."""
        top: dict[str, float] = {}
        for spelling, other in zip(delta.top, delta.token.top, strict=True):
            top.setdefault(spelling.name, _finite(other.logprob))
        top.setdefault(delta.spelling.name, _finite(delta.token.logprob))
        return top


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _envelope(self, kind: str, *, first: bool) -> Json:
        envelope = super()._envelope(kind, first=first)
        if first and self._request.return_token_ids:
            envelope["prompt_token_ids"] = self._prompts[0]
        return envelope

    def _content(self, text: str, index: int, *, streaming: bool, first: bool) -> Json:
        message = {"role": "assistant", "content": text} if first else {"content": text}
        name = "delta" if streaming else "message"
        return {name: message}

    def _logprobs(self, delta: Delta) -> Json:
        entry = _chat_logprob(delta.spelling, delta.token.logprob)
        others = zip(delta.top, delta.token.top, strict=True)
        entry["top_logprobs"] = [_chat_logprob(spelling, other.logprob) for spelling, other in others]
        return {"content": entry}


def _chat_logprob(spelling: Spelling, logprob: float) -> Json:
    return {"token": spelling.name, "logprob": _finite(logprob), "bytes": list(spelling.data)}


def _finite(logprob: float) -> float:
    return max(logprob, _LEAST_LOGPROB)
