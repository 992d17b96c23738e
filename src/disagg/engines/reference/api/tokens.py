"""What a choice asks of the model, and what it gets for each token."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Sampling:
    max_tokens: int | None  # None for as many as fit
    temperature: float
    top_p: float
    seed: int | None
    top_logprobs: int  # how many of the likeliest tokens to report
    ignore_eos: bool


class Logprob(NamedTuple):
    token: int
    logprob: float


@dataclass(frozen=True)
class Token:
    id: int
    logprob: float = 0.0
    top: Sequence[Logprob] = ()
    finish_reason: str | None = None  # "stop" or "length"
    cached_tokens: int = 0  # of its prompt, those that the prefix cache had
