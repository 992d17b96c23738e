"""Prefill's part in vLLM's scheduler: it offers a finished request's blocks, which vLLM holds until they are sent."""

import dataclasses
import logging
from dataclasses import dataclass, field
from typing import Any

from vllm.v1.request import RequestStatus

from disagg.contract.slices import Ticket
from disagg.engines.vllm.groups import CacheGroup
from disagg.engines.vllm.messages import TURNED_AWAY, Outcome, SendOrders
from disagg.engines.vllm.pin import SchedulerPin
from disagg.engines.vllm.protocol import Offer, Settings
from disagg.engines.vllm.reports import Reports, combine
from disagg.engines.vllm.siblings import Call, Calls, Place
from disagg.engines.vllm.tables import TableReader, Tables, count_blocks, cut_of
from disagg.errors import ContractError, HandoffCancelledError

log = logging.getLogger("vllm.disagg")
_FINISHED_NORMALLY = (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)


@dataclass
class _Computing:
    ticket: Ticket
    call: Call
    carries_offer: bool  # it is a choice of the call's first prompt
    cached: int = 0


@dataclass
class HeldPrefill:
    ticket: Ticket
    call: Call
    pin: SchedulerPin
    blocks: int  # of vLLM's
    is_wanted: bool = True
    outcomes: list[Outcome] = field(default_factory=list)


class Sends:
    def __init__(
        self,
        vllm_config: Any,
        manager: Any,
        groups: list[CacheGroup],
        reader: TableReader,
        addresses: list[str],
        settings: Settings,
        reports: Reports,
    ) -> None:
        self._vllm_config = vllm_config
        self._manager = manager
        self._groups = groups
        self._reader = reader
        self._addresses = addresses
        self._settings = settings
        self._reports = reports
        # Where ranks share a port, a later prompt may go to one that the first prompt's offer does not name.
        self._holds_later_prompts = not shares_a_port(vllm_config.parallel_config)
        self._calls = Calls()
        self._computing: dict[str, _Computing] = {}
        self._orders = SendOrders()
        self.held: dict[str, HeldPrefill] = {}  # other threads read it

    def add(self, request: Any) -> None:
        place = Place.of(request.request_id)
        call = self._calls.find(place)
        ticket = Ticket(call.add(place), cut_of(request))
        if place.prompt == 0 and not ticket.cut:
            call.has_offer = False
        if not (ticket.cut and call.has_offer and (place.prompt == 0 or self._holds_later_prompts)):
            return
        self._computing[request.request_id] = _Computing(ticket, call, carries_offer=place.prompt == 0)
        if any(group.window or group.is_state for group in self._groups):
            self._stop_at(request, ticket.cut)

    def note_cached(self, request: Any, cached: int) -> None:
        if request.request_id in self._computing:
            self._computing[request.request_id].cached = cached

    def finish(self, request: Any, tables: Tables) -> tuple[bool, Offer | None]:
        """Whether vLLM must hold the request's blocks, and what its reply should carry."""
        computing = self._computing.pop(request.request_id, None)
        if computing is None:
            return False, None
        ticket = computing.ticket
        if request.status not in _FINISHED_NORMALLY or request.num_computed_tokens < ticket.cut:
            return False, None
        try:
            kv_slice = self._reader.slice_of(request, tables, ticket.cut)
        except ContractError as error:
            log.error("request %r cannot be handed off: %s", request.request_id, error)
            return False, None
        if any(group.is_state for group in self._groups):  # what vLLM computed, for the validator to compare
            kv_slice = dataclasses.replace(kv_slice, seed_position=request.num_computed_tokens)
        pin = SchedulerPin(self._manager, self._groups, request)
        self.held[request.request_id] = HeldPrefill(ticket, computing.call, pin, count_blocks(tables))
        self._orders.sends[request.request_id] = ticket, kv_slice
        if not computing.carries_offer:
            return True, None
        offer = Offer(
            remote_request_id=computing.call.first_handoff_id,
            remote_num_tokens=ticket.cut,
            remote_sources=self._addresses,
            remote_lease=self._settings.kv_lease_duration,
            remote_cached_tokens=min(computing.cached, ticket.cut),
            remote_choices=computing.call.choices,
            remote_later_prompts=self._holds_later_prompts,
        )
        return True, offer.signed(self._settings.security)

    def release(self, first_handoff_id: str) -> None:
        """Nobody will ask for this handoff, or for its siblings'. Any thread may call it."""
        for held in list(self.held.values()):
            if held.call.first_handoff_id == first_handoff_id:
                held.is_wanted = False

    def take_orders(self) -> SendOrders:
        orders = self._orders
        self._orders = SendOrders()
        for request_id, held in self.held.items():
            revocation = held.pin.revocation()
            if revocation is not None:
                orders.revocations[request_id] = revocation
            elif not held.is_wanted:
                orders.revocations[request_id] = HandoffCancelledError("its request has ended")
        return orders

    def hear(self, request_id: str, outcomes: list[Outcome]) -> None:
        held = self.held[request_id]
        held.outcomes += outcomes
        if len(held.outcomes) < len(self._addresses):
            return
        del self.held[request_id]
        outcome = combine(held.outcomes)
        self._reports.record(held.ticket.handoff_id, outcome)
        if isinstance(outcome, HandoffCancelledError) and str(outcome).endswith(TURNED_AWAY):
            self.release(held.call.first_handoff_id)

    def _stop_at(self, request: Any, cut: int) -> None:
        """State cannot be rewound, nor a window's oldest block had back, so prefill must not run the last token."""
        request.prompt_token_ids = request.prompt_token_ids[:cut]  # a copy, since siblings may share the list
        del request._all_token_ids[cut:]
        request.num_prompt_tokens = cut
        request.max_tokens = 1
        if hasattr(request, "truncate_block_hashes") and request.block_hashes:
            hash_block_size = self._manager.block_pool.hash_block_size
            request.truncate_block_hashes(hash_block_size, self._vllm_config.num_hash_lookahead_tokens)


def shares_a_port(parallel_config: Any) -> bool:
    """Whether this is one of several data-parallel ranks behind one HTTP port."""
    return parallel_config.data_parallel_size > 1 and not parallel_config.data_parallel_external_lb
