"""One rank's cache as the index knows it."""

from collections.abc import Callable, Iterable

from disagg.index.changes import Change, Translator
from disagg.index.events import Event
from disagg.index.prefixes import Index

Drop = Callable[[str, str], None]


class Replica:
    def __init__(self, index: Index, drop: Drop, bit: int | None = None) -> None:
        self._index, self._drop = index, drop
        self.holdings, self.translator = index.add(bit), Translator(index.block_size, drop)

    def hear(self, events: Iterable[Event]) -> list[Change]:
        """Raises MalformedError, and then has applied none of them."""
        changes = [change for change in map(self.translator.translate, events) if change is not None]
        return list(filter(self.apply, changes))

    def apply(self, change: Change) -> bool:
        self.translator.learn(change)
        if not (is_placed := self._index.apply(self.holdings, change)):
            self._drop("orphan", "stored blocks follow one that it never announced, or has removed")
        return is_placed

    def restart(self) -> None:
        """Forget its groups too."""
        self.close()
        self.holdings = self._index.add(self.holdings.bit)
        self.translator = Translator(self._index.block_size, self._drop)

    def close(self) -> None:
        self._index.remove(self.holdings)
