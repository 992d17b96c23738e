"""One request's place in a paged cache."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from disagg.contract.tokens import block_hashes, chain_hash, root_hash
from disagg.engines.reference.cache.block_pool import BlockContent

NO_BLOCK = -1


@dataclass(eq=False)
class BlockTable:
    """Its blocks, by group and ordinal. A state group's only entry is the slot."""

    salt: str = ""
    blocks: dict[str, list[int]] = field(default_factory=dict)
    computed: int = 0
    reused: int = 0  # tokens found in the prefix cache
    received: int = 0  # the cut of the handoff that filled it
    checkpoint_positions: tuple[int, ...] = (0,)  # where its prompt's state is worth a checkpoint
    hashes: list[bytes] = field(default_factory=list)  # chained, for whole blocks; they outlast the blocks

    @property
    def root(self) -> bytes:
        """The hash that its tokens' chain starts from."""
        return root_hash(self.salt)

    def held(self, group: str) -> list[int]:
        return [block for block in self.blocks.get(group, ()) if block != NO_BLOCK]

    def hash_up_to(self, tokens: Sequence[int], end: int, size: int) -> None:
        """Extend `hashes`. A request's tokens only ever grow, so each block is hashed once."""
        parent = self.hashes[-1] if self.hashes else self.root
        self.hashes += block_hashes(parent, tokens[len(self.hashes) * size : end // size * size], size)

    def content_at(self, tokens: Sequence[int], position: int, size: int) -> BlockContent:
        whole, rest = divmod(position, size)
        parent = self.hashes[whole - 1] if whole else self.root
        return BlockContent(position, chain_hash(parent, tokens[position - rest : position]) if rest else parent)
