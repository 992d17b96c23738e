"""No block or slot gets a new owner while anything can still touch it."""

import pytest
from support.agents import on_the_loop, receiving, sending
from support.local import LocalCluster
from support.oracle import assert_as_generate, prompt_of
from support.steps import deferred, held_at_step
from support.waiting import eventually

from disagg import PeerLostError
from disagg.transport.channel import Channel

X, Y = prompt_of(65), prompt_of(65, seed=1)


@pytest.fixture(scope="module")
def one_place(kimi):
    """Decode has one state slot, and so room for one request."""
    decode = {"max_requests": 1, "prefix_cache": False}
    transfer = {"map_pools": False, "on_failure": "fail"}
    with LocalCluster(kimi, prefill={"cache_size": "256KiB"}, decode=decode, transfer=transfer) as running:
        assert running.worker("decode-0")["slots_total"] == 1
        yield running


@pytest.fixture
def cluster(one_place, kimi):
    yield one_place
    eventually(one_place.is_idle)
    assert assert_as_generate(kimi, Y, one_place.complete(Y))["recomputed_tokens"] == 1


def test_blocks_wait_for_the_fence_while_a_cancelled_handoffs_chunk_is_late(cluster, kimi, monkeypatch):
    agent = cluster.engines["decode-0"].agent
    with (
        deferred(Channel, "cancel") as cancels,
        deferred(Channel, "end"),
        deferred(Channel, "send") as chunks,
    ):
        with cluster.hanging_up(X, cache_salt="late"):
            eventually(lambda: chunks)
        eventually(lambda: cancels)
        waiting = cluster.submit(Y)
        eventually(lambda: cluster.worker("decode-0")["requests"] == 2)
        assert len(receiving(agent)) == 1, "only X has blocks"
    assert_as_generate(kimi, Y, waiting.result())


def test_a_slot_is_not_handed_on_while_a_step_is_queued_on_it(cluster, kimi):
    with held_at_step(cluster.pool("decode"), 2) as held:
        with cluster.hanging_up(X):
            eventually(lambda: held)
        eventually(lambda: not cluster.worker("decode-0")["requests"])
        waiting = cluster.submit(Y)
        eventually(lambda: cluster.worker("decode-0")["requests"])
        assert not receiving(cluster.engines["decode-0"].agent)
    assert_as_generate(kimi, Y, waiting.result())


@pytest.mark.parametrize("error", [None, PeerLostError("the sender broke")], ids=["delayed", "broken"])
def test_a_slow_source_stays_pinned_while_everything_else_is_evicted(cluster, kimi, error):
    prefill = cluster.engines["prefill-0"]

    async def churn():
        for name, blocks in prefill.cache.blocks.items():
            prefill.ranks.recycle(name, taken := blocks.take(blocks.available))
            blocks.give_back(taken)
        return sum(blocks.cached for blocks in prefill.cache.blocks.values())

    with deferred(Channel, "send") as sends:
        response = cluster.submit(X, cache_salt=str(error))
        eventually(lambda: sends and [handoff["stage"] for handoff in cluster.status()["moving"]] == ["transfer"])
        assert cluster.run(churn()) == 0
        if error:
            (send,) = sending(prefill.agent)
            on_the_loop(prefill.agent, send.fail, error)
            eventually(lambda: send.error)
    if error:
        assert response.result().status_code == 503
        assert "the sender broke" in response.result().text
    else:
        assert_as_generate(kimi, X, response.result())


def test_a_source_that_is_preempted_after_its_last_step_seals_nothing(cluster, monkeypatch):
    cache = cluster.engines["prefill-0"].cache
    advance = cache.advance

    def then_preempt(table, tokens, computed):
        advance(table, tokens, computed)
        if computed == len(X) - 1:
            cache.release(table)

    with monkeypatch.context() as patch:
        patch.setattr(cache, "advance", then_preempt)
        assert cluster.complete(X, cache_salt="preempted").json()["error"]["code"] == "PIN_REVOKED"
