"""What a benchmark moves, and the pools that it moves it between."""

import dataclasses
import random
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch

from disagg.contract.layout import Group, Layout, TensorSpec
from disagg.contract.slices import Ints, Slice
from disagg.engines.reference.cache.block_pool import BlockPool
from disagg.transfer.pool import allocate

Placement = Literal["random", "fresh", "aged"]
# Layers, blocks moved from each, and bytes in one block of one layer.
SHAPES = {
    "scattered": (64, 256, 32 * 2**10),
    "block-major": (1, 256, 2 * 2**20),
    "small": (64, 512, 4 * 2**10),
    "tiny": (64, 1, 32 * 2**10),
}
_BLOCK_SIZE = 16


@dataclass(frozen=True)
class Workload:
    layout: Layout
    cut: int
    placement: Placement = "random"  # or by the workers' own allocator: on a new pool, or after 10,000 requests
    device: str = "cpu"
    block_major: bool = False

    @classmethod
    def of_shape(cls, name: str) -> "Workload":
        layers, blocks, piece = SHAPES[name]
        spec = TensorSpec("kv", "uint8", {"dim": piece // _BLOCK_SIZE})
        group = Group("full", range(layers), [spec], max(320, blocks * 5 // 4), _BLOCK_SIZE)
        return cls(Layout("bench", [group]), blocks * _BLOCK_SIZE)

    @classmethod
    def of_model(cls, layout: Layout, tokens: int) -> "Workload":
        """One rank's share of a prompt, rounded up to whole blocks, between pools laid out as the workers' are."""

        def share(group: Group) -> Group:
            tensors = [dataclasses.replace(spec, heads=len(layout.heads_of(spec, 0))) for spec in group.tensors]
            return dataclasses.replace(
                group, tensors=tensors, blocks=2 if group.is_state else 2 * group.blocks_for(tokens)
            )

        size = max(1, *(group.block_size for group in layout.groups))
        return cls(Layout("bench", list(map(share, layout.groups))), -(-tokens // size) * size, block_major=True)


def aged(count: int, requests: int, rng: random.Random) -> BlockPool:
    """A pool after that many requests of random sizes have come, and all but a few have gone again in random order."""
    blocks = BlockPool(count)
    held: list[list[int]] = []
    for _ in range(requests):
        size = rng.randint(1, max(1, count // 20))
        while held and blocks.available < size:
            blocks.give_back(held.pop(rng.randrange(len(held))))
        held.append(blocks.take(size))
    while held and blocks.in_use > count // 5:
        blocks.give_back(held.pop(rng.randrange(len(held))))
    return blocks


class BenchPool:
    """One pool, as a single allocation. `catalog` has each piece as (address, length), and `chosen` those to move."""

    def __init__(self, workload: Workload, *, source: bool) -> None:
        self.workload, layout, rng = workload, workload.layout, random.Random(int(source))
        size = -(-sum(layout.block_bytes(group) * group.blocks for group in layout.groups) // 8) * 8
        on_host = workload.device == "cpu"
        self.memory = (
            allocate([size], torch.uint8) if on_host else torch.zeros(size, dtype=torch.uint8, device=workload.device)
        )
        if source:  # no two words are alike, and none is zero
            torch.arange(1, size // 8 + 1, out=self.memory.view(torch.int64)).mul_(0x2545F4914F6CDD1D)
        self.tokens, self.tables = list(range(workload.cut)), {g.name: self._table(g, rng) for g in layout.groups}
        self.listed = Slice.of(layout, self.tokens, self.tables, cut=workload.cut).blocks

        self.views: dict[tuple[str, str], torch.Tensor] = {}  # [layer, block, byte]
        catalog: list[Ints] = []
        start, chosen = 0, []
        for group in layout.groups:
            whole = self.memory[start : (start := start + layout.block_bytes(group) * group.blocks)]
            outer = (group.blocks, len(group.layers)) if workload.block_major else (len(group.layers), group.blocks)
            whole = whole.view(*outer, -1).transpose(0, 1) if workload.block_major else whole.view(*outer, -1)
            sizes = [spec.heads * spec.head_bytes * (group.block_size or 1) for spec in group.tensors]
            self.views |= zip([(group.name, spec.name) for spec in group.tensors], whole.split(sizes, 2), strict=True)
            places = np.add.outer(
                np.arange(len(group.layers)) * whole.stride(0), np.arange(group.blocks) * whole.stride(1)
            )
            numbers = sum(map(len, catalog)) + np.arange(places.size).reshape(places.shape)
            if workload.block_major:
                places, numbers, length = places[:1], numbers[:1], layout.block_bytes(group)
            else:
                length = whole.shape[2]
            chosen.append(numbers[:, self.listed[group.name]].ravel())
            catalog.append(np.column_stack(np.broadcast_arrays(whole.data_ptr() + places.ravel(), length)))
        self.catalog: Ints = np.concatenate(catalog)
        self.chosen: Ints = np.concatenate(chosen)

    def tensors(self) -> dict[str, dict[str, torch.Tensor]]:
        def shaped(group: Group, spec: TensorSpec) -> torch.Tensor:
            within = (*([] if group.is_state else [group.block_size]), spec.heads, *spec.axes.values())
            return torch.unflatten(self.views[group.name, spec.name].view(getattr(torch, spec.dtype)), 2, within)

        return {g.name: {spec.name: shaped(g, spec) for spec in g.tensors} for g in self.workload.layout.groups}

    def take(self, source: "BenchPool") -> bool:
        """Whether this pool has exactly the source's pieces. They are cleared, for the next repeat to bring."""
        exact = True
        for (group, name), mine in self.views.items():
            for block, origin in zip(self.listed[group].tolist(), source.listed[group].tolist(), strict=True):
                piece = mine[:, block].bitwise_xor_(source.views[group, name][:, origin])
                exact &= not piece.max()
        return exact

    def is_clear(self) -> bool:
        return not self.memory.max()

    def _table(self, group: Group, rng: random.Random) -> list[int]:
        count, placement = 1 if group.is_state else group.blocks_for(self.workload.cut), self.workload.placement
        if placement == "random":
            return rng.sample(range(group.blocks), count)
        return aged(group.blocks, 10_000 * (placement == "aged"), rng).take(count)
