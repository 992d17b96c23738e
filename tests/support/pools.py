"""Small pools for every rank of a worker, and a plain gather-then-split oracle for what a handoff should do to them."""

import math

import numpy as np
import torch

from disagg import Group, Layout, Pool, Slice, TensorSpec, allocate

UNTOUCHED = -1


def attention(name="full", layers=range(2), blocks=32, block_size=8, heads=2, dim=16, dtype="int32", **options):
    return Group(name, layers, [TensorSpec(n, dtype, {"dim": dim}, heads) for n in "kv"], blocks, block_size, **options)


def recurrent(layers=(2, 3), slots=4, heads=2, replicated=False):
    tensors = [
        TensorSpec("state", "int32", {"k": 4, "v": 6}, heads, replicated),
        TensorSpec("conv", "int16", {"channel": 3, "column": 3}, heads, replicated),  # not a whole number of words
    ]
    return Group("state", layers, tensors, slots, kind="state")


def layout(*groups, **options):
    return Layout("weights", groups or [attention()], **options)


def truth(group, spec, tokens):
    """What the whole model caches, [layer, token, head, *axes] with the axes sorted by name. Elements all differ."""
    shape = len(group.layers), 1 if group.is_state else tokens, spec.heads, *(spec.axes[a] for a in sorted(spec.axes))
    by_token = (shape[1], shape[0], *shape[2:])  # so that a token's values do not depend on `tokens`
    values = (torch.arange(math.prod(shape)) * 7 + sum(f"{group.name}{spec.name}".encode())).view(by_token)
    return (values.transpose(0, 1) % (2**15 if spec.dtype == "int16" else 2**31)).to(getattr(torch, spec.dtype))


class Worker:
    """`order` arranges memory: "layer-major", "block-major", or "transposed" (tokens innermost)."""

    def __init__(self, layout, order="layer-major", device="cpu"):
        self.layout, self._device = layout, device
        self.tensors = [{g.name: self._allocate(g, rank, order) for g in layout.groups} for rank in range(layout.ranks)]
        self.pools = [Pool(layout, tensors, rank=rank) for rank, tensors in enumerate(self.tensors)]

    def _allocate(self, group, rank, order):
        tensors = {}
        for spec in group.tensors:
            within = [] if group.is_state else [group.block_size]
            within += [len(self.layout.heads_of(spec, rank)), *spec.axes.values()]
            shape = [len(self.layout.layers_of(group, rank)), group.blocks, *within]
            axes = list(range(len(shape)))
            axes = {"layer-major": axes, "block-major": [1, 0, *axes[2:]], "transposed": [0, 1, *axes[:1:-1]]}[order]
            make = allocate if all(shape) else torch.empty  # a stage may have none of the group's layers
            memory = make([shape[axis] for axis in axes], dtype=getattr(torch, spec.dtype)).fill_(UNTOUCHED)
            tensors[spec.name] = memory.to(self._device).permute(*np.argsort(axes).tolist())
        return tensors

    def tables(self, tokens, seed=0):
        rng = np.random.default_rng(seed)
        return {
            group.name: rng.permutation(group.blocks)[: 1 if group.is_state else group.blocks_for(tokens)].tolist()
            for group in self.layout.groups
        }

    def slice(self, tables, cut, **options):
        return Slice.of(self.layout, range(cut), tables, cut=cut, **options)

    def write(self, tables, tokens):
        """Put the truth for `tokens`, a range or one for each group, where each rank's share of it belongs."""
        for group in self.layout.groups:
            span = tokens[group.name] if isinstance(tokens, dict) else tokens
            positions, table = torch.arange(span.start, max(span.start, span.stop)), torch.tensor(tables[group.name])
            for spec in group.tensors:
                values = truth(group, spec, span.stop)
                values = values.permute(0, 1, 2, *(3 + sorted(spec.axes).index(axis) for axis in spec.axes))
                for rank, tensors in enumerate(self.tensors):
                    layers = [group.layers.index(layer) for layer in self.layout.layers_of(group, rank)]
                    heads = self.layout.heads_of(spec, rank)
                    share, pool = values[layers][:, :, heads.start : heads.stop], tensors[group.name][spec.name]
                    if group.is_state:
                        pool[:, table[0]] = share[:, 0]
                    else:
                        pool[:, table[positions // group.block_size], positions % group.block_size] = share[
                            :, positions
                        ]
        return self

    def all_tensors(self):
        return [tensor for rank in self.tensors for group in rank.values() for tensor in group.values()]

    def holds_only(self, tables, tokens):
        expected = Worker(self.layout).write(tables, tokens)
        return all(map(torch.equal, (tensor.cpu() for tensor in self.all_tensors()), expected.all_tensors()))

    def is_untouched(self):
        return all((tensor == UNTOUCHED).all() for tensor in self.all_tensors())
