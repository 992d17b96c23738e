"""Prefill and decode get a request at once, with the test as the gateway, under vLLM's real scheduler."""

import random
import time

import pytest

pytest.importorskip("vllm", reason="it needs vLLM: run scripts/test-vllm")

import torch
from support.local import free_address
from support.oracle import prompt_of
from support.vllm_pair import HYBRID, make_pairs, params_of, requests_of
from support.waiting import eventually
from vllm.v1.request import RequestStatus

from disagg import SecurityConfig
from disagg.engines.interface import Assignment
from disagg.v1.contract_pb2 import Failure

pair = pytest.fixture(make_pairs)
LONG_QUEUE = {"kv_lease_duration": 600}  # so that nothing is freed by a timeout


def on_prefill(both, count=1):
    """Its outcomes, once there are `count`."""
    both.until(lambda: len(both.ask("get", "published")) >= count)
    return both.ask("get", "published")


def let_prefill_step(both, steps=10):
    until = both.ask("get", "steps") + steps
    eventually(lambda: both.ask("get", "steps") >= until)


def stages(both):
    return [progress.stage for progress in both.ask("figures").handoffs]


def start_call(both, prompts, n, call="call"):
    """The names on prefill and on decode."""
    for_prefill, for_decode = both.assign(prompts=len(prompts), choices=n)
    there = requests_of(call, prompts, n)
    here = requests_of(call, prompts, n)
    both.ask("add_all", there, for_prefill)
    for name, prompt in here:
        both.decode.add(name, prompt, 3, for_decode)
    return [name for name, _ in there], [name for name, _ in here]


@pytest.mark.parametrize(
    ("prefill", "decode", "kinds"),
    [
        ({}, {}, ("full",) * 2),
        ({"ranks": 2}, {"overlaps": True}, HYBRID),
        ({"overlaps": True}, {"ranks": 2}, HYBRID),
        ({"ranks": 4}, {"ranks": 2}, ("window", "full")),
    ],
    ids=["plain", "hybrid 2 to 1", "hybrid 1 to 2", "repeated heads"],
)
def test_each_side_publishes_one_final_outcome_and_decode_runs_one_token(pair, prefill, decode, kinds):
    both = pair(prefill, decode, kinds=kinds)
    for count, length in enumerate((2, 17, 56, 105), 1):
        both.start(name := f"request-{length}", prompt_of(length, length))
        both.until(lambda name=name: any(request == name for request, _ in both.decode.executor.computed))
        assert len(both.decode.published) == count, "it must come before the first token"
        assert both.finish(name) == ("length", 1)
        here = both.decode.published[-1]
        there = on_prefill(both, count)[-1]
        assert (here.is_final, there.is_final, here.handoff_id) == (True, True, there.handoff_id)
        assert (here.report.handoff_id, here.report.transport) == (here.handoff_id, "shm")
        assert (here.report.recomputed_tokens, here.report.kv_bytes > 0) == (1, True)
        assert not any(here.report.HasField(field) for field in ("local", "draft_tokens", "preemptions"))
        assert all(there.report.HasField(field) for field in ("prefill_cached_tokens", "queue_ms", "prefill_ms"))
        assert eventually(lambda name=name: both.ask("result", name)) == ("length", None)
    both.assert_nothing_is_held()
    assert (len(both.decode.published), len(on_prefill(both))) == (4, 4)


def test_prefill_takes_no_blocks_and_never_times_out_until_decode_asks(pair):
    both = pair(prefill={"ranks": 2}, extra={"kv_lease_duration": 1})
    for_prefill, for_decode = both.assign()
    both.ask("add", "early", prompt_of(100), 1, for_prefill)
    time.sleep(1.6)
    figures = both.ask("figures")
    assert (figures.blocks_in_use, figures.requests, figures.queued_tokens, stages(both)) == (0, 1, 100, ["queue"])
    assert both.ask("get", "executor.computed") == []
    assert both.ask("get", "steps") < 1.6 / 0.005, "it must nap between its steps"
    assert both.serve(prompt_of(30, 1)) == ("length", 1), "it must not hold up others"
    both.decode.add("early", prompt_of(100), 3, for_decode)
    assert both.finish("early") == ("length", 1)
    both.assert_nothing_is_held()


def test_decode_may_ask_before_prefill_has_the_request(pair):
    both = pair(extra=LONG_QUEUE)
    for_prefill, for_decode = both.assign()
    both.decode.add("late", prompt_of(100), 3, for_decode)
    both.until(lambda: both.decode.steps > 20)
    both.ask("add", "late", prompt_of(100), 1, for_prefill)
    assert both.finish("late") == ("length", 1)


def test_the_queue_timeout_covers_the_wait_to_be_taken_up_but_not_a_long_step(pair):
    both = pair(extra={"kv_lease_duration": 1})
    both.ask("slow_down", 1.8)
    both.start("long", prompt_of(40))
    assert both.finish("long") == ("length", 1)

    both.ask("slow_down", 0)
    both.ask("limit_step", 0)
    both.start("queued", prompt_of(40, 1))
    assert both.finish("queued") == ("error", 0)
    assert both.decode.published[-1].failure.kind == on_prefill(both, 2)[-1].failure.kind == Failure.KIND_TIMEOUT
    both.ask("limit_step", 48)
    let_prefill_step(both)
    assert both.ask("get", "executor.computed") == [("long", 40)]
    both.ask("abort", "queued")
    both.assert_nothing_is_held()


@pytest.mark.parametrize("overlaps", [False, True], ids=["one step at a time", "async scheduling"])
def test_decode_caps_the_reservations_that_await_prefill(pair, overlaps):
    both = pair(decode={"overlaps": overlaps}, extra=LONG_QUEUE | {"max_awaiting": 2})
    both.ask("limit_step", 0)
    both.decode.add("running", prompt_of(20), 100, None)
    both.decode.step()
    prompts = [prompt_of(40, seed) for seed in range(1, 4)]
    _, names = start_call(both, prompts, 3)
    both.until(lambda: both.decode.steps > 20)
    statuses = [both.decode.scheduler.requests[name].status for name in names]
    assert statuses.count(RequestStatus.WAITING_FOR_REMOTE_KVS) == 2
    assert both.decode.figures().blocks_pinned == 6
    both.decode.add("alone", prompt_of(20, 9), 3, params_of(Assignment("id", "gateway"), "decode"))
    assert both.finish("alone") == ("length", 20), "a request with no sources is not held back"
    both.ask("limit_step", 48)
    assert [both.finish(name) for name in names] == [("length", 1)] * 9
    both.assert_nothing_is_held()


@pytest.mark.parametrize(
    ("prompt", "options", "says"),
    [
        (prompt_of(33), {}, "in its own cache"),
        ([5], {}, "one token"),
        (prompt_of(40, 1), {"sampling": {"prompt_logprobs": 0}}, "log-probabilities"),
        (prompt_of(40, 2), {"prompt_embeds": torch.zeros(40, 8)}, "embeddings"),
    ],
    ids=["all cached", "one token", "prompt log-probabilities", "embeddings"],
)
def test_a_request_that_gains_nothing_is_declined_and_prefill_computes_nothing(pair, prompt, options, says):
    both = pair(ranks=2, extra=LONG_QUEUE)
    both.decode.add("earlier", prompt_of(33), 1, None)
    both.finish("earlier")
    for_prefill, for_decode = both.assign()
    both.ask("add", "declined", prompt, 1, for_prefill)
    both.decode.add("declined", prompt, 3, for_decode, options=options)
    reason, computed = both.finish("declined")
    [outcome] = both.decode.published
    assert (reason, outcome.is_final, outcome.report.recomputed_tokens) == ("length", True, computed)
    assert (says in outcome.report.local, outcome.report.HasField("transport")) == (True, False)
    assert on_prefill(both)[0].failure.kind == Failure.KIND_CANCELLED
    let_prefill_step(both)
    assert (both.ask("get", "executor.computed"), both.ask("figures").queued_tokens) == ([], 0)
    both.ask("abort", "declined")
    both.assert_nothing_is_held()
    assert (len(on_prefill(both)), both.decode.figures().fallbacks) == (1, 0)


def test_every_choice_with_no_sources_is_reported_and_each_fallback_counted(pair):
    both = pair()
    for is_fallback in (False, True):
        params = params_of(Assignment(f"id-{is_fallback}", "gateway", 2, 3, is_fallback=is_fallback), "decode")
        requests = requests_of("call", [prompt_of(40), [5]], 3)
        both.decode.add_all(requests, params)
        assert [both.finish(name)[0] for name, _ in requests] == ["length"] * 6
    outcomes = both.decode.published
    assert sorted(outcome.index for outcome in outcomes) == sorted([*range(6)] * 2)
    assert not any(outcome.report.HasField("local") or outcome.report.HasField("handoff_id") for outcome in outcomes)
    assert (outcomes[6].report.decode_cached_tokens, outcomes[6].report.recomputed_tokens) == (32, 8)
    assert both.decode.figures().fallbacks == 6


@pytest.mark.parametrize("stage", ["unasked", "queue", "prefill"])
@pytest.mark.parametrize("side", ["prefill", "decode"])
def test_an_abort_on_either_side_ends_the_handoff_on_both(pair, side, stage):
    both = pair(ranks=2, kinds=HYBRID, extra=LONG_QUEUE)
    both.ask("limit_step", 1 if stage == "prefill" else 0)
    both.ask("slow_down", 0.1)
    both.start("aborted", prompt_of(150))
    if stage == "queue":
        both.until(lambda: both.decode.steps > 20)
    elif stage == "prefill":
        both.until(lambda: stages(both) == ["prefill"])
    if side == "prefill":
        both.ask("abort", "aborted")
        assert both.finish("aborted") == ("error", 0)
    else:
        both.decode.abort("aborted")
        on_prefill(both)
        both.ask("abort", "aborted")  # as the gateway closes its connection
    both.assert_nothing_is_held()
    outcomes = both.decode.published + on_prefill(both)
    assert [(outcome.failure.kind, outcome.is_final) for outcome in outcomes] == [(Failure.KIND_CANCELLED, True)] * 2


@pytest.mark.parametrize("fault", ["lost", "another prompt"])
def test_a_broken_load_is_published_and_then_fails_whatever_the_policy(pair, fault):
    both = pair(decode={"policy": "recompute", "ranks": 2}, extra=LONG_QUEUE)
    for_prefill, for_decode = both.assign()
    if fault == "lost":
        for_decode["disagg"]["sources"] = [free_address()]
    else:
        both.ask("add", "broken", prompt_of(40, 1), 1, for_prefill)
    both.decode.add("broken", prompt_of(40), 3, for_decode)
    both.until(lambda: both.decode.published)
    assert not both.decode.result("broken")
    assert both.finish("broken") == ("error", 0)
    [outcome] = both.decode.published
    assert outcome.failure.kind == (Failure.KIND_PEER_LOST if fault == "lost" else Failure.KIND_CONTRACT)
    assert both.decode.figures().fallbacks == 0
    both.assert_nothing_is_held()


def test_one_ranks_failure_cancels_the_others(pair):
    both = pair(ranks=2, extra=LONG_QUEUE)
    _, for_decode = both.assign()
    for_decode["disagg"]["sources"][1] = free_address()  # and the other rank would wait for prefill for 600 s
    both.decode.add("half", prompt_of(40), 3, for_decode)
    assert both.finish("half") == ("error", 0)
    assert both.decode.published[0].failure.kind == Failure.KIND_PEER_LOST
    both.assert_nothing_is_held()


def test_calls_with_one_x_request_id_each_hand_off_every_choice(pair):
    both = pair(extra=LONG_QUEUE | {"max_awaiting": 1})
    calls = [start_call(both, [prompt_of(40, seed), prompt_of(70, seed + 5)], 2, "3_x-1-7") for seed in (1, 2)]
    assert [both.finish(name) for _, names in calls for name in names] == [("length", 1)] * 8
    cached = {(outcome.index, outcome.report.decode_cached_tokens) for outcome in both.decode.published}
    assert cached == {(0, 0), (1, 32), (2, 0), (3, 64)}
    assert {(outcome.index, outcome.report.prefill_cached_tokens) for outcome in on_prefill(both, 8)} == cached
    both.assert_nothing_is_held()


@pytest.mark.parametrize("name", ["3_x_0-0a1b2c3d", "cmpl-x-2-0a1b2c3d", "chatcmpl-1_x-0a1b2c3d"])
def test_an_id_that_only_looks_like_a_siblings_is_the_first_choice(pair, name):
    both = pair()
    both.start(name, prompt_of(40))
    assert (both.finish(name), both.decode.published[0].index) == (("length", 1), 0)


def test_a_tool_loops_later_request_and_a_choice_out_of_range_compute_their_prompts(pair):
    both = pair(extra=LONG_QUEUE)
    for_prefill, for_decode = both.assign()
    both.ask("add", "resp_0-0a1b2c3d", prompt_of(40), 1, for_prefill)
    both.decode.add("resp_0-0a1b2c3d", prompt_of(40), 3, for_decode)
    assert both.finish("resp_0-0a1b2c3d") == ("length", 1)
    both.decode.add("resp_1-1a1b2c3d", prompt_of(40) + prompt_of(20, 1), 3, for_decode)
    both.decode.add("2_chatcmpl-x-2a1b2c3d", prompt_of(30, 2), 3, both.assign(choices=2)[1])
    assert (both.finish("resp_1-1a1b2c3d"), len(both.decode.published)) == (("length", 28), 1)
    assert both.finish("2_chatcmpl-x-2a1b2c3d")[0] == "length"
    both.assert_nothing_is_held()


def test_a_request_preempted_after_its_commit_recomputes(pair):
    both = pair(decode={"memory": 12 * 8192})
    for name, prompt in (("first", prompt_of(40)), ("second", prompt_of(41, 1))):
        both.start(name, prompt, 100)
    requests = list(both.decode.scheduler.requests.values())
    assert [both.finish(request.request_id) for request in requests] == [("length", 1)] * 2
    assert (any(request.num_preemptions for request in requests), len(both.decode.published)) == (True, 2)
    both.assert_nothing_is_held()


def test_no_parameters_crash_the_engine_and_only_signed_ones_dial(pair):
    security = {"token": "sesame"}
    both = pair(decode={"policy": "recompute"}, extra={"security": security})
    sources = both.ask("get", "side.addresses")
    unsigned = params_of(Assignment("id", "gateway", sources=sources), "decode")
    ignored = ["text", 7, 1.5, [1, "a"], {}, {"other": 1}]
    refused = [
        unsigned,
        {"disagg": None},
        {"disagg": "text", "do_remote_decode": True},
        {"disagg": {"handoff_id": "id", "gateway": "gateway", "choices": 0}},
        {"disagg": {"handoff_id": "id", "gateway": "gateway", "sources": ["nowhere"]}},
    ]
    for index, params in enumerate(ignored + refused):
        name = f"request-{index}"
        both.ask("add", name, prompt_of(20, index), 1, params)
        both.decode.add(name, prompt_of(20, index), 3, params)
        expected = "length" if index < len(ignored) else "error"
        assert (both.finish(name)[0], eventually(lambda name=name: both.ask("result", name))[0]) == (expected, expected)
    both.assert_nothing_is_held()
    assert both.decode.executor.connectors[0]._worker._agent.transports == []

    signed = Assignment("id", "gateway", sources=sources)
    both.ask("add", "signed", prompt_of(40), 1, params_of(signed, "prefill", SecurityConfig(**security)))
    both.decode.add("signed", prompt_of(40), 3, params_of(signed, "decode", SecurityConfig(**security)))
    assert both.finish("signed") == ("length", 1)


def test_a_hybrid_survives_random_calls_and_aborts_on_both_sides(pair):
    both = pair(kinds=HYBRID, caches_state=True, overlaps=True, ranks=2, extra=LONG_QUEUE | {"max_awaiting": 3})
    rng = random.Random(1)
    stem = prompt_of(100)
    expected = 0
    for call in range(12):
        lengths = rng.sample([2, 16, 17, 18, 32, 33, 49, 65, 80], rng.choice([1, 2]))
        prompts = [stem[:length] + prompt_of(rng.choice([0, 1, 16]), call) for length in lengths]
        there, here = start_call(both, prompts, rng.choice([1, 2, 3]))
        for _ in range(rng.randrange(6)):
            both.decode.step()
        sides = [rng.choice(["prefill", "decode", None, None]) for _ in here]
        both.ask("abort", *(name for name, side in zip(there, sides, strict=True) if side == "prefill"))
        both.decode.abort(*(name for name, side in zip(here, sides, strict=True) if side == "decode"))
        for name, side in zip(here, sides, strict=True):
            if side != "decode":
                assert both.finish(name) == ("length", 1) or side == "prefill"
        both.ask("abort", *there)
        both.assert_nothing_is_held()
        expected += len(here)
        assert (len(both.decode.published), len(both.ask("get", "published"))) == (expected, expected)
