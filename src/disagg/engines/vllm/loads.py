"""Decode's part in vLLM's scheduler: it orders a load for each request that comes with an offer.

vLLM neither caches nor decodes from a load's blocks until every rank has reported it. A rank reports a success at once,
and a failure only when told how. That is because vLLM has one policy for all failed loads, while a contract violation
must fail its request even where a lost peer is recomputed. So vLLM is set to fail them all, and to recompute, this half
first takes the request's blocks away and then has the load reported as over.
"""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError

from disagg.contract.slices import Ticket
from disagg.engines.vllm.messages import (
    LEFT_TO_DECODE,
    TURNED_AWAY,
    LoadOrder,
    LoadOrders,
    Outcome,
    Source,
    was_cancelled_because,
)
from disagg.engines.vllm.protocol import Offer, Settings
from disagg.engines.vllm.reports import Reports, combine
from disagg.engines.vllm.siblings import Place, sibling_handoff_id
from disagg.engines.vllm.tables import TableReader, count_blocks, cut_of
from disagg.errors import ContractError, DisaggError, RequestError, Violation


@dataclass
class Load:
    request: Any
    cut: int
    source: Source | DisaggError | None  # None if prefill holds nothing for this sibling
    lease: float = 0.0
    first_choice: "Load | None" = None  # of the same prompt, if this is a later one
    renew_at: float = 0.0
    cached: int = 0
    blocks: int = 0  # of vLLM's
    outcomes: list[Outcome] = field(default_factory=list)

    @property
    def handoff_id(self) -> str:
        return self.source.ticket.handoff_id if isinstance(self.source, Source) else ""


class Loads:
    def __init__(
        self,
        vllm_config: Any,
        manager: Any,
        reader: TableReader,
        settings: Settings,
        reports: Reports,
        recomputes: bool,
    ) -> None:
        self._is_consumer = vllm_config.kv_transfer_config.is_kv_consumer
        self._ranks = vllm_config.parallel_config.tensor_parallel_size
        self._manager = manager
        self._reader = reader
        self._security = settings.security
        self._reports = reports
        self._recomputes = recomputes
        self._orders = LoadOrders()
        self._waiting: dict[str, Load] = {}  # for vLLM to give them blocks
        self.moving: dict[str, Load] = {}  # other threads read it

    def add(self, request: Any) -> None:
        offer = self._read_offer(request.kv_transfer_params)
        cut = cut_of(request)
        if not isinstance(offer, Offer):
            if cut:
                self._waiting[request.request_id] = Load(request, cut, offer)
            return
        if request.abort_immediately:  # how vLLM says that its front end has refused the whole call
            self._decline(Source(offer.ticket, offer.remote_sources), TURNED_AWAY)
            return
        place = Place.of(request.request_id)
        source = _source_for(offer, place, cut)
        if not cut:
            self._decline(source)
            return
        load = Load(request, cut, source, offer.remote_lease)
        if place.choice and self._manager.enable_caching:
            load.first_choice = self._find(sibling_handoff_id(offer.remote_request_id, place.prompt, 0))
        self._waiting[request.request_id] = load

    def lacking(self, request: Any, cached: int) -> int | None:
        """How many tokens a handoff would bring, beyond those that are `cached` here. None means "ask again"."""
        load = self._waiting.get(request.request_id)
        if load is None:
            return 0
        if load.first_choice and self._is_under_way(load.first_choice):
            return None  # that will leave all of the prompt's whole blocks in the prefix cache
        load.cached = cached
        if load.source is None:
            return 0
        return max(0, load.cut - cached)

    def allocated(self, request: Any, blocks: Any, lacking: int) -> None:
        load = self._waiting.pop(request.request_id, None)
        if load is None:
            return
        if load.source is None:
            cause = "prefill holds nothing for this prompt or choice"
            self._reports.record_fallback(request.request_id, load.cut + 1 - load.cached, cause)
            return
        if not lacking:
            self._decline(load.source)
            self._reports.record_load(load.handoff_id, load.cut, load.cached, None)
            return
        load.blocks = count_blocks(blocks.get_block_ids())
        self.moving[request.request_id] = load
        if isinstance(load.source, DisaggError):
            self._orders.loads[request.request_id] = load.source
            return
        try:
            self._orders.loads[request.request_id] = self._order(load, load.source, blocks, lacking)
        except DisaggError as error:
            self._orders.loads[request.request_id] = error.with_traceback(None)
            self._decline(load.source)

    def finish(self, request: Any) -> None:
        load = self._waiting.pop(request.request_id, None)
        if load is not None:
            self._decline(load.source)

    def take_orders(self) -> LoadOrders:
        orders = self._orders
        self._orders = LoadOrders()
        now = time.monotonic()
        for load in self._waiting.values():
            if isinstance(load.source, Source) and now >= load.renew_at:
                orders.renewals.append(load.source)
                load.renew_at = now + max(0.3, load.lease / 6)
        return orders

    def hear(self, request_id: str, outcomes: list[Outcome]) -> None:
        load = self.moving[request_id]
        load.outcomes += outcomes
        if len(load.outcomes) < self._ranks:
            return
        del self.moving[request_id]
        outcome = combine(load.outcomes)
        self._reports.record_load(load.handoff_id, load.cut, load.cached, outcome)
        if not isinstance(outcome, DisaggError):
            return
        may_recompute = self._recomputes or was_cancelled_because(outcome, LEFT_TO_DECODE)
        if isinstance(outcome, ContractError) or not may_recompute or load.request.is_finished():
            self._orders.failed.append(request_id)
            return
        self._manager.free(load.request)  # every rank is past its fence
        load.request.num_computed_tokens = 0
        self._orders.abandoned.append(request_id)
        self._reports.record_fallback(request_id, load.cut + 1 - load.cached, str(outcome))

    def _order(self, load: Load, source: Source, blocks: Any, lacking: int) -> LoadOrder:
        if load.cached + lacking != load.cut:
            raise ContractError(Violation.END_MISMATCH, "the end of vLLM's load", load.cached + lacking, load.cut)
        kv_slice = self._reader.slice_of(load.request, blocks.get_block_ids(), load.cut, load.cached)
        cached_blocks = {block.block_id for table in blocks.blocks for block in table if block.block_hash is not None}
        self._reader.refuse(kv_slice, cached_blocks, "shared")
        needs_zeroing = self._manager.kv_cache_config.needs_kv_cache_zeroing
        return LoadOrder(source, kv_slice, self._reader.newest_blocks(kv_slice) if needs_zeroing else {})

    def _read_offer(self, params: Mapping[str, Any]) -> Offer | DisaggError:
        if not self._is_consumer:
            return RequestError("this server's kv_role is kv_producer, so it does not load")
        try:
            offer = Offer.model_validate({**params, "do_remote_prefill": True, "do_remote_decode": False})
        except ValidationError as error:
            first = error.errors()[0]
            return RequestError(f"kv_transfer_params are not from disagg: {first['loc'][0]}: {first['msg']}")
        if not offer.is_genuine(self._security):
            return RequestError("kv_transfer_params are not signed")
        return offer

    def _find(self, handoff_id: str) -> Load | None:
        for loads in (self._waiting, self.moving):
            for load in reversed(loads.values()):
                if load.handoff_id == handoff_id:
                    return load
        return None

    def _is_under_way(self, load: Load) -> bool:
        request_id = load.request.request_id
        return request_id in self._waiting or request_id in self.moving

    def _decline(self, source: Source | DisaggError | None, reason: str = "") -> None:
        if isinstance(source, Source):
            self._orders.declines.append((source, reason))


def _source_for(offer: Offer, place: Place, cut: int) -> Source | None:
    """The offer gives the first prompt's cut alone. Prefill compares a later prompt's with its own."""
    if place.choice >= offer.remote_choices or (place.prompt and not offer.remote_later_prompts):
        return None
    handoff_id = sibling_handoff_id(offer.remote_request_id, place.prompt, place.choice)
    return Source(Ticket(handoff_id, cut if place.prompt else offer.remote_num_tokens), offer.remote_sources)
