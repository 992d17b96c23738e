"""Clients that stream answers, hang up now and then, and remember every token that they were given."""

import asyncio
import json
import random
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import httpx

from disagg.v1 import worker_pb2 as pb

NEW_TOKENS = 8
_HANG_UPS, _FRESH = 0.1, 0.7  # shares of requests; a fresh one has a salt of its own, and so no prefix hit
Path = tuple[int, ...]  # a prompt's index, and the tokens that followed it


class LoadGenerator:
    """`outcomes` counts how requests ended, and `events` what they went through."""

    def __init__(self, prompts: Sequence[list[int]], deadline: float, rng: random.Random) -> None:
        self._prompts, self._deadline, self._rng = prompts, deadline, rng
        self.outcomes, self.events, self.errors = Counter[str](), Counter[str](), Counter[str]()
        self.slowest = 0.0
        self._logprobs: dict[Path, tuple[float, float]] = {}  # the least and the greatest, of the path's last token

    async def request(self, client: httpx.AsyncClient, *, patient: bool = False) -> None:
        rng, started = self._rng, time.monotonic()
        index, length = rng.randrange(len(self._prompts)), rng.randint(1, NEW_TOKENS)
        body = {"prompt": self._prompts[index], "max_tokens": length, "temperature": 0, "logprobs": 0}
        body |= dict.fromkeys(("stream", "ignore_eos", "return_token_ids"), True)
        body["cache_salt"] = str(rng.random()) if patient or rng.random() < _FRESH else None
        hangs_up = not patient and rng.random() < _HANG_UPS
        try:
            async with asyncio.timeout(rng.expovariate(4) if hangs_up else self._deadline):
                while (outcome := await self._try(client, body, index, length)) is None:
                    self.events["told_to_retry"] += 1
                    await asyncio.sleep(1)
        except TimeoutError:
            outcome = "cancelled" if hangs_up else "past_deadline"
        except httpx.HTTPError as error:
            outcome = self._failed("broken", repr(error))
        self.outcomes[outcome] += 1
        self.slowest = max(self.slowest, time.monotonic() - started)

    def answers(self) -> Iterator[tuple[list[int], list[pb.Token]]]:
        """Each answer that no other extends, once with its least log-probabilities and once with its greatest."""
        for path in sorted(self._logprobs.keys() - {path[:-1] for path in self._logprobs}):
            for bound in (0, 1):
                steps = (path[:end] for end in range(2, len(path) + 1))
                yield self._prompts[path[0]], [pb.Token(id=s[-1], logprob=self._logprobs[s][bound]) for s in steps]

    async def _try(self, client: httpx.AsyncClient, body: dict[str, Any], index: int, length: int) -> str | None:
        """None if the gateway says to try again."""
        path: Path = (index,)
        async with client.stream("POST", "/v1/completions", json=body) as response:
            if "retry-after" in response.headers:
                return None
            if not response.is_success:
                kind = "past_deadline" if response.status_code == 504 else "broken"
                return self._failed(kind, (await response.aread()).decode(errors="replace"))
            async for line in response.aiter_lines():
                if not line.startswith("data: {"):
                    continue
                if error := (chunk := json.loads(line.removeprefix("data: "))).get("error"):
                    return self._failed("broken", error["message"])
                choice = chunk["choices"][0]
                for token, logprob in zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True):
                    least, greatest = self._logprobs.get(path := (*path, token), (logprob, logprob))
                    self._logprobs[path] = min(least, logprob), max(greatest, logprob)
                    self.events["tokens"] += 1
                if report := chunk.get("disagg"):
                    self.events.update({name: report[name] for name in ("retries", "resumes")})
                    self.events.update(handoffs=bool(report["transport"]), fallbacks=bool(report["fallback"]))
        return "answered" if len(path) - 1 == length else self._failed("broken", f"{len(path) - 1} of {length} tokens")

    def _failed(self, outcome: str, message: str) -> str:
        self.errors[message] += 1
        return outcome
