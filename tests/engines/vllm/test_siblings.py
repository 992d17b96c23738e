"""One HTTP call with `n` above 1 or several prompts, behind a proxy that gets back one `kv_transfer_params`."""

import random

import pytest

pytest.importorskip("vllm", reason="it needs vLLM: run scripts/test-vllm")

from support.oracle import prompt_of
from support.vllm_pair import HYBRID, make_pairs, requests_of
from support.waiting import eventually
from vllm.v1.request import RequestStatus

pair = pytest.fixture(make_pairs)
LONG_LEASE = {"kv_lease_duration": 600}  # so that no block is freed by its lapsing


def prefill(both, call, prompts, n):
    """The reply has the parameters of the first prompt's last choice. Each request ends before the next arrives."""
    returned = [both.prefill(prompt, name=name)[1] for name, prompt in requests_of(call, prompts, n)]
    return returned[n - 1]


def prefill_together(both, requests):
    """Each request's parameters, when all arrive at once."""
    both.ask("add_all", requests)
    return [eventually(lambda name=name: both.ask("result", name))[1] for name, _ in requests]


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


@pytest.mark.parametrize("overlaps", [False, True], ids=["one step at a time", "async scheduling"])
def test_a_call_too_large_for_prefills_cache_is_answered_and_partly_handed_off(pair, overlaps):
    both = pair(prefill={"memory": 35 * 8192, "overlaps": overlaps}, extra=LONG_LEASE)
    prompts = [prompt_of(150, seed) for seed in range(6)]  # of ten blocks each
    params = prefill_together(both, requests_of("call", prompts, 1))[0]
    results = decode(both, prompts, 1, params)
    assert [reason for reason, _ in results] == ["length"] * 6
    assert [computed for _, computed in results].count(1) == 3
    both.assert_nothing_is_held()


def test_a_call_that_takes_prefill_longer_than_the_lease_is_handed_off_whole(pair):
    both = pair(extra={"kv_lease_duration": 4})
    assert both.serve(prompt_of(9)) == ("length", 1)
    prompts = [prompt_of(144, seed) for seed in range(8)]  # of three steps each
    both.ask("slow_down", 0.3)
    params = prefill_together(both, requests_of("call", prompts, 1))[0]
    both.ask("slow_down", 0)
    assert decode(both, prompts, 1, params) == [("length", 1)] * 8


def test_two_calls_at_once_with_one_id_are_both_answered(pair):
    both = pair(extra=LONG_LEASE)
    calls = [[prompt_of(40, seed), prompt_of(30, seed)] for seed in (1, 2)]
    first, second = (requests_of("one-trace-id", prompts, 2) for prompts in calls)
    returned = prefill_together(both, [request for two in zip(first, second, strict=True) for request in two])
    for prompts, params in zip(calls, returned[2:4], strict=True):
        results = decode(both, prompts, 2, params)
        assert (results[:2], {reason for reason, _ in results}) == ([("length", 1)] * 2, {"length"})
    both.assert_nothing_is_held()


def test_a_rank_that_shares_its_port_holds_only_what_the_reply_is_sure_to_offer(pair):
    both = pair(prefill={"replicas": 2}, extra=LONG_LEASE)
    assert prefill(both, "choices", [prompt_of(50)], 2) is None
    prompts = [prompt_of(40), prompt_of(30)]
    assert [reason for reason, _ in decode(both, prompts, 1, prefill(both, "batch", prompts, 1))] == ["length"] * 2
    assert len(both.outcomes()) == 1
    both.assert_nothing_is_held()


def test_a_hybrid_with_vllms_default_caching_and_scheduling_survives_random_calls_and_aborts(pair):
    both = pair(kinds=HYBRID, caches_state=True, overlaps=True, ranks=2, extra=LONG_LEASE)
    rng = random.Random(1)
    stem = prompt_of(100)
    for call in range(12):
        lengths = rng.sample([2, 16, 17, 18, 32, 33, 49, 65, 80], rng.choice([1, 2]))
        prompts = [stem[:length] + prompt_of(rng.choice([0, 1, 16]), call) for length in lengths]
        n = rng.choice([1, 2, 3])
        params = prefill_together(both, requests_of(call, prompts, n))[n - 1]
        requests = requests_of(call, prompts, n)
        for name, prompt in requests:
            both.decode.add(name, prompt, 1, params)
        for _ in range(rng.randrange(4)):
            both.decode.step()
        aborted = {name for name, _ in requests if rng.random() < 0.25}
        both.decode.scheduler.finish_requests(aborted, RequestStatus.FINISHED_ABORTED)
        kept = [name for name, _ in requests if name not in aborted]
        assert [both.finish(name) for name in kept] == [("length", 1)] * len(kept)
        both.assert_nothing_is_held()
