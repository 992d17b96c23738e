"""Whether two layouts can pair and, if so, which rank sends which layers and heads to which."""

import itertools
import math
from collections import defaultdict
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
        self.source, self.destination = source, destination

    def unit(self, group: str) -> int:
        """The most tokens that always lie within one block on both sides. 0 for state."""
        return math.gcd(self.source.group(group).block_size, self.destination.group(group).block_size)

    @cached_property
    def lanes(self) -> tuple[Lane, ...]:
        """Every head of every layer of every destination rank is in exactly one lane, and every rank has a lane."""
        source, destination = self.source, self.destination
        boxes: dict[tuple[int, int], list[Box]] = defaultdict(list)
        stages = range(0, source.ranks, source.tensor_parallel)  # the first rank of each
        for rank, group, stage in itertools.product(range(destination.ranks), destination.groups, stages):
            layers = tuple(sorted(set(destination.layers_of(group, rank)) & set(source.layers_of(group, stage))))
            for tensor in group.tensors if layers else ():
                for writer, heads in self._writers(source.group(group.name).tensor(tensor.name), tensor, rank):
                    boxes[stage + writer, rank].append(Box(group.name, tensor.name, layers, heads))
        # A rank whose heads are all replicas still has to learn that the handoff is over.
        for idle in set(range(source.ranks)) - {writer for writer, _ in boxes}:
            boxes[idle, idle % destination.ranks] = []
        for idle in set(range(destination.ranks)) - {reader for _, reader in boxes}:
            boxes[idle % source.ranks, idle] = []
        return tuple(Lane(*ranks, tuple(boxes[ranks]), self._unit_bytes(boxes[ranks])) for ranks in sorted(boxes))

    def _unit_bytes(self, boxes: list[Box]) -> tuple[int, ...]:
        return tuple(
            (self.unit(group.name) or 1)
            * sum(
                len(b.layers) * len(b.heads) * group.tensor(b.tensor).head_bytes for b in boxes if b.group == group.name
            )
            for group in self.destination.groups
        )

    def _writers(self, held: TensorSpec, wanted: TensorSpec, rank: int) -> list[tuple[int, range]]:
        """The source tensor-parallel rank that supplies each run of a destination rank's heads."""
        sources, destinations = self.source.tensor_parallel, self.destination.tensor_parallel
        first = rank % destinations * sources // destinations
        partners = range(first, first + max(1, sources // destinations))
        holdings = [self.source.heads_of(held, writer) for writer in range(sources)]

        def writer_of(head: int) -> int:
            holders = [writer for writer, heads in enumerate(holdings) if head in heads]
            candidates = [writer for writer in holders if writer in partners] or holders
            return candidates[self.destination.replica % len(candidates)]

        by_writer = itertools.groupby(self.destination.heads_of(wanted, rank), writer_of)
        return [(writer, range((heads := list(run))[0], heads[-1] + 1)) for writer, run in by_writer]


def _same(field: str, source: object, destination: object, violation: Violation = Violation.GEOMETRY_MISMATCH) -> None:
    if source != destination:
        raise ContractError(violation, field, f"{source} on the source", f"{destination} as on the destination")


def _check_pair(source: Layout, destination: Layout) -> None:
    _same("groups", sorted(g.name for g in source.groups), sorted(g.name for g in destination.groups))
    for group in destination.groups:
        _check_groups(source.group(group.name), group)
    for name in sorted({*source.settings, *destination.settings}):
        _same(name, source.settings.get(name, "unset"), destination.settings.get(name, "unset"))
    _same("weights", source.weights, destination.weights)

    fewer, more = sorted((source.tensor_parallel, destination.tensor_parallel))
    if more % fewer:
        wanted = f"a multiple or a divisor of the destination's {destination.tensor_parallel}"
        found = f"{source.tensor_parallel} on the source"
        raise ContractError(Violation.TP_NOT_DIVISIBLE, "tensor_parallel", found, wanted)
    check_shards(source)
    check_shards(destination)


def _check_groups(source: Group, destination: Group) -> None:
    name = destination.name
    _same(f"{name}.kind", source.kind, destination.kind)
    _same(f"{name}.layers", list(source.layers), list(destination.layers))
    if (source.window is None) != (destination.window is None):  # they may differ, as a drafter keeps a wider one
        _same(f"{name}.window", source.window, destination.window)
    if source.window and source.window_alignment % destination.window_alignment:  # or it may lack the oldest tokens
        field = f"{name}.window_alignment (vLLM's block size)"
        found = f"{source.window_alignment} on the source"
        expected = f"a multiple of the destination's {destination.window_alignment}"
        raise ContractError(Violation.GEOMETRY_MISMATCH, field, found, expected)
    _same(f"{name}.tensors", sorted(t.name for t in source.tensors), sorted(t.name for t in destination.tensors))
    size = Violation.STATE_SIZE_MISMATCH if source.is_state else Violation.GEOMETRY_MISMATCH
    for wanted in destination.tensors:
        held, where = source.tensor(wanted.name), f"{name}.{wanted.name}"
        _same(f"{where}.dtype", held.dtype, wanted.dtype)
        _same(f"{where}.block_format", held.block_format or "plain", wanted.block_format or "plain")
        _same(f"{where}.heads", held.heads, wanted.heads, size)
        _same(f"{where}.axes", held.axes, wanted.axes, size)
        if held.block_format:  # its bytes cannot be cut by token
            _same(f"{name}.block_size", source.block_size, destination.block_size)


def check_shards(layout: Layout) -> None:
    """Raise ContractError unless every tensor's heads divide evenly among the layout's ranks."""
    ranks = layout.tensor_parallel
    for group in layout.groups:
        for tensor in group.tensors:
            if not tensor.replicated and tensor.heads % ranks and ranks % tensor.heads:
                wanted = f"a multiple or a divisor of the {tensor.heads} heads of {group.name}.{tensor.name}"
                raise ContractError(Violation.TP_NOT_DIVISIBLE, "tensor_parallel", ranks, wanted)
