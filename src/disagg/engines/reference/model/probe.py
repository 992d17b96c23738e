"""Learns what a model caches by running it on two tokens without weights."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, Literal

import torch
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionLayer

from disagg.contract.layout import Group, TensorSpec, name_group
from disagg.engines.reference.model.loading import Model
from disagg.errors import SettingError

_ATTENTION_TYPES = {"full_attention", "sliding_attention", "attention"}
_OTHER_TYPES = {"linear_attention", "conv", "mamba", "moe", "mlp"}  # recurrent layers, and those that cache nothing
_SUPPORTED = "The built-in engine supports full, sliding-window, MLA and recurrent layers."
_STATE_AXES = {"mamba": ("dim", "state"), "delta": ("k", "v")}
Kind = Literal["attention", "mla", "state"]


@dataclass(frozen=True)
class _LayerCache:
    """What one layer caches. Layers for which this is equal form a group."""

    kind: Kind
    window: int | None
    specs: list[TensorSpec]


def check_layer_types(model: Model) -> None:
    """Before the model runs, since another type of layer may fail on our masks with an obscure error."""
    counts = Counter(kind for kind in model.layer_types if kind not in _ATTENTION_TYPES | _OTHER_TYPES)
    if counts:
        found = " and ".join(f"{count} {kind}" for kind, count in counts.items())
        problem = f"{model.config.model_type} has an unsupported cache type in its {found} layers."
        raise SettingError("model.name", f"{problem} {_SUPPORTED}")


def cache_groups(model: Model, block_size: int, replicated: bool) -> list[Group]:
    """Each has one block. `replicated` says that every rank has every KV head."""
    by_layer = _layer_caches(model, replicated)
    distinct: list[_LayerCache] = []
    for cache in by_layer.values():
        if cache not in distinct:
            distinct.append(cache)

    groups: list[Group] = []
    for cache in distinct:
        name = name_group(_base_name(cache), [group.name for group in groups])
        layers = [layer for layer, other in by_layer.items() if other == cache]
        size = 0 if cache.kind == "state" else block_size
        groups.append(Group(name, layers, cache.specs, blocks=1, block_size=size, window=cache.window, kind=cache.kind))
    return groups


def layer_tensors(layer: Any) -> dict[str, torch.Tensor]:
    """What one layer of a transformers cache holds, under the names that layouts use."""
    if not isinstance(layer, LinearAttentionLayer):
        return {"keys": layer.keys, "values": layer.values}  # for MLA, the latent and the shared part of the key
    tensors = {}
    for kind, states in (("conv", layer.conv_states), ("recurrent", layer.recurrent_states)):
        for number, tensor in states.items():
            if tensor is not None:
                tensors[f"{kind}_{number}"] = tensor
    return tensors


def _layer_caches(model: Model, replicated: bool) -> dict[int, _LayerCache]:
    """By layer, for those that cache anything."""
    caches = {}
    for index, layer in enumerate(_run_two_tokens(model).layers):
        # A layer caches nothing if it is only an MLP, or reads another layer's keys and values. Depending on the
        # version of transformers, it has a placeholder or an empty recurrent cache.
        if type(layer).__name__ == "DummyLayer":
            continue
        kind = _kind(model, index, layer)
        tensors = layer_tensors(layer)
        specs = [_spec(model, kind, name, tensor, replicated) for name, tensor in tensors.items()]
        if specs:
            caches[index] = _LayerCache(kind, getattr(layer, "sliding_window", None), specs)
    return caches


def _run_two_tokens(model: Model) -> Any:
    """The transformers cache that they leave."""
    with torch.device("meta"):
        mask = torch.zeros(1, 1, 2, 2, dtype=model.dtype)
        layer_types = model.layer_types or ["attention"]
        masks = {layer: mask for layer, kind in enumerate(layer_types) if kind in _ATTENTION_TYPES}
        _, cache = model.forward(torch.zeros(1, 2, dtype=torch.long), None, torch.arange(2)[None], masks)
    if not getattr(cache, "layers", None):
        raise TypeError(f"it returns {type(cache).__name__}, not a cache of layers")
    return cache


def _kind(model: Model, index: int, layer: Any) -> Kind:
    if type(layer) is LinearAttentionLayer:
        return "state"
    declared = model.layer_types[index] if model.layer_types else "attention"
    if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer) or declared not in _ATTENTION_TYPES:
        problem = f"layer {index} has an unsupported cache type: {type(layer).__name__}, for {declared}."
        raise SettingError("model.name", f"{problem} {_SUPPORTED}")
    if getattr(model.config, "kv_lora_rank", None) and layer.keys.shape[1] == 1:  # one latent, for all heads
        return "mla"
    return "attention"


def _spec(model: Model, kind: Kind, name: str, tensor: torch.Tensor, replicated: bool) -> TensorSpec:
    dtype = str(tensor.dtype).removeprefix("torch.")
    if kind != "state":
        _, heads, _, dim = tensor.shape  # [row, head, token, dim]
        return TensorSpec(name, dtype, {"dim": dim}, heads=heads, replicated=replicated)
    if name.startswith("conv"):
        _, channels, columns = tensor.shape
        return TensorSpec(name, dtype, {"channel": channels, "column": columns}, replicated=True)
    _, heads, *sizes = tensor.shape
    family = "delta" if hasattr(model.config, "linear_conv_kernel_dim") else "mamba"
    axes = dict(zip(_STATE_AXES[family], sizes, strict=True))
    return TensorSpec(name, dtype, axes, heads=heads, replicated=True)


def _base_name(cache: _LayerCache) -> str:
    if cache.window:
        return "window"
    return "full" if cache.kind == "attention" else cache.kind
