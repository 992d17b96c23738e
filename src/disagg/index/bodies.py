"""The JSON bodies that the standalone indexer takes."""

from typing import Annotated

import msgspec

from disagg.index.registry import ModelKey
from disagg.index.tokens import UINT64_MASK


class _ModelBody(msgspec.Struct, kw_only=True):
    model_name: str
    routing_group: str | None = None
    tenant_id: str | None = None  # the older name of `routing_group`

    @property
    def named_group(self) -> str | None:
        return self.routing_group or self.tenant_id

    @property
    def key(self) -> ModelKey:
        return ModelKey(self.model_name, self.named_group or "default")


class UnregisterBody(_ModelBody, kw_only=True):
    instance_id: Annotated[int, msgspec.Meta(ge=0)]
    dp_rank: Annotated[int, msgspec.Meta(ge=0, lt=2**32)] | None = None


class RegisterBody(UnregisterBody, kw_only=True):
    endpoint: str
    block_size: Annotated[int, msgspec.Meta(ge=1, le=2**20)] | None = None
    replay_endpoint: str | None = None
    recover_endpoint: str | None = None
    guarded: bool = False


class _MediaItem(msgspec.Struct):
    mm_hash: int


class _BlockMedia(msgspec.Struct):
    mm_objects: list[_MediaItem]


class QueryBody(_ModelBody, kw_only=True):
    token_ids: msgspec.Raw  # for `tokens.from_json`
    block_mm_infos: list[_BlockMedia | None] | None = None
    lora_name: str | None = None
    cache_salt: str | None = None
    cache_namespace: str | None = None  # Dynamo's name for the salt

    @property
    def salt(self) -> str | None:
        return self.cache_salt or self.cache_namespace

    @property
    def media(self) -> list[list[int]]:
        """Each block's media hashes."""
        media = []
        for block in self.block_mm_infos or ():
            items = block.mm_objects if block else []
            media.append([item.mm_hash & UINT64_MASK for item in items])
        return media


class HashQueryBody(_ModelBody, kw_only=True):
    block_hashes: list[Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]]
