"""The connector's half in each of vLLM's ranks: it runs the handoffs that the scheduler's half orders."""

import contextlib
from collections.abc import Mapping

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults

from disagg.config.values import any_port, host_of
from disagg.engines.vllm.messages import LoadOrders, Orders, Outcome, Outcomes, RankHandshake, SendOrders
from disagg.engines.vllm.pin import RankPin
from disagg.engines.vllm.protocol import Settings
from disagg.errors import ContractError, DisaggError
from disagg.transfer.agent import Agent
from disagg.transfer.control import CoordinatorControl
from disagg.transfer.handoff import Handoff, Receipt
from disagg.transfer.pool import Pool
from disagg.transfer.send import Send

_NAP_SECONDS = 0.005  # vLLM would otherwise spin through empty steps, taking the core that a handoff needs


class WorkerSide:
    """Called on the model's thread, which it holds up only briefly, and only in steps that compute nothing."""

    def __init__(self, pool: Pool, pages: Mapping[str, list[torch.Tensor]], settings: Settings) -> None:
        """`pages` are vLLM's own tensors: by group, one for each layer."""
        self._pages = pages
        self._is_first_rank = pool.rank == 0
        self._agent = _make_agent(pool, settings)
        self.handshake = RankHandshake(pool.layout, self._agent.address)
        self._sends: dict[str, Send] = {}
        self._pins: dict[str, RankPin] = {}
        self._loads: dict[str, Handoff] = {}
        self._unreported_loads: set[str] = set()  # they have failed, and the scheduler's half has yet to say how
        self._results = KVConnectorTransferResults()
        self._outcomes: dict[str, list[Outcome]] = {}

    def revoke(self, orders: SendOrders) -> None:
        """This must come before the step's forward pass."""
        for request_id in orders.revocations.keys() & self._sends.keys():
            cause = orders.revocations[request_id]
            if isinstance(cause, ContractError):
                self._pins[request_id].revoke(cause)
            else:
                self._sends[request_id].cancel(str(cause))

    def obey(self, orders: Orders) -> None:
        self._start_sends(orders.sending)
        self._start_loads(orders.loading)
        if self._is_first_rank:
            for source in orders.loading.renewals:
                self._agent.renew(source.ticket, source.addresses)
            for source, reason in orders.loading.declines:
                self._agent.decline(source.ticket, source.addresses, reason)
        if orders.idle:
            self._nap()

    def results(self, ended: set[str]) -> KVConnectorTransferResults:
        """vLLM frees a request's blocks once every rank has reported it, so nothing is reported before its fence."""
        for request_id in self._loads.keys() & ended:
            self._loads[request_id].cancel("its request was aborted")
        for request_id in _done(self._sends):
            del self._pins[request_id]
            self._outcomes[request_id] = [_outcome(self._sends.pop(request_id))]
            self._results.finished_sending.add(request_id)
        for request_id in _done(self._loads):
            self._end_load(request_id, _outcome(self._loads.pop(request_id)))
        results = self._results
        self._results = KVConnectorTransferResults()
        return results

    def take_outcomes(self) -> Outcomes | None:
        if not self._outcomes:
            return None
        outcomes = Outcomes(self._outcomes)
        self._outcomes = {}
        return outcomes

    def close(self) -> None:
        self._agent.close()

    def _start_sends(self, orders: SendOrders) -> None:
        """No byte may be read until the revocations that came in the same step are in force."""
        for request_id, (ticket, kv_slice) in orders.sends.items():
            self._pins[request_id] = RankPin()
            self._sends[request_id] = self._agent.send(ticket, kv_slice, computed=0, pin=self._pins[request_id])
        self.revoke(orders)
        for request_id, (ticket, _) in orders.sends.items():
            self._sends[request_id].advance(ticket.cut)
        for request_id in self._sends.keys() & orders.renewals:
            self._sends[request_id].renew()

    def _start_loads(self, orders: LoadOrders) -> None:
        for request_id, order in orders.loads.items():
            if isinstance(order, DisaggError):
                self._end_load(request_id, order)
                continue
            self._zero(order.blocks_to_zero)  # on a GPU, the receive waits for this stream's work
            source = order.source
            self._loads[request_id] = self._agent.receive(source.ticket, order.kv_slice, source.addresses)
        failed = self._unreported_loads.intersection(orders.failed)
        over = failed | self._unreported_loads.intersection(orders.abandoned)
        self._unreported_loads -= over
        self._results.finished_recving |= over
        self._results.failed_recving |= failed

    def _end_load(self, request_id: str, outcome: Outcome) -> None:
        self._outcomes[request_id] = [outcome]
        if isinstance(outcome, Receipt):
            self._results.finished_recving.add(request_id)
        else:
            self._unreported_loads.add(request_id)

    @torch.inference_mode()
    def _zero(self, blocks: Mapping[str, slice]) -> None:
        for group, span in blocks.items():
            for page in self._pages[group]:
                page[span].zero_()

    def _nap(self) -> None:
        oldest = next(iter((self._loads or self._sends).values()), None)
        if oldest is not None:
            with contextlib.suppress(TimeoutError, DisaggError):
                oldest.wait(_NAP_SECONDS)


def _make_agent(pool: Pool, settings: Settings) -> Agent:
    nic = None
    if settings.nics:
        nic = settings.nics[(pool.layout.replica * pool.layout.ranks + pool.rank) % len(settings.nics)]
    control = None
    if settings.coordinator:
        timeout = settings.transfer.stall_timeout
        control = CoordinatorControl(settings.coordinator, timeout=timeout, security=settings.security)
    return Agent(
        pool,
        settings.transfer.model_copy(update={"queue_timeout": settings.kv_lease_duration}),
        address=any_port(settings.address),
        advertise=settings.advertise and host_of(settings.advertise),
        nic=nic,
        control=control,
        security=settings.security,
    )


def _done(handoffs: Mapping[str, Handoff]) -> list[str]:
    return [request_id for request_id, handoff in handoffs.items() if handoff.done()]


def _outcome(handoff: Handoff) -> Outcome:
    try:
        return handoff.wait()
    except DisaggError as error:
        return error.with_traceback(None)
