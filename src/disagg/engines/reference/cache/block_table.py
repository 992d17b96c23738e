"""One request's place in a paged cache."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from disagg.contract.tokens import block_hashes, chain_hash, root_hash
from disagg.engines.reference.cache.block_pool import BlockContent

NO_BLOCK = -1


@dataclass(eq=False)
class BlockTable:
    """A request's blocks, by group and ordinal. A state group's only entry is the slot."""

    salt: str = ""
    blocks: dict[str, list[int]] = field(default_factory=dict)
    computed: int = 0  # tokens that the blocks hold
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

    def slot(self, state_group: str) -> int:
        return self.blocks[state_group][0]

    def hash_up_to(self, tokens: Sequence[int], end: int, block_size: int) -> None:
        """Extend `hashes`. A request's tokens only ever grow, so each block is hashed once."""
        parent = self.hashes[-1] if self.hashes else self.root
        start = len(self.hashes) * block_size
        stop = end // block_size * block_size
        self.hashes += block_hashes(parent, tokens[start:stop], block_size)

    def content_at(self, tokens: Sequence[int], position: int, block_size: int) -> BlockContent:
        """The content of a block that ends with `tokens[:position]`. `hashes` must reach that far."""
        whole_blocks, rest = divmod(position, block_size)
        parent = self.hashes[whole_blocks - 1] if whole_blocks else self.root
        if not rest:
            return BlockContent(position, parent)
        return BlockContent(position, chain_hash(parent, tokens[position - rest : position]))
