"""One handoff on all of a worker's ranks, as the leader's event loop sees it."""

import asyncio
import contextlib
import time
from collections.abc import Generator, Sequence
from typing import Any

from disagg.contract.slices import Slice
from disagg.engines.reference.cache.block_table import BlockTable
from disagg.engines.reference.worker import commands
from disagg.engines.reference.worker.cancellation import uninterrupted
from disagg.engines.reference.worker.ranks import Ranks
from disagg.errors import DisaggError, HandoffError
from disagg.transfer.handoff import Receipt
from disagg.transfer.ranks import RankOutcomes
from disagg.transfer.send import Pin


class MultiRankHandoff:
    """It commits if every rank does, and is done only when none can touch the blocks any more."""

    def __init__(self, ranks: Ranks, call: commands.ExpectSend | commands.StartReceive) -> None:
        self.ended_at = 0.0  # the monotonic time at which the last rank was done
        self._ranks = ranks
        self.call_number, by_rank = ranks.call(call)
        for future in by_rank:
            future.add_done_callback(self._note_end)
        self._outcome = asyncio.create_task(self._gather([asyncio.wrap_future(future) for future in by_rank]))

    def done(self) -> bool:
        return self._outcome.done()

    async def requested(self) -> int:
        """Wait until a send's destination has asked, and give how many tokens it has cached. Raises if it ends first.

        The destination's leader reserves for all of its ranks, so its request to this rank speaks for them all.
        """
        cached = await asyncio.wrap_future(self._ranks.own.handoffs.requested(self.call_number))
        if cached is None:
            await self
        return cached or 0

    def offer(self, kv_slice: Slice, pin: Pin) -> None:
        self._ranks.broadcast(commands.OfferSlice(self.call_number, kv_slice), pin)

    def advance(self, computed: int, table: BlockTable) -> None:
        self._ranks.broadcast(commands.AdvanceSend(self.call_number, computed, table.blocks))

    def cancel(self, reason: str = "") -> None:
        if not self.done():
            self._ranks.broadcast(commands.CancelHandoff(self.call_number, reason))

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
        outcomes = RankOutcomes(len(by_rank))
        for ending in asyncio.as_completed(by_rank):
            outcome: Receipt | DisaggError
            try:
                outcome = await ending
            except DisaggError as error:
                outcome = error
            if outcomes.add(outcome):
                self.cancel(str(outcome))
        result = outcomes.result
        if isinstance(result, DisaggError):
            raise result
        return result
