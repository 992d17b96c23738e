"""The same model on transformers' own cache, in one process: what paged and disaggregated runs are compared with."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from disagg.contract.layout import Layout
from disagg.engines.checkpoint import Checkpoint
from disagg.engines.reference.cache.block_table import BlockTable
from disagg.engines.reference.cache.paged import PagedCache
from disagg.engines.reference.cache.storage import Storage, on_device
from disagg.engines.reference.model.loading import Model, refusing
from disagg.engines.reference.model.probe import CachePlan, layer_tensors
from disagg.engines.reference.model.runner import Row, Runner


def tolerance(dtype: torch.dtype, values: torch.Tensor) -> float:
    """How far two right computations of `values` may differ, given that they batch and sum in different orders."""
    return 1e-3 if dtype == torch.float32 else 16 * torch.finfo(dtype).eps * max(1.0, float(values.abs().max()))


class BaselineSequence:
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
        """The cache, flattened, in the order of `Storage.read`."""
        values = {}
        for group in layout.groups:
            for spec in group.tensors:
                held = torch.stack([layer_tensors(self._cache.layers[layer])[spec.name][0] for layer in group.layers])
                if not group.is_state:
                    held = held.transpose(1, 2)[:, group.window_start(self._length) - self._length :]
                values[f"{group.name}.{spec.name}"] = held.float().flatten().cpu()
        return values


def check_paging(checkpoint: Checkpoint, model: Model, plan: CachePlan, rank: int = 0) -> None:
    """Refuse a model that does not follow our positions, masks and cache, before it can give a wrong answer.

    Two sequences of unequal length are prefilled in chunks and then decoded as one batch, after a rejected draft if
    the plan has drafts.
    """
    prompts = [[(7 * i + row) % model.vocab_size for i in range(length)] for row, length in enumerate((4, 8))]
    groups = [dataclasses.replace(g, blocks=2 if g.is_state else 2 * g.blocks_for(8)) for g in plan.layout.groups]
    storage = Storage(
        layout := dataclasses.replace(plan.layout, groups=groups), rank, poison=True, allocate=on_device(model.device)
    )
    if plan.replay_group:
        storage.enable_replay(plan.replay_group, 2, plan.drafts)
    cache, runner = PagedCache(layout, plan.block_size, storage, prefixes=False), Runner(model, storage)
    tables = [BlockTable() for _ in prompts]
    with refusing(checkpoint, "has a cache type that is not supported: it cannot run on a paged pool"):
        for table, prompt in zip(tables, prompts, strict=True):
            for start, stop in itertools.pairwise(sorted({0, 2, len(prompt) - 2, len(prompt) - 1})):
                cache.claim(table, start, stop + 1)
                drafted = bool(plan.drafts) and stop == len(prompt) - 1
                runner.step([Row(table.blocks, start, prompt[start:stop] + [0] * drafted)], drafted)
                cache.advance(table, prompt, stop)
        rows = [Row(table.blocks, table.computed, prompt[-1:]) for table, prompt in zip(tables, prompts, strict=True)]
        paged = runner.step(rows, bool(plan.drafts))[:, 0]
        plain = torch.stack([BaselineSequence(model).feed(prompt) for prompt in prompts])
        if not (error := float((paged - plain).abs().max())) <= 10 * tolerance(model.dtype, plain):
            raise ValueError(f"its logits there are off by {error:.2g}")
