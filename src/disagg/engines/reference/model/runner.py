"""Runs one step of a model whose cache lives in a paged pool.

The model is not patched. It is handed a transformers `Cache` made for the step, with position ids and 4D masks:

- an attention layer's `update` scatters the new keys and values into the pool and gathers each row's context;
- a recurrent layer is a stock one, loaded from the rows' slots before the step and stored back after it.

Every row of a step has the same number of new tokens, however long its history, so recurrent layers never see padding.
The exception is a drafted step, whose rows are a golden token and any number of drafts. There short rows are padded,
and KDA layers go through their replay caches.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers.cache_utils import Cache, CacheLayerMixin, LinearAttentionLayer

from disagg.contract.layout import Group
from disagg.engines.reference.cache.storage import Storage
from disagg.engines.reference.model.kda_layers import kda_layers, replaying
from disagg.engines.reference.model.loading import Model
from disagg.engines.reference.model.probe import layer_tensors


@dataclass(frozen=True)
class Row:
    """One request's next tokens, for which it has claimed blocks."""

    blocks: dict[str, list[int]]
    computed: int
    tokens: list[int]


@dataclass(frozen=True)
class _Addresses:
    """Where one group's tokens lie. `write` and `read` have a leading axis of two: the block, and the place in it."""

    real: torch.Tensor  # which of all rows' new tokens are not padding, and so are written
    write: torch.Tensor  # [real token]
    read: torch.Tensor  # [row, context token]
    mask: torch.Tensor  # [row, 1, new token, context token], additive


class _PagedLayer(CacheLayerMixin):  # type: ignore[misc]
    def __init__(self, pools: list[torch.Tensor], addresses: _Addresses) -> None:
        super().__init__()
        self._pools, self._addresses = pools, addresses

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, ...]:
        """Takes [row, head, new token, dim], and returns [row, head, context token, dim]."""
        contexts = []
        for pool, new in zip(self._pools, (keys, values), strict=True):
            pool[tuple(self._addresses.write)] = new.transpose(1, 2).flatten(0, 1)[self._addresses.real]
            contexts.append(pool[tuple(self._addresses.read)].transpose(1, 2))
        return tuple(contexts)

    def get_mask_sizes(self, *_: Any) -> tuple[int, int]:
        return self._addresses.read.shape[2], 0

    def get_seq_length(self) -> int:
        return self._addresses.read.shape[2] - self._addresses.mask.shape[2]

    def get_max_length(self) -> int:
        return -1

    def lazy_initialization(self, *_: Any) -> None:
        """The pool exists already."""


class Runner:
    def __init__(self, model: Model, storage: Storage) -> None:
        self.model, self.storage = model, storage
        self._layer_count = max(len(model.layer_types), sum(storage.layout.stages))
        self._kda_layers = kda_layers(model)

    @torch.inference_mode()
    def step(self, rows: Sequence[Row], drafted: bool = False) -> torch.Tensor:
        """The logits of each row's last token, [row, 1, vocab], or if `drafted` of all its tokens."""
        counts = torch.tensor([len(row.tokens) for row in rows])
        ids = pad_sequence([torch.tensor(row.tokens) for row in rows], batch_first=True)
        computed, offsets = torch.tensor([row.computed for row in rows]), torch.arange(ids.shape[1])
        positions, real = computed[:, None] + offsets.minimum(counts[:, None] - 1), offsets < counts[:, None]
        layers: list[Any] = [LinearAttentionLayer() for _ in range(self._layer_count)]
        masks = {}
        with contextlib.ExitStack() as states:
            for group in self.storage.layout.groups:
                if group.is_state:
                    states.enter_context(self._replayed(group, rows) if drafted else self._loaded(group, rows, layers))
                    continue
                blocks = pad_sequence([torch.tensor(row.blocks[group.name]) for row in rows], batch_first=True)
                addresses, pools = self._address(group, blocks, positions, real), self.storage.tensors[group.name]
                for index, layer in enumerate(group.layers):
                    layers[layer] = _PagedLayer([pool[index] for pool in pools.values()], addresses)
                    masks[layer] = addresses.mask
            return self.model.forward(ids, Cache(layers=layers), positions, masks, ids.shape[1] if drafted else 1)[0]

    @contextlib.contextmanager
    def _loaded(self, group: Group, rows: Sequence[Row], layers: list[Any]) -> Iterator[None]:
        pools, slots = self.storage.tensors[group.name], torch.tensor([row.blocks[group.name][0] for row in rows])
        for row in rows:
            self.storage.settle(group.name, row.blocks[group.name][0], row.computed)
        fresh = torch.tensor([not row.computed for row in rows], device=self.model.device)
        for index, layer in enumerate(group.layers):
            layers[layer] = _load_state({name: pool[index] for name, pool in pools.items()}, slots, fresh)
        yield
        for index, layer in enumerate(group.layers):
            for name, state in layer_tensors(layers[layer]).items():
                pools[name][index, slots] = state.view(-1, *pools[name].shape[2:])

    def _replayed(self, group: Group, rows: Sequence[Row]) -> contextlib.AbstractContextManager[None]:
        replay, slots = self.storage.replay[group.name], [row.blocks[group.name][0] for row in rows]
        for slot, row in zip(slots, rows, strict=True):
            for pool in self.storage.tensors[group.name].values() if not row.computed else ():
                pool[:, slot] = 0
            if slot not in replay:
                replay.seed(slot, row.computed)
        batch = replay.begin(slots, [row.computed for row in rows], [len(row.tokens) - 1 for row in rows])
        return replaying(self._kda_layers, replay, batch)

    def _address(self, group: Group, blocks: torch.Tensor, positions: torch.Tensor, real: torch.Tensor) -> _Addresses:
        def locate(tokens: torch.Tensor) -> torch.Tensor:
            return torch.stack([blocks.gather(1, tokens // group.block_size), tokens % group.block_size])

        window, last = group.window or 2**31, positions[:, -1:]
        oldest = (positions[:, :1] + 1 - window).clamp(min=0)
        context = oldest + torch.arange(int((last - oldest).max()) + 1)
        age = positions[:, :, None] - context[:, None, :]
        hidden = (age < 0) | (age >= window)
        mask = torch.zeros(hidden.shape, dtype=self.model.dtype).masked_fill(hidden, torch.finfo(self.model.dtype).min)
        # A short row is padded with its own last token, because a mask does not hide NaN in unwritten memory.
        tensors = (
            real.flatten().nonzero()[:, 0],
            locate(positions)[:, real],
            locate(context.minimum(last)),
            mask[:, None],
        )
        return _Addresses(*(tensor.to(self.model.device) for tensor in tensors))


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
