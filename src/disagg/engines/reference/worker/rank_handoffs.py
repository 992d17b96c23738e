"""One rank's sends and receives, which the leader names by the numbers of the calls that started them."""

from collections.abc import Callable
from concurrent.futures import Future

import numpy as np

from disagg.contract.late_blocks import LateSlice, Tables
from disagg.contract.slices import Slice, Ticket
from disagg.engines.reference.model.runner import Row
from disagg.engines.reference.worker import commands
from disagg.errors import ContractError, HandoffError, Violation
from disagg.transfer.agent import Agent
from disagg.transfer.handoff import Handoff, Receipt
from disagg.transfer.send import Pin, Send


class _RecycleCheckingPin:
    """A follower does not know what its blocks hold. But it hears of each recycled one before that can be rewritten.

    The leader does know, and adds its `content_pin`.
    """

    def __init__(self, kv_slice: Slice, content_pin: Pin | None) -> None:
        self._kv_slice = kv_slice
        self._content_pin = content_pin
        self._lost_block: str | None = None

    def note_recycled(self, group: str, blocks: list[int]) -> None:
        lost = np.intersect1d(self._kv_slice.blocks[group], blocks)
        if lost.size:
            self._lost_block = f"{group} block {lost[0]}"

    def verify(self) -> None:
        if self._content_pin is not None:
            self._content_pin.verify()
        if self._lost_block:
            raise ContractError(Violation.PIN_REVOKED, self._lost_block, "recycled", "held until the seal")


class RankHandoffs:
    """A handoff is forgotten, on one of the agent's threads, when it is done. Commands for it are then ignored."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._handoffs: dict[int, Handoff] = {}
        self._pins: dict[int, _RecycleCheckingPin] = {}

    def expect(self, number: int, ticket: Ticket) -> Future[Receipt]:
        return self._track(number, self._agent.expect(ticket))

    def requested(self, number: int) -> Future[int | None]:
        """As `Send.requested`."""
        send = self._handoffs.get(number)
        if isinstance(send, Send):
            return send.requested
        never = Future[int | None]()
        never.set_result(None)
        return never

    def offer(self, command: commands.OfferSlice, content_pin: Pin | None) -> None:
        number = command.call_number
        expected = self._handoffs.get(number)
        if expected is None:
            return
        pin = _RecycleCheckingPin(command.kv_slice, content_pin)
        late = LateSlice(command.kv_slice.cut, command.kv_slice.skip, command.kv_slice.content)
        send = self._agent.send(expected.ticket, late, pin=pin)
        self._pins[number] = pin
        send.add_done_callback(lambda _: self._pins.pop(number))

    def receive(self, number: int, call: commands.StartReceive) -> Future[Receipt]:
        receive = self._agent.receive(call.ticket, call.kv_slice, call.sources)
        return self._track(number, receive)

    def advance(self, number: int, computed: int, tables: Tables) -> None:
        send = self._handoffs.get(number)
        if isinstance(send, Send):
            send.advance(computed, tables=tables, last=computed == send.ticket.cut)

    def layer_sender(self, number: int, row: Row) -> Callable[[int], None] | None:
        """What the model's thread is to call as it finishes each layer of `row`."""
        send = self._handoffs.get(number)
        if not isinstance(send, Send):
            return None
        computed = row.computed + len(row.tokens)
        return lambda layers: send.advance(computed, layers=layers, tables=row.blocks if layers == 1 else None)

    def cancel(self, number: int, reason: str) -> None:
        handoff = self._handoffs.get(number)
        if handoff is not None:
            handoff.cancel(reason)

    def note_recycled(self, group: str, blocks: list[int]) -> None:
        for pin in list(self._pins.values()):
            pin.note_recycled(group, blocks)

    def _track(self, number: int, handoff: Handoff) -> Future[Receipt]:
        outcome = Future[Receipt]()
        outcome.set_running_or_notify_cancel()  # or a cancelled `await` would end it while the blocks are in use

        def finish(done: Handoff) -> None:
            del self._handoffs[number]
            try:
                receipt = done.wait()
            except HandoffError as error:
                outcome.set_exception(error.with_traceback(None))
            else:
                outcome.set_result(receipt)

        self._handoffs[number] = handoff
        handoff.add_done_callback(finish)
        return outcome
