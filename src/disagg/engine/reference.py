"""The same model on transformers' own cache, in one process: what paged and disaggregated runs are compared with."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from disagg.cache.paged import PagedCache, Table
from disagg.checkpoint import Checkpoint
from disagg.contract.layout import Layout
from disagg.contract.tokens import root_hash
from disagg.engine.model import Model, refusing
from disagg.engine.probe import layer_tensors
from disagg.engine.runner import Runner


def tolerance(dtype: torch.dtype, values: torch.Tensor) -> float:
    """How far two right computations of `values` may differ, given that they batch and sum in different orders."""
    return 1e-3 if dtype == torch.float32 else 16 * torch.finfo(dtype).eps * max(1.0, float(values.abs().max()))


class Reference:
    """One sequence."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._cache: Any = None
        self._length = 0

    def feed(self, tokens: Sequence[int]) -> torch.Tensor:
        """The logits after `tokens`."""
        positions = self._length + torch.arange(len(tokens))[None]
        logits, self._cache = self._model.forward(torch.tensor([list(tokens)]), self._cache, positions)
        self._length += len(tokens)
        return logits[0, -1]

    def read(self, layout: Layout) -> dict[str, torch.Tensor]:
        """The cache, flattened, in the order of `PagedCache.read`."""
        values = {}
        for group in layout.groups:
            for spec in group.tensors:
                held = torch.stack([layer_tensors(self._cache.layers[layer])[spec.name][0] for layer in group.layers])
                if not group.is_state:
                    held = held.transpose(1, 2)[:, group.window_start(self._length) - self._length :]
                values[f"{group.name}.{spec.name}"] = held.float().flatten()
        return values


def check_paging(checkpoint: Checkpoint, model: Model, layout: Layout, block_size: int) -> None:
    """Refuse a model that does not follow our positions, masks and cache, before it can give a wrong answer.

    Two sequences of unequal length are prefilled in chunks and then decoded as one batch.
    """
    prompts = [[(7 * i + row) % model.vocab_size for i in range(length)] for row, length in enumerate((4, 7))]
    groups = [dataclasses.replace(g, blocks=2 if g.is_state else 2 * g.blocks_for(7)) for g in layout.groups]
    cache = PagedCache(Layout("", groups), block_size, poison=True)
    runner, tables = Runner(model, cache), [Table(root_hash()) for _ in prompts]
    with refusing(checkpoint, "has a cache type that is not supported: it cannot run on a paged pool"):
        for table, prompt in zip(tables, prompts, strict=True):
            for start, stop in itertools.pairwise(sorted({0, 3, len(prompt) - 1})):
                cache.claim(table, start, stop + 1)
                runner.step([table], [prompt[start:stop]])
                cache.advance(table, prompt, stop)
        paged = runner.step(tables, [prompt[-1:] for prompt in prompts])
        plain = torch.stack([Reference(model).feed(prompt) for prompt in prompts])
        if not (error := float((paged - plain).abs().max())) <= 10 * tolerance(model.dtype, plain):
            raise ValueError(f"its logits there are off by {error:.2g}")
