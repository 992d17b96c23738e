"""All of a worker's ranks, as its leader sees them. The leader is rank 0, and decides everything for the rest."""

import asyncio
import itertools
import os
import threading
import time
from collections.abc import Callable, Generator, Sequence
from concurrent import futures
from concurrent.futures import Future
from typing import Any

from disagg.config.schema import Config, Role
from disagg.engines.checkpoint import Checkpoint
from disagg.engines.reference.model.parallel import check_devices, use_device
from disagg.engines.reference.model.probe import CachePlan
from disagg.engines.reference.worker import commands
from disagg.engines.reference.worker.follower import Follower
from disagg.engines.reference.worker.rank import Rank
from disagg.errors import DisaggError, HandoffCancelledError, UnavailableError
from disagg.transfer.handoff import Receipt, blame
from disagg.transfer.receipts import sum_receipts
from disagg.transfer.send import Pin
from disagg.transport.fabric import check_nics


class Ranks:
    """Every rank gets every command, in the same order."""

    def __init__(self, config: Config, role: Role, checkpoint: Checkpoint, plan: CachePlan) -> None:
        check_devices(pool := config.pool(role), role)
        for nic in filter(None, (pool.placement(rank)[1] for rank in range(plan.layout.ranks))):
            check_nics(nic, f"{role}.nics")
        self._numbers = itertools.count(1)
        self._meeting = os.memfd_create("disagg-ranks")
        path, settings = f"/proc/{os.getpid()}/fd/{self._meeting}", config.model_dump_json()
        self._followers = [
            Follower(commands.RankSetup(settings, role, plan.layout.weights, rank, path))
            for rank in range(1, plan.layout.ranks)
        ]
        try:
            self.own = self._start(lambda: Rank(config, role, checkpoint, plan, 0, path))
            use_device(pool.placement(0)[0])
            self.addresses = [self.own.agent.address, *(follower.ready.result() for follower in self._followers)]
        except BaseException:
            self._dismiss()
            raise

    def recycle(self, group: str, blocks: list[int]) -> None:
        self.broadcast(commands.RecycleBlocks(group, blocks))

    def copy_state(self, group: str, source: int, target: int, position: int) -> None:
        self.broadcast(commands.CopyState(group, source, target, position))

    def broadcast(self, order: commands.OneWayCommand) -> None:
        for follower in self._followers:
            follower.apply(order)
        self.own.apply(order)

    def call(self, call: commands.Call, pin: Pin | None = None) -> tuple[int, list[Future[Any]]]:
        """The call's number, and each rank's answer."""
        number = next(self._numbers)
        own = self.own.call(number, call, pin)  # first, so that a call which it refuses outright reaches no other
        if isinstance(call, commands.RunStep):  # a step that fails here would leave the others waiting in a collective
            own.add_done_callback(lambda step: self._dismiss() if step.exception() else None)
        return number, [own, *(follower.call(number, call) for follower in self._followers)]

    async def watch(self) -> None:
        """Raise when a rank is lost, since the worker is then of no use."""
        gone = [asyncio.shield(asyncio.wrap_future(follower.gone)) for follower in self._followers]
        done, _ = await asyncio.wait([*gone, asyncio.Future[DisaggError]()], return_when=asyncio.FIRST_COMPLETED)
        raise UnavailableError(f"the worker has stopped, because {done.pop().result()}.")

    def close(self) -> None:
        self._dismiss()
        self.own.close()
        os.close(self._meeting)

    def _start(self, make: Callable[[], Rank]) -> Rank:
        """Loading waits for the other ranks, so with any it runs on a thread that can be abandoned if one fails."""
        if not self._followers:
            return make()
        own = Future[Rank]()

        def load() -> None:
            try:
                own.set_result(make())
            except Exception as error:
                own.set_exception(error)

        threading.Thread(target=load, name="disagg-load", daemon=True).start()
        loading: list[Future[Any]] = [own, *(follower.ready for follower in self._followers)]
        for finished in futures.as_completed(loading):
            finished.result()
        return own.result()

    def _dismiss(self) -> None:
        for follower in self._followers:
            follower.close()


class MultiRankHandoff:
    """One handoff on all ranks. It commits if all do, and is done only when none can touch the blocks any more."""

    def __init__(self, ranks: Ranks, call: commands.StartSend | commands.StartReceive, pin: Pin | None = None) -> None:
        self._ranks, self.ticket = ranks, call.ticket
        self._number, parts = ranks.call(call, pin)
        self._error: BaseException | None = None
        self.landed_at = 0.0  # when the last rank was done
        for part in parts:
            part.add_done_callback(lambda _: setattr(self, "landed_at", time.monotonic()))
        self._outcome = asyncio.create_task(self._gather([asyncio.wrap_future(part) for part in parts]))

    def done(self) -> bool:
        return self._outcome.done()

    def advance(self, computed: int) -> None:
        self._ranks.broadcast(commands.AdvanceSend(self._number, computed))

    def cancel(self, reason: str = "") -> bool:
        """True if this is what ends it."""
        if self.done() or self._error:
            return False
        self._error = HandoffCancelledError(f"handoff {self.ticket.handoff_id} was cancelled")
        self._ranks.broadcast(commands.CancelHandoff(self._number, reason))
        return True

    def __await__(self) -> Generator[Any, None, Receipt]:
        return asyncio.shield(self._outcome).__await__()

    async def _gather(self, parts: Sequence["asyncio.Future[Receipt]"]) -> Receipt:
        await asyncio.wait(parts, return_when=asyncio.FIRST_EXCEPTION)
        if first := next((part.exception() for part in parts if part.done() and part.exception()), None):
            self._ranks.broadcast(commands.CancelHandoff(self._number, str(first)))
            self._error = first
            await asyncio.wait(parts)
        if errors := [error for error in (*(part.exception() for part in parts), self._error) if error]:
            raise min(errors, key=blame)
        return sum_receipts([part.result() for part in parts])
