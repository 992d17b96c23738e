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
from disagg.engines.reference.model.plan import CachePlan
from disagg.engines.reference.model.probe import layer_tensors
from disagg.engines.reference.model.runner import Row, Runner

_PROMPT_LENGTHS = (4, 8)  # of the two sequences that `check_paging` runs


def tolerance(dtype: torch.dtype, values: torch.Tensor) -> float:
    """How far two right computations of `values` may differ, given that they batch and sum in different orders."""
    if dtype == torch.float32:
        return 1e-3
    scale = max(1.0, float(values.abs().max()))
    return 16 * torch.finfo(dtype).eps * scale


class BaselineSequence:
    """One sequence, on transformers' own cache."""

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
            layers = [layer_tensors(self._cache.layers[layer]) for layer in group.layers]
            for spec in group.tensors:
                held = torch.stack([tensors[spec.name][0] for tensors in layers])
                if not group.is_state:
                    in_window = self._length - group.window_start(self._length)
                    held = held.transpose(1, 2)[:, -in_window:]  # [layer, token, head, dim]
                values[f"{group.name}.{spec.name}"] = held.float().flatten().cpu()
        return values


def check_paging(checkpoint: Checkpoint, model: Model, plan: CachePlan, rank: int = 0) -> None:
    """Refuse a model that does not follow our positions, masks and cache, before it can give a wrong answer.

    Two sequences of unequal length are prefilled in chunks and then decoded as one batch, after a rejected draft if
    the plan has drafts.
    """
    prompts = []
    for row, length in enumerate(_PROMPT_LENGTHS):
        prompts.append([(7 * position + row) % model.vocab_size for position in range(length)])
    storage = _small_storage(model, plan, rank)
    cache = PagedCache(storage.layout, plan.block_size, storage, prefixes=False)
    runner = Runner(model, storage)
    drafted = plan.drafts > 0

    with refusing(checkpoint, "has a cache type that is not supported: it cannot run on a paged pool"):
        rows = [_prefill(cache, runner, prompt, drafted) for prompt in prompts]
        paged = runner.step(rows, drafted)[:, 0]
        expected = torch.stack([BaselineSequence(model).feed(prompt) for prompt in prompts])
        error = float((paged - expected).abs().max())
        is_close = error <= 10 * tolerance(model.dtype, expected)  # which NaN is not
        if not is_close:
            raise ValueError(f"its logits there are off by {error:.2g}")


def _small_storage(model: Model, plan: CachePlan, rank: int) -> Storage:
    """The plan's layout, with room for the two sequences only."""
    sequences = len(_PROMPT_LENGTHS)
    groups = []
    for group in plan.layout.groups:
        blocks_each = 1 if group.is_state else group.blocks_for(max(_PROMPT_LENGTHS))
        groups.append(dataclasses.replace(group, blocks=sequences * blocks_each))
    layout = dataclasses.replace(plan.layout, groups=groups)
    storage = Storage(layout, rank, poison=True, allocate=on_device(model.device))
    if plan.replay_group:
        storage.enable_replay(plan.replay_group, sequences, plan.drafts)
    return storage


def _prefill(cache: PagedCache, runner: Runner, prompt: list[int], with_draft: bool) -> Row:
    """Compute all but the last token, in chunks, and return the row that decodes that one."""
    table = BlockTable()
    cut = len(prompt) - 1
    for start, stop in itertools.pairwise(sorted({0, 2, cut - 1, cut})):
        cache.claim(table, start, stop + 1)
        tokens = prompt[start:stop]
        drafted = with_draft and stop == cut
        if drafted:
            tokens.append(0)  # the draft, which `advance` leaves behind
        runner.step([Row(table.blocks, start, tokens)], drafted)
        cache.advance(table, prompt, stop)
    return Row(table.blocks, table.computed, prompt[cut:])
