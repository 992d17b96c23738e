import pytest

from disagg.engines.reference.worker.drafter import NgramDrafter


@pytest.mark.parametrize(
    ("tokens", "min_match", "drafts"),
    [
        ([1, 2, 3, 4, 5, 9, 2, 7, 1, 2], 1, [3, 4, 5]),  # the longest match, though a shorter one is later
        ([1, 5, 1, 6, 7, 8, 1], 1, [6, 7, 8]),  # the latest of equals
        ([4, 1, 2, 1], 1, [2, 1, 2]),  # a loop goes on
        ([4, 1, 2, 1], 2, []),
        ([1, 2, 3], 1, []),
        ([7], 1, []),
        ([0xD800, 2_000_000, 0xD800], 1, [2_000_000, 0xD800, 2_000_000]),
    ],
)
def test_drafts_are_what_followed_before(tokens, min_match, drafts):
    drafter = NgramDrafter(min_match)
    drafter.propose(tokens[:2], 3)
    assert drafter.propose(tokens, 3) == drafts
