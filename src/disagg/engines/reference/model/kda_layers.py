"""Runs a model's KDA layers through replay caches for one step, with the layers' own projections and norms."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from disagg.engines.reference.model.loading import Model
from disagg.kda import ReplayCaches


def kda_layers(model: Model) -> list[Any]:
    return [module for module in model.module.modules() if type(module).__name__ == "KimiLinearDeltaAttention"]


@contextmanager
def replaying(layers: list[Any], replay: ReplayCaches) -> Iterator[None]:
    for index, layer in enumerate(layers):
        layer.forward = functools.partial(_forward, layer, index, replay)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward


def _forward(layer: Any, index: int, replay: ReplayCaches, hidden_states: torch.Tensor, **_: Any) -> Any:
    inputs = torch.cat([project(hidden_states) for project in (layer.q_proj, layer.k_proj, layer.v_proj)], -1)
    outputs = replay.verify(
        index,
        qkv=inputs,
        log_decay=layer.forget_gate(hidden_states),
        beta=layer.b_proj(hidden_states).sigmoid(),
        conv_weight=layer.conv1d.weight.squeeze(1),
    ).to(hidden_states.dtype)
    gate = layer.g_b_proj(layer.g_a_proj(hidden_states)).view(outputs.shape)
    return layer.o_proj(layer.o_norm(outputs, gate).flatten(2))
