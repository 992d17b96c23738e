"""One vLLM rank's cache as a `Pool`."""

from collections.abc import Mapping
from typing import Any

import torch
from vllm.model_executor.models.utils import extract_layer_index

from disagg.contract.layout import Group, Layout
from disagg.engines.vllm.formats import PageView, attention_views, state_views
from disagg.engines.vllm.groups import CacheGroup, unknown_format
from disagg.engines.vllm.identity import identify_model
from disagg.transfer.pool import Pool, allocate

_LAYOUT_KINDS: dict[str, Any] = {"full": "attention", "window": "attention", "mla": "mla", "state": "state"}


def make_mappable(pages: Mapping[str, torch.Tensor]) -> None:
    """Move a host cache into memory that a destination can map. All views of its storage follow.

    vLLM has no hook for allocating a host cache, and torch has only a private way to move a storage. It saves a copy:
    on two cores, `disagg bench --shape scattered --path shm` moves 512 MiB in 47 ms, and with `--no-map` in 80.
    """
    storages = {page.untyped_storage().data_ptr(): page.untyped_storage() for page in pages.values() if page.is_cpu}
    for storage in storages.values():
        if hasattr(storage, "_swap_data_ptr_"):
            shared = allocate([storage.nbytes()], torch.uint8).untyped_storage()
            shared.copy_(storage)
            storage._swap_data_ptr_(shared)


def make_pool(
    vllm_config: Any, groups: list[CacheGroup], pages: Mapping[str, torch.Tensor], rank: int, weights: str | None
) -> Pool:
    declared = []
    tensors = {}
    for group in groups:
        layers = _layers_by_number(group)
        views = [_layer_views(vllm_config, group, name, pages[name]) for name in layers.values()]
        declared.append(_declare(group, list(layers), views[0]))
        tensors[group.name] = {
            first.spec.name: [layer[index].view for layer in views] for index, first in enumerate(views[0])
        }
    weights, settings = identify_model(vllm_config, weights)
    layout = Layout(
        weights,
        declared,
        settings,
        tensor_parallel=vllm_config.parallel_config.tensor_parallel_size,
        replica=vllm_config.parallel_config.data_parallel_index,
    )
    return Pool(layout, tensors, rank=rank)


def _layers_by_number(group: CacheGroup) -> dict[int, str]:
    """In order."""
    names = sorted(group.layers, key=extract_layer_index)
    layers = {extract_layer_index(name): name for name in names}
    if len(layers) < len(names):
        raise unknown_format(f"some layers have two caches: {', '.join(names[:2])} and others")
    return layers


def _declare(group: CacheGroup, layers: list[int], views: list[PageView]) -> Group:
    """`views` are one layer's. Where vLLM's kernels split its blocks, the group's blocks are the kernels'."""
    shape = views[0].view.shape
    return Group(
        name=group.name,
        layers=layers,
        tensors=[view.spec for view in views],
        blocks=shape[0],
        block_size=0 if group.is_state else shape[1],
        window=group.window,
        kind=_LAYOUT_KINDS[group.kind],
        window_alignment=group.block_size if group.window else 1,  # vLLM caches the oldest block, so it must be whole
    )


def _layer_views(vllm_config: Any, group: CacheGroup, name: str, page: torch.Tensor) -> list[PageView]:
    ranks = vllm_config.parallel_config.tensor_parallel_size
    spec = group.spec
    layer = vllm_config.compilation_config.static_forward_context[name]
    if group.is_state:
        return state_views(page, spec, layer, ranks)
    backend = layer.get_attn_backend().get_name()
    isa = ""
    if backend == "CPU_ATTN":
        from vllm.v1.attention.backends.cpu_attn import _get_attn_isa

        isa = _get_attn_isa(vllm_config.model_config.dtype, page.shape[2], spec.head_size)
    # Ranks repeat a head only when each has one and the model has fewer than there are ranks.
    total = vllm_config.model_config.get_total_num_kv_heads()
    heads = total if spec.num_kv_heads == 1 and total < ranks else spec.num_kv_heads * ranks
    return attention_views(page, spec, backend, isa, heads)
