"""The handoffs that one of prefill's ranks expects or sends."""

import threading
import time
from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults

from disagg.engines.vllm.adapters import with_adapter
from disagg.engines.vllm.messages import RankNews, SendOrder, SendOrders, result_of
from disagg.engines.vllm.pin import RankPin
from disagg.errors import DisaggError, HandoffError
from disagg.transfer.agent import Agent
from disagg.transfer.leases import Leases
from disagg.transfer.send import Send


@dataclass
class _RankSend:
    send: Send
    has_blocks: bool = False
    pin: RankPin = field(default_factory=RankPin)
    asked_at: float | None = None  # until the scheduler has been told
    is_renewed: bool = False


class RankSends:
    """`has_news` is set, from any thread, whenever `collect` has more to give."""

    def __init__(self, agent: Agent, leases: Leases, lease_duration: float, has_news: threading.Event) -> None:
        self._agent = agent
        self._leases = leases
        self._lease_duration = lease_duration
        self._has_news = has_news
        self._sends: dict[str, _RankSend] = {}

    def prepare(self, orders: SendOrders) -> None:
        """Obeying the same orders again changes nothing."""
        for request_id, ticket in orders.expectations.items():
            if request_id not in self._sends:
                self._sends[request_id] = self._expect(self._agent.expect(ticket))
        for request_id, order in orders.sends.items():
            entry = self._sends.get(request_id)
            if entry is None or not entry.has_blocks:
                self._sends[request_id] = self._declare(order, entry)
        for request_id in orders.violations.keys() & self._sends.keys():
            self._sends[request_id].pin.revoke(orders.violations[request_id])
        for request_id in orders.cancels.keys() & self._sends.keys():
            self._sends[request_id].send.cancel(orders.cancels[request_id])
        for request_id, entry in self._sends.items():
            self._set_renewed(entry, request_id in orders.renewed)

    def obey(self, orders: SendOrders) -> None:
        """No byte may be read until the revocations that came in the same step are in force."""
        self.prepare(orders)
        for request_id, order in orders.sends.items():
            self._sends[request_id].send.advance(order.ticket.cut)

    def collect(self, results: KVConnectorTransferResults, news: RankNews) -> None:
        for request_id, entry in list(self._sends.items()):
            if entry.asked_at is not None:
                news.asked[request_id] = time.monotonic() - entry.asked_at
                entry.asked_at = None
            if not entry.send.done():
                continue
            del self._sends[request_id]
            result = result_of(entry.send)
            if entry.has_blocks:
                news.results[request_id] = [result]
                results.finished_sending.add(request_id)
            elif isinstance(result, DisaggError):
                news.ended_early[request_id] = result

    def _expect(self, send: Send) -> _RankSend:
        entry = _RankSend(send)

        def on_requested(_: object) -> None:
            if send.requested.result() is not None:
                entry.asked_at = time.monotonic()
                self._has_news.set()

        send.requested.add_done_callback(on_requested)
        send.add_done_callback(lambda _: self._has_news.set())
        return entry

    def _declare(self, order: SendOrder, expected: _RankSend | None) -> _RankSend:
        if expected is not None:
            self._set_renewed(expected, False)
        pin = RankPin()
        try:
            kv_slice = with_adapter(order.kv_slice, order.adapter)
        except HandoffError as error:
            send = self._agent.expect(order.ticket) if expected is None else expected.send
            send.cancel(str(error))
        else:
            send = self._agent.send(order.ticket, kv_slice, computed=0, pin=pin)
        send.add_done_callback(lambda _: self._has_news.set())
        return _RankSend(send, has_blocks=True, pin=pin)

    def _set_renewed(self, entry: _RankSend, is_renewed: bool) -> None:
        if is_renewed and not entry.is_renewed:
            self._leases.keep_send(entry.send, self._lease_duration)
        elif entry.is_renewed and not is_renewed:
            self._leases.drop(entry.send.ticket)
            entry.send.renew()  # so that it has a whole lease from now
        entry.is_renewed = is_renewed
