"""Clients that stream answers, hang up now and then, and remember every token that they were given."""

import asyncio
import random
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import httpx
from httpx_sse import EventSource, aconnect_sse

from disagg.verify.results import GeneratedToken

NEW_TOKENS = 8
_HANG_UP_SHARE = 0.1  # of requests
_HANG_UP_MEAN_SECONDS = 0.25
_SALTED_SHARE = 0.7  # of requests; each has a cache salt of its own, and so no prefix hit
_RETRY_SECONDS = 1.0

RequestOutcome = Literal["answered", "cancelled", "past_deadline", "broken"]
AnswerKey = tuple[int, tuple[int, ...]]  # a prompt's index, and the tokens that followed it


class LoadGenerator:
    def __init__(self, prompts: Sequence[list[int]], deadline: float, rng: random.Random) -> None:
        self.outcomes: Counter[RequestOutcome] = Counter()  # how requests ended
        self.events: Counter[str] = Counter()  # what they went through
        self.errors: Counter[str] = Counter()  # by message
        self.slowest_seconds = 0.0
        self._prompts = prompts
        self._deadline = deadline
        self._rng = rng
        self._min_logprobs: dict[AnswerKey, float] = {}  # of each key's last token, over all requests
        self._max_logprobs: dict[AnswerKey, float] = {}

    async def request(self, client: httpx.AsyncClient, *, full_handoff: bool = False) -> None:
        """Send one request and count its outcome. With `full_handoff`, it hits no prefix cache and does not hang up."""
        started_at = time.monotonic()
        prompt_index = self._rng.randrange(len(self._prompts))
        body = self._random_body(prompt_index, full_handoff)
        hangs_up = not full_handoff and self._rng.random() < _HANG_UP_SHARE
        timeout = self._rng.expovariate(1 / _HANG_UP_MEAN_SECONDS) if hangs_up else self._deadline
        try:
            async with asyncio.timeout(timeout):
                outcome = await self._send(client, body, prompt_index)
        except TimeoutError:
            outcome = "cancelled" if hangs_up else "past_deadline"
        except httpx.HTTPError as error:
            self.errors[repr(error)] += 1
            outcome = "broken"
        self.outcomes[outcome] += 1
        self.slowest_seconds = max(self.slowest_seconds, time.monotonic() - started_at)

    def answers(self) -> Iterator[tuple[list[int], list[GeneratedToken]]]:
        """Each answer that no other extends, once with its least log-probabilities and once with its greatest."""
        extended = {(prompt_index, tokens[:-1]) for prompt_index, tokens in self._min_logprobs}
        for prompt_index, tokens in sorted(self._min_logprobs.keys() - extended):
            for logprobs in (self._min_logprobs, self._max_logprobs):
                answer = []
                for length, token in enumerate(tokens, start=1):
                    answer.append(GeneratedToken(id=token, logprob=logprobs[prompt_index, tokens[:length]]))
                yield self._prompts[prompt_index], answer

    def _random_body(self, prompt_index: int, full_handoff: bool) -> dict[str, Any]:
        max_tokens = self._rng.randint(1, NEW_TOKENS)
        is_salted = full_handoff or self._rng.random() < _SALTED_SHARE
        return {
            "prompt": self._prompts[prompt_index],
            "max_tokens": max_tokens,
            "temperature": 0,
            "logprobs": 0,
            "stream": True,
            "ignore_eos": True,
            "return_token_ids": True,
            "cache_salt": str(self._rng.random()) if is_salted else None,
        }

    async def _send(self, client: httpx.AsyncClient, body: dict[str, Any], prompt_index: int) -> RequestOutcome:
        """It tries again for as long as the gateway says to."""
        while True:
            async with aconnect_sse(client, "POST", "/v1/completions", json=body) as source:
                if "retry-after" not in source.response.headers:
                    return await self._read_answer(source, prompt_index, body["max_tokens"])
            self.events["told_to_retry"] += 1
            await asyncio.sleep(_RETRY_SECONDS)

    async def _read_answer(self, source: EventSource, prompt_index: int, max_tokens: int) -> RequestOutcome:
        response = source.response
        if not response.is_success:
            content = await response.aread()
            self.errors[content.decode(errors="replace")] += 1
            return "past_deadline" if response.status_code == httpx.codes.GATEWAY_TIMEOUT else "broken"
        tokens: list[int] = []
        async for event in source.aiter_sse():
            if event.data == "[DONE]":
                continue
            chunk = event.json()
            if chunk.get("error"):
                self.errors[chunk["error"]["message"]] += 1
                return "broken"
            choice = chunk["choices"][0]
            for token, logprob in zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True):
                tokens.append(token)
                self._record_token((prompt_index, tuple(tokens)), logprob)
            if chunk.get("disagg"):
                self._record_report(chunk["disagg"])
        if len(tokens) != max_tokens:
            self.errors[f"{len(tokens)} of {max_tokens} tokens"] += 1
            return "broken"
        return "answered"

    def _record_token(self, key: AnswerKey, logprob: float) -> None:
        self._min_logprobs[key] = min(self._min_logprobs.get(key, logprob), logprob)
        self._max_logprobs[key] = max(self._max_logprobs.get(key, logprob), logprob)
        self.events["tokens"] += 1

    def _record_report(self, report: dict[str, Any]) -> None:
        """Adding 0 makes an event that never happened show in the totals."""
        self.events["retries"] += report["retries"]
        self.events["resumes"] += report["resumes"]
        self.events["handoffs"] += 1 if report["transport"] else 0
        self.events["fallbacks"] += 1 if report["fallback"] else 0
