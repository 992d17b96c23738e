"""The exact bytes of a handoff, and their order on the wire.

Theory of operation. Tokens are cut into *units*, the longest runs that lie within one block on both sides. A lane
carries its boxes once for each unit, so unequal block sizes, tensor parallelism and pipelines are all handled by
intersecting intervals. Units go in the order in which prefill finishes them, with recurrent state last. How much may
be sent is then a single number, and the receiver need not know how the sender chunks its work.

The manifest follows from the two layouts and the destination's slice alone. Each side derives it for itself, and
they compare digests before anything moves.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import xxhash

from disagg.contract.layout import Group
from disagg.contract.route import Lane, Route
from disagg.contract.slices import Ints, Slice
from disagg.errors import ContractError, Violation

_STATE_UNITS = range(1)  # recurrent state is one unit
_AFTER_EVERY_TOKEN = 2**62  # and is finished last


def needed_tokens(route: Route, group: Group, destination: Slice) -> range:
    """The first token of each unit that the destination lacks in one of its paged groups."""
    unit = route.unit(group.name)
    cut = destination.cut
    in_window = max(group.first_token(cut), route.source.group(group.name).first_token(cut))
    start = max(destination.span(group).start, destination.write_from, in_window // unit * unit)
    return range(start, cut, unit)


class Manifest:
    """Sizes come from arithmetic on ranges. Only `locate` makes an entry for each unit."""

    def __init__(self, route: Route, destination: Slice) -> None:
        self.route = route
        self.cut = destination.cut
        self._groups = route.destination.groups
        self._needed = [
            _STATE_UNITS if group.is_state else needed_tokens(route, group, destination) for group in self._groups
        ]

    def group_bytes(self, lane: Lane, computed: int | None = None) -> list[int]:
        """The bytes of each group that a lane carries: in all, or that are final once `computed` tokens are.

        A half-computed unit waits, so none is sent twice.
        """
        if not lane.unit_bytes:
            return [0] * len(self._groups)
        if computed is None or computed >= self.cut:
            counts = [len(tokens) for tokens in self._needed]
        else:
            counts = [
                0 if group.is_state else max(0, (computed - tokens.start) // tokens.step)
                for group, tokens in zip(self._groups, self._needed, strict=True)
            ]
        return [count * size for count, size in zip(counts, lane.unit_bytes, strict=True)]

    def digest(self, lane: Lane) -> bytes:
        needed = [(tokens.start, tokens.stop, tokens.step) for tokens in self._needed]
        return xxhash.xxh3_128_digest(lane.digest + repr(needed).encode())

    def locate(self, groups: Sequence[Group], kv_slice: Slice) -> Ints:
        """A row for each unit, in wire order: its group's index, its block on one side, and its place in that.

        `groups` are that side's, in the destination's order.
        """
        rows = np.empty((sum(map(len, self._needed)), 3), np.int64)
        start = 0
        for index, (group, tokens) in enumerate(zip(groups, self._needed, strict=True)):
            group_rows = rows[start : start + len(tokens)]
            start += len(tokens)
            group_rows[:, 0] = index
            if group.is_state:
                group_rows[:, 1] = kv_slice.blocks[group.name]
                group_rows[:, 2] = 0
            else:
                blocks, offsets = kv_slice.span(group).locate(tokens)
                group_rows[:, 1] = blocks
                group_rows[:, 2] = offsets
        if all(group.is_state for group in groups[1:]):  # they are in order already
            return rows
        return rows[np.argsort(self._unit_ends(), kind="stable")]

    def _unit_ends(self) -> Ints:
        """For each unit, group by group, how many tokens must be computed before it is finished."""
        ends = []
        for group, tokens in zip(self._groups, self._needed, strict=True):
            if group.is_state:
                ends.append(np.array([_AFTER_EVERY_TOKEN]))
            else:
                ends.append(np.arange(tokens.start, tokens.stop, tokens.step) + tokens.step)
        return np.concatenate(ends)


@dataclass
class ChunkProgress:
    """How many tokens the sender has computed. Chunk ends must rise, and finish exactly at the cut."""

    cut: int
    computed: int = 0

    @property
    def complete(self) -> bool:
        return self.computed == self.cut

    def advance(self, computed: int, *, last: bool = False) -> None:
        if not self.computed < computed <= self.cut:
            wanted = f"above the previous end, {self.computed}, and at most the cut, {self.cut}"
            raise ContractError(Violation.CHUNK_ORDER, "the chunk's end", computed, wanted)
        if last and computed != self.cut:
            raise ContractError(Violation.CHUNK_ORDER, "the last chunk's end", computed, f"the cut, {self.cut}")
        self.computed = computed
