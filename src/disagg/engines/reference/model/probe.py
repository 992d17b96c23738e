"""Learns what a model caches by running it on two tokens without weights."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionLayer

from disagg.config.schema import ROLES, Config, PoolConfig, Role
from disagg.contract.layout import Group, Layout, TensorSpec, name_group
from disagg.contract.route import Route
from disagg.engines.checkpoint import Checkpoint
from disagg.engines.reference.cache.sizing import length_limit, size_layout
from disagg.engines.reference.model.kda_layers import kda_layers
from disagg.engines.reference.model.loading import Model, refusing
from disagg.engines.reference.model.parallel import Sharding, plan_sharding
from disagg.errors import ContractError, SettingError

_ATTENTION_TYPES = {"full_attention", "sliding_attention", "attention"}
_OTHER_TYPES = {"linear_attention", "conv", "mamba", "moe", "mlp"}  # recurrent layers, and those that cache nothing
_SUPPORTED = "The built-in engine supports full, sliding-window, MLA and recurrent layers."
_STATE_AXES = {"mamba": ("dim", "state"), "delta": ("k", "v")}
Kind = Literal["attention", "mla", "state"]


@dataclass(frozen=True)
class CachePlan:
    layout: Layout
    context: int  # the model's
    max_tokens: int  # the pool's, which is no more than that
    block_size: int
    sharding: Sharding
    drafts: int
    replay_group: str | None  # the KDA state, if it is to verify drafts

    def notice(self, role: Role) -> str | None:
        if self.max_tokens == self.context:
            return None
        return f"{role}.cache_size limits a request to {self.max_tokens} tokens; the model allows {self.context}."


def plan_cache(checkpoint: Checkpoint, pool: PoolConfig, role: Role, weights: str = "") -> CachePlan:
    model = Model.outline(checkpoint)
    _check_layer_types(model)
    with refusing(checkpoint, "has a cache type that is not supported"):
        sharding = plan_sharding(model.module, pool.tensor_parallel, role)
        groups = _groups(model, pool.block_size, replicated=sharding.ranks > 1 and not sharding.splits_heads)
    shape = Layout(weights, groups, {**checkpoint.settings, "dtype": checkpoint.dtype}, pool.tensor_parallel)
    layout, replay_group = size_layout(shape, pool, role), _replay_group(model, groups) if pool.drafts else None
    limit = length_limit(layout, pool, model.context)
    return CachePlan(layout, model.context, limit, pool.block_size, sharding, pool.drafts, replay_group)


def plan_pair(checkpoint: Checkpoint, config: Config, roles: Sequence[Role] = ROLES) -> dict[Role, CachePlan]:
    """Both pools' plans, without weights. Raises SettingError if no handoff between them can be planned."""
    plans = {role: plan_cache(checkpoint, config.pool(role), role) for role in roles}
    try:
        if len(plans) == 2:
            Route(plans["prefill"].layout, plans["decode"].layout)
    except ContractError as error:  # they have one model, so only their ranks can differ
        raise SettingError("prefill.tensor_parallel", f"the pools cannot pair: {error}.") from None
    return plans


def _check_layer_types(model: Model) -> None:
    """Before the model runs, since another type of layer may fail on our masks with an obscure error."""
    counts = Counter(kind for kind in model.layer_types if kind not in _ATTENTION_TYPES | _OTHER_TYPES)
    if counts:
        found = " and ".join(f"{count} {kind}" for kind, count in counts.items())
        problem = f"{model.config.model_type} has an unsupported cache type in its {found} layers."
        raise SettingError("model.name", f"{problem} {_SUPPORTED}")


def _replay_group(model: Model, groups: list[Group]) -> str | None:
    if not (states := [group for group in groups if group.is_state]):
        return None
    if [list(group.layers) for group in states] != [[layer.layer_idx for layer in kda_layers(model)]]:
        problem = f"{model.config.model_type} cannot speculate: its recurrent layers cannot take back a rejected draft."
        raise SettingError("decode.speculative", f"{problem} Only kimi_linear's KDA layers can. Remove this section.")
    return states[0].name


def layer_tensors(layer: Any) -> dict[str, torch.Tensor]:
    """What one layer of a transformers cache holds, under the names that layouts use."""
    if not isinstance(layer, LinearAttentionLayer):
        return {"keys": layer.keys, "values": layer.values}  # for MLA, the latent and the shared part of the key
    held = {f"{kind}_{i}": t for kind in ("conv", "recurrent") for i, t in getattr(layer, f"{kind}_states").items()}
    return {name: tensor for name, tensor in held.items() if tensor is not None}


def _groups(model: Model, block_size: int, replicated: bool) -> list[Group]:
    with torch.device("meta"):
        mask = torch.zeros(1, 1, 2, 2, dtype=model.dtype)
        masks = {i: mask for i, kind in enumerate(model.layer_types or ["attention"]) if kind in _ATTENTION_TYPES}
        _, cache = model.forward(torch.zeros(1, 2, dtype=torch.long), None, torch.arange(2)[None], masks)
    if not getattr(cache, "layers", None):
        raise TypeError(f"it returns {type(cache).__name__}, not a cache of layers")

    alike: dict[str, list[int]] = defaultdict(list)
    shapes: dict[str, tuple[Kind, int | None, list[TensorSpec]]] = {}
    for index, layer in enumerate(cache.layers):
        # A layer caches nothing if it is only an MLP, or reads another layer's keys and values. Depending on the
        # version of transformers, it has a placeholder or an empty recurrent cache.
        if type(layer).__name__ == "DummyLayer":
            continue
        kind = _kind(model, index, layer)
        specs = list(_specs(model, layer, replicated))
        if specs:
            shape = (kind, getattr(layer, "sliding_window", None), specs)
            shapes[repr(shape)] = shape
            alike[repr(shape)].append(index)

    groups: list[Group] = []
    for key, (kind, window, specs) in shapes.items():
        name = "window" if window else {"attention": "full"}.get(kind, kind)
        name = name_group(name, [group.name for group in groups])
        size = 0 if kind == "state" else block_size
        groups.append(Group(name, alike[key], specs, 1, size, window, kind))
    return groups


def _kind(model: Model, index: int, layer: Any) -> Kind:
    if type(layer) is LinearAttentionLayer:
        return "state"
    declared = model.layer_types[index] if model.layer_types else "attention"
    if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer) or declared not in _ATTENTION_TYPES:
        problem = f"layer {index} has an unsupported cache type: {type(layer).__name__}, for {declared}."
        raise SettingError("model.name", f"{problem} {_SUPPORTED}")
    return "mla" if getattr(model.config, "kv_lora_rank", None) and layer.keys.shape[1] == 1 else "attention"


def _specs(model: Model, layer: Any, replicated: bool) -> Iterator[TensorSpec]:
    for name, tensor in layer_tensors(layer).items():
        dtype, sizes = str(tensor.dtype).removeprefix("torch."), tensor.shape[1:]
        if not isinstance(layer, LinearAttentionLayer):
            yield TensorSpec(name, dtype, {"dim": sizes[2]}, heads=sizes[0], replicated=replicated)
        elif name.startswith("conv"):
            yield TensorSpec(name, dtype, dict(zip(("channel", "column"), sizes, strict=True)), replicated=True)
        else:
            axes = _STATE_AXES["delta" if hasattr(model.config, "linear_conv_kernel_dim") else "mamba"]
            yield TensorSpec(name, dtype, dict(zip(axes, sizes[1:], strict=True)), heads=sizes[0], replicated=True)
