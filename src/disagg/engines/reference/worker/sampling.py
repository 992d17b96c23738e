"""Chooses a request's next token."""

from dataclasses import dataclass

import torch

from disagg.engines.reference.api.tokens import Logprob
from disagg.errors import DisaggError


@dataclass(frozen=True)
class SampledToken:
    token: int
    logprob: float  # the model's own, before temperature and top_p
    top: list[Logprob]  # of the likeliest tokens
    logits: torch.Tensor


class Sampler:
    """It has its own generator, so a seeded request's tokens do not depend on what it is batched with."""

    def __init__(
        self, temperature: float = 0.0, top_p: float = 1.0, seed: int | None = None, top_logprobs: int = 0
    ) -> None:
        self._temperature = temperature
        self._top_p = top_p
        self._top_logprobs = top_logprobs
        self._generator = torch.Generator()
        if seed is None:
            self._generator.seed()
        else:
            self._generator.manual_seed(seed)

    def choose(self, logits: torch.Tensor) -> SampledToken:
        logprobs = logits.log_softmax(-1)
        if logprobs.isnan().any():
            raise DisaggError("the model's logits are not numbers, so no token can be chosen")
        token = int(logits.argmax()) if self._temperature == 0 else self._draw(logits)
        top_values, top_ids = logprobs.topk(min(self._top_logprobs, len(logprobs)))
        top = list(map(Logprob, top_ids.tolist(), top_values.tolist()))
        return SampledToken(token, float(logprobs[token]), top, logits)

    def _draw(self, logits: torch.Tensor) -> int:
        scaled = (logits - logits.max()).double() / self._temperature
        weights = scaled.softmax(-1)
        if self._top_p < 1:
            ranked, ids = weights.sort(descending=True)
            mass_before = ranked.cumsum(0)[:-1]  # for each token but the likeliest, which always stays
            dropped = ids[1:][mass_before >= self._top_p]
            weights[dropped] = 0
        return int(torch.multinomial(weights, 1, generator=self._generator))
