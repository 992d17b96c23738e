"""The prefix cache under the scheduler, with contents that are the tokens which each block stands for."""

import random
from collections import Counter

import pytest
from support.pools import attention, layout, recurrent

from disagg.config.schema import DecodeConfig
from disagg.engines.reference.cache.block_table import BlockTable
from disagg.engines.reference.cache.paged import PagedCache
from disagg.engines.reference.worker.scheduler import Phase, Request, Scheduler

SIZE = 4
FULL, WINDOW = attention(blocks=24, block_size=SIZE), attention("window", [4], 24, SIZE, window=7)
STATE = recurrent(slots=7)


class World:
    """A token's cell holds its salt and every token up to it. Steps check all that they read, and what they write."""

    def __init__(self, *groups, **config):
        self.cache = PagedCache(layout(*groups), SIZE, self)
        self.scheduler = Scheduler(self.cache, DecodeConfig(**{"chunk_tokens": 9, "max_requests": 4} | config))
        self.cells = {group.name: {} for group in groups}

    def recycle(self, group, blocks):
        for block in blocks:
            self.cells[group].pop(block, None)

    def copy_state(self, group, source, target, position):
        self.cells[group][target] = {position: self.cells[group][source][position]}

    def write(self, request, tokens, start, *, received=False):
        for group in self.cache.layout.groups:
            ids, cells = request.table.blocks[group.name], self.cells[group.name]
            if group.is_state:
                cells[ids[0]] = {n: (request.table.root, tokens[:n]) for n in range(start, len(tokens) + 1)}
                continue
            for token in range(max(start, group.window_start(len(tokens)) * received), len(tokens)):
                assert ids[token // SIZE] not in self.cache.blocks[group.name].published.values(), "a shared block"
                cells.setdefault(ids[token // SIZE], {})[token % SIZE] = request.table.root, tokens[: token + 1]

    def check(self, request):
        table, tokens = request.table, request.tokens
        for group in self.cache.layout.groups if table.computed else ():
            ids, cells = table.blocks[group.name], self.cells[group.name]
            if group.is_state:
                assert cells[ids[0]][table.computed] == (table.root, tokens[: table.computed])
            for token in range(group.window_start(table.computed), table.computed * (not group.is_state)):
                assert cells[ids[token // SIZE]][token % SIZE] == (table.root, tokens[: token + 1])

    def add(self, tokens, remote=False, salt="", new=1):
        self.scheduler.add(request := Request(list(tokens), BlockTable(salt), remote, len(tokens) + new))
        return request

    def land(self, request, succeeds=True):
        self.write(
            request,
            request.tokens[:-1] if succeeds else [9] * (len(request.tokens) - 1),
            request.table.reused,
            received=True,
        )
        if succeeds:
            self.scheduler.start(request)
        else:  # the gateway falls back
            self.scheduler.remove(request)
            self.add(request.tokens, False, request.table.salt, request.max_length - len(request.tokens))

    def step(self, rng):
        if not (step := self.scheduler.begin_step()):
            return
        outputs = []
        for request, row in zip(step.requests, step.tokens, strict=True):
            self.check(request)
            fails = rng.random() < 0.01
            self.write(
                request,
                request.tokens[: request.table.computed] + ([9] * len(row) if fails else row),
                request.table.computed,
            )
            accepted = row[1 : rng.randint(1, len(row))] if step.drafted else []
            outputs.append(None if fails else [*accepted, rng.randrange(2)] * (request.pending <= len(row)))
        self.scheduler.end_step(step, outputs)
        for request in [r for r in self.scheduler.requests if len(r.tokens) >= r.max_length]:
            assert len(request.tokens) == request.max_length
            self.scheduler.remove(request)

    def serve(self, *arguments, **options):
        """How many tokens it reused."""
        request = self.add(*arguments, **options)
        self.scheduler.admit()
        if request.remote:
            self.land(request)
        while request.phase is Phase.RUNNING:
            self.step(random.Random(0))
        return request.table.reused


@pytest.mark.parametrize("drafts", [None, {"tokens": 5}], ids=["plain", "drafts"])
@pytest.mark.parametrize(
    "groups", [[FULL], [WINDOW], [STATE], [FULL, WINDOW, STATE]], ids=["full", "window", "state", "all"]
)
def test_every_read_is_of_the_right_tokens_and_no_shared_block_is_written(groups, drafts):
    world, rng, requests = World(*groups, speculative=drafts), random.Random(1), []
    texts = [rng.choices(range(2), k=30) for _ in range(3)]
    for _ in range(2500):
        if len(world.scheduler.requests) < 5:
            known = rng.choice([*texts, *(request.tokens for request in requests[-3:])])[: rng.randint(2, 30)]
            prompt = known + rng.choices(range(2), k=rng.randrange(5))
            requests.append(world.add(prompt, rng.random() < 0.5, rng.choice("aaab"), rng.randint(1, 25)))
        world.scheduler.admit()
        for request in [r for r in world.scheduler.requests if r.phase is Phase.AWAITING and rng.random() < 0.5]:
            world.land(request, succeeds=rng.random() < 0.8)
        world.step(rng)
        world.cache.audit(request.table for request in world.scheduler.requests)
    assert len(requests) > 200
    assert Counter(bool(request.table.reused) for request in requests)[True] > 20
    assert world.scheduler.preemptions or FULL not in groups


PROMPT = list(range(23))


def test_a_hit_stops_short_of_the_last_token_and_at_the_first_difference():
    world = World(FULL)
    assert [world.serve(p) for p in (PROMPT, PROMPT, PROMPT[:20], [*PROMPT[:9], 99, *PROMPT[10:]])] == [0, 20, 16, 8]


def test_salts_never_share():
    world = World(FULL, WINDOW, STATE)
    assert [world.serve(PROMPT, salt=salt) for salt in ("a", "b", "b")] == [0, 0, 20]


def test_recurrent_state_is_reused_from_a_chunks_end_and_then_from_where_prompts_part():
    world = World(FULL, STATE)
    world.serve(PROMPT)
    assert [world.serve([*PROMPT[:13], end, end, end, end, end]) for end in (97, 98)] == [8, 12]


def test_a_handoff_skips_cached_blocks_though_there_is_no_checkpoint():
    world = World(FULL, STATE)
    assert [world.serve([*PROMPT[:13], *[end] * 9], remote=True) for end in (97, 98)] == [0, 12]


def test_a_window_block_that_a_handoff_filled_in_part_is_never_shared():
    world = World(WINDOW)
    assert WINDOW.window_start(20) % SIZE, "the window must start within a block"
    assert [world.serve(PROMPT[:21], remote=True), world.serve(PROMPT[:21])] == [0, 0]


def test_the_least_recently_used_prefix_loses_its_end_first():
    world = World(attention(blocks=7, block_size=SIZE))
    assert [world.serve(p) for p in (PROMPT[:21], [50] * 13, PROMPT[:21])] == [0, 0, 12]
