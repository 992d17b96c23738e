"""A worker's paged cache: the tensors, and each request's table of blocks in them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import torch
import xxhash

from disagg.cache.blocks import Blocks, Stamp
from disagg.contract.layout import Group, Layout
from disagg.contract.tokens import block_hashes

NO_BLOCK = -1
Allocate = Callable[[Sequence[int], torch.dtype], torch.Tensor]


def _empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype)


@dataclass(eq=False)
class Table:
    """One request's blocks, by group and ordinal. A state group's only entry is the slot."""

    root: bytes  # the hash that its tokens' chain starts from
    blocks: dict[str, list[int]] = field(default_factory=dict)
    computed: int = 0
    hashes: list[bytes] = field(default_factory=list)  # chained, for each block with a computed token

    def held(self, group: str) -> list[int]:
        return [block for block in self.blocks.get(group, ()) if block != NO_BLOCK]


class PagedCache:
    """Not thread-safe: one thread claims and releases, and must not release blocks that a step or a handoff is using.

    With `poison`, blocks are filled with NaN as they change hands, so that a stale read shows in the logits.
    """

    def __init__(self, layout: Layout, block_size: int, *, poison: bool = False, allocate: Allocate = _empty) -> None:
        self.layout, self.block_size, self._poison = layout, block_size, poison
        self.blocks = {group.name: Blocks(group.blocks) for group in layout.groups}
        # [layer, block, token, head, ...], or [layer, slot, head, ...]
        self.tensors = {
            group.name: {
                spec.name: allocate(
                    (
                        len(group.layers),
                        *((group.blocks,) if group.is_state else (group.blocks, group.block_size)),
                        spec.heads,
                        *spec.axes.values(),
                    ),
                    getattr(torch, spec.dtype),
                )
                for spec in group.tensors
            }
            for group in layout.groups
        }

    def claim(self, table: Table, start: int, stop: int) -> bool:
        """Give `table` what it takes to compute tokens [start, stop): all of it, or nothing."""
        lacking = {}
        for group in self.layout.groups:
            ids = table.blocks.setdefault(group.name, [])
            ordinals = range(1) if group.is_state else range(group.first_ordinal(start), group.blocks_for(stop))
            if group.window is None:  # it has no gaps
                ordinals = ordinals[len(ids) :]
            lacking[group.name] = [i for i in ordinals if i >= len(ids) or ids[i] == NO_BLOCK]
        if any(len(wanted) > self.blocks[name].available for name, wanted in lacking.items()):
            return False
        for name, wanted in lacking.items():
            ids = table.blocks[name]
            for ordinal in wanted:
                ids.extend([NO_BLOCK] * (ordinal + 1 - len(ids)))
                ids[ordinal] = self.blocks[name].take()
            self._scrub(name, [ids[ordinal] for ordinal in wanted])
        return True

    def advance(self, table: Table, tokens: Sequence[int], computed: int) -> None:
        """Record that the blocks now hold `tokens[:computed]`, and free those that have left the window."""
        size, before = self.block_size, table.computed
        first = before // size
        parent = table.hashes[first - 1] if first else table.root
        table.hashes[first:] = block_hashes(parent, tokens[first * size : computed], size)
        table.computed = computed
        for group in self.layout.groups:
            ids, stamps = table.blocks[group.name], self.blocks[group.name].stamps
            if group.is_state:
                stamps[ids[0]] = Stamp(computed, table.hashes[-1])
                continue
            kept = group.first_ordinal(computed)
            for ordinal in range(max(first, kept), len(table.hashes)):
                stamps[ids[ordinal]] = Stamp(min(computed, (ordinal + 1) * size), table.hashes[ordinal])
            behind = slice(group.first_ordinal(before), kept)
            self._give_back(group.name, ids[behind])
            ids[behind] = [NO_BLOCK] * len(ids[behind])

    def release(self, table: Table) -> None:
        """Free every block. Any pin on them is revoked, and the table can be claimed for again."""
        for name, ids in table.blocks.items():
            self._give_back(name, ids)
        table.blocks, table.computed, table.hashes = {}, 0, []

    def read(self, table: Table) -> dict[str, torch.Tensor]:
        """A copy of all that the next token will use, by "group.tensor": [layer, token (if paged), head, ...]."""
        return {
            f"{group.name}.{name}": self._gather(group, tensor, table)
            for group in self.layout.groups
            for name, tensor in self.tensors[group.name].items()
        }

    def audit(self, tables: Iterable[Table]) -> None:
        """Raise unless `tables` hold exactly the blocks that are not free."""
        tables = list(tables)
        for name, blocks in self.blocks.items():
            blocks.audit(block for table in tables for block in table.held(name))

    def _gather(self, group: Group, tensor: torch.Tensor, table: Table) -> torch.Tensor:
        ids = torch.tensor(table.blocks[group.name])
        if group.is_state:
            return tensor[:, ids[0]].clone()
        positions = torch.arange(group.window_start(table.computed), table.computed)
        return tensor[:, ids[positions // self.block_size], positions % self.block_size]

    def _give_back(self, group: str, ids: list[int]) -> None:
        held = [block for block in ids if block != NO_BLOCK]
        self.blocks[group].give_back(held)
        self._scrub(group, held)

    def _scrub(self, group: str, ids: list[int]) -> None:
        for tensor in self.tensors[group].values() if self._poison and ids else ():
            tensor[:, ids] = torch.nan


def digest(values: dict[str, torch.Tensor]) -> bytes:
    """Of the bytes that `PagedCache.read` returned."""
    hasher = xxhash.xxh3_128()
    for name in sorted(values):
        hasher.update(values[name].contiguous().view(torch.uint8).numpy().data)
    return hasher.digest()
