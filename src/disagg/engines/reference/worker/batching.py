"""A decode worker's step loop, which turns running requests into tokens."""

import asyncio
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from disagg.engines.reference.worker.engine import ReferenceEngine
from disagg.engines.reference.worker.sampling import SampledToken, Sampler
from disagg.engines.reference.worker.scheduler import Phase, Request, ScheduledStep, Scheduler
from disagg.errors import DisaggError


class TokenOutput(NamedTuple):
    choice: SampledToken
    finish_reason: str | None
    was_drafted: bool


@dataclass(eq=False, kw_only=True)
class Generation(Request):
    sampler: Sampler
    prompt_tokens: int
    stop_tokens: frozenset[int]
    reused: int | None = None  # prompt tokens that the prefix cache had when it started
    recomputed: int = 0  # prompt tokens run here
    drafted: int = 0
    is_fallback: bool = False
    admitted: asyncio.Event = field(default_factory=asyncio.Event)
    # By the time the last is put, or an error, the blocks have been freed.
    outputs: asyncio.Queue[TokenOutput | DisaggError] = field(default_factory=asyncio.Queue)

    def choose(self, logits: torch.Tensor, drafts: list[int]) -> list[SampledToken]:
        """Sample as if there were no drafts, for as long as they turn out right. So drafts never change the output."""
        choices = []
        for row, draft in zip(logits, [*drafts, None], strict=False):
            choices.append(choice := self.sampler.choose(row))
            if choice.token != draft or choice.token in self.stop_tokens:
                break
        return choices


class Batcher:
    def __init__(self, engine: ReferenceEngine) -> None:
        self._engine = engine
        self.scheduler = Scheduler[Generation](engine.cache, engine.config.decode)
        self._work = asyncio.Event()

    def add(self, generation: Generation) -> None:
        self.scheduler.add(generation)
        self._admit()

    def start(self, generation: Generation, received: int) -> None:
        self.scheduler.start(generation, received)
        self._admit()

    def remove(self, generation: Generation) -> None:
        self.scheduler.remove(generation)
        self._admit()

    async def run(self) -> None:
        while True:
            self._admit()
            if (step := self.scheduler.begin_step()) is None:
                self._work.clear()
                await self._work.wait()
                continue
            for generation, row in zip(step.requests, step.tokens, strict=True):
                if generation.reused is None:
                    generation.reused = generation.table.reused
                generation.recomputed += max(0, min(len(row), generation.prompt_tokens - generation.table.computed))
                generation.drafted += (len(row) - 1) * step.drafted
            results = await self._compute(step)
            self.scheduler.end_step(step, [[c.token for c in r] if isinstance(r, list) else None for r in results])
            for generation, result in zip(step.requests, results, strict=True):
                if isinstance(result, DisaggError):
                    generation.outputs.put_nowait(result)
                elif result and generation.phase is Phase.RUNNING:
                    self._deliver(generation, result)

    def _admit(self) -> None:
        for generation in self.scheduler.admit():
            generation.admitted.set()
        self._work.set()

    async def _compute(self, step: ScheduledStep[Generation]) -> list[list[SampledToken] | DisaggError]:
        """For each request: its next tokens, which are none if more of its prompt remains, or why it failed."""

        def choose(generation: Generation, row: list[int], logits: torch.Tensor) -> list[SampledToken] | DisaggError:
            try:
                return generation.choose(logits, row[generation.pending :]) if generation.pending <= len(row) else []
            except DisaggError as error:
                return error

        try:
            logits = await self._engine.step([g.table for g in step.requests], step.tokens, step.drafted)
        except DisaggError as error:
            return [type(error)(*error.args) for _ in step.requests]
        return await self._engine.compute(lambda: list(map(choose, step.requests, step.tokens, logits)))

    def _deliver(self, generation: Generation, choices: list[SampledToken]) -> None:
        *accepted, last = choices
        full = len(generation.tokens) >= generation.max_length
        reason = "stop" if last.token in generation.stop_tokens else "length" if full else None
        if reason:
            self.scheduler.remove(generation)
        for output in (*(TokenOutput(choice, None, True) for choice in accepted), TokenOutput(last, reason, False)):
            generation.outputs.put_nowait(output)
