"""Whether two layouts can pair and, if so, which rank sends which layers and heads to which."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import xxhash

from disagg.contract.layout import Group, Layout, TensorSpec
from disagg.errors import ContractError, Violation


@dataclass(frozen=True)
class Box:
    """Some layers and heads of one tensor, in the whole model's numbering."""

    group: str
    tensor: str
    layers: tuple[int, ...]
    heads: range


@dataclass(frozen=True)
class Lane:
    """All that one source rank sends to one destination rank. It may be nothing but the rank's seal."""

    source_rank: int
    destination_rank: int
    boxes: tuple[Box, ...]
    unit_bytes: tuple[int, ...] = ()  # of each of the destination's groups: for one unit of tokens, or for the slot

    @cached_property
    def digest(self) -> bytes:
        boxes = [(box.group, box.tensor, box.layers, box.heads.start, box.heads.stop) for box in self.boxes]
        return xxhash.xxh3_128_digest(repr((self.source_rank, self.destination_rank, boxes)).encode())


class Route:
    """The part of a plan that depends on the layouts alone. Raises ContractError if they cannot pair."""

    def __init__(self, source: Layout, destination: Layout) -> None:
        _check_pair(source, destination)
        self.source = source
        self.destination = destination

    def unit(self, group: str) -> int:
        """The most tokens that always lie within one block on both sides. 0 for state."""
        return math.gcd(self.source.group(group).block_size, self.destination.group(group).block_size)

    @cached_property
    def lanes(self) -> tuple[Lane, ...]:
        """Every head of every layer of every destination rank is in exactly one lane, and every rank has a lane."""
        sources = self.source.ranks
        destinations = self.destination.ranks
        boxes: dict[tuple[int, int], list[Box]] = defaultdict(list)  # by source rank and destination rank
        for rank in range(destinations):
            for group in self.destination.groups:
                for writer, box in self._boxes(group, rank):
                    boxes[writer, rank].append(box)
        # A rank whose heads are all replicas still has to learn that the handoff is over.
        for idle in set(range(sources)) - {writer for writer, _ in boxes}:
            boxes[idle, idle % destinations] = []
        for idle in set(range(destinations)) - {reader for _, reader in boxes}:
            boxes[idle % sources, idle] = []
        return tuple(
            Lane(writer, reader, tuple(carried), self._unit_bytes(carried))
            for (writer, reader), carried in sorted(boxes.items())
        )

    def lane(self, source_rank: int, destination_rank: int) -> Lane:
        """It has no boxes if the two ranks share nothing."""
        for lane in self.lanes:
            if lane.source_rank == source_rank and lane.destination_rank == destination_rank:
                return lane
        return Lane(source_rank, destination_rank, ())

    def _boxes(self, group: Group, rank: int) -> Iterator[tuple[int, Box]]:
        """All that a destination rank needs of one group, each box with the source rank that sends it."""
        source = self.source
        wanted_layers = set(self.destination.layers_of(group, rank))
        for first_rank in range(0, source.ranks, source.tensor_parallel):  # of each pipeline stage
            layers = tuple(layer for layer in source.layers_of(group, first_rank) if layer in wanted_layers)
            if not layers:
                continue
            for tensor in group.tensors:
                held = source.group(group.name).tensor(tensor.name)
                for writer, heads in self._writers(held, tensor, rank):
                    yield first_rank + writer, Box(group.name, tensor.name, layers, heads)

    def _unit_bytes(self, boxes: list[Box]) -> tuple[int, ...]:
        sizes = {group.name: 0 for group in self.destination.groups}
        for box in boxes:
            tokens = self.unit(box.group) or 1  # state has no token axis
            head_bytes = self.destination.group(box.group).tensor(box.tensor).head_bytes
            sizes[box.group] += tokens * len(box.layers) * len(box.heads) * head_bytes
        return tuple(sizes.values())

    def _writers(self, held: TensorSpec, wanted: TensorSpec, rank: int) -> list[tuple[int, range]]:
        """The source tensor-parallel rank that supplies each run of a destination rank's heads."""
        sources = self.source.tensor_parallel
        destinations = self.destination.tensor_parallel
        first = rank % destinations * sources // destinations
        partners = range(first, first + max(1, sources // destinations))
        holdings = [self.source.heads_of(held, writer) for writer in range(sources)]

        def writer_of(head: int) -> int:
            holders = [writer for writer, heads in enumerate(holdings) if head in heads]
            candidates = [writer for writer in holders if writer in partners] or holders
            return candidates[self.destination.replica % len(candidates)]

        runs = []
        for writer, run in itertools.groupby(self.destination.heads_of(wanted, rank), writer_of):
            heads = list(run)
            runs.append((writer, range(heads[0], heads[-1] + 1)))
        return runs


def _check_same(
    field: str, source: object, destination: object, violation: Violation = Violation.GEOMETRY_MISMATCH
) -> None:
    if source != destination:
        raise ContractError(violation, field, f"{source} on the source", f"{destination} as on the destination")


def _check_pair(source: Layout, destination: Layout) -> None:
    _check_same("groups", sorted(g.name for g in source.groups), sorted(g.name for g in destination.groups))
    for group in destination.groups:
        _check_groups(source.group(group.name), group)
    for name in sorted({*source.settings, *destination.settings}):
        _check_same(name, source.settings.get(name, "unset"), destination.settings.get(name, "unset"))
    _check_same("weights", source.weights, destination.weights)

    fewer, more = sorted((source.tensor_parallel, destination.tensor_parallel))
    if more % fewer:
        wanted = f"a multiple or a divisor of the destination's {destination.tensor_parallel}"
        found = f"{source.tensor_parallel} on the source"
        raise ContractError(Violation.TP_NOT_DIVISIBLE, "tensor_parallel", found, wanted)
    check_shards(source)
    check_shards(destination)


def _check_groups(source: Group, destination: Group) -> None:
    name = destination.name
    _check_same(f"{name}.kind", source.kind, destination.kind)
    _check_same(f"{name}.layers", list(source.layers), list(destination.layers))
    # Two windows may differ in size, as an engine with a drafter keeps a wider one.
    if (source.window is None) != (destination.window is None):
        _check_same(f"{name}.window", source.window, destination.window)
    # Unless the alignments fit, the source may lack the oldest tokens that the destination needs.
    if source.window and source.window_alignment % destination.window_alignment:
        field = f"{name}.window_alignment (vLLM's block size)"
        found = f"{source.window_alignment} on the source"
        expected = f"a multiple of the destination's {destination.window_alignment}"
        raise ContractError(Violation.GEOMETRY_MISMATCH, field, found, expected)
    _check_same(f"{name}.tensors", sorted(t.name for t in source.tensors), sorted(t.name for t in destination.tensors))
    violation = Violation.STATE_SIZE_MISMATCH if source.is_state else Violation.GEOMETRY_MISMATCH
    for wanted in destination.tensors:
        held = source.tensor(wanted.name)
        where = f"{name}.{wanted.name}"
        _check_same(f"{where}.dtype", held.dtype, wanted.dtype)
        _check_same(f"{where}.block_format", held.block_format or "plain", wanted.block_format or "plain")
        _check_same(f"{where}.heads", held.heads, wanted.heads, violation)
        _check_same(f"{where}.axes", held.axes, wanted.axes, violation)
        if held.block_format:  # its bytes cannot be cut by token
            _check_same(f"{name}.block_size", source.block_size, destination.block_size)


def check_shards(layout: Layout) -> None:
    """Raise ContractError unless every tensor's heads divide evenly among the layout's ranks."""
    ranks = layout.tensor_parallel
    for group in layout.groups:
        for tensor in group.tensors:
            if not tensor.replicated and tensor.heads % ranks and ranks % tensor.heads:
                wanted = f"a multiple or a divisor of the {tensor.heads} heads of {group.name}.{tensor.name}"
                raise ContractError(Violation.TP_NOT_DIVISIBLE, "tensor_parallel", ranks, wanted)
