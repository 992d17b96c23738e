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
    for length, remote in prompts:
        scheduler.add(Request([0] * length, BlockTable(), remote, 32))
    return cache, scheduler, scheduler.requests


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


def test_a_step_an_arrival_and_a_departure_look_at_only_a_few_of_a_long_queue():
    seen = set()

    class Watched(Request):
        def __getattribute__(self, name):
            seen.add(id(self))
            return super().__getattribute__(name)

    _, scheduler, _ = scheduler_of(16, max_requests=4, max_awaiting=2)
    requests = [Watched([0, 0], BlockTable(), number > 1, 32) for number in range(3000)]
    for request in requests[:-1]:
        scheduler.add(request)
    assert scheduler.admit() == requests[:4]

    seen.clear()
    scheduler.add(requests[-1])
    scheduler.remove(requests[1500])
    scheduler.remove(requests[2])
    assert scheduler.admit() == [requests[4]]
    assert run_step(scheduler)
    assert (scheduler.request_count, scheduler.local_tokens, len(scheduler.oldest_remote(16))) == (2998, 3, 16)
    assert len(seen) < 60


@given(st.lists(st.tuples(st.integers(2, 20), st.booleans()), min_size=1, max_size=8), st.randoms())
def test_every_request_that_fits_alone_finishes(prompts, rng):
    cache, scheduler, _ = scheduler_of(8, *prompts, max_requests=4, max_awaiting=2)
    for _ in range(2000):
        scheduler.admit()
        awaiting = [request for request in scheduler.requests if request.phase is Phase.AWAITING]
        stepped = run_step(scheduler)
        if awaiting and (not stepped or rng.random() < 0.3):
            rng.choice([scheduler.start, scheduler.remove])(rng.choice(awaiting))
        for request in [request for request in scheduler.requests if len(request.tokens) == 32]:
            scheduler.remove(request)
        cache.audit(request.table for request in scheduler.requests)
        assert scheduler.local_tokens == sum(request.pending for request in scheduler.requests if not request.remote)
        if not scheduler.requests:
            break
    assert not scheduler.requests
