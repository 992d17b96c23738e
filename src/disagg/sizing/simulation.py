"""Replays a trace through the router and the index, with prefill workers that are only a queue and an LRU cache."""

import heapq
import itertools
from collections import Counter, OrderedDict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from disagg.config.schema import RoutingConfig
from disagg.contract.layout import Group, Layout, TensorSpec
from disagg.coordinator.registry import Member, Registry
from disagg.coordinator.router import Hits, Router
from disagg.errors import OverloadedError, RequestError
from disagg.index.changes import Removed, Stored
from disagg.index.prefixes import PrefixIndex, PrefixLookup
from disagg.index.rank_blocks import RankBlocks
from disagg.index.tokens import UINT64_MASK
from disagg.net import wire
from disagg.sizing.trace import Arrival
from disagg.v1 import coordinator_pb2 as pb

_UNBOUNDED = 2**31 - 1


@dataclass(frozen=True)
class SimulatedPool:
    """A worker computes one prompt at a time, in `overhead` seconds and one more for each `rate` uncached tokens."""

    workers: int
    cache_tokens: int
    policy: str
    block_size: int
    rate: float
    overhead: float
    capacity: int  # requests in one worker


@dataclass
class SimulationResult:
    prompt_tokens: int = 0  # of the requests that were served, as is the next
    cached_tokens: int = 0
    work: list[int] = field(default_factory=list)  # tokens computed, by worker
    waits: list[tuple[float, float]] = field(default_factory=list)  # each request's arrival and time to first token
    refusals: Counter[str] = field(default_factory=Counter)
    seconds: float = 0.0


@dataclass(eq=False)
class _Worker:
    member: Member
    blocks: RankBlocks
    cache: OrderedDict[int, None] = field(default_factory=OrderedDict)  # the next to be evicted comes first
    queue: deque[tuple[Arrival, list[int]]] = field(default_factory=deque)  # the first is being computed
    queued_tokens: int = 0


class Simulation:
    def __init__(self, cluster: SimulatedPool) -> None:
        self._cluster, self._registry, self._index = cluster, Registry(), PrefixIndex(cluster.block_size)
        self._router = Router(self._registry, RoutingConfig.model_validate({"policy": cluster.policy}), str)
        self._endings: list[tuple[float, int, _Worker, int]] = []
        self._order, self._outcome = itertools.count(), SimulationResult(work=[0] * cluster.workers)
        members = [
            self._join(str(number), pb.ROLE_PREFILL, cluster.cache_tokens, cluster.capacity)
            for number in range(cluster.workers)
        ]
        self._workers = {member.id: _Worker(member, self._index.add(1 << member.row)) for member in members}
        self._join("decode", pb.ROLE_DECODE, _UNBOUNDED, 0)

    def run(self, arrivals: Iterable[Arrival]) -> SimulationResult:
        for arrival in arrivals:
            self._finish_until(arrival.time)
            self._route(arrival)
        self._finish_until(float("inf"))
        return self._outcome

    def _join(self, name: str, role: int, max_tokens: int, capacity: int) -> Member:
        layout = Layout("simulated", [Group("full", [0], [TensorSpec("kv", "uint8", {})], 1, self._cluster.block_size)])
        worker = pb.Worker(peer=pb.Peer(id=name), layout=wire.encode_layout(layout), capacity=capacity)
        worker.role, worker.max_tokens = role, min(max_tokens, _UNBOUNDED)  # type: ignore[assignment]
        self._registry.beat(member := self._registry.register(worker), pb.Load())
        return member

    def _route(self, arrival: Arrival) -> None:
        matches = PrefixLookup(self._index, arrival.blocks).usable()
        try:
            pairing = self._router.pair(pb.PairRequest(prompt_tokens=arrival.tokens), Hits(matches, matches))
        except (OverloadedError, RequestError) as error:
            self._outcome.refusals["queue_full" if isinstance(error, OverloadedError) else "too_long"] += 1
            return
        if (worker := self._workers.get(pairing.prefill.id)) is None:  # it has one token, which decode computes
            self._outcome.prompt_tokens += arrival.tokens
            self._outcome.waits.append((arrival.time, self._cluster.overhead))
            return
        worker.queue.append(
            (arrival, list(itertools.accumulate(arrival.blocks, lambda *pair: hash(pair) & UINT64_MASK, initial=0))[1:])
        )
        worker.queued_tokens += arrival.tokens  # a worker looks in its cache only when a prompt's turn comes
        if len(worker.queue) == 1:
            self._begin(worker, arrival.time)
        self._beat(worker)

    def _begin(self, worker: _Worker, now: float) -> None:
        (arrival, hashes), cluster = worker.queue[0], self._cluster
        cached = min(_blocks_held(worker, hashes) * cluster.block_size, arrival.tokens - 1)
        worker.queued_tokens -= cached
        done_at = now + cluster.overhead + (arrival.tokens - cached) / cluster.rate
        heapq.heappush(self._endings, (done_at, next(self._order), worker, cached))

    def _finish_until(self, now: float) -> None:
        outcome = self._outcome
        while self._endings and self._endings[0][0] <= now:
            outcome.seconds, _, worker, cached = heapq.heappop(self._endings)
            arrival, hashes = worker.queue.popleft()
            worker.queued_tokens -= arrival.tokens - cached
            outcome.prompt_tokens += arrival.tokens
            outcome.cached_tokens += cached
            outcome.work[int(worker.member.id)] += arrival.tokens - cached
            outcome.waits.append((arrival.time, outcome.seconds - arrival.time))
            whole = arrival.tokens // self._cluster.block_size
            self._keep(worker, hashes[:whole], arrival.blocks[:whole])
            if worker.queue:
                self._begin(worker, outcome.seconds)
            self._beat(worker)

    def _keep(self, worker: _Worker, hashes: list[int], contents: list[int]) -> None:
        """As in a real worker, a prefix's end is evicted before its start."""
        held = _blocks_held(worker, hashes)
        for block in reversed(hashes):
            worker.cache[block] = None
            worker.cache.move_to_end(block)
        excess = len(worker.cache) - self._cluster.cache_tokens // self._cluster.block_size
        parent = hashes[held - 1] if held else None
        self._index.apply(worker.blocks, Stored(hashes[held:], parent, contents[held:]))
        self._index.apply(worker.blocks, Removed([worker.cache.popitem(last=False)[0] for _ in range(excess)]))

    def _beat(self, worker: _Worker) -> None:
        self._registry.beat(worker.member, pb.Load(requests=len(worker.queue), queued_tokens=worker.queued_tokens))


def _blocks_held(worker: _Worker, hashes: list[int]) -> int:
    return next((count for count, block in enumerate(hashes) if block not in worker.cache), len(hashes))
