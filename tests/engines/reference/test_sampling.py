from collections import Counter

import pytest
import torch

from disagg import DisaggError
from disagg.engines.reference.worker.sampling import Sampler

LOGITS = torch.tensor([0.1, 0.5, 0.15, 0.25]).log()


@pytest.mark.parametrize(
    ("temperature", "top_p", "expected"),
    [
        (1.0, 1.0, [0.1, 0.5, 0.15, 0.25]),
        (0.5, 1.0, [0.029, 0.725, 0.065, 0.181]),
        (1.0, 0.7, [0, 2 / 3, 0, 1 / 3]),
        (1.0, 1e-9, [0, 1, 0, 0]),
        (1e-300, 1.0, [0, 1, 0, 0]),
    ],
)
def test_tokens_follow_the_distribution(temperature, top_p, expected):
    sampler = Sampler(temperature, top_p, seed=0)
    counts = Counter(sampler.choose(LOGITS).token for _ in range(3000))
    assert [counts[token] / 3000 for token in range(4)] == pytest.approx(expected, abs=0.03)
    assert set(counts) == {token for token, share in enumerate(expected) if share}


def test_no_token_is_chosen_from_nan():
    with pytest.raises(DisaggError, match="not numbers"):
        Sampler().choose(torch.tensor([1.0, torch.nan]))
