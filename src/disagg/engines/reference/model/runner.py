"""Runs one step of a model whose cache lives in a paged pool.

The model is not patched. It is handed a transformers `Cache` made for the step, with position ids and 4D masks:

- an attention layer's `update` scatters the new keys and values into the pool and gathers each row's context;
- a recurrent layer is a stock one, loaded from the rows' slots before the step and stored back after it.

A caller that sends layer by layer is told of each through a forward hook, by when that layer's state has been stored.

Every row of a step has the same number of new tokens, however long its history, so recurrent layers never see padding.
The exception is a drafted step, whose rows are a sampled token and any number of drafts. There short rows are padded,
and KDA layers go through their replay caches.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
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

_NO_WINDOW = 2**31  # tokens


@dataclass(frozen=True)
class Row:
    """One request's next tokens, for which it has claimed blocks."""

    blocks: dict[str, list[int]]
    computed: int
    tokens: list[int]


@dataclass(frozen=True)
class _Addresses:
    """Where one group's tokens lie. `write` and `read` have a leading axis of two: the block, and the place in it."""

    real: torch.Tensor  # the indices, among all rows' new tokens, of those that are not padding and so are written
    write: torch.Tensor  # [real token]
    read: torch.Tensor  # [row, context token]
    mask: torch.Tensor  # [row, 1, new token, context token], additive


class _PagedLayer(CacheLayerMixin):  # type: ignore[misc]
    """An attention layer's cache for one step. Its `pools` are the keys and the values: [block, token, head, dim]."""

    def __init__(self, pools: list[torch.Tensor], addresses: _Addresses) -> None:
        super().__init__()
        self._pools = pools
        self._addresses = addresses

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, ...]:
        """Takes [row, head, new token, dim], and returns [row, head, context token, dim]."""
        write = tuple(self._addresses.write)
        read = tuple(self._addresses.read)
        contexts = []
        for pool, new in zip(self._pools, (keys, values), strict=True):
            by_token = new.transpose(1, 2).flatten(0, 1)
            pool[write] = by_token[self._addresses.real]
            contexts.append(pool[read].transpose(1, 2))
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
        self.model = model
        self.storage = storage
        self._layer_count = max(len(model.layer_types), sum(storage.layout.stages))
        self._kda_layers = kda_layers(model)
        self._decoder_layers = _decoder_layers(model, self._layer_count)

    @torch.inference_mode()
    def step(
        self, rows: Sequence[Row], drafted: bool = False, on_layers: Callable[[int], None] | None = None
    ) -> torch.Tensor:
        """The logits of each row's last token, [row, 1, vocab], or if `drafted` of all its tokens.

        `on_layers` hears how many layers have their part of the step in the pool. It is not called for the last.
        """
        ids = pad_sequence([torch.tensor(row.tokens) for row in rows], batch_first=True)
        width = ids.shape[1]
        positions, is_real = _positions(rows, width)
        layers: list[Any] = [LinearAttentionLayer() for _ in range(self._layer_count)]
        masks = {}
        unstored: dict[int, Callable[[], None]] = {}  # by layer: what stores its recurrent state
        with contextlib.ExitStack() as states:
            for group in self.storage.layout.groups:
                if group.is_state and drafted:
                    states.enter_context(self._replayed_state(group, rows))
                elif group.is_state:
                    unstored |= self._load_state(group, rows, layers)
                else:
                    addresses = self._addresses(group, rows, positions, is_real)
                    pools = self.storage.tensors[group.name].values()
                    for index, layer in enumerate(group.layers):
                        layers[layer] = _PagedLayer([pool[index] for pool in pools], addresses)
                        masks[layer] = addresses.mask
            if on_layers is not None:
                last_cached = sum(self.storage.layout.stages) - 1
                for layer, module in enumerate(self._decoder_layers[:last_cached]):
                    hook = functools.partial(_finish_layer, layer, unstored, on_layers)
                    states.enter_context(module.register_forward_hook(hook))
            logits, _ = self.model.forward(ids, Cache(layers=layers), positions, masks, keep=width if drafted else 1)
        for store in unstored.values():
            store()
        return logits

    def _load_state(self, group: Group, rows: Sequence[Row], layers: list[Any]) -> dict[int, Callable[[], None]]:
        """Put the rows' state in `layers`. Gives, by layer, what stores it back."""
        pools = self.storage.tensors[group.name]
        slot_ids = _slots(group, rows)
        for slot, row in zip(slot_ids, rows, strict=True):
            self.storage.flush_replay(group.name, slot, row.computed)
        slots = torch.tensor(slot_ids)
        is_new = torch.tensor([row.computed == 0 for row in rows], device=self.model.device)
        stores: dict[int, Callable[[], None]] = {}
        for index, layer in enumerate(group.layers):
            layer_pools = {name: pool[index] for name, pool in pools.items()}
            layers[layer] = _recurrent_layer(layer_pools, slots, is_new)
            stores[layer] = functools.partial(_store_state, layers[layer], layer_pools, slots)
        return stores

    def _replayed_state(self, group: Group, rows: Sequence[Row]) -> contextlib.AbstractContextManager[None]:
        """Within it, the KDA layers verify the rows' drafts through their replay caches."""
        replay = self.storage.replay[group.name]
        slots = _slots(group, rows)
        for slot, row in zip(slots, rows, strict=True):
            if row.computed == 0:
                for pool in self.storage.tensors[group.name].values():
                    pool[:, slot] = 0
            if slot not in replay:
                replay.seed(slot, row.computed)
        replay.begin(slots, [row.computed for row in rows], [len(row.tokens) - 1 for row in rows])
        return replaying(self._kda_layers, replay)

    def _addresses(
        self, group: Group, rows: Sequence[Row], positions: torch.Tensor, is_real: torch.Tensor
    ) -> _Addresses:
        blocks = pad_sequence([torch.tensor(row.blocks[group.name]) for row in rows], batch_first=True)

        def locate(tokens: torch.Tensor) -> torch.Tensor:
            return torch.stack([blocks.gather(1, tokens // group.block_size), tokens % group.block_size])

        window = group.window or _NO_WINDOW
        last = positions[:, -1:]
        oldest = (positions[:, :1] + 1 - window).clamp(min=0)
        context_length = int((last - oldest).max()) + 1
        context = oldest + torch.arange(context_length)  # [row, context token]

        age = positions[:, :, None] - context[:, None, :]
        is_hidden = (age < 0) | (age >= window)
        dtype = self.model.dtype
        mask = torch.zeros(is_hidden.shape, dtype=dtype).masked_fill(is_hidden, torch.finfo(dtype).min)

        device = self.model.device
        return _Addresses(
            real=is_real.flatten().nonzero()[:, 0].to(device),
            write=locate(positions)[:, is_real].to(device),
            # A short row is padded with its own last token, because a mask does not hide NaN in unwritten memory.
            read=locate(context.minimum(last)).to(device),
            mask=mask[:, None].to(device),
        )


def _decoder_layers(model: Model, count: int) -> list[torch.nn.Module]:
    """None if they are not plainly one for each layer of the cache. Such a model sends whole chunks."""
    lists = [module for module in model.module.get_decoder().children() if isinstance(module, torch.nn.ModuleList)]
    matching = [modules for modules in lists if len(modules) == count]
    return list(matching[0]) if len(matching) == 1 else []


def _finish_layer(
    layer: int, unstored: dict[int, Callable[[], None]], on_layers: Callable[[int], None], *_: object
) -> None:
    if layer in unstored:
        unstored.pop(layer)()
    on_layers(layer + 1)


def _store_state(layer: Any, pools: dict[str, torch.Tensor], slots: torch.Tensor) -> None:
    for name, state in layer_tensors(layer).items():
        pools[name][slots] = state.view(-1, *pools[name].shape[1:])


def _positions(rows: Sequence[Row], width: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Each new token's position, and whether it is real: [row, new token]. Padding repeats its row's last position."""
    counts = torch.tensor([len(row.tokens) for row in rows])[:, None]
    computed = torch.tensor([row.computed for row in rows])[:, None]
    offsets = torch.arange(width)
    positions = computed + offsets.minimum(counts - 1)
    return positions, offsets < counts


def _slots(group: Group, rows: Sequence[Row]) -> list[int]:
    return [row.blocks[group.name][0] for row in rows]


def _recurrent_layer(pools: dict[str, torch.Tensor], slots: torch.Tensor, is_new: torch.Tensor) -> Any:
    """A stock cache layer with a copy of the state in `slots`, or zeros for a row that `is_new`.

    `pools` has one layer's tensors, named as by `layer_tensors`: "conv_0", "recurrent_0" and so on.
    """
    numbers = {name: int(name.rpartition("_")[2]) for name in pools}
    layer = LinearAttentionLayer(1 + max(numbers.values()))
    for name, number in numbers.items():
        state = pools[name][slots]
        state[is_new] = 0
        if name.startswith("conv"):
            layer.conv_states[number] = state.squeeze(1)  # it has no heads
            layer.conv_kernel_size[number] = state.shape[-1]
            layer.is_conv_states_initialized[number] = True
        else:
            layer.recurrent_states[number] = state
            layer.is_recurrent_states_initialized[number] = True
        layer.has_previous_state[number] = True
    return layer
