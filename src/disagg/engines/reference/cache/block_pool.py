"""Who holds each block of one group, what it holds, and which blocks are kept for their content."""

import bisect
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np


class BlockContent(NamedTuple):
    """What a block holds: the tokens up to `position`, whose chained hash is `hash`."""

    position: int
    hash: bytes


class BlockPool:
    """A block is free, held or cached.

    A published block is in the prefix cache: it is never written again, and many requests may hold it. When the last
    lets go, it stays cached until its room is needed. `on_evict` is then called with its hash.
    """

    def __init__(self, count: int, on_evict: Callable[[bytes], None] = lambda _: None) -> None:
        self.count = count
        self.generations = [0] * count  # rises each time a block loses its last holder
        self.contents: list[BlockContent | None] = [None] * count
        self.published: dict[bytes, int] = {}  # by hash
        self._on_evict = on_evict
        self._holders = [0] * count
        self._is_free = np.ones(count, bool)
        self._free_count = count
        self._cached: OrderedDict[int, bytes] = OrderedDict()  # the next to be evicted comes first

    @property
    def available(self) -> int:
        return self._free_count + len(self._cached)

    @property
    def in_use(self) -> int:
        return self.count - self.available

    @property
    def cached(self) -> int:
        return len(self._cached)

    def cost_of_sharing(self, blocks: Iterable[int]) -> int:
        """How many fewer blocks are available once these published ones are held."""
        return sum(1 for block in blocks if block in self._cached)

    def take(self, count: int) -> list[int]:
        """Hold `count` blocks that nobody else does, evicting cached ones if too few are free."""
        if not count:
            return []
        while self._free_count < count:
            oldest = next(iter(self._cached.values()))
            self.evict(oldest)
        taken = self._choose_free(count)
        self._is_free[taken] = False
        self._free_count -= count
        for block in taken:
            self._holders[block] = 1
        return taken

    def share(self, block: int) -> None:
        """Hold a published block."""
        self._cached.pop(block, None)
        self._holders[block] += 1

    def set_content(self, block: int, content: BlockContent, *, final: bool = False) -> bool:
        """A `final` block is published, unless another with the same content is. Returns whether it was."""
        self.contents[block] = content
        if not final or content.hash in self.published:
            return False
        self.published[content.hash] = block
        return True

    def give_back(self, blocks: Sequence[int]) -> list[int]:
        """Let go of `blocks`, and return those that have become free. A prefix's end is evicted before its start."""
        freed = []
        for block in reversed(blocks):
            if not self._holders[block]:
                raise RuntimeError(f"block {block} was freed twice")
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            self.generations[block] += 1
            content = self.contents[block]
            if content is not None and self.published.get(content.hash) == block:
                self._cached[block] = content.hash
            else:
                self.contents[block] = None
                freed.append(block)
        self._mark_free(freed)
        return freed

    def evict(self, block_hash: bytes) -> None:
        """Free the block that has this hash, if it is cached and nobody holds it."""
        block = self.published.get(block_hash)
        if block is None or block not in self._cached:
            return
        del self.published[block_hash]
        del self._cached[block]
        self.contents[block] = None
        self._mark_free([block])
        self._on_evict(block_hash)

    def audit(self, held: Iterable[int]) -> None:
        """Raise unless every block is free, cached or in `held`, and only published ones are in it twice."""
        problem = "a block has leaked, or has two owners"
        holders = Counter(held)
        free = np.flatnonzero(self._is_free).tolist()
        if sorted([*holders, *free, *self._cached]) != list(range(self.count)):
            raise RuntimeError(problem)
        published = set(self.published.values())
        for block, count in holders.items():
            if count != self._holders[block] or (count > 1 and block not in published):
                raise RuntimeError(problem)

    def _choose_free(self, count: int) -> list[int]:
        """Free blocks in as few runs as possible, since a handoff sends adjacent blocks as one range of memory.

        Each turn takes the shortest run that is long enough or, if there is none, the longest.
        """
        edges = np.flatnonzero(np.diff(self._is_free, prepend=False, append=False))
        run_starts = edges[0::2]
        run_lengths = edges[1::2] - run_starts
        shortest_first = np.argsort(run_lengths, kind="stable")
        starts = run_starts[shortest_first].tolist()
        lengths = run_lengths[shortest_first].tolist()

        chosen: list[int] = []
        while len(chosen) < count:
            lacking = count - len(chosen)
            run = min(bisect.bisect_left(lengths, lacking), len(lengths) - 1)
            start = starts.pop(run)
            length = lengths.pop(run)
            chosen += range(start, start + min(lacking, length))
        return chosen

    def _mark_free(self, blocks: list[int]) -> None:
        self._is_free[blocks] = True
        self._free_count += len(blocks)
