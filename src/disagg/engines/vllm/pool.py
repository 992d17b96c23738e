"""One vLLM rank's cache as a `Pool`."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from vllm.model_executor.models.utils import extract_layer_index

from disagg.config.schema import ModelConfig
from disagg.contract.layout import Group, Layout
from disagg.engines.checkpoint import Checkpoint
from disagg.engines.vllm.formats import PageView, attention_parts, state_parts
from disagg.engines.vllm.groups import CacheGroup, unknown_format
from disagg.errors import ConfigError, SettingError
from disagg.transfer.pool import Pool, allocate

_AS_IN_TRANSFORMERS = ("llama",)  # model types whose cached values have been compared with the reference engine's


def find_checkpoint(vllm_config: Any, *, weights: bool) -> Checkpoint:
    model = vllm_config.model_config
    dtype: Any = str(model.dtype).removeprefix("torch.")
    commit = getattr(model.revision, "resolved", None)  # that vLLM loaded; its branch may have moved since
    config = ModelConfig(name=model.model, revision=commit or model.revision, dtype=dtype)
    try:
        return Checkpoint(config, weights=weights, load_format=vllm_config.load_config.load_format)
    except SettingError as error:
        remedy = " To name them instead, set `weights` in kv_connector_extra_config." * weights
        raise ConfigError(f"disagg's connector cannot identify the model: {error.problem}{remedy}") from None


def make_mappable(pages: Mapping[str, torch.Tensor]) -> None:
    """Move a host cache into memory that a destination can map. All views of its storage follow."""
    storages = {page.untyped_storage().data_ptr(): page.untyped_storage() for page in pages.values() if page.is_cpu}
    for storage in storages.values():
        if hasattr(storage, "_swap_data_ptr_"):  # private to torch; without it each byte is copied twice
            shared = allocate([storage.nbytes()], torch.uint8).untyped_storage()
            shared.copy_(storage)
            storage._swap_data_ptr_(shared)


def make_pool(
    vllm_config: Any, groups: list[CacheGroup], pages: Mapping[str, torch.Tensor], rank: int, weights: str | None
) -> Pool:
    declared, tensors = [], {}
    for group in groups:
        names = sorted(group.layers, key=extract_layer_index)
        if len(numbers := {extract_layer_index(name) for name in names}) < len(names):
            raise unknown_format(f"some layers have two caches: {', '.join(names[:2])} and others")
        parts = [_parts(vllm_config, group, name, pages[name]) for name in names]
        # Where vLLM's kernels split its blocks, ours are the kernels'.
        blocks, size = parts[0][0].view.shape[0], 0 if group.is_state else parts[0][0].view.shape[1]
        kind: Any = "state" if group.is_state else "mla" if group.name.startswith("mla") else "attention"
        specs = [part.spec for part in parts[0]]
        alignment = group.block_size if group.window else 1  # vLLM caches a window's oldest block, so it must be whole
        declared.append(Group(group.name, list(numbers), specs, blocks, size, group.window, kind, alignment))
        tensors[group.name] = {same[0].spec.name: [part.view for part in same] for same in zip(*parts, strict=True)}

    if vllm_config.load_config.load_format == "dummy":
        weights = "dummy"
    checkpoint, parallel = find_checkpoint(vllm_config, weights=not weights), vllm_config.parallel_config
    settings = {**checkpoint.settings, "dtype": checkpoint.dtype, **_own_settings(vllm_config)}
    ranks = {"tensor_parallel": parallel.tensor_parallel_size, "replica": parallel.data_parallel_index}
    return Pool(Layout(weights or checkpoint.weights_digest(), declared, settings, **ranks), tensors, rank=rank)


def _parts(vllm_config: Any, group: CacheGroup, name: str, page: torch.Tensor) -> list[PageView]:
    ranks, spec = vllm_config.parallel_config.tensor_parallel_size, group.spec
    layer = vllm_config.compilation_config.static_forward_context[name]
    if group.is_state:
        return state_parts(page, spec, layer, ranks)
    backend, isa = layer.get_attn_backend().get_name(), ""
    if backend == "CPU_ATTN":
        from vllm.v1.attention.backends.cpu_attn import _get_attn_isa

        isa = _get_attn_isa(vllm_config.model_config.dtype, page.shape[2], spec.head_size)
    # Ranks repeat a head only when each has one and the model has fewer than there are ranks.
    total = vllm_config.model_config.get_total_num_kv_heads()
    heads = total if spec.num_kv_heads == 1 and total < ranks else spec.num_kv_heads * ranks
    return attention_parts(page, spec, backend, isa, heads)


def _own_settings(vllm_config: Any) -> dict[str, str]:
    """What makes vLLM's cached values differ from another engine's on the same checkpoint."""
    model, cache = vllm_config.model_config, vllm_config.cache_config
    settings = {
        "engine": model.hf_text_config.model_type not in _AS_IN_TRANSFORMERS and "vllm",
        "quantization": model.quantization,
        "hf_overrides": model.hf_overrides and json.dumps(model.hf_overrides, sort_keys=True, default=repr),
        "kv_cache_dtype": cache.cache_dtype != "auto" and cache.cache_dtype,
    }
    return {name: value for name, value in settings.items() if value}
