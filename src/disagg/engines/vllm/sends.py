"""Prefill's part in vLLM's scheduler: it offers a finished request's blocks, which vLLM holds until they are sent.

No sibling can be asked for until its whole call has finished. So while a call is unfinished, its held requests' leases
are renewed, and if they take the room that the rest need, they are given up for decode to compute.
"""

import dataclasses
import logging
import time
from dataclasses import dataclass, field
from typing import Any

from vllm.v1.request import RequestStatus

from disagg.contract.slices import Ticket
from disagg.engines.vllm.groups import CacheGroup
from disagg.engines.vllm.messages import LEFT_TO_DECODE, TURNED_AWAY, Outcome, SendOrders, was_cancelled_because
from disagg.engines.vllm.pin import SchedulerPin
from disagg.engines.vllm.protocol import Offer, Settings
from disagg.engines.vllm.reports import Reports, combine
from disagg.engines.vllm.siblings import Call, Calls, Place, sibling_handoff_id
from disagg.engines.vllm.tables import TableReader, Tables, count_blocks, cut_of
from disagg.errors import ContractError, HandoffCancelledError, HandoffError

log = logging.getLogger("vllm.disagg")
_FINISHED_NORMALLY = (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)
_RENEWALS_PER_LEASE = 20


@dataclass
class _Computing:
    ticket: Ticket
    call: Call
    is_of_first_prompt: bool  # so its reply may be the one that carries the offer
    cached: int = 0


@dataclass
class HeldPrefill:
    ticket: Ticket
    call: Call
    pin: SchedulerPin
    blocks: int  # of vLLM's
    is_of_first_prompt: bool
    release_reason: str = ""  # once nobody is to have it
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
        self._shares_a_port = shares_a_port(vllm_config.parallel_config)
        self._renew_at = 0.0
        self._calls = Calls()
        self._computing: dict[str, _Computing] = {}
        self._orders = SendOrders()
        self.held: dict[str, HeldPrefill] = {}  # other threads read it

    def add(self, request: Any) -> None:
        place = Place.of(request.request_id)
        call = self._calls.join(place)
        cut = cut_of(request)
        # Siblings may go to other data-parallel ranks, and a reply has room for one rank's offer.
        if self._shares_a_port or (place.prompt == 0 and not cut):
            call.holds_later_prompts = False
        if not cut or (self._shares_a_port and place.has_other_choices):
            return
        if place.prompt and not call.holds_later_prompts:
            return
        ticket = Ticket(sibling_handoff_id(call.first_handoff_id, place.prompt, place.choice), cut)
        self._computing[request.request_id] = _Computing(ticket, call, is_of_first_prompt=place.prompt == 0)
        call.computing += 1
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
        call = computing.call
        call.computing -= 1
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
        self.held[request.request_id] = HeldPrefill(
            ticket, call, pin, count_blocks(tables), computing.is_of_first_prompt
        )
        self._orders.sends[request.request_id] = ticket, kv_slice
        if not computing.is_of_first_prompt:
            return True, None
        call.has_offered = True
        offer = Offer(
            remote_request_id=call.first_handoff_id,
            remote_num_tokens=ticket.cut,
            remote_sources=self._addresses,
            remote_lease=self._settings.kv_lease_duration,
            remote_cached_tokens=min(computing.cached, ticket.cut),
            remote_choices=call.choices,
            remote_later_prompts=call.holds_later_prompts,
        )
        return True, offer.signed(self._settings.security)

    def release(self, first_handoff_id: str) -> None:
        """Nobody will ask for this handoff, or for its siblings'. Any thread may call it."""
        for held in list(self.held.values()):
            if held.call.first_handoff_id == first_handoff_id:
                held.release_reason = "its request has ended"

    def make_room(self) -> None:
        """vLLM can run nothing. Unless some blocks are about to be freed anyway, give up the newest that are held."""
        all_held = list(self.held.values())
        if all_held and all(held.call.computing and not held.release_reason for held in all_held):
            all_held[-1].release_reason = LEFT_TO_DECODE

    def take_orders(self) -> SendOrders:
        orders = self._orders
        self._orders = SendOrders()
        for request_id, held in self.held.items():
            revocation = _revocation(held)
            if revocation is not None:
                orders.revocations[request_id] = revocation
        now = time.monotonic()
        if now >= self._renew_at:
            orders.renewals = [request_id for request_id, held in self.held.items() if held.call.computing]
            self._renew_at = now + self._settings.kv_lease_duration / _RENEWALS_PER_LEASE
        return orders

    def hear(self, request_id: str, outcomes: list[Outcome]) -> None:
        held = self.held[request_id]
        held.outcomes += outcomes
        if len(held.outcomes) < len(self._addresses):
            return
        del self.held[request_id]
        outcome = combine(held.outcomes)
        self._reports.record(held.ticket.handoff_id, outcome)
        if was_cancelled_because(outcome, TURNED_AWAY):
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


def _revocation(held: HeldPrefill) -> HandoffError | None:
    broken = held.pin.revocation()
    if broken is not None:
        return broken
    if held.release_reason:
        return HandoffCancelledError(held.release_reason)
    if not (held.is_of_first_prompt or held.call.holds_later_prompts):
        return HandoffCancelledError(LEFT_TO_DECODE)
    return None


def shares_a_port(parallel_config: Any) -> bool:
    """Whether this is one of several data-parallel ranks behind one HTTP port."""
    return parallel_config.data_parallel_size > 1 and not parallel_config.data_parallel_external_lb
