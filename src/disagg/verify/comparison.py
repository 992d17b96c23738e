"""Judges one disaggregated generation against the same model in one process."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from disagg.contract.layout import Layout
from disagg.engines.reference.model.baseline import BaselineSequence, tolerance
from disagg.engines.reference.model.loading import Model
from disagg.verify.results import GeneratedToken, HandoffAudit, ReferenceComparison

_LARGEST_ERROR = float(np.finfo(np.float32).max)


class _Difference(NamedTuple):
    error: float
    is_tolerable: bool


def compare(
    model: Model,
    layout: Layout,
    chunk_tokens: int,
    prompt: Sequence[int],
    audit: HandoffAudit | None,
    tokens: Sequence[GeneratedToken],
) -> ReferenceComparison:
    """The reference is split at the same chunk ends and cut, and is fed the tokens that were generated."""
    reference = BaselineSequence(model)
    cut = len(prompt) - 1
    for start in range(0, cut, chunk_tokens):
        reference.feed(prompt[start : min(cut, start + chunk_tokens)])

    bytes_equal = None
    cache_differences = []
    if audit is not None:
        bytes_equal = audit.prefill_digest == audit.decode_digest
        for name, expected in reference.read(layout).items():
            cache_differences.append(_tensor_difference(model, audit.values[name], expected))

    logit_differences = []
    tokens_equal = True
    previous = prompt[-1]
    for token in tokens:
        logits = reference.feed([previous])
        logit_differences.append(_logit_difference(model, token, logits))
        if not _is_greedy(model, token, logits):
            tokens_equal = False
        previous = token.id

    is_close = all(difference.is_tolerable for difference in cache_differences + logit_differences)
    return ReferenceComparison(
        bytes_equal=bytes_equal,
        cache_error=max((difference.error for difference in cache_differences), default=None),
        logit_error=max((difference.error for difference in logit_differences), default=0.0),
        tokens_equal=tokens_equal,
        passed=bytes_equal is not False and is_close and tokens_equal,
    )


def _logit_difference(model: Model, token: GeneratedToken, logits: torch.Tensor) -> _Difference:
    """Over all logits if the engine showed them, and otherwise in the token's log-probability."""
    if token.logits:
        return _tensor_difference(model, token.logits, logits)
    error = abs(token.logprob - float(logits.log_softmax(-1)[token.id]))
    if math.isnan(error):
        error = _LARGEST_ERROR
    return _Difference(error, error <= tolerance(model.dtype, logits))


def _is_greedy(model: Model, token: GeneratedToken, logits: torch.Tensor) -> bool:
    # In half precision the two likeliest tokens are often level, and rounding may pick either.
    slack = 0.0 if model.dtype == torch.float32 else tolerance(model.dtype, logits)
    return bool(logits[token.id] >= logits.max() - slack)


def _tensor_difference(model: Model, found: bytes, expected: torch.Tensor) -> _Difference:
    """The largest difference between two elements. NaN, or a missing value, is the largest there can be."""
    values = np.frombuffer(found, "<f4")
    error = _LARGEST_ERROR
    if len(values) == len(expected):
        differences = np.abs(values - expected.numpy())
        error = float(np.nan_to_num(differences, nan=_LARGEST_ERROR).max())
    return _Difference(error, error <= tolerance(model.dtype, expected))
