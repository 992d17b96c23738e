"""A model whose every cached value is a hash of all the tokens up to it, so that a wrong one cannot pass."""

import functools
import itertools

from disagg import Group, Layout, TensorSpec
from disagg.transfer.memory import Memory, View
from simulation.channel import CELL

HEADS, LONGEST, LAYERS = 2, 20, 4
_LAYER_BYTES = 2**20


@functools.cache
def layout_for(kinds, block_size, ranks):
    """Its pool holds the longest request, and not two."""
    tensors, blocks = [TensorSpec("cell", "int64", {}, HEADS)], LONGEST // block_size + 2
    groups = {
        "full": Group("full", [0, 3], tensors, blocks, block_size),
        "window": Group("window", [1], tensors, blocks, block_size, window=5),
        "state": Group("state", [2], tensors, 3, kind="state"),
    }
    layout = Layout("weights", [groups[kind] for kind in kinds], tensor_parallel=ranks)
    return layout, [_memory(layout, rank) for rank in range(ranks)]


def _memory(layout, rank):
    views, token = {}, CELL * HEADS // layout.ranks
    for group in layout.groups:
        strides = {"block": token * (group.block_size or 1), "token": token, "head": CELL}
        if group.is_state:
            del strides["token"]
        views[group.name, "cell"] = {layer: View(layer * _LAYER_BYTES, strides) for layer in group.layers}
    return Memory(layout, rank, views, "cpu")


def is_in_pool(address):
    return address % _LAYER_BYTES < _LAYER_BYTES // 2


def block_outside(layout):
    """An id of the group "full" whose addresses are not in the pool."""
    return _LAYER_BYTES // layout.block_bytes(layout.group("full"))


def hashes(tokens):
    return list(itertools.accumulate(tokens, lambda total, token: (total * 1_000_003 + token + 1) % 2**40, initial=7))


def next_token(tokens):
    return hashes(tokens)[-1] % 3


class Model:
    """It is also the cache's `Contents`."""

    def __init__(self, world, layout, ranks):
        self._world, self._layout, self._ranks, self._heads = world, layout, ranks, HEADS // len(ranks)

    def recycle(self, name, blocks):
        group = self._layout.group(name)
        for layer, block, offset in itertools.product(group.layers, blocks, range(group.block_size or 1)):
            for cells, address, _ in self._cells(group, layer, block, offset):
                cells.pop(address, None)

    def copy_state(self, name, source, target, position):
        group = self._layout.group(name)
        (layer,) = group.layers
        for (cells, origin, _), (_, address, _) in zip(
            *(self._cells(group, layer, slot, 0) for slot in (source, target)), strict=True
        ):
            cells[address] = cells.get(origin)

    def check(self, blocks, tokens, end, layers=range(LAYERS)):
        """Everything that the token at `end` depends on must be right."""
        for cells, address, value in self._places(blocks, tokens, None, end, layers):
            self._world.require(cells.get(address) == value, "a block holds the wrong bytes")

    def compute(self, blocks, tokens, start, end, layers=range(LAYERS)):
        self.check(blocks, tokens, start, layers)
        for cells, address, value in self._places(blocks, tokens, start, end, layers):
            cells[address] = value

    def _places(self, blocks, tokens, start, end, layers):
        truth = hashes(tokens)
        for group in self._layout.groups if end else ():
            first = end - 1 if group.is_state else group.window_start(end) if start is None else start
            for layer, position in itertools.product(set(group.layers) & set(layers), range(first, end)):
                ordinal, offset = (0, 0) if group.is_state else divmod(position, group.block_size)
                for cells, address, head in self._cells(group, layer, blocks[group.name][ordinal], offset):
                    yield cells, address, (truth[position + 1] * LAYERS + layer) * HEADS + head

    def _cells(self, group, layer, block, offset):
        token = block * (group.block_size or 1) + offset
        for head in range(HEADS):
            rank, within = divmod(head, self._heads)
            yield self._ranks[rank].cells, layer * _LAYER_BYTES + CELL * (token * self._heads + within), head
