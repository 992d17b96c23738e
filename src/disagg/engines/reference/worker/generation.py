"""One request on a decode worker: what it asks for, and the tokens that it gets."""

import asyncio
import math
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import torch

from disagg.engines.reference.cache.block_table import BlockTable
from disagg.engines.reference.worker.engine import ReferenceEngine
from disagg.engines.reference.worker.sampling import SampledToken, Sampler
from disagg.engines.reference.worker.scheduler import Request
from disagg.errors import ContractError, DisaggError, RequestError, Violation
from disagg.v1 import worker_pb2 as pb


class TokenOutput(NamedTuple):
    sampled: SampledToken
    finish_reason: str | None
    was_drafted: bool

    def encode(self, report: pb.Report, *, with_logits: bool) -> pb.Token:
        return pb.Token(
            id=self.sampled.token,
            logprob=self.sampled.logprob,
            top=[pb.Logprob(token=token, logprob=logprob) for token, logprob in self.sampled.top],
            finish_reason=self.finish_reason,
            report=report,
            audit_logits=self.sampled.logits.numpy().tobytes() if with_logits else None,
        )


@dataclass(eq=False, kw_only=True)
class Generation(Request):
    sampler: Sampler
    prompt_tokens: int
    stop_tokens: frozenset[int]
    reused: int | None = None  # prompt tokens that the prefix cache had when it started
    recomputed: int = 0  # prompt tokens run here
    drafted: int = 0  # draft tokens that were verified, accepted or not
    is_fallback: bool = False
    admitted: asyncio.Event = field(default_factory=asyncio.Event)
    # By the time the last is put, or an error, the blocks have been freed.
    outputs: asyncio.Queue[TokenOutput | DisaggError] = field(default_factory=asyncio.Queue)

    @classmethod
    def of(cls, request: pb.GenerateRequest, engine: ReferenceEngine) -> Self:
        """Raises RequestError or ContractError for a request that `engine` cannot serve."""
        tokens = list(request.tokens)
        sampling = request.sampling
        engine.check_request(tokens, max(1, sampling.max_tokens), request.audit)
        sampler = _make_sampler(sampling, generated=min(request.generated, len(tokens)))
        remote = request.pairing.HasField("prefill")
        cut = request.pairing.ticket.cut
        if remote and cut != len(tokens) - 1:
            wanted = f"{len(tokens) - 1}, which leaves decode the prompt's last token"
            raise ContractError(Violation.END_MISMATCH, "the ticket's cut", cut, wanted)
        return cls(
            tokens=tokens,
            table=BlockTable(request.cache_salt),
            remote=remote,
            max_length=len(tokens) + sampling.max_tokens if sampling.max_tokens > 0 else engine.max_tokens,
            sampler=sampler,
            prompt_tokens=len(tokens),
            stop_tokens=frozenset() if sampling.ignore_eos else engine.model.eos,
        )

    @property
    def is_recomputing_prompt(self) -> bool:
        """Whether it is a fallback that has no token yet."""
        return self.is_fallback and len(self.tokens) == self.prompt_tokens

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
        report.decode_cached_tokens = self.reused or 0
        report.recomputed_tokens = self.recomputed
        report.draft_tokens = self.drafted
        report.preemptions = self.preemptions


def _make_sampler(sampling: pb.Sampling, generated: int) -> Sampler:
    is_in_range = 0 <= sampling.temperature < math.inf and 0 <= sampling.top_p <= 1 and sampling.logprobs >= 0
    if not is_in_range:
        raise RequestError("temperature, top_p or logprobs is out of range.")
    return Sampler(
        temperature=sampling.temperature,
        top_p=sampling.top_p or 1.0,
        seed=sampling.seed if sampling.HasField("seed") else None,
        top_logprobs=sampling.logprobs,
        generated=generated,
    )
