"""A decode worker's step loop, which turns running requests into tokens."""

import asyncio
import functools
import logging
from dataclasses import dataclass, field

from disagg.engine.sampling import Choice, Sampler
from disagg.engine.scheduler import Phase, Request, Scheduler, Step
from disagg.errors import DisaggError
from disagg.worker.engine import Engine

log = logging.getLogger(__name__)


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
            results = await self._engine.compute(functools.partial(self._compute, step))
            self.scheduler.end_step(step)
            for generation, result in zip(step.requests, results, strict=True):
                if generation.phase is Phase.RUNNING:
                    self._deliver(generation, step.length, result)

    def _admit(self) -> None:
        for generation in self.scheduler.admit():
            generation.admitted.set()
        self._work.set()

    def _compute(self, step: Step[Generation]) -> list[Choice | DisaggError | None]:
        """For each request: its next token, why there is none, or None if more of its prompt remains."""
        try:
            logits = self._engine.runner.step([generation.table for generation in step.requests], step.tokens())
        except Exception as error:
            log.exception("a step failed")
            return [DisaggError(f"the model failed: {type(error).__name__}: {error}") for _ in step.requests]
        results: list[Choice | DisaggError | None] = []
        for generation, row in zip(step.requests, logits, strict=True):
            try:
                results.append(generation.sampler.choose(row) if generation.pending == step.length else None)
            except DisaggError as error:
                results.append(error)
        return results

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
