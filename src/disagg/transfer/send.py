"""What an engine holds of a handoff that it sends."""

import functools
from collections.abc import Callable
from concurrent.futures import Future

from disagg.contract.late_blocks import Tables
from disagg.contract.slices import Ticket
from disagg.transfer.handoff import Handoff
from disagg.transfer.handoff_state import as_handoff_error
from disagg.transfer.result import HandoffResult
from disagg.transfer.runtime import Runtime
from disagg.transfer.send_state import Chunk, SendState
from disagg.transfer.send_state import Pin as Pin


class Send(Handoff):
    """Made by `Agent.send`. Success means that the handoff was sealed; only the destination knows if it committed.

    `requested` is a future. Once a destination has reserved its blocks and asked, it gives the number of tokens that
    this has cached. It gives None if the handoff ends first, and `wait()` then says why.
    """

    def __init__(self, ticket: Ticket, result: HandoffResult, runtime: Runtime) -> None:
        super().__init__(ticket, result)
        self._runtime = runtime
        self.requested: Future[int | None] = _RequestFuture(runtime)

    def advance(
        self, computed: int, *, layers: int | None = None, tables: Tables | None = None, last: bool = False
    ) -> None:
        """Let the first `computed` tokens travel. At the cut, recurrent state travels too, and must be the state there.

        With `layers`, they are ready only in that many of this rank's first layers, and earlier chunks in all. Call it
        again for the same chunk with more, until all are ready.

        For a `LateSlice`, the first call for each chunk gives the block `tables` so far, as `Slice.of` takes them.

        Pass `last` with the final chunk, so that stopping short of the cut fails the handoff rather than stalling it.
        """
        if self.done():
            return
        try:
            if tables is not None:
                tables = {group: list(table) for group, table in tables.items()}
            chunk = Chunk(computed, self._runtime.clock(), self._runtime.record_event(), last, layers, tables)
        except Exception as error:
            self._enqueue(SendState.fail, as_handoff_error(self.ticket, error))
        else:
            self._enqueue(SendState.advance, chunk)

    def renew(self) -> None:
        """Give the destination the whole of `queue_timeout` again, from now, in which to ask."""
        self._enqueue(SendState.renew, self._runtime.clock())


class _RequestFuture(Future[int | None]):
    """The control loop sets it, so its callbacks run aside."""

    def __init__(self, runtime: Runtime) -> None:
        super().__init__()
        self._call_aside = runtime.call_aside
        self.set_running_or_notify_cancel()

    def add_done_callback(self, callback: Callable[[Future[int | None]], object]) -> None:
        if self.done():
            super().add_done_callback(callback)
            return
        pending = [callback]  # a Future keeps its callbacks for ever, and with them all that they refer to
        call_aside = self._call_aside
        super().add_done_callback(lambda done: call_aside(functools.partial(pending.pop(), done)))
