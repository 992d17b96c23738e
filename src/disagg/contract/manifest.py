"""The exact bytes of a handoff, and their order on the wire.

Theory of operation. Tokens are cut into *units*, the longest runs that lie within one block on both sides. A lane
carries its boxes once for each unit, so unequal block sizes, tensor parallelism and pipelines are all handled by
intersecting intervals. A unit belongs to the segment that finishes it, so none is sent twice, and recurrent state to
the one that reaches the cut. On the wire, a segment goes group by group, unit by unit, and then layer by layer.

The manifest follows from the two layouts and the destination's slice alone. Each side derives it for itself, and
they compare digests before anything moves.
"""

import xxhash

from disagg.contract.layout import Group
from disagg.contract.route import Lane, Route
from disagg.contract.slices import Ints, Slice

_STATE_UNITS = range(1)  # recurrent state is one unit


def needed_tokens(route: Route, group: Group, destination: Slice) -> range:
    """The first token of each unit that the destination lacks in one of its paged groups."""
    unit = route.unit(group.name)
    cut = destination.cut
    in_window = max(group.first_token(cut), route.source.group(group.name).first_token(cut))
    start = max(destination.span(group).start, destination.write_from, in_window // unit * unit)
    return range(start, cut, unit)


class Manifest:
    """Sizes come from arithmetic on ranges."""

    def __init__(self, route: Route, destination: Slice) -> None:
        self.route = route
        self.cut = destination.cut
        self._groups = route.destination.groups
        self._needed = [
            _STATE_UNITS if group.is_state else needed_tokens(route, group, destination) for group in self._groups
        ]

    def group_bytes(self, lane: Lane) -> list[int]:
        """The bytes of each group that a lane carries."""
        if not lane.unit_bytes:
            return [0] * len(self._groups)
        return [len(tokens) * size for tokens, size in zip(self._needed, lane.unit_bytes, strict=True)]

    def digest(self, lane: Lane) -> bytes:
        needed = [(tokens.start, tokens.stop, tokens.step) for tokens in self._needed]
        return xxhash.xxh3_128_digest(lane.digest + repr(needed).encode())

    def units_in(self, tokens: range) -> list[range]:
        """For each of the destination's groups, the first token of each unit that is finished within `tokens`."""
        units = []
        for group, needed in zip(self._groups, self._needed, strict=True):
            first = self._count_finished(group, needed, tokens.start)
            end = self._count_finished(group, needed, tokens.stop)
            units.append(needed[first:end])
        return units

    def _count_finished(self, group: Group, needed: range, computed: int) -> int:
        if computed >= self.cut:
            return len(needed)
        if group.is_state:
            return 0
        return max(0, (computed - needed.start) // needed.step)


def locate(group: Group, kv_slice: Slice, units: range) -> tuple[Ints, Ints | int]:
    """Each unit's block in one side's `group`, and its place in that."""
    if group.is_state:
        return kv_slice.blocks[group.name], 0
    return kv_slice.span(group).locate(units)
