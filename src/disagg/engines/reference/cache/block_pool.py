"""Who holds each block of one group, what it holds, and which blocks are kept for their content."""

import bisect
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np


class BlockContent(NamedTuple):
    """What a block holds: the tokens up to `position`, whose chained hash is `content`."""

    position: int
    hash: bytes


class BlockPool:
    """A published block is final, and may have many holders. With none it stays cached until its room is needed."""

    def __init__(self, count: int, on_evict: Callable[[bytes], None] = lambda _: None) -> None:
        self.count, self._on_evict = count, on_evict
        self.generations = [0] * count  # rises each time a block loses its last holder
        self.contents: list[BlockContent | None] = [None] * count
        self.published: dict[bytes, int] = {}  # by content
        self._holders = [0] * count
        self._is_free, self._free_count = np.ones(count, bool), count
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

    def cost(self, shared: Iterable[int]) -> int:
        """How many fewer blocks are available once these published ones are held."""
        return sum(block in self._cached for block in shared)

    def take(self, count: int) -> list[int]:
        """In as few runs as there can be, since adjacent blocks travel as one piece. Small holes are used first."""
        while self._free_count < count:
            self.evict(next(iter(self._cached.values())))
        taken: list[int] = []
        if count:
            starts, stops = np.flatnonzero(np.diff(self._is_free, prepend=False, append=False)).reshape(-1, 2).T
            order = np.argsort(stops - starts, kind="stable")
            starts, lengths = starts[order].tolist(), (stops - starts)[order].tolist()
            while lacking := count - len(taken):
                run = min(bisect.bisect_left(lengths, lacking), len(lengths) - 1)
                start = starts.pop(run)
                taken += range(start, start + min(lacking, lengths.pop(run)))
        self._mark(taken, free=False)
        for block in taken:
            self._holders[block] = 1
        return taken

    def share(self, block: int) -> None:
        self._cached.pop(block, None)
        self._holders[block] += 1

    def set_content(self, block: int, stamp: BlockContent, *, final: bool = False) -> bool:
        """A `final` block is published, unless another with the same content is. Says whether it was."""
        self.contents[block] = stamp
        if is_new := final and stamp.hash not in self.published:
            self.published[stamp.hash] = block
        return is_new

    def give_back(self, blocks: Sequence[int]) -> list[int]:
        """Returns those that have become free. A prefix's end is evicted before its start."""
        freed = []
        for block in reversed(blocks):
            if not self._holders[block]:
                raise RuntimeError(f"block {block} was freed twice")
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            self.generations[block] += 1
            if (stamp := self.contents[block]) and self.published.get(stamp.hash) == block:
                self._cached[block] = stamp.hash
            else:
                self.contents[block] = None
                freed.append(block)
        self._mark(freed, free=True)
        return freed

    def evict(self, content: bytes) -> None:
        """Free the block that has this content, if it is only cached."""
        if (block := self.published.get(content, -1)) in self._cached:
            del self.published[content], self._cached[block]
            self.contents[block] = None
            self._mark([block], free=True)
            self._on_evict(content)

    def audit(self, held: Iterable[int]) -> None:
        """Raise unless every block is free, cached or in `held`, and only published ones are in it twice."""
        holders, published = Counter(held), set(self.published.values())
        if sorted([*holders, *np.flatnonzero(self._is_free).tolist(), *self._cached]) != list(range(self.count)) or any(
            count != self._holders[block] or (count > 1 and block not in published) for block, count in holders.items()
        ):
            raise RuntimeError("a block has leaked, or has two owners")

    def _mark(self, blocks: list[int], *, free: bool) -> None:
        self._is_free[blocks] = free
        self._free_count += len(blocks) if free else -len(blocks)
