"""What `disagg verify` finds."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class GeneratedToken:
    id: int
    logprob: float
    logits: bytes = b""  # of the whole vocabulary, as little-endian float32, if the engine showed them


@dataclass(frozen=True)
class HandoffAudit:
    """What two workers showed of their caches."""

    prefill_digest: bytes
    decode_digest: bytes
    values: Mapping[str, bytes]  # decode's cache at the cut, by "group.tensor"


@dataclass(frozen=True)
class ReferenceComparison:
    """One answer, against the same model in one process."""

    bytes_equal: bool | None  # between the two workers' pools; None if there was no handoff, or they cannot be read
    cache_error: float | None  # the largest difference between what decode received and the reference's cache
    logit_error: float
    tokens_equal: bool
    passed: bool


@dataclass(frozen=True)
class PromptResult:
    prompt_tokens: int
    prefill_worker: str | None  # None for a one-token prompt, which has no handoff
    decode_worker: str
    transport: str | None
    kv_bytes: int
    state_bytes: int
    recomputed_tokens: int
    prefill_cached_tokens: int
    decode_cached_tokens: int
    draft_tokens: int
    accepted_draft_tokens: int
    store_tokens: int
    error: str | None
    comparison: ReferenceComparison | None  # None after an error

    @property
    def passed(self) -> bool:
        """Decode must also have run only the prompt's last token, or the answer says nothing of the handoff."""
        return self.comparison is not None and self.comparison.passed and self.recomputed_tokens == 1


@dataclass(frozen=True)
class VerifyReport:
    model: str
    gateway_agrees: bool  # a client got, over HTTP, the tokens that were checked
    nothing_in_use: bool  # every block and slot was free at the end
    prompts: list[PromptResult]

    @property
    def passed(self) -> bool:
        return self.gateway_agrees and self.nothing_in_use and all(prompt.passed for prompt in self.prompts)
