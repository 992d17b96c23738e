"""One choice on a decode worker: what it asks for, and the tokens that it gets."""

import asyncio
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import torch

from disagg.engines.reference.api.choices import Choice
from disagg.engines.reference.cache.block_table import BlockTable
from disagg.engines.reference.worker.engine import ReferenceEngine
from disagg.engines.reference.worker.sampling import SampledToken, Sampler
from disagg.engines.reference.worker.scheduler import Request
from disagg.errors import DisaggError
from disagg.v1 import worker_pb2 as pb


class TokenOutput(NamedTuple):
    sampled: SampledToken
    finish_reason: str | None
    was_drafted: bool


@dataclass(eq=False, kw_only=True)
class Generation(Request):
    sampler: Sampler
    prompt_tokens: int
    stop_tokens: frozenset[int]
    reused: int | None = None  # prompt tokens that the prefix cache had when it started
    recomputed: int = 0  # prompt tokens run here
    drafted: int = 0  # draft tokens that were verified, accepted or not
    admitted: asyncio.Event = field(default_factory=asyncio.Event)
    # By the time the last is put, or an error, the blocks have been freed.
    outputs: asyncio.Queue[TokenOutput | DisaggError] = field(default_factory=asyncio.Queue)

    @classmethod
    def of(cls, choice: Choice, engine: ReferenceEngine) -> Self:
        sampling = choice.sampling
        prompt_tokens = len(choice.prompt)
        assignment = choice.assignment
        has_sources = assignment is not None and bool(assignment.sources)
        return cls(
            tokens=list(choice.prompt),
            table=BlockTable(choice.cache_salt),
            remote=has_sources and prompt_tokens > 1,
            max_length=prompt_tokens + sampling.max_tokens if sampling.max_tokens else engine.max_tokens,
            sampler=Sampler(sampling.temperature, sampling.top_p, sampling.seed, sampling.top_logprobs),
            prompt_tokens=prompt_tokens,
            stop_tokens=frozenset() if sampling.ignore_eos else engine.model.eos,
        )

    @property
    def cached_tokens(self) -> int:
        """Of its prompt, when it was first admitted."""
        return self.table.reused if self.reused is None else self.reused

    def count_step(self, row: list[int], drafted: bool) -> None:
        """`row` is about to be computed."""
        if self.reused is None:
            self.reused = self.table.reused
        prompt_left = max(0, self.prompt_tokens - self.table.computed)
        self.recomputed += min(len(row), prompt_left)
        if drafted:
            self.drafted += len(row) - 1

    def sample(self, row: list[int], logits: torch.Tensor) -> list[SampledToken]:
        """The tokens that follow from a step's `row`, which are none if more of the prompt remains.

        It samples as if there were no drafts, for as long as they turn out right. So drafts never change the output.
        """
        if len(row) < self.pending:
            return []
        drafts = row[self.pending :]
        samples = []
        for token_logits, draft in zip(logits, [*drafts, None], strict=False):
            sampled = self.sampler.choose(token_logits)
            samples.append(sampled)
            if sampled.token != draft or sampled.token in self.stop_tokens:
                break
        return samples

    def finish_reason(self) -> str | None:
        """Why the latest generated token is its last, if it is."""
        if self.tokens[-1] in self.stop_tokens:
            return "stop"
        if len(self.tokens) >= self.max_length:
            return "length"
        return None

    def update_report(self, report: pb.Report) -> None:
        report.decode_cached_tokens = self.cached_tokens
        report.recomputed_tokens = self.recomputed
        report.draft_tokens = self.drafted
        report.preemptions = self.preemptions
