"""Times what one rank does for a handoff before any byte moves: python scripts/measure_planning.py

The case is 128k tokens and 80 layers with 8 KV heads, from 8 ranks to 4. Nothing is allocated but address space.
"""

import random
import statistics
import time

import torch

from disagg import Group, Layout, Pool, Slice, TensorSpec
from disagg.contract.manifest import Manifest
from disagg.contract.route import Route
from disagg.contract.segments import Segment
from disagg.contract.validation import Side, check_sides, validate
from disagg.net import wire
from disagg.transfer.regions import RegionBuilder

LAYERS = 80
BLOCK_SIZE = 16


def measure(tokens):
    specs = [TensorSpec(name, "bfloat16", {"dim": 128}, heads=8) for name in "kv"]
    blocks = tokens // BLOCK_SIZE
    groups = [Group("full", range(LAYERS), specs, blocks, BLOCK_SIZE)]
    route = Route(Layout("w", groups, tensor_parallel=8), Layout("w", groups, tensor_parallel=4))
    prompt = random.choices(range(10**5), k=tokens)
    memories = []
    for layout in (route.source, route.destination):
        shape = blocks, BLOCK_SIZE, 8 // layout.tensor_parallel, 128
        layers = {name: [torch.empty(shape, dtype=torch.bfloat16) for _ in range(LAYERS)] for name in "kv"}
        memories.append(Pool(layout, {"full": layers})._memory)
    lanes = [lane for lane in route.lanes if lane.destination_rank == 0]
    tables = {"full": random.sample(range(blocks), blocks)}
    writers = [RegionBuilder(memories[1], route, lane, memories[1].orders) for lane in lanes]  # once for each link
    reader = RegionBuilder(memories[0], route, lanes[0], memories[1].orders)

    whole = [Segment(range(LAYERS), range(tokens))]

    def destination():
        kv_slice = Slice.of(route.destination, prompt, tables, cut=tokens)
        check_sides(tokens, Side("destination", route.destination, kv_slice))
        manifest = Manifest(route, kv_slice)
        for lane, builder in zip(lanes, writers, strict=True):
            manifest.digest(lane), builder.region(manifest, kv_slice, whole)
        return wire.encode_slice(kv_slice)

    def source():
        kv_slice = Slice.of(route.source, prompt, tables, cut=tokens)
        wanted = wire.decode_slice(request)
        validate(route, tokens, kv_slice, wanted)
        manifest = Manifest(route, wanted)
        manifest.digest(lanes[0])
        reader.region(manifest, kv_slice, whole)

    request = destination()
    for side in (source, destination):
        times = []
        for _ in range(21):
            start = time.perf_counter()
            side()
            times.append(time.perf_counter() - start)
        print(f"{tokens:>9} tokens, a {side.__name__} rank: {statistics.median(times) * 1e3:.1f} ms")


for length in (131_072, 1_310_720):
    measure(length)
