"""Runs one step of a model whose cache lives in a paged pool.

The model is not patched. It is handed a transformers `Cache` made for the step, with position ids and 4D masks:

- an attention layer's `update` scatters the new keys and values into the pool and gathers each row's context;
- a recurrent layer is a stock one, loaded from the rows' slots before the step and stored back after it.

Every row of a step has the same number of new tokens, however long its history, so recurrent layers never see padding.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers.cache_utils import Cache, CacheLayerMixin, LinearAttentionLayer

from disagg.cache.paged import PagedCache, Table
from disagg.contract.layout import Group
from disagg.engine.model import Model
from disagg.engine.probe import layer_tensors


@dataclass(frozen=True)
class _Addresses:
    """Where one group's tokens lie, as `block * block_size + offset`."""

    write: torch.Tensor  # [row, new token]
    read: torch.Tensor  # [row, context token]
    mask: torch.Tensor  # [row, 1, new token, context token], additive


class _PagedLayer(CacheLayerMixin):  # type: ignore[misc]
    def __init__(self, pools: list[torch.Tensor], addresses: _Addresses) -> None:
        super().__init__()
        self._pools, self._addresses = pools, addresses

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, ...]:
        """Takes [row, head, new token, dim], and returns [row, head, context token, dim]."""
        read, contexts = self._addresses.read, []
        for pool, new in zip(self._pools, (keys, values), strict=True):
            tokens = pool.flatten(0, 1)
            tokens[self._addresses.write] = new.transpose(1, 2)
            contexts.append(tokens.index_select(0, read.flatten()).unflatten(0, read.shape).transpose(1, 2))
        return tuple(contexts)

    def get_mask_sizes(self, *_: Any) -> tuple[int, int]:
        return self._addresses.read.shape[1], 0

    def get_seq_length(self) -> int:
        return self._addresses.read.shape[1] - self._addresses.write.shape[1]

    def get_max_length(self) -> int:
        return -1

    def lazy_initialization(self, *_: Any) -> None:
        """The pool exists already."""


class Runner:
    def __init__(self, model: Model, cache: PagedCache) -> None:
        self.model, self.cache = model, cache
        self._layer_count = max(len(model.layer_types), sum(cache.layout.stages))

    @torch.inference_mode()
    def step(self, tables: Sequence[Table], tokens: Sequence[Sequence[int]]) -> torch.Tensor:
        """Run each table's next `tokens`, for which it has claimed blocks. Returns the last one's logits: [row, vocab].

        It writes the pool and leaves the tables alone: the caller advances them.
        """
        ids = torch.tensor(tokens)
        computed = torch.tensor([table.computed for table in tables])
        positions = computed[:, None] + torch.arange(ids.shape[1])
        layers: list[Any] = [LinearAttentionLayer() for _ in range(self._layer_count)]
        masks, loaded = {}, []
        for group in self.cache.layout.groups:
            pools = self.cache.tensors[group.name]
            blocks = [torch.tensor(table.blocks[group.name]) for table in tables]
            if group.is_state:
                slots = torch.cat(blocks)
                for index, layer in enumerate(group.layers):
                    states = {name: pool[index] for name, pool in pools.items()}
                    layers[layer] = _load_state(states, slots, fresh=computed == 0)
                    loaded.append((layers[layer], states, slots))
            else:
                addresses = self._address(group, torch.nn.utils.rnn.pad_sequence(blocks, batch_first=True), positions)
                for index, layer in enumerate(group.layers):
                    layers[layer] = _PagedLayer([pool[index] for pool in pools.values()], addresses)
                    masks[layer] = addresses.mask

        logits, _ = self.model.forward(ids, Cache(layers=layers), positions, masks)
        for layer, states, slots in loaded:
            for name, state in layer_tensors(layer).items():
                states[name][slots] = state.view(-1, *states[name].shape[1:])
        return logits[:, -1]

    def _address(self, group: Group, blocks: torch.Tensor, positions: torch.Tensor) -> _Addresses:
        def locate(tokens: torch.Tensor) -> torch.Tensor:
            return blocks.gather(1, tokens // group.block_size) * group.block_size + tokens % group.block_size

        window, last = group.window or 2**31, positions[:, -1:]
        oldest = (positions[:, :1] + 1 - window).clamp(min=0)
        context = oldest + torch.arange(int((last - oldest).max()) + 1)
        age = positions[:, :, None] - context[:, None, :]
        hidden = (age < 0) | (age >= window)
        mask = torch.zeros(hidden.shape, dtype=self.model.dtype).masked_fill(hidden, torch.finfo(self.model.dtype).min)
        # A short row is padded with its own last token, because a mask does not hide NaN in unwritten memory.
        return _Addresses(locate(positions), locate(context.minimum(last)), mask[:, None])


def _load_state(pools: dict[str, torch.Tensor], slots: torch.Tensor, fresh: torch.Tensor) -> Any:
    names = [(name, *name.split("_")) for name in pools]
    layer = LinearAttentionLayer(1 + max(int(number) for _, _, number in names))
    for name, kind, number in names:
        state, index = pools[name][slots], int(number)
        state[fresh] = 0
        if kind == "conv":
            state = state.squeeze(1)  # it has no heads
            layer.conv_kernel_size[index] = state.shape[-1]
        getattr(layer, f"{kind}_states")[index] = state
        getattr(layer, f"is_{kind}_states_initialized")[index] = layer.has_previous_state[index] = True
    return layer
