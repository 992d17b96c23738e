"""Proof, at the moment of sealing, that a source's blocks still hold what was promised."""

from collections.abc import Sequence

from disagg.contract.slices import Slice
from disagg.contract.tokens import block_hashes
from disagg.engines.reference.cache.block_pool import BlockContent
from disagg.engines.reference.cache.paged import PagedCache
from disagg.errors import ContractError, Violation


class BlockPin:
    """Notes each block's generation when it is made, and works out from the tokens alone what each must hold."""

    def __init__(self, cache: PagedCache, kv_slice: Slice, root: bytes, tokens: Sequence[int]) -> None:
        self._cache, self._cut, size = cache, kv_slice.cut, cache.block_size
        hashes = block_hashes(root, tokens[: kv_slice.cut], size)
        stamps = [
            BlockContent(min(kv_slice.cut, (ordinal + 1) * size), content) for ordinal, content in enumerate(hashes)
        ]
        self._promises = {
            group: [
                (block, cache.blocks[group].generations[block], stamp)
                for block, stamp in zip(reversed(ids.tolist()), reversed(stamps), strict=False)  # lists end at the cut
            ]
            for group, ids in kv_slice.blocks.items()
        }

    def verify(self) -> None:
        for group in self._cache.layout.groups:
            blocks = self._cache.blocks[group.name]
            for block, generation, promised in self._promises[group.name]:
                where, stamp = f"{group.name} {'slot' if group.is_state else 'block'} {block}", blocks.contents[block]
                if (now := blocks.generations[block]) != generation:
                    raise ContractError(Violation.PIN_REVOKED, f"the generation of {where}", now, generation)
                if group.is_state and stamp and stamp.position != self._cut:
                    field = f"the position of the seed in {where}"
                    raise ContractError(Violation.SEED_POSITION, field, stamp.position, f"{self._cut}, the cut")
                if stamp != promised:
                    raise ContractError(Violation.PIN_REVOKED, f"the content of {where}", _show(stamp), _show(promised))


def _show(stamp: BlockContent | None) -> str:
    return f"{stamp.hash.hex()[:16]} up to token {stamp.position}" if stamp else "unwritten"
