"""One HTTP call with `n` above 1 or several prompts, behind a proxy that gets back one `kv_transfer_params`."""

import secrets

import pytest
from support.oracle import prompt_of
from support.vllm_pair import HYBRID

LONG_LEASE = {"kv_lease_duration": 600}  # so that no block is freed by its lapsing


def requests_of(call, prompts, n):
    """Each request's id and prompt, as vLLM's front end makes them."""
    requests = []
    for index, prompt in enumerate(prompts):
        parent = f"cmpl-{call}-{index}-{secrets.token_hex(4)}"
        names = [parent] if n == 1 else [f"{choice}_{parent}" for choice in range(n)]
        requests += [(name, prompt) for name in names]
    return requests


def prefill(both, call, prompts, n):
    """The reply has the parameters of the first prompt's last choice. Each request ends before the next arrives."""
    returned = [both.prefill(prompt, name=name)[1] for name, prompt in requests_of(call, prompts, n)]
    return returned[n - 1]


def decode(both, prompts, n, params):
    requests = requests_of("its-own-id", prompts, n)
    for name, prompt in requests:
        both.decode.add(name, prompt, 3, params)
    return [both.finish(name) for name, _ in requests]


@pytest.mark.parametrize("kinds", [("full",) * 2, HYBRID], ids=["full", "hybrid"])
def test_every_choice_of_every_prompt_is_handed_off(pair, kinds):
    both = pair(kinds=kinds, extra=LONG_LEASE)
    for lengths, n in (([40], 2), ([41, 25], 1), ([33, 1, 70], 3)):
        prompts = [prompt_of(length) for length in lengths]
        params = prefill(both, "an-id-that-a-proxy-uses-again", prompts, n)
        assert decode(both, prompts, n, params) == [("length", 1)] * len(prompts) * n
        both.assert_nothing_is_held()


def test_later_choices_receive_only_what_the_first_did_not_leave_in_the_prefix_cache(pair):
    both = pair()
    prompts = [prompt_of(70)]
    decode(both, prompts, 3, prefill(both, "call", prompts, 3))
    assert [outcome.report.decode_cached_tokens for outcome in both.outcomes()] == [0, 64, 64]


def test_choices_that_prefill_was_not_asked_for_are_computed_from_the_first(pair):
    both = pair(extra=LONG_LEASE)
    prompts = [prompt_of(70)]
    assert decode(both, prompts, 2, prefill(both, "call", prompts, 1)) == [("length", 1), ("length", 6)]
    both.assert_nothing_is_held()


def test_each_prompt_is_checked_against_its_own_handoff(pair):
    both = pair()
    first, second = prompt_of(40), prompt_of(30)
    params = prefill(both, "call", [first, second], 1)
    assert decode(both, [first, [second[0] + 1, *second[1:]]], 1, params) == [("length", 1), ("error", 0)]
    assert any("CONTENT_MISMATCH" in outcome.failure.message for outcome in both.outcomes())


def test_a_call_that_decode_turns_away_frees_all_of_its_requests_on_prefill(pair):
    both = pair(extra=LONG_LEASE)
    params = prefill(both, "call", [prompt_of(40), prompt_of(30)], 2)
    both.decode.turn_away("refused", params)
    both.assert_nothing_is_held()


def test_nothing_is_held_for_a_call_whose_reply_carries_no_offer(pair):
    both = pair(extra=LONG_LEASE)
    assert prefill(both, "call", [[5], prompt_of(30)], 1) is None
    both.assert_nothing_is_held()
