"""A source's slice whose blocks are named chunk by chunk, as its engine allocates them."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from disagg.contract.layout import Group, Layout
from disagg.contract.slices import Slice, check_cut
from disagg.contract.tokens import chain_hash, root_hash
from disagg.errors import ContractError, Violation

Tables = Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class LateSlice:
    """Give it to `Agent.send` in place of a `Slice`, and then give `Send.advance` each chunk's `tables`."""

    cut: int
    skip: int
    content: bytes

    @classmethod
    def of(cls, tokens: Sequence[int], *, cut: int, skip: int = 0, salt: str = "", lora: str = "") -> Self:
        """The arguments are those of `Slice.of`."""
        check_cut(tokens, cut, skip)
        return cls(cut, skip, chain_hash(root_hash(salt, lora), tokens[:cut]))


class NamedBlocks:
    """Fills a late slice's lists. Each id is checked as it is named, since it is read before the whole is validated."""

    def __init__(self, layout: Layout, late: LateSlice) -> None:
        self._groups = layout.groups
        self._late = late
        self._named: dict[str, dict[int, None]] = {group.name: {} for group in layout.groups}  # ordered sets of ids
        lengths = {group.name: len(self._ordinals(group, late.cut)) for group in layout.groups}
        self.kv_slice = self._slice({name: np.zeros(length, np.int64) for name, length in lengths.items()})
        # With these stand-ins for its ids, all else about it can be validated before any block has been named.
        self.outline = self._slice({name: np.arange(length) for name, length in lengths.items()})

    def name(self, computed: int, tables: Tables | None) -> None:
        """Afterwards `kv_slice` has every block that holds any of the first `computed` tokens."""
        for group in self._groups:
            ordinals = self._ordinals(group, computed)
            if tables is not None:
                self._take(group, tables.get(group.name, ())[ordinals.start : ordinals.stop])
            count = len(self._named[group.name])
            if count < len(ordinals):
                wanted = f"{len(ordinals)}, to reach token {computed}"
                raise ContractError(Violation.COVERAGE_GAP, f"the number of {group.name} blocks named", count, wanted)

    def _take(self, group: Group, listed: Sequence[int]) -> None:
        named = self._named[group.name]
        for earlier, block in zip(named, listed, strict=False):
            if block != earlier:
                field = f"an id in the source's {group.name} list"
                raise ContractError(Violation.PIN_REVOKED, field, block, f"{earlier}, as it was named before")
        for block in map(operator.index, listed[len(named) :]):
            check_named(group, block, named)
            self.kv_slice.blocks[group.name][len(named)] = block
            named[block] = None

    def _ordinals(self, group: Group, computed: int) -> range:
        """The part of a table that is listed. State is in its slot only at the cut."""
        if group.is_state:
            return range(1 if computed == self._late.cut else 0)
        return range(group.first_ordinal(self._late.cut, self._late.skip), group.blocks_for(computed))

    def _slice(self, blocks: dict[str, np.ndarray]) -> Slice:
        late = self._late
        return Slice(late.cut, late.skip, late.content, blocks, seed_position=late.cut)


def check_named(group: Group, block: int, named: Mapping[int, None]) -> None:
    if not 0 <= block < group.blocks:
        field = f"an id in the source's {group.name} list"
        raise ContractError(Violation.BAD_BLOCK_ID, field, block, f"from 0 to {group.blocks - 1}")
    if block in named:
        field = f"the count of block {block} in the source's {group.name} list"
        raise ContractError(Violation.DUPLICATE_BLOCK, field, 2, 1)
