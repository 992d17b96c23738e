"""Proof, at the moment of sealing, that a source's blocks still hold what was promised."""

from collections.abc import Sequence
from typing import NamedTuple

from disagg.contract.layout import Group
from disagg.contract.slices import Slice
from disagg.contract.tokens import block_hashes
from disagg.engines.reference.cache.block_pool import BlockContent
from disagg.engines.reference.cache.paged import PagedCache
from disagg.errors import ContractError, Violation


class _PinnedBlock(NamedTuple):
    block: int
    generation: int
    content: BlockContent


class BlockPin:
    """Notes each block's generation when it is made, and works out from the tokens alone what each must hold."""

    def __init__(self, cache: PagedCache, kv_slice: Slice, root: bytes, tokens: Sequence[int]) -> None:
        self._cache = cache
        self._cut = kv_slice.cut
        self._pinned: dict[str, list[_PinnedBlock]] = {}  # by group

        contents = []
        for ordinal, block_hash in enumerate(block_hashes(root, tokens[: self._cut], cache.block_size)):
            end = min(self._cut, (ordinal + 1) * cache.block_size)
            contents.append(BlockContent(end, block_hash))
        for group, block_ids in kv_slice.blocks.items():
            generations = cache.blocks[group].generations
            # Every list ends at the cut, wherever it starts, so blocks and contents are paired from the end.
            pairs = zip(reversed(block_ids.tolist()), reversed(contents), strict=False)
            self._pinned[group] = [_PinnedBlock(block, generations[block], content) for block, content in pairs]

    def verify(self) -> None:
        for group in self._cache.layout.groups:
            for pinned in self._pinned[group.name]:
                self._verify_block(group, pinned)

    def _verify_block(self, group: Group, pinned: _PinnedBlock) -> None:
        pool = self._cache.blocks[group.name]
        content = pool.contents[pinned.block]
        generation = pool.generations[pinned.block]
        unit = "slot" if group.is_state else "block"
        where = f"{group.name} {unit} {pinned.block}"
        if generation != pinned.generation:
            raise ContractError(Violation.PIN_REVOKED, f"the generation of {where}", generation, pinned.generation)
        if group.is_state and content is not None and content.position != self._cut:
            field = f"the position of the seed in {where}"
            raise ContractError(Violation.SEED_POSITION, field, content.position, f"{self._cut}, the cut")
        if content != pinned.content:
            field = f"the content of {where}"
            raise ContractError(Violation.PIN_REVOKED, field, _describe(content), _describe(pinned.content))


def _describe(content: BlockContent | None) -> str:
    if content is None:
        return "unwritten"
    return f"{content.hash.hex()[:16]} up to token {content.position}"
