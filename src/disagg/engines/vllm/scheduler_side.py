"""The connector's half in vLLM's scheduler. It passes each request to the sends or the loads, by its parameters."""

from collections.abc import Mapping
from typing import Any

from vllm.v1.request import RequestStatus

from disagg.engines.vllm.groups import CacheGroup
from disagg.engines.vllm.loads import Loads
from disagg.engines.vllm.messages import Orders, Outcomes, RankHandshake
from disagg.engines.vllm.protocol import Offer, Settings
from disagg.engines.vllm.reports import Reports
from disagg.engines.vllm.sends import Sends
from disagg.engines.vllm.tables import TableReader, Tables
from disagg.v1.coordinator_pb2 import Progress


class SchedulerSide:
    """Other threads read its attributes, and call its first two methods."""

    def __init__(
        self,
        vllm_config: Any,
        manager: Any,
        groups: list[CacheGroup],
        handshakes: Mapping[int, RankHandshake],
        settings: Settings,
        recomputes: bool,
    ) -> None:
        self.layout = handshakes[0].layout
        self.addresses = [handshakes[rank].address for rank in sorted(handshakes)]
        self.live: dict[str, Any] = {}  # vLLM's unfinished requests
        self.reports = Reports()
        reader = TableReader(self.layout, groups, manager.block_pool.num_gpu_blocks)
        self.sends = Sends(vllm_config, manager, groups, reader, self.addresses, settings, self.reports)
        self.loads = Loads(vllm_config, manager, reader, settings, self.reports, recomputes)
        self._is_producer = vllm_config.kv_transfer_config.is_kv_producer

    def queued_tokens(self) -> int:
        requests = list(self.live.values())
        return sum(max(0, request.num_prompt_tokens - request.num_computed_tokens) for request in requests)

    def handoffs(self) -> list[tuple[Progress, int]]:
        """Each handoff under way, and how many blocks it holds."""
        handoffs = []
        for held in list(self.sends.held.values()):
            cut = held.ticket.cut
            progress = Progress(handoff_id=held.ticket.handoff_id, cut=cut, computed=cut, stage="transfer")
            handoffs.append((progress, held.blocks))
        for load in list(self.loads.moving.values()):
            progress = Progress(handoff_id=load.handoff_id, cut=load.cut, computed=load.cut)
            handoffs.append((progress, load.blocks))
        return handoffs

    def add(self, request: Any) -> None:
        self.live[request.request_id] = request
        params = request.kv_transfer_params or {}
        if params.get("do_remote_prefill"):
            self.loads.add(request)
        elif params.get("do_remote_decode") and self._is_producer:
            self.sends.add(request)

    def lacking(self, request: Any, cached: int) -> int | None:
        self.sends.note_cached(request, cached)
        return self.loads.lacking(request, cached)

    def finish(self, request: Any, tables: Tables) -> tuple[bool, Offer | None]:
        self.live.pop(request.request_id, None)
        self.loads.finish(request)
        return self.sends.finish(request, tables)

    def take_orders(self, *, idle: bool) -> Orders:
        if idle and self.live and not any(request.status == RequestStatus.RUNNING for request in self.live.values()):
            self.sends.make_room()
        return Orders(self.sends.take_orders(), self.loads.take_orders(), idle)

    def hear(self, outcomes: Outcomes) -> None:
        for request_id, results in outcomes.results.items():
            if request_id in self.sends.held:
                self.sends.hear(request_id, results)
            else:
                self.loads.hear(request_id, results)
