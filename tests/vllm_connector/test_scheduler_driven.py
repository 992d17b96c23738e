"""The connector under vLLM's real scheduler, with real UCX between two processes. All bytes read are checked."""

import contextlib
import json
import multiprocessing
import time

import pytest
import vllm
from support.commands import started
from support.local import free_address
from support.oracle import prompt_of
from support.vllm_core import Server, serve
from support.waiting import eventually
from vllm.v1.request import RequestStatus

from disagg import ConfigError
from disagg.cli.status import fetch_status
from disagg.config.schema import Config
from disagg.vllm_protocol import check_version

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["vllm.v1.engine.core", "vllm.v1.worker.utils", "disagg.connectors.vllm"])
HYBRID = ("full", "state", "window", "state")


class Pair:
    """Prefill in a child, decode here, and the test as the proxy between them."""

    def __init__(self, model, prefill, decode):
        self._pipe, there = CONTEXT.Pipe()
        self.process = CONTEXT.Process(target=serve, args=(there, model, "kv_producer"), kwargs=prefill, daemon=True)
        self.process.start()
        there.close()
        self.decode, self._count = Server(model, "kv_consumer", **decode), 0

    def ask(self, *call):
        self._pipe.send(call)
        return self._pipe.recv()

    def prefill(self, prompt, salt=None):
        self._count += 1
        self.ask("add", name := f"request-{self._count}", prompt, 1, {"do_remote_decode": True}, salt)
        return name, json.loads(json.dumps(eventually(lambda: self.ask("result", name))[1]))

    def until(self, condition):
        return eventually(lambda: self.decode.step() or condition())

    def finish(self, name):
        """Why it ended, and how many tokens decode ran in its first pass."""
        reason = self.until(lambda: self.decode.result(name))[0]
        return reason, next((count for request, count in self.decode.executor.computed if request == name), 0)

    def serve(self, prompt, salt=None, max_tokens=3):
        name, params = self.prefill(prompt, salt)
        self.decode.add(name, prompt, max_tokens, params, salt)
        return self.finish(name)

    def last_outcome(self):
        return list(self.decode.scheduler.connector._scheduler.reports.values())[-1]

    def assert_nothing_is_held(self):
        self.until(lambda: self.decode.is_idle() and (not self.process.is_alive() or self.ask("is_idle")))


@pytest.fixture
def pair(random_model):
    with contextlib.ExitStack() as stack:

        def make(prefill=None, decode=None, **both):
            made = Pair(random_model("llama"), both | (prefill or {}), both | (decode or {}))
            for action in (made.process.join, made.process.kill, made.decode.close):
                stack.callback(action)
            return made

        yield make


@pytest.mark.parametrize(
    ("prefill", "decode", "kinds"),
    [
        ({}, {}, ("full",) * 2),
        ({"ranks": 2, "layout": "LBNHC"}, {"block_size": 32, "layout": "BLHNC"}, ("full",) * 2),
        ({"block_size": 32, "kernel_block": 16}, {"ranks": 4, "backend": "TRITON_ATTN"}, ("full",) * 2),
        ({}, {"ranks": 2}, ("window", "full", "window")),
        ({"ranks": 2}, {}, HYBRID),
        ({}, {"ranks": 2}, HYBRID),
    ],
    ids=[
        "plain",
        "TP 2 to 1, other blocks",
        "split blocks to repeated heads",
        "window",
        "hybrid 2 to 1",
        "hybrid 1 to 2",
    ],
)
def test_decode_runs_one_token_from_exact_bytes_at_every_edge(pair, prefill, decode, kinds):
    both = pair(prefill, decode, kinds=kinds)
    for length in (2, 16, 17, 18, 33, 55, 56, 57, 65, 105):
        assert both.serve(prompt_of(length)) == ("length", 1)
        report = both.last_outcome().report
        assert (report.transport, report.kv_bytes > 0, report.state_bytes > 0) == ("shm", True, "state" in kinds)
    assert both.serve([5]) == ("length", 1)
    both.assert_nothing_is_held()


def test_decode_receives_only_what_it_lacks_and_tells_prefill_when_that_is_nothing(pair):
    both, first, moved = pair(), prompt_of(65), []
    for prompt, salt in ((first, None), (first[:40] + prompt_of(25), None), (first, None), (first, "other")):
        assert both.serve(prompt, salt) == ("length", 1)
        moved.append((both.last_outcome().report.decode_cached_tokens, both.last_outcome().report.kv_bytes // 8192))
    assert moved == [(0, 4), (32, 2), (64, 0), (0, 4)]
    both.assert_nothing_is_held()


@pytest.mark.parametrize("steps", [0, 1], ids=["while queued", "while loading"])
def test_an_abort_frees_both_sides_long_before_the_lease_ends(pair, steps):
    both = pair(kinds=HYBRID, extra={"kv_lease_duration": 600})
    name, params = both.prefill(prompt := prompt_of(100))
    assert not both.ask("is_idle")
    both.decode.add(name, prompt, 3, params)
    for _ in range(steps):
        both.decode.step()
        assert both.decode.scheduler.requests[name].status == RequestStatus.WAITING_FOR_REMOTE_KVS
    both.decode.scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)
    both.assert_nothing_is_held()
    assert both.serve(prompt) == ("length", 1)


def test_a_request_that_decode_turns_away_frees_prefill(pair):
    both = pair(extra={"kv_lease_duration": 600})
    name, params = both.prefill(prompt_of(100))
    both.decode.add(name, [0], 1, params)  # as vLLM's front end reports it
    both.decode.scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)
    both.assert_nothing_is_held()


@pytest.mark.parametrize(("policy", "result"), [("recompute", ("length", 40)), ("fail", ("error", 0))])
@pytest.mark.parametrize("kinds", [("full",) * 2, HYBRID], ids=["full", "hybrid"])
def test_a_lost_prefill_worker_obeys_the_policy(pair, kinds, policy, result):
    both = pair(decode={"policy": policy, "ranks": 2}, kinds=kinds)
    assert both.serve(prompt_of(20)) == ("length", 1)
    name, params = both.prefill(prompt := prompt_of(40))
    both.process.kill()
    both.process.join()
    both.decode.add(name, prompt, 3, params)
    assert both.finish(name) == result
    both.assert_nothing_is_held()


@pytest.mark.parametrize(
    ("change", "says"),
    [
        (lambda prompt, params: ([prompt[0] + 1, *prompt[1:]], params), "CONTENT_MISMATCH"),
        (lambda prompt, params: ([*prompt, 7], params), "END_MISMATCH"),
        (lambda prompt, params: (prompt, params | {"remote_sources": ["nowhere"]}), "not from disagg: remote_sources"),
    ],
    ids=["another prompt", "a longer prompt", "mangled parameters"],
)
def test_a_proxy_that_mixes_things_up_never_gets_a_token(pair, change, says):
    both = pair(extra={"kv_lease_duration": 3})
    name, params = both.prefill(prompt := prompt_of(40))
    prompt, params = change(prompt, params)
    both.decode.add(name, prompt, 3, params)
    assert both.finish(name) == ("error", 0)
    assert says in both.last_outcome().failure.message
    both.assert_nothing_is_held()


def test_a_lease_lapses_unless_the_request_is_waiting_on_decode(pair):
    both = pair(extra={"kv_lease_duration": 2})
    assert both.serve(prompt_of(9)) == ("length", 1)
    (kept, params), (lapsed, late) = both.prefill(prompt_of(40)), both.prefill(prompt_of(41))
    both.decode.scheduler.max_num_scheduled_tokens, budget = 0, both.decode.scheduler.max_num_scheduled_tokens
    both.decode.add(kept, prompt_of(40), 3, params)
    deadline = time.monotonic() + 4
    both.until(lambda: time.monotonic() > deadline)
    assert both.decode.scheduler.requests[kept].status == RequestStatus.WAITING
    both.decode.scheduler.max_num_scheduled_tokens = budget
    both.decode.add(lapsed, prompt_of(41), 3, late)
    assert (both.finish(kept), both.finish(lapsed)) == (("length", 1), ("error", 0))
    both.assert_nothing_is_held()


def test_a_preempted_request_recomputes_and_never_awaits_its_old_ticket(pair):
    both = pair(decode={"memory": 12 * 8192})
    requests = []
    for prompt in (prompt_of(40), prompt_of(41)):
        name, params = both.prefill(prompt)
        both.decode.add(name, prompt, 100, params)
        requests.append(both.decode.scheduler.requests[name])
    assert [both.finish(request.request_id) for request in requests] == [("length", 1)] * 2
    assert any(request.num_preemptions for request in requests)
    both.assert_nothing_is_held()


def test_the_coordinator_validates_every_handoff_and_none_moves_without_it(pair):
    address = free_address()
    both = pair(extra={"coordinator": address, "transfer": {"stall_timeout": 3}})
    assert both.serve(prompt_of(20)) == ("error", 0)
    with started("coordinator", "--address", address):
        eventually(lambda: both.serve(prompt_of(21)) == ("length", 1))
        assert fetch_status(Config(coordinator={"address": address})).validated == 1


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"backend": "NEW_ATTN"}, "does not know this block format: that of the NEW_ATTN attention backend"),
        ({"extra": {"transfer": {"path": "smh"}}}, "kv_connector_extra_config: transfer.path"),
        ({"extra": {"http_address": "127.0.0.1:1"}}, "needs a `coordinator`"),
    ],
)
def test_what_cannot_work_is_refused_at_start(random_model, options, says):
    with pytest.raises(ConfigError, match=says):
        Server(random_model("llama"), "kv_both", **options)


def test_an_unknown_version_is_refused():
    check_version(vllm.__version__)
    with pytest.raises(ConfigError, match=r"does not know vLLM 0\.24\.0\. Install 0\.32 or 0\.35"):
        check_version("0.24.0")
