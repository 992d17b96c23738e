"""Goes on with one choice of a stream on another decode worker.

There are two ways. To *continue*, the tokens that the client has become part of the prompt. To *replay*, the request
runs again from its start, and what the client has is skipped. That takes longer, and works only if the same tokens come
again. But it keeps state that a prompt cannot carry, such as a seed's or a grammar's.

Either way, whatever the new worker gives that the client has already must be equal to it, or it is not used.
"""

import dataclasses
from typing import Any

import msgspec

from disagg.errors import DisaggError, PeerLostError
from disagg.gateway import events
from disagg.gateway.attempts import Attempts
from disagg.gateway.chunk_stream import ChunkStream, check_chunk, text_of
from disagg.gateway.exchange import Exchange
from disagg.gateway.failures import Json, RefusalError
from disagg.gateway.request import Api, ClientRequest
from disagg.gateway.retry_loop import RetryLoop
from disagg.gateway.whole import call_alone
from disagg.gateway.workers import Workers
from disagg.index.tokens import pack
from disagg.v1.coordinator_pb2 import Pairing

# These depend on which tokens were generated, or on more of the prompt than its token ids.
_STATEFUL_FIELDS = (
    "bad_words",
    "frequency_penalty",
    "functions",
    "logits_processors",
    "min_tokens",
    "presence_penalty",
    "prompt_logprobs",
    "repetition_detection",
    "return_prompt_text",
    "structured_outputs",
    "thinking_token_budget",
    "tools",
    "truncate_prompt_tokens",
    "vllm_xargs",
)
_COMPLETION_MAX_TOKENS = 16  # unless it says
_CONTEXT_TOKENS = 4  # of the prompt, on which the text of the answer's first token may depend
_LONGEST_STOP = 1024  # characters. Finding where a longer one may begin would hold up other clients
_TEXT_KEYS = {"type", "text", "cache_control"}
_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


class _DivergedError(DisaggError):
    pass


class ResumedChoice:
    def __init__(self, stream: ChunkStream, index: int, attempts: Attempts, workers: Workers) -> None:
        self.attempts = attempts
        self._stream = stream
        self._index = index
        self._workers = workers
        self._delivered = stream.delivered[index]
        self._place = index // stream.request.n
        self._request = _only_choice(stream.request, index)
        self._continues = False
        # Of the present try:
        self._prompt: list[int] | None = None  # that it was given, if that has some of the answer
        self._repeated_tokens: list[int] = []  # that it must give first, since the client has them
        self._repeated_text = ""
        self._owed_text = ""  # of tokens in its prompt. The lost worker held it back, in case a stop string began
        self._offset = 0  # the characters before its own text
        attempts.description.choices = 1
        attempts.description.weights = attempts.pairing.weights
        attempts.description.resumed = True

    async def run(self, retry_loop: RetryLoop, lost: PeerLostError) -> None:
        if not self._delivered.is_plain or self._request.has("echo"):
            raise PeerLostError(f"{lost}. An answer with reasoning, tool calls or an echo cannot be resumed.")
        ways = [False]
        if self._place in self._stream.prompts and _is_stateless(self._request):
            is_seeded = self._request.get("seed", int) is not None and self._request.get("temperature", float) != 0
            ways = [False, True] if is_seeded else [True]
        cause: PeerLostError | None = lost
        for way in ways:
            self._continues = way
            self._describe()
            try:
                await retry_loop.run(self, lost=cause)
                return
            except _DivergedError:
                cause = None
        raise PeerLostError(f"{lost}. Another worker could not continue the answer exactly.")

    async def prepare(self, pairing: Pairing) -> ClientRequest:
        delivered = self._delivered
        count, text = await self._resume_point(pairing) if self._continues else (0, "")
        if count and not self._stream.shows_tokens:
            del delivered.tokens[count:]
            while delivered.boundaries[-1].tokens > count:
                delivered.boundaries.pop()
        delivered_text = "".join(delivered.texts)
        self._repeated_tokens = delivered.tokens[count:]
        self._repeated_text = delivered_text[len(text) :]
        self._owed_text = text[len(delivered_text) :]
        self._offset = len(text)
        if not count:
            self._prompt = None
            return self._request
        self._prompt = self._stream.prompts[self._place].tolist() + delivered.tokens[:count]
        return self._continued(self._prompt, count)

    async def relay(self, exchange: Exchange) -> None:
        try:
            async for batch in events.read_events(exchange):
                for event in batch:
                    await self._take(events.parse(event) or {}, exchange)
                await self._stream.flush()
        except PeerLostError:
            if self._delivered.report is None:
                self._describe()
                raise
        if self._delivered.report is None:
            raise PeerLostError(f"{exchange.pairing.decode.id} ended the answer early")

    def _describe(self) -> None:
        """Tell the coordinator of the prompt that the next try will have."""
        prompt = self._stream.prompts.get(self._place)
        if prompt is not None:
            answer = self._delivered.tokens if self._continues else []
            description = self.attempts.description
            description.tokens = prompt.tobytes() + pack(answer)
            description.prompt_tokens = len(prompt) + len(answer)
            description.max_tokens = max(0, self._request.max_tokens - len(answer))

    async def _resume_point(self, pairing: Pairing) -> tuple[int, str]:
        """The most tokens to continue from, and their text. It must not end within a character or a stop string."""
        delivered = self._delivered
        delivered_text = "".join(delivered.texts)
        stops = _stop_strings(self._request)
        context = self._stream.prompts[self._place][-_CONTEXT_TOKENS:].tolist()
        context_text = await self._detokenize(pairing, context)
        for boundary in reversed(delivered.boundaries):
            text = await self._detokenize(pairing, context + delivered.tokens[: boundary.tokens])
            if text.endswith(_UNFINISHED) or _may_end_in(text, stops):
                continue
            if not stops:  # then nothing was held back
                return boundary.tokens, delivered_text[: boundary.characters]
            text = text.removeprefix(context_text)
            if text.startswith(delivered_text) or delivered_text.startswith(text):
                return boundary.tokens, text
        return 0, ""

    async def _detokenize(self, pairing: Pairing, tokens: list[int]) -> str:
        body = msgspec.json.encode({"model": self._request.get("model", str), "tokens": tokens})
        request = dataclasses.replace(self._request, target="/detokenize", body=body, api=None)
        try:
            reply = await call_alone(self._workers, pairing.decode, request)
        except RefusalError:  # as from a server with no tokenizer, whose answers have no text
            return ""
        return str(msgspec.json.decode(reply.body)["prompt"])

    def _continued(self, tokens: list[int], count: int) -> ClientRequest:
        """The last `count` of the new prompt's `tokens` are the answer's."""
        request = self._request
        if request.api is Api.COMPLETIONS:
            left = (request.max_tokens or _COMPLETION_MAX_TOKENS) - count
            return request.changed(prompt=tokens, max_tokens=left, max_completion_tokens=None)
        if request.max_tokens:
            request = request.changed(max_tokens=None, max_completion_tokens=request.max_tokens - count)
        return dataclasses.replace(request, rendered_chat=tokens)

    async def _take(self, chunk: Json, exchange: Exchange) -> None:
        await check_chunk(chunk, exchange)
        if chunk.get("error"):
            raise DisaggError(f"{exchange.pairing.decode.id} failed: {chunk['error']}")
        if not chunk.get("choices"):
            return
        (choice,) = chunk["choices"]
        choice["index"] = self._index
        chunk.update(self._stream.head)
        if self._delivered.has_begun and not self._trim(chunk, choice):
            return
        if chunk.get("usage"):
            self._count(chunk["usage"], choice)
        self.attempts.progressed()
        await self._stream.queue(chunk, exchange, self.attempts, first_choice=self._index)

    def _trim(self, chunk: Json, choice: Json) -> bool:
        """Take out of a chunk what the client has. False if nothing is left."""
        for holder in (chunk, choice):
            if self._prompt and holder.get("prompt_token_ids") not in (None, self._prompt):
                raise _DivergedError  # it has rendered the chat again, and would answer from the start
            if "prompt_token_ids" in holder:
                holder["prompt_token_ids"] = None
        delta = choice.get("delta", {})
        delta.pop("role", None)

        tokens = choice.get("token_ids") or []
        text = text_of(choice)
        token_count = _overlap(tokens, self._repeated_tokens)
        character_count = _overlap(text, self._repeated_text)
        del self._repeated_tokens[:token_count]
        self._repeated_text = self._repeated_text[character_count:]
        is_last = bool(choice.get("finish_reason"))
        is_parsed = any(value for key, value in delta.items() if key != "content")
        if (is_last or is_parsed) and (self._repeated_tokens or self._repeated_text):
            raise _DivergedError
        if token_count == len(tokens) and character_count == len(text) and not is_last and not is_parsed:
            return False

        choice["token_ids"] = tokens[token_count:]
        text = self._owed_text + text[character_count:]
        self._owed_text = ""
        if "delta" not in choice:
            choice["text"] = text
        elif text or "content" in delta:
            delta["content"] = text
        logprobs = choice.get("logprobs") or {}
        for name, values in logprobs.items():
            logprobs[name] = values and values[token_count:]
        if logprobs.get("text_offset"):
            logprobs["text_offset"] = [self._offset + offset for offset in logprobs["text_offset"]]
        return True

    def _count(self, usage: Json, choice: Json) -> None:
        """For `continuous_usage_stats`."""
        if self._place in self._stream.prompts:
            usage["prompt_tokens"] = len(self._stream.prompts[self._place])
        usage["completion_tokens"] = len(self._delivered.tokens) + len(choice.get("token_ids") or ())
        usage["total_tokens"] = usage["prompt_tokens"] + usage["completion_tokens"]


def _only_choice(request: ClientRequest, index: int) -> ClientRequest:
    """A request for one of its choices. Engines give choice `i` of a prompt the seed plus `i`."""
    place, choice = divmod(index, request.n)
    changes: dict[str, Any] = {"n": 1}
    if request.prompts:
        changes["prompt"] = request.prompts[place]
    seed = request.get("seed", int)
    if seed is not None:
        changes["seed"] = (seed + choice + 2**63) % 2**64 - 2**63
    return request.changed(**changes)


def _is_stateless(request: ClientRequest) -> bool:
    """Whether the rest of an answer follows from the token ids so far."""
    if any(map(request.has, _STATEFUL_FIELDS)) or request.get("include_reasoning", bool) is False:
        return False
    response_format = request.get("response_format", Json) or {}
    if response_format.get("type", "text") != "text":
        return False
    if any(len(stop) > _LONGEST_STOP for stop in _stop_strings(request)):
        return False
    for message in request.get("messages", list[Json]) or ():
        content = message.get("content")
        if isinstance(content, list) and not all(map(_is_text, content)):
            return False
    return True


def _is_text(part: Any) -> bool:
    """vLLM takes a part for an image if it so much as has a key for one."""
    return not isinstance(part, dict) or (part.keys() <= _TEXT_KEYS and part.get("type", "text") == "text")


def _stop_strings(request: ClientRequest) -> list[str]:
    stop = request.get("stop", str)
    return [stop] if stop else request.get("stop", list[str]) or []


def _may_end_in(text: str, stops: list[str]) -> bool:
    """Whether the text ends with the start of a stop string."""
    return any(text.endswith(stop[:length]) for stop in stops for length in range(1, len(stop) + 1))


def _overlap(new: list[int] | str, repeated: list[int] | str) -> int:
    """How much of `new` the client has. Raises if that part differs."""
    length = min(len(new), len(repeated))
    if new[:length] != repeated[:length]:
        raise _DivergedError
    return length
