"""Relays a stream of /v1/completions or /v1/chat/completions, and remembers what the client has got of it.

Decode is asked for token ids, so that the stream can be resumed. A client that did not ask for them does not see them.
"""

import array
from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from disagg.errors import PeerLostError
from disagg.gateway import events
from disagg.gateway.attempts import Attempts
from disagg.gateway.client import HttpClient
from disagg.gateway.exchange import Exchange
from disagg.gateway.failures import Json
from disagg.gateway.metrics import Timer
from disagg.gateway.reports import correct_usage, describe_choice, saved_tokens
from disagg.gateway.request import Api, ClientRequest
from disagg.gateway.workers import gave_up

_BOUNDARIES = 16
_HEAD_KEYS = ("id", "object", "created", "model")


class _UsageOption(msgspec.Struct):
    include_usage: bool | None = None


class Boundary(NamedTuple):
    """Where a chunk ended."""

    tokens: int
    characters: int


@dataclass
class Delivered:
    """What the client has of one choice."""

    tokens: list[int] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    characters: int = 0
    boundaries: deque[Boundary] = field(default_factory=lambda: deque(maxlen=_BOUNDARIES))  # the latest
    has_begun: bool = False
    is_plain: bool = True  # it is only text, and the ids of all its tokens are known
    report: Json | None = None  # once it has finished

    def add(self, choice: Json) -> None:
        tokens = choice.get("token_ids")
        text = text_of(choice)
        self.has_begun = True
        if text and tokens is None:
            self.is_plain = False
        for key, value in choice.get("delta", {}).items():
            if value and key not in ("role", "content"):
                self.is_plain = False
        if text:
            self.texts.append(text)
            self.characters += len(text)
        if tokens:
            self.tokens += tokens
            self.boundaries.append(Boundary(len(self.tokens), self.characters))


def text_of(choice: Json) -> str:
    delta = choice.get("delta")
    text = choice.get("text") if delta is None else delta.get("content")
    return text or ""


async def check_chunk(chunk: Json, exchange: Exchange) -> None:
    """Raise if the chunk only shows that its worker, or its handoff, has failed."""
    error = chunk.get("error")
    if error and not (isinstance(error, dict) and error.get("code") in range(400, 500)):
        await exchange.raise_cause()
    for choice in chunk.get("choices") or ():
        if choice.get("finish_reason") == "abort":
            raise gave_up(exchange.pairing.decode)


class ChunkStream:
    """Chunks are queued, and then sent together. What has been queued counts as delivered."""

    def __init__(self, request: ClientRequest, client: HttpClient, timer: Timer) -> None:
        self.delivered: defaultdict[int, Delivered] = defaultdict(Delivered)  # by choice
        self.prompts: dict[int, array.array[int]] = {}  # their token ids, by their place in the request
        self.head: Json = {}  # what all chunks have in common
        # With token ids, vLLM leaves an echo's text out.
        self._hides_tokens = not request.has("return_token_ids") and not request.has("echo")
        self.request = request.changed(return_token_ids=True) if self._hides_tokens else request
        self._client = client
        self._timer = timer
        self._queued: list[bytes] = []
        options = request.get("stream_options", _UsageOption) or _UsageOption()
        self._includes_usage = bool(options.include_usage)
        self._has_totals = False
        self._first: Exchange | None = None  # that the stream began with

    @property
    def has_begun(self) -> bool:
        return self._first is not None

    @property
    def shows_tokens(self) -> bool:
        """Whether the client can tell which tokens it has got, and not only their text."""
        if self.request.api is Api.COMPLETIONS and self.request.get("logprobs", int) is not None:
            return True
        return not self._hides_tokens or self.request.has("logprobs")

    async def relay(self, exchange: Exchange, attempts: Attempts) -> None:
        """All of the request's choices, as one worker gives them."""
        is_done = False
        async for batch in events.read_events(exchange):
            for event in batch:
                is_done = is_done or event == events.DONE
                chunk = None if is_done else events.parse(event)
                if chunk is not None:
                    await check_chunk(chunk, exchange)
                self._first = exchange
                if chunk is not None and "choices" in chunk:
                    await self.queue(chunk, exchange, attempts)
                elif not is_done:
                    self._queued.append(event + events.END)
            if not is_done:
                await self.flush()
        if not is_done:
            raise PeerLostError(f"{exchange.pairing.decode.id} ended the answer early")
        await self._end()

    async def queue(self, chunk: Json, exchange: Exchange, attempts: Attempts, first_choice: int = 0) -> None:
        """`first_choice` is the client's index for the exchange's choice 0."""
        if not self.head:
            self.head = {key: chunk[key] for key in _HEAD_KEYS if key in chunk}
        choices = chunk["choices"]
        self._take_prompt(chunk, 0)
        for choice in choices:
            self._take_choice(choice)
            if choice.get("finish_reason"):
                own_index = choice["index"] - first_choice
                await self._until_reported(exchange, range(own_index, own_index + 1))
                chunk["disagg"] = describe_choice(exchange, attempts, own_index)
                self.delivered[choice["index"]].report = chunk["disagg"]
        if not choices and chunk.get("usage"):
            await self._until_reported(exchange, range(exchange.request.choice_count))
            correct_usage(chunk["usage"], exchange)
            chunk["disagg"] = describe_choice(exchange, attempts, 0)
            self._has_totals = True
        elif self._includes_usage:
            chunk.setdefault("usage", None)
        if not (self._hides_tokens and choices and all(map(_has_only_tokens, choices))):
            self._queued.append(events.encode(chunk))

    async def flush(self) -> None:
        await self._begin()
        if self._queued:
            data = b"".join(self._queued)
            self._queued = []
            await self._client.write(data)

    async def end_resumed(self) -> None:
        """No one worker has seen all of the answer, so its totals are counted here."""
        assert self._first is not None
        if self._includes_usage and not self._has_totals:
            prompt_tokens = sum(map(len, self.prompts.values()))
            completion_tokens = sum(len(delivered.tokens) for delivered in self.delivered.values())
            usage = {
                "prompt_tokens": prompt_tokens,
                "completion_tokens": completion_tokens,
                "total_tokens": prompt_tokens + completion_tokens,
                "prompt_tokens_details": {"cached_tokens": saved_tokens(self._first)},
            }
            chunk = {**self.head, "choices": [], "usage": usage, "disagg": self.delivered[0].report}
            self._queued.append(events.encode(chunk))
        await self._end()

    def _take_prompt(self, holder: Json, place: int) -> None:
        """A chat has its prompt's ids in the chunk, and a completion in the choice."""
        tokens = holder.get("prompt_token_ids")
        if tokens:
            self.prompts[place] = array.array("I", tokens)
            if self._hides_tokens:
                holder["prompt_token_ids"] = None

    def _take_choice(self, choice: Json) -> None:
        index = choice["index"]
        self._take_prompt(choice, index // self.request.n)
        self.delivered[index].add(choice)
        tokens = choice.get("token_ids")
        if tokens:
            self._timer.count(index, len(tokens))
        if tokens is not None and self._hides_tokens:
            choice["token_ids"] = None

    async def _until_reported(self, exchange: Exchange, choices: range) -> None:
        if not exchange.has_reported(choices):
            await self.flush()  # earlier tokens do not wait with it
            await exchange.until_reported(choices)

    async def _begin(self) -> None:
        if self._first is not None and not self._client.has_headers:
            await self._client.begin_stream(self._first.headers)

    async def _end(self) -> None:
        await self._begin()
        await self._client.end(b"".join(self._queued) + events.DONE + events.END)


def _has_only_tokens(choice: Json) -> bool:
    """vLLM sends such a chunk, for tokens that a parser holds back, only when it is asked for their ids."""
    return choice.get("delta") == {} and not choice.get("finish_reason") and not choice.get("logprobs")
