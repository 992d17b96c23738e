"""Judges one disaggregated generation against the same model in one process."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from disagg.contract.layout import Layout
from disagg.engines.reference.model.baseline import BaselineSequence, tolerance
from disagg.engines.reference.model.loading import Model
from disagg.v1 import worker_pb2 as pb


@dataclass(frozen=True)
class ReferenceComparison:
    bytes_equal: bool | None  # between the two workers' pools; None if there was no handoff, or they cannot be read
    cache_error: float | None  # the largest difference between what decode received and the reference's cache
    logit_error: float
    tokens_equal: bool
    passed: bool


def compare(
    model: Model, layout: Layout, chunk: int, prompt: Sequence[int], audit: pb.Audit | None, tokens: Sequence[pb.Token]
) -> ReferenceComparison:
    """The reference is split at the same chunk ends and cut, and is fed the tokens that were generated."""
    reference, cut = BaselineSequence(model), len(prompt) - 1
    for start in range(0, cut, chunk):
        reference.feed(prompt[start : min(cut, start + chunk)])
    bytes_equal, cache_error, close = None, None, True
    if audit is not None:
        bytes_equal = audit.prefill_digest == audit.decode_digest
        errors = [_error(model, audit.values[name], expected) for name, expected in reference.read(layout).items()]
        cache_error, close = max(error for error, _ in errors), all(within for _, within in errors)

    logit_error, tokens_equal = 0.0, True
    for fed, token in zip([prompt[-1], *(token.id for token in tokens)], tokens, strict=False):
        logits = reference.feed([fed])
        if token.audit_logits:
            error, within = _error(model, token.audit_logits, logits)
        else:
            error = abs(token.logprob - float(logits.log_softmax(-1)[token.id]))
            within = error <= tolerance(model.dtype, logits)
        logit_error, close = max(logit_error, error), close and within
        # In half precision the two likeliest tokens are often level, and rounding may pick either.
        slack = 0.0 if model.dtype == torch.float32 else tolerance(model.dtype, logits)
        tokens_equal &= bool(logits[token.id] >= logits.max() - slack)
    return ReferenceComparison(
        bytes_equal, cache_error, logit_error, tokens_equal, bytes_equal is not False and close and tokens_equal
    )


def _error(model: Model, found: bytes, expected: torch.Tensor) -> tuple[float, bool]:
    """The largest difference, and whether it is tolerable. NaN, or a missing value, is the largest there can be."""
    values = np.frombuffer(found, "<f4")
    differences = np.abs(values - expected.numpy()) if len(values) == len(expected) else np.array([np.nan])
    error = float(np.nan_to_num(differences, nan=float(np.finfo(np.float32).max)).max())
    return error, error <= tolerance(model.dtype, expected)
