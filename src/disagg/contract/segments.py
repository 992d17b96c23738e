"""The parts in which a handoff travels while prefill goes on: what is ready, and what has been announced."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

from disagg.errors import ContractError, Violation

_EVERY_LAYER = 2**31


class Segment(NamedTuple):
    """Some layers, in the whole model's numbering, by some tokens."""

    layers: range
    tokens: range


@dataclass(frozen=True)
class Frontier:
    """A source rank has `computed` tokens in the first `ready` of its `layers`, and `earlier` in the rest."""

    layers: range
    cut: int
    earlier: int = 0
    computed: int = 0
    ready: int = _EVERY_LAYER

    @property
    def is_complete(self) -> bool:
        return self.computed == self.cut and self.ready >= len(self.layers)

    def advanced(self, computed: int, layers: int | None = None, *, last: bool = False) -> "Frontier":
        """Chunk ends must rise, and finish exactly at the cut. Within a chunk, `layers` must rise."""
        ready = _EVERY_LAYER if layers is None else layers
        is_same_chunk = computed == self.computed and self.ready < _EVERY_LAYER
        if not (is_same_chunk or self.computed < computed <= self.cut):
            wanted = f"above the previous end, {self.computed}, and at most the cut, {self.cut}"
            raise ContractError(Violation.CHUNK_ORDER, "the chunk's end", computed, wanted)
        fewest = self.ready + 1 if is_same_chunk else 0
        if ready < fewest:
            raise ContractError(Violation.CHUNK_ORDER, "the number of layers", ready, f"at least {fewest}")
        if last and computed != self.cut:
            raise ContractError(Violation.CHUNK_ORDER, "the last chunk's end", computed, f"the cut, {self.cut}")
        earlier = self.earlier if is_same_chunk else self.computed
        return Frontier(self.layers, self.cut, earlier, computed, ready)

    def segments_since(self, before: "Frontier") -> list[Segment]:
        """There are at most three."""
        count = len(self.layers)
        edges = sorted({0, min(before.ready, count), min(self.ready, count), count})
        segments = []
        for first, end in itertools.pairwise(edges):
            tokens = range(before._tokens_in(first), self._tokens_in(first))
            if tokens:
                segments.append(Segment(self.layers[first:end], tokens))
        return segments

    def _tokens_in(self, index: int) -> int:
        return self.computed if index < self.ready else self.earlier


class Tiling:
    """The destination's check that one source rank's segments cover its `layers` up to the cut, with no overlap."""

    def __init__(self, layers: range, cut: int) -> None:
        self._cut = cut
        self._ends = dict.fromkeys(layers, 0)  # how far each layer's tokens have been announced

    def add(self, segment: Segment) -> None:
        tokens = segment.tokens
        if not segment.layers or not tokens or tokens.stop > self._cut:
            wanted = f"some layers by some of tokens [0, {self._cut})"
            raise ContractError(Violation.BAD_RANGE, "a segment", _describe(segment), wanted)
        for layer in segment.layers:
            if layer not in self._ends:
                raise ContractError(Violation.BAD_RANGE, "a segment", _describe(segment), "of its source's own layers")
            if tokens.start != self._ends[layer]:
                field = f"the first token of a segment of layer {layer}"
                raise ContractError(Violation.CHUNK_ORDER, field, tokens.start, self._ends[layer])
            self._ends[layer] = tokens.stop

    def check_complete(self) -> None:
        for layer, end in self._ends.items():
            if end != self._cut:
                field = f"the end of the segments of layer {layer}"
                raise ContractError(Violation.COVERAGE_GAP, field, end, f"{self._cut}, the cut")


def _describe(segment: Segment) -> str:
    layers, tokens = segment
    return f"layers [{layers.start}, {layers.stop}) by tokens [{tokens.start}, {tokens.stop})"
