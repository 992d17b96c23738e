"""Who owns each block of one group, and what it holds."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Stamp(NamedTuple):
    """What a block holds: the tokens up to `position`, whose chained hash is `content`."""

    position: int
    content: bytes


class Blocks:
    def __init__(self, count: int) -> None:
        self.count = count
        self.generations = [0] * count  # rises each time a block is given back
        self.stamps: list[Stamp | None] = [None] * count
        self._free = list(reversed(range(count)))
        self._owned = [False] * count

    @property
    def available(self) -> int:
        return len(self._free)

    @property
    def in_use(self) -> int:
        return self.count - self.available

    def take(self) -> int:
        block = self._free.pop()
        self._owned[block] = True
        return block

    def give_back(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # so that they are next taken in the same order
            if not self._owned[block]:
                raise RuntimeError(f"block {block} was freed twice")
            self.generations[block] += 1
            self.stamps[block], self._owned[block] = None, False
            self._free.append(block)

    def audit(self, held: Iterable[int]) -> None:
        """Raise unless every block is either free or in `held`, and only once."""
        if sorted([*held, *self._free]) != list(range(self.count)):
            raise RuntimeError("a block has leaked, or has two owners")
