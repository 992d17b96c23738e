"""Any two layouts of one model, against a plain gather-then-split."""

import ctypes
import itertools
import math
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.pools import Worker, attention, layout

from disagg import Group, TensorSpec, Ticket
from disagg.contract.manifest import Manifest
from disagg.contract.route import Route
from disagg.contract.segments import Frontier
from disagg.contract.validation import validate
from disagg.transfer.regions import RegionBuilder

SECTIONS = {"x": 4, "b": 2, "c": 2}  # heads in each part of a conv window, as in Mamba2


@dataclass
class Side:
    tensor_parallel: int = 1
    stages: tuple = (6,)
    block_size: int = 4
    window: int = 6
    order: str = "layer-major"
    replicated: bool = False
    flipped: bool = False  # the state is [v, k], and the groups are listed backwards
    replica: int = 0

    def worker(self, heads):
        axes = {"v": 3, "k": 2} if self.flipped else {"k": 2, "v": 3}
        state = [TensorSpec("state", "int32", axes, 4, self.replicated)]
        state += [TensorSpec(n, "int16", {"channel": 1, "column": 3}, h, self.replicated) for n, h in SECTIONS.items()]
        paged = {"blocks": 48 // self.block_size + 3, "block_size": self.block_size}
        groups = [
            attention("full", [0, 4], heads=heads, dim=2, **paged),
            attention("window", [1], heads=heads, dim=3, window=self.window, **paged),
            Group("mla", [3], [TensorSpec("latent", "int32", {"dim": 5})], kind="mla", **paged),
            Group("state", [2, 5], state, 3, kind="state"),
        ]
        ranks = {"tensor_parallel": self.tensor_parallel, "stages": self.stages, "replica": self.replica}
        return Worker(layout(*groups[:: -1 if self.flipped else 1], **ranks), self.order)


class Scenario:
    def __init__(self, source, destination, heads, cut, skip):
        self.source, self.destination, self.cut = source.worker(heads), destination.worker(heads), cut
        source_tables, self.tables = self.source.tables(48, seed=1), self.destination.tables(48, seed=2)
        self.source.write(source_tables, range(48))
        self.offered = self.source.slice(source_tables, cut)
        self.wanted = self.destination.slice(self.tables, cut, skip=skip)

        unit = math.gcd(source.block_size, destination.block_size)
        lacking, end = skip - skip % destination.block_size, math.ceil(cut / unit) * unit
        seen = max(0, cut + 1 - min(source.window, destination.window))
        self.tokens = dict.fromkeys(self.tables, range(lacking, end))
        self.tokens["window"] = range(max(lacking, seen - seen % unit), end)

    def assert_exact(self):
        assert self.destination.holds_only(self.tables, self.tokens)


def byte_addresses(region):
    pieces = [
        np.arange(length) + address + block * block_stride + token * token_stride
        for first, count, block, token in region.units.tolist()
        for address, block_stride, token_stride, length in region.runs[first : first + count].tolist()
    ]
    return np.concatenate([np.empty(0, int), *pieces]).tolist()


sides = st.builds(
    Side,
    tensor_parallel=st.sampled_from([1, 2, 4]),
    stages=st.sampled_from([(6,), (3, 3), (1, 4, 1)]),
    block_size=st.sampled_from([1, 3, 4, 6, 8, 16]),
    window=st.integers(2, 20),
    order=st.sampled_from(["layer-major", "block-major", "transposed"]),
    replicated=st.booleans(),
    flipped=st.booleans(),
    replica=st.integers(0, 3),
)


declarations = st.sets(st.tuples(st.integers(1, 40), st.integers(0, 7)), max_size=5)  # of tokens and layers


def segments_of(frontier, declared):
    segments = []
    calls = [call for call in sorted(declared) if call[0] <= frontier.cut]
    for computed, layers in [*calls, (frontier.cut, None)]:
        before = frontier
        frontier = before.advanced(computed, layers)
        segments += frontier.segments_since(before)
    return segments


@settings(max_examples=80)
@given(sides, sides, st.sampled_from([1, 2, 4]), st.integers(1, 40), st.floats(0, 1), declarations)
def test_every_destination_byte_is_written_once_and_no_other_is_touched(
    source, destination, heads, cut, cached, declared
):
    case = Scenario(source, destination, heads, cut, round(cut * cached))
    route = Route(case.source.layout, case.destination.layout)
    validate(route, cut, case.offered, case.wanted)
    manifest, written = Manifest(route, case.wanted), []
    for lane in route.lanes:
        reader, writer = case.source.pools[lane.source_rank], case.destination.pools[lane.destination_rank]
        segments = segments_of(Frontier(route.source.stage_of(lane.source_rank), cut), declared)
        builders = [RegionBuilder(pool._memory, route, lane, writer._memory.orders) for pool in (reader, writer)]
        reads = byte_addresses(builders[0].region(manifest, case.offered, segments))
        writes = byte_addresses(builders[1].region(manifest, case.wanted, segments))
        assert len(writes) == sum(manifest.group_bytes(lane))
        for read, write in zip(reads, writes, strict=True):
            ctypes.memmove(write, read, 1)
        written += writes
    assert len(set(written)) == len(written)
    case.assert_exact()


SWEEP = [(Side(a), Side(b, flipped=True), 2) for a, b in itertools.product([1, 2, 4], repeat=2)]
MIXED = [
    (Side(8), Side(1), 4),
    (Side(4, replicated=True), Side(2, order="transposed"), 1),
    (Side(2, (3, 3), 8, order="block-major"), Side(4, (1, 4, 1), 6, window=9, replicated=True), 4),
]


@pytest.mark.parametrize(("source", "destination", "heads"), SWEEP + MIXED)
@pytest.mark.parametrize("mapped", [True, False])
def test_ranks_reshard_over_ucx(agent, source, destination, heads, mapped):
    case, ticket = Scenario(source, destination, heads, cut=37, skip=13), Ticket("resharded", 37)
    senders = [agent(pool, path="shm", map_pools=mapped) for pool in case.source.pools]
    sends = [sender.send(ticket, case.offered, computed=20) for sender in senders]
    addresses = [sender.address for sender in senders]
    receives = [agent(pool, path="shm").receive(ticket, case.wanted, addresses) for pool in case.destination.pools]
    for send in sends:
        send.advance(37, layers=1)
        send.advance(37)
    received = sum(receive.wait(60).kv_bytes for receive in receives)
    assert sum(send.wait(60).kv_bytes for send in sends) == received
    case.assert_exact()
