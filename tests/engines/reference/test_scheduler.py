from hypothesis import given
from hypothesis import strategies as st
from support.pools import attention, layout

from disagg.config.schema import DecodeConfig
from disagg.engines.reference.cache.block_table import BlockTable
from disagg.engines.reference.cache.paged import PagedCache
from disagg.engines.reference.cache.storage import Storage
from disagg.engines.reference.worker.scheduler import Phase, Request, Scheduler


def scheduler_of(blocks, *prompts, **config):
    storage = Storage(layout(attention(blocks=blocks, block_size=4)))
    cache = PagedCache(storage.layout, 4, storage, prefixes=False)
    scheduler = Scheduler(cache, DecodeConfig(**{"chunk_tokens": 5} | config))
    scheduler.requests += [Request([0] * length, BlockTable(), remote, 32) for length, remote in prompts]
    return cache, scheduler, list(scheduler.requests)


def run_step(scheduler):
    if step := scheduler.begin_step():
        scheduler.end_step(
            step, [[0] * (r.pending == len(row)) for r, row in zip(step.requests, step.tokens, strict=True)]
        )
    return step


def test_a_full_pool_preempts_its_youngest_request():
    _, scheduler, requests = scheduler_of(3, (4, False), (1, False), (1, False))
    scheduler.admit()
    while not scheduler.preemptions:
        run_step(scheduler)
    assert [request.phase for request in requests] == [Phase.RUNNING, Phase.RUNNING, Phase.QUEUED]


def test_blocks_that_a_handoff_may_be_writing_are_never_preempted():
    _, scheduler, (old, young) = scheduler_of(2, (4, False), (4, True))
    scheduler.admit()
    run_step(scheduler)
    assert run_step(scheduler) is None
    assert (old.phase, young.phase) == (Phase.RUNNING, Phase.AWAITING)


def test_reservations_awaiting_prefill_are_capped_without_holding_up_local_requests():
    _, scheduler, requests = scheduler_of(9, (2, True), (2, True), (2, False), max_awaiting=1)
    assert scheduler.admit() == [requests[0], requests[2]]


def test_a_request_removed_in_mid_step_keeps_its_blocks_until_the_step_ends():
    cache, scheduler, (request,) = scheduler_of(2, (3, False))
    scheduler.admit()
    step = scheduler.begin_step()
    scheduler.remove(request)
    assert cache.blocks["full"].in_use == 1
    scheduler.end_step(step, [[0]])
    assert cache.blocks["full"].in_use == 0


@given(st.lists(st.tuples(st.integers(2, 20), st.booleans()), min_size=1, max_size=8), st.randoms())
def test_every_request_that_fits_alone_finishes(prompts, rng):
    cache, scheduler, _ = scheduler_of(8, *prompts, max_requests=4, max_awaiting=2)
    for _ in range(2000):
        scheduler.admit()
        awaiting = [request for request in scheduler.requests if request.phase is Phase.AWAITING]
        stepped = run_step(scheduler)
        if awaiting and (not stepped or rng.random() < 0.3):
            scheduler.start(request := rng.choice(awaiting), rng.choice([0, len(request.tokens) - 1]))
        for request in [request for request in scheduler.requests if len(request.tokens) == 32]:
            scheduler.remove(request)
        cache.audit(request.table for request in scheduler.requests)
        if not scheduler.requests:
            break
    assert not scheduler.requests
