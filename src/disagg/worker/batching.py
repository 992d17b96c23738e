"""A decode worker's step loop, which turns running requests into tokens."""

import asyncio
from dataclasses import dataclass, field

import torch

from disagg.engine.sampling import Choice, Sampler
from disagg.engine.scheduler import Phase, Request, Scheduler, Step
from disagg.errors import DisaggError
from disagg.worker.engine import Engine


@dataclass(eq=False, kw_only=True)
class Generation(Request):
    sampler: Sampler
    prompt_tokens: int
    max_length: int  # of the prompt and the output together
    stop_tokens: frozenset[int]
    recomputed: int = 0  # prompt tokens run here
    admitted: asyncio.Event = field(default_factory=asyncio.Event)
    # Each token with its finish reason. By the time the last is put, or an error, the blocks have been freed.
    outputs: asyncio.Queue[tuple[Choice, str | None] | DisaggError] = field(default_factory=asyncio.Queue)


class Batcher:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.scheduler = Scheduler[Generation](engine.cache, engine.config.decode)
        self._work = asyncio.Event()

    def add(self, generation: Generation) -> None:
        self.scheduler.requests.append(generation)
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
            results = await self._compute(step)
            self.scheduler.end_step(step)
            for generation, result in zip(step.requests, results, strict=True):
                if generation.phase is Phase.RUNNING:
                    self._deliver(generation, step.length, result)

    def _admit(self) -> None:
        for generation in self.scheduler.admit():
            generation.admitted.set()
        self._work.set()

    async def _compute(self, step: Step[Generation]) -> list[Choice | DisaggError | None]:
        """For each request: its next token, why there is none, or None if more of its prompt remains."""

        def choose(generation: Generation, logits: torch.Tensor) -> Choice | DisaggError | None:
            try:
                return generation.sampler.choose(logits) if generation.pending == step.length else None
            except DisaggError as error:
                return error

        try:
            logits = await self._engine.step([generation.table for generation in step.requests], step.tokens())
        except DisaggError as error:
            return [DisaggError(*error.args) for _ in step.requests]
        return await self._engine.compute(lambda: list(map(choose, step.requests, logits)))

    def _deliver(self, generation: Generation, length: int, result: Choice | DisaggError | None) -> None:
        stop = generation.table.computed
        generation.recomputed += max(0, min(stop, generation.prompt_tokens) - (stop - length))
        if isinstance(result, DisaggError):
            self.scheduler.remove(generation)
            generation.outputs.put_nowait(result)
        elif result is not None:
            generation.tokens.append(result.token)
            full = len(generation.tokens) >= generation.max_length
            reason = "stop" if result.token in generation.stop_tokens else "length" if full else None
            if reason:
                self.scheduler.remove(generation)
            generation.outputs.put_nowait((result, reason))
