"""The exact bytes of a handoff, and their order on the wire.

Theory of operation. Tokens are cut into *units*, the largest pieces that lie within one block on both sides. A lane
carries its boxes once for each unit, so unequal block sizes, tensor parallelism and pipelines are all handled by
intersecting intervals. Units go in the order in which prefill finishes them, with recurrent state last. How much may
be sent is then a single number, and the receiver need not know how the sender chunks its work.

The manifest follows from the two layouts and the destination's slice alone. Each side derives it for itself, and
they compare digests before anything moves.
"""

from dataclasses import dataclass

import numpy as np
import xxhash

from disagg.contract.layout import Group
from disagg.contract.route import Lane, Route
from disagg.contract.slices import Ints, Slice
from disagg.errors import ContractError, Violation


def needed_tokens(route: Route, group: Group, destination: Slice) -> range:
    """The first token of each unit that the destination lacks in one of its paged groups."""
    unit, cut = route.unit(group.name), destination.cut
    in_window = max(group.window_start(cut), route.source.group(group.name).window_start(cut))
    return range(max(destination.span(group).start, destination.write_from, in_window // unit * unit), cut, unit)


class Manifest:
    """The arrays have an entry for each unit, in wire order."""

    def __init__(self, route: Route, destination: Slice) -> None:
        self.route, self.cut = route, destination.cut
        groups = route.destination.groups
        self._needed = [range(1) if g.is_state else needed_tokens(route, g, destination) for g in groups]
        group = np.repeat(np.arange(len(groups)), [len(tokens) for tokens in self._needed])
        token = np.concatenate([np.arange(tokens.start, tokens.stop, tokens.step) for tokens in self._needed])
        end = token + np.array([route.unit(g.name) or np.iinfo(np.int32).max for g in groups])[group]
        order = np.argsort(end, kind="stable")

        self.group: Ints = group[order]  # an index into the destination layout's groups
        self.token: Ints = token[order]
        self.ready_at: Ints = np.minimum(end[order], self.cut)  # tokens that must be computed before it is read

    def ready_units(self, computed: int) -> int:
        """How many units are final once `computed` tokens are. A half-computed unit waits, so none is sent twice."""
        return int(np.searchsorted(self.ready_at, computed, side="right"))

    def group_bytes(self, lane: Lane, computed: int | None = None) -> Ints:
        """The bytes of each group that a lane carries: in all, or ready once `computed` tokens are."""
        groups = self.route.destination.groups
        units = self.group if computed is None else self.group[: self.ready_units(computed)]
        sizes = np.array([self.route.unit_bytes(lane, group.name) for group in groups], np.int64)
        return np.bincount(units, minlength=len(groups)) * sizes

    def digest(self, lane: Lane) -> bytes:
        needed = [(tokens.start, tokens.stop, tokens.step) for tokens in self._needed]
        boxes = [(box.group, box.tensor, box.layers, box.heads.start, box.heads.stop) for box in lane.boxes]
        return xxhash.xxh3_128_digest(repr((lane.source_rank, lane.destination_rank, needed, boxes)).encode())

    def locate(self, groups: list[Group], piece: Slice) -> tuple[Ints, Ints]:
        """Each unit's block on one side, and its first token's place there. `groups` are in the destination's order."""
        block, offset = np.zeros((2, len(self.token)), np.int64)
        for index, group in enumerate(groups):
            mine = self.group == index
            if group.is_state:
                block[mine] = piece.blocks[group.name]
            else:
                block[mine], offset[mine] = piece.span(group).locate(self.token[mine])
        return block, offset


@dataclass
class Watermark:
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
