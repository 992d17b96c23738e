"""The connector's half in each of vLLM's ranks: it runs the handoffs that the scheduler's half orders."""

import threading
from collections.abc import Mapping

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults

from disagg.config.values import any_port, host_of
from disagg.engines.vllm.messages import Orders, RankHandshake, RankNews
from disagg.engines.vllm.protocol import Settings
from disagg.engines.vllm.rank_loads import RankLoads
from disagg.engines.vllm.rank_sends import RankSends
from disagg.transfer.agent import Agent
from disagg.transfer.control import CoordinatorControl
from disagg.transfer.leases import Leases
from disagg.transfer.pool import Pool

_NAP_SECONDS = 0.005  # vLLM would otherwise spin through empty steps. A request that arrives meanwhile waits for it


class WorkerSide:
    """Called on the model's thread, which it holds up only briefly, and only in steps that compute nothing."""

    def __init__(self, pool: Pool, pages: Mapping[str, list[torch.Tensor]], settings: Settings) -> None:
        """`pages` are vLLM's own tensors: by group, one for each layer."""
        self._agent = _make_agent(pool, settings)
        self._leases = Leases(self._agent)
        self._has_news = threading.Event()
        self._sends = RankSends(self._agent, self._leases, settings.lease, self._has_news)
        self._loads = RankLoads(self._agent, self._leases, pages, self._has_news, is_first_rank=pool.rank == 0)
        self._news = RankNews()
        self.handshake = RankHandshake(pool.layout, self._agent.address)

    def prepare(self, orders: Orders) -> None:
        """This must come before the step's forward pass, which may write blocks, and may outlast a lease."""
        self._sends.prepare(orders.sending)
        self._loads.prepare(orders.loading)

    def obey(self, orders: Orders) -> None:
        self._sends.obey(orders.sending)
        self._loads.obey(orders.loading)
        if orders.is_waiting:
            self._has_news.wait(_NAP_SECONDS)

    def results(self, ended: set[str]) -> KVConnectorTransferResults:
        """vLLM frees a request's blocks once every rank has reported it, so nothing is reported before its fence."""
        self._has_news.clear()
        results = KVConnectorTransferResults()
        self._sends.collect(results, self._news)
        self._loads.collect(results, self._news, ended)
        return results

    def take_news(self) -> RankNews | None:
        if not self._news:
            return None
        news = self._news
        self._news = RankNews()
        return news

    def close(self) -> None:
        self._leases.close()
        self._agent.close()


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
        settings.transfer.model_copy(update={"queue_timeout": settings.lease}),
        address=any_port(settings.address),
        advertise=settings.advertise and host_of(settings.advertise),
        nic=nic,
        control=control,
        security=settings.security,
    )
