"""One rank's cache as the index knows it."""

from collections.abc import Sequence

from disagg.index.changes import Change
from disagg.index.events import Event, MalformedError, Unreadable
from disagg.index.prefixes import PrefixIndex
from disagg.index.translator import ReportProblem, Translator


class CacheMirror:
    def __init__(self, index: PrefixIndex, report: ReportProblem, bit: int | None = None) -> None:
        self._index = index
        self._report = report
        self._start(bit)

    def apply_events(self, events: Sequence[Event | Unreadable]) -> list[Change]:
        """Applies the events, and gives what they meant. One that makes no sense is dropped, and only that one."""
        self.translator.preview(events)
        changes = []
        for event in events:
            change = self._translate(event)
            if change is not None:
                self.apply(change)
                changes.append(change)
        return changes

    def apply(self, change: Change) -> None:
        self.translator.learn(change)
        if not self._index.apply(self.blocks, change):
            self._report("orphan", "stored blocks follow one that it never announced, or removed long ago")

    def restart(self) -> None:
        """Forget its groups too."""
        self.close()
        self._start(self.blocks.bit)

    def close(self) -> None:
        self._index.remove(self.blocks)

    def _start(self, bit: int | None) -> None:
        self.blocks = self._index.add(bit)
        self.translator = Translator(self._index.block_size, self._report, self.blocks.salt_of)

    def _translate(self, event: Event | Unreadable) -> Change | None:
        if isinstance(event, Unreadable):
            self._report("malformed", f"an event is left out: {event.problem}")
            return None
        try:
            return self.translator.translate(event)
        except MalformedError as error:
            self._report("malformed", f"an event is left out: {error}")
            return None
