"""The connector's half in each of vLLM's ranks: it runs the handoffs that the scheduler's half orders."""

import contextlib

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults

from disagg.config.values import any_port, host_of
from disagg.connectors.vllm.messages import Greeting, Orders, Outcomes
from disagg.errors import DisaggError
from disagg.transfer.agent import Agent
from disagg.transfer.control import CoordinatorControl
from disagg.transfer.handoff import Handoff, Receipt
from disagg.transfer.pool import Pool
from disagg.vllm_protocol import Settings

_NAP_SECONDS = 0.005  # vLLM would otherwise spin through empty steps, taking the core that a handoff needs


class WorkerSide:
    """Called on the model's thread, which it holds up only briefly, and only in steps that compute nothing."""

    def __init__(self, pool: Pool, settings: Settings) -> None:
        transfer, coordinator, nics = settings.transfer, settings.coordinator, settings.nics
        patience, security, self._is_first = transfer.stall_timeout, settings.security, pool.rank == 0
        self._agent = Agent(
            pool,
            transfer.model_copy(update={"queue_timeout": settings.kv_lease_duration}),
            address=any_port(settings.address),
            advertise=settings.advertise and host_of(settings.advertise),
            nic=nics[(pool.layout.replica * pool.layout.ranks + pool.rank) % len(nics)] if nics else None,
            control=CoordinatorControl(coordinator, timeout=patience, security=security) if coordinator else None,
            security=security,
        )
        self.greeting = Greeting(pool.layout, self._agent.address)
        self._sends: dict[str, Handoff] = {}
        self._loads: dict[str, Handoff | DisaggError] = {}
        self._outcomes: dict[str, list[Receipt | DisaggError]] = {}

    def obey(self, orders: Orders) -> None:
        for request, (ticket, piece) in orders.sends.items():
            self._sends[request] = self._agent.send(ticket, piece)
        for request, load in orders.loads.items():
            if isinstance(load, DisaggError):
                self._loads[request] = load
            else:
                self._loads[request] = self._agent.receive(load[0].ticket, load[1], load[0].remote_sources)
        for request in self._sends.keys() & orders.releases:
            self._sends[request].cancel("its request has ended")
        for offer in orders.renewals if self._is_first else ():
            self._agent.renew(offer.ticket, offer.remote_sources)
        for offer in orders.declines if self._is_first else ():
            self._agent.decline(offer.ticket, offer.remote_sources)
        if orders.idle and isinstance(oldest := next(iter((self._loads or self._sends).values()), None), Handoff):
            with contextlib.suppress(TimeoutError, DisaggError):
                oldest.wait(_NAP_SECONDS)

    def results(self, ended: set[str]) -> KVConnectorTransferResults:
        """vLLM frees a request's blocks once every rank has reported it, so nothing is reported before its fence."""
        for request in self._loads.keys() & ended:
            if isinstance(load := self._loads[request], Handoff):
                load.cancel("its request was aborted")
        sent, loaded = self._collect(self._sends), self._collect(self._loads)
        failed = {request for request in loaded if isinstance(self._outcomes[request][-1], DisaggError)}
        return KVConnectorTransferResults(finished_sending=sent, finished_recving=loaded, failed_recving=failed)

    def take_outcomes(self) -> Outcomes | None:
        outcomes, self._outcomes = self._outcomes, {}
        return Outcomes(outcomes) if outcomes else None

    def close(self) -> None:
        self._agent.close()

    def _collect(self, handoffs: dict[str, Handoff] | dict[str, Handoff | DisaggError]) -> set[str]:
        done = {request for request, h in handoffs.items() if isinstance(h, DisaggError) or h.done()}
        for request in done:
            self._outcomes[request] = [_outcome(handoffs.pop(request))]
        return done


def _outcome(handoff: Handoff | DisaggError) -> Receipt | DisaggError:
    try:
        return handoff if isinstance(handoff, DisaggError) else handoff.wait()
    except DisaggError as error:
        return error.with_traceback(None)
