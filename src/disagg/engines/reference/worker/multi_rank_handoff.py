"""One handoff on all of a worker's ranks, as the leader's event loop sees it."""

import asyncio
import contextlib
import time
from collections.abc import Generator, Sequence
from typing import Any

from disagg.engines.reference.worker import commands
from disagg.engines.reference.worker.cancellation import uninterrupted
from disagg.engines.reference.worker.ranks import Ranks
from disagg.errors import HandoffCancelledError, HandoffError
from disagg.transfer.handoff import Receipt, blame
from disagg.transfer.receipts import sum_receipts
from disagg.transfer.send import Pin


class MultiRankHandoff:
    """It commits if every rank does, and is done only when none can touch the blocks any more."""

    def __init__(self, ranks: Ranks, call: commands.StartSend | commands.StartReceive, pin: Pin | None = None) -> None:
        self.ticket = call.ticket
        self.ended_at = 0.0  # the monotonic time at which the last rank was done
        self._ranks = ranks
        self._error: BaseException | None = None
        self._call_number, by_rank = ranks.call(call, pin)
        for future in by_rank:
            future.add_done_callback(self._note_end)
        self._outcome = asyncio.create_task(self._gather([asyncio.wrap_future(future) for future in by_rank]))

    def done(self) -> bool:
        return self._outcome.done()

    def advance(self, computed: int) -> None:
        self._ranks.broadcast(commands.AdvanceSend(self._call_number, computed))

    def cancel(self, reason: str = "") -> bool:
        """True if this is what ends it."""
        if self.done() or self._error:
            return False
        self._error = HandoffCancelledError(f"handoff {self.ticket.handoff_id} was cancelled")
        self._ranks.broadcast(commands.CancelHandoff(self._call_number, reason))
        return True

    async def fence(self) -> None:
        """Cancel it if it is still going, and return only when its blocks may be freed."""
        self.cancel()
        with contextlib.suppress(HandoffError):
            await uninterrupted(self)

    def __await__(self) -> Generator[Any, None, Receipt]:
        return asyncio.shield(self._outcome).__await__()

    def _note_end(self, _future: object) -> None:
        self.ended_at = time.monotonic()

    async def _gather(self, by_rank: Sequence["asyncio.Future[Receipt]"]) -> Receipt:
        await asyncio.wait(by_rank, return_when=asyncio.FIRST_EXCEPTION)
        errors = _errors_so_far(by_rank)
        if errors:
            self._ranks.broadcast(commands.CancelHandoff(self._call_number, str(errors[0])))
            self._error = errors[0]
            await asyncio.wait(by_rank)
        if self._error is not None:
            raise min([*_errors_so_far(by_rank), self._error], key=blame)
        return sum_receipts([future.result() for future in by_rank])


def _errors_so_far(futures: Sequence["asyncio.Future[Receipt]"]) -> list[BaseException]:
    outcomes = [future.exception() for future in futures if future.done()]
    return [error for error in outcomes if error is not None]
