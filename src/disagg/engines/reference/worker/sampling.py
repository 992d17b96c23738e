"""Chooses a request's next token."""

from dataclasses import dataclass

import torch

from disagg.errors import DisaggError


@dataclass(frozen=True)
class SampledToken:
    token: int
    logprob: float  # the model's own, before temperature and top_p
    top: list[tuple[int, float]]
    logits: torch.Tensor


class Sampler:
    """It has its own generator, so a seeded request's tokens do not depend on what it is batched with."""

    def __init__(
        self, temperature: float = 0.0, top_p: float = 1.0, seed: int | None = None, top: int = 0, drawn: int = 0
    ) -> None:
        """It goes on as if it had `drawn` tokens already."""
        self._temperature, self._top_p, self._top = temperature, top_p, top
        self._generator, self._owed = torch.Generator(), 0 if seed is None else drawn
        if seed is None:
            self._generator.seed()
        else:
            self._generator.manual_seed(seed)

    def choose(self, logits: torch.Tensor) -> SampledToken:
        logprobs = logits.log_softmax(-1)
        if logprobs.isnan().any():
            raise DisaggError("the model's logits are not numbers, so no token can be chosen")
        token = int(logits.argmax()) if self._temperature == 0 else self._draw(logits)
        values, ids = logprobs.topk(min(self._top, len(logprobs)))
        return SampledToken(
            token, float(logprobs[token]), list(zip(ids.tolist(), values.tolist(), strict=True)), logits
        )

    def _draw(self, logits: torch.Tensor) -> int:
        weights = ((logits - logits.max()).double() / self._temperature).softmax(-1)
        if self._top_p < 1:
            ranked, order = weights.sort(descending=True)
            weights[order[1:][ranked.cumsum(0)[:-1] >= self._top_p]] = 0
        for _ in range(self._owed):  # a draw uses the same random numbers whatever the weights
            torch.multinomial(weights, 1, generator=self._generator)
        self._owed = 0
        return int(torch.multinomial(weights, 1, generator=self._generator))
