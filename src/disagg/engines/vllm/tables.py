"""vLLM's block tables as slices. Where its kernels split a block, the slice's blocks are the kernels'."""

import dataclasses
import hashlib
import json
from collections.abc import Collection, Sequence
from typing import Any

from disagg.contract.layout import Layout
from disagg.contract.slices import Slice
from disagg.engines.vllm.groups import CacheGroup
from disagg.errors import ContractError, Violation

Tables = Sequence[Sequence[int]]  # for each cache group, the ids of vLLM's blocks
_NULL_BLOCK = 0


class TableReader:
    def __init__(self, layout: Layout, groups: list[CacheGroup], pool_blocks: int) -> None:
        self._layout = layout
        self._groups = groups
        self._splits = {group.name: layout.group(group.name).blocks // pool_blocks for group in groups}

    def slice_of(self, request: Any, tables: Tables, cut: int, skip: int = 0) -> Slice:
        kernel_tables = {}
        for group, table in zip(self._groups, tables, strict=True):
            if group.is_state:
                table = table[: max(1, len(table) - group.scratch_slots)][-1:]
            split = self._splits[group.name]
            kernel_tables[group.name] = [block * split + part for block in table for part in range(split)]
        kv_slice = Slice.of(
            self._layout,
            request.prompt_token_ids,
            kernel_tables,
            cut=cut,
            skip=skip,
            salt=request.cache_salt or "",
            lora=request.lora_request.lora_name if request.lora_request else "",
        )
        self.refuse(kv_slice, {_NULL_BLOCK}, "null")
        if request.mm_features:
            return qualified(kv_slice, "media", [_describe_media(item) for item in request.mm_features])
        return kv_slice

    def refuse(self, kv_slice: Slice, blocks: Collection[int], kind: str) -> None:
        """Raise ContractError if the slice has one of vLLM's `blocks`, which are `kind` and not the request's own."""
        for name, split in self._splits.items():
            for block in set(blocks).intersection((kv_slice.blocks[name] // split).tolist()):
                field = f"an id in vLLM's {name} table"
                raise ContractError(Violation.BAD_BLOCK_ID, field, f"{block}, which is {kind}", "the request's own")

    def newest_blocks(self, kv_slice: Slice) -> dict[str, slice]:
        """For each paged group, the kernel blocks from the one that holds the cut to the end of vLLM's block."""
        newest = {}
        for group in self._groups:
            if not group.is_state:
                first = int(kv_slice.blocks[group.name][-1])
                split = self._splits[group.name]
                newest[group.name] = slice(first, (first // split + 1) * split)
        return newest


def qualified(kv_slice: Slice, kind: str, facts: object) -> Slice:
    """The slice, with a content hash that also covers `facts` on which its values depend."""
    content = hashlib.sha256(json.dumps([kind, facts]).encode() + kv_slice.content).digest()
    return dataclasses.replace(kv_slice, content=content)


def _describe_media(item: Any) -> list[object]:
    """vLLM's hash covers the item and the request's options for processing it. `identifier` adds an adapter's path."""
    return [item.modality, item.mm_hash or item.identifier, int(item.mm_position.offset), int(item.mm_position.length)]


def cut_of(request: Any) -> int:
    """One token short of the prompt's end, or 0 if the request gains nothing from a handoff."""
    return 0 if why_no_cut(request) else len(request.prompt_token_ids) - 1


def why_no_cut(request: Any) -> str:
    """Empty if the request can gain from a handoff."""
    if request.prompt_embeds is not None:
        return "The prompt has embeddings, which a handoff cannot check."
    for flag in ("skip_reading_external_kv", "skip_reading_prefix_cache"):
        if getattr(request, flag, False):
            return "Decode must run the whole prompt, as for its log-probabilities."
    if len(request.prompt_token_ids or ()) < 2:
        return "The prompt has one token, which decode runs in any case."
    return ""


def blocks_of(tables: Tables) -> frozenset[int]:
    return frozenset().union(*tables) - {_NULL_BLOCK}
