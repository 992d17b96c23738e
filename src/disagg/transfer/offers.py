"""Matches a source's sends with destinations' requests, whichever comes first, and ends those left waiting."""

import threading
from collections import OrderedDict
from collections.abc import Callable

from disagg.contract.slices import Slice, Ticket
from disagg.contract.states import State
from disagg.errors import ContractError, HandoffTimeoutError, Violation
from disagg.net import wire
from disagg.transfer.control import Control
from disagg.transfer.link import Stream
from disagg.transfer.send import Pin, Run, Send
from disagg.transport.channel import CudaEvent
from disagg.v1 import contract_pb2, transfer_pb2

REMEMBERED = 16384  # ended tickets; presenting an older one again waits for `queue_timeout` instead of failing at once


class Offers:
    """Every method needs the agent's lock."""

    def __init__(self, lock: threading.RLock, control: Control | None, clock: Callable[[], float], run: Run) -> None:
        self._lock, self._control, self._clock, self._run = lock, control, clock, run
        self.live: dict[tuple[str, int], Send] = {}
        self.stale = 0
        self._ended: OrderedDict[tuple[str, int], contract_pb2.Failure | None] = OrderedDict()

    def expect(self, ticket: Ticket) -> Send:
        send = self._find(ticket)
        if send is None or send._declared or send._expected:
            return self._refused(ticket)
        send._expected = True
        return send

    def offer(
        self,
        ticket: Ticket,
        kv_slice: Slice,
        computed: int,
        pin: Pin | None,
        record_event: Callable[[], CudaEvent | None],
    ) -> Send:
        send = self._find(ticket)
        if send is None or send._declared:
            return self._refused(ticket)
        send._declare(ticket, kv_slice, computed, pin, record_event)
        return send

    def accept(self, stream: Stream, note: bytes) -> Send | None:
        request = wire.parse_note(transfer_pb2.Open, note)
        ticket = wire.decode_ticket(request.ticket)
        if request.renew:
            if waiting := self.live.get((ticket.handoff_id, ticket.attempt)):
                waiting._waiting_since = self._clock()
            stream.link.end(stream, transfer_pb2.End())
            return None
        if (send := self._find(ticket)) and send._ask(stream, request):
            return send
        self.stale += 1
        stream.link.end(stream, transfer_pb2.End(failure=self._refusal(ticket)))
        return None

    def expire(self, timeout: float) -> None:
        for send in list(self.live.values()):
            if send._expected and not send._declared and not send._requests:
                continue
            if send._state is State.WAITING and self._clock() - send._waiting_since >= timeout:
                absent = "no destination asked for" if send._declared else "the source did not take up"
                send._fail(HandoffTimeoutError(f"{absent} handoff {send.ticket.handoff_id} within {timeout:g} s"))

    def _find(self, ticket: Ticket) -> Send | None:
        key = ticket.handoff_id, ticket.attempt
        if key not in self.live and key not in self._ended:
            self.live[key] = Send(ticket, self._lock, self._control, self._clock, self._run)
            self.live[key].add_done_callback(self._retire)
        return self.live.get(key)

    def _refused(self, ticket: Ticket) -> Send:
        send = Send(ticket, self._lock, None, self._clock, self._run)
        with send._failing():
            raise wire.decode_failure(self._refusal(ticket))
        return send

    def _retire(self, send: Send) -> None:
        key = send.ticket.handoff_id, send.ticket.attempt
        del self.live[key]
        self._ended[key] = wire.encode_failure(send._error) if send._error else None
        if len(self._ended) > REMEMBERED:
            self._ended.popitem(last=False)

    def _refusal(self, ticket: Ticket) -> contract_pb2.Failure:
        """A latecomer to a failed handoff hears why it failed. Any other is using a ticket twice."""
        key = ticket.handoff_id, ticket.attempt
        if (send := self.live.get(key)) and send._error:
            return wire.encode_failure(send._error)
        field = f"attempt {ticket.attempt} of handoff {ticket.handoff_id}"
        return self._ended.get(key) or wire.encode_failure(ContractError(Violation.STALE_TICKET, field, "used", "new"))
