"""Prefill's part in vLLM's scheduler: it sends a finished request's blocks, which vLLM holds until then.

A gateway's request is expected on every rank, and kept from vLLM's blocks until decode has asked for it. Once it has
blocks, its lease is renewed for as long as it is computed.

A proxy's request is computed at once, and offered in its reply. No sibling can be asked for until its whole call has
finished. So while a call is unfinished, its held requests' leases are renewed, and if they take the room that the rest
need, they are given up for decode to compute.
"""

import dataclasses
import time
from dataclasses import dataclass
from typing import Any

from vllm.v1.request import RequestStatus

from disagg.contract.slices import Slice, Ticket
from disagg.engines.vllm.assigned import AssignedChoice
from disagg.engines.vllm.groups import CacheGroup
from disagg.engines.vllm.messages import (
    ABORTED,
    LEFT_TO_DECODE,
    TURNED_AWAY,
    Result,
    SendOrder,
    SendOrders,
    was_cancelled_because,
)
from disagg.engines.vllm.pin import SchedulerPin
from disagg.engines.vllm.protocol import Offer, Settings
from disagg.engines.vllm.records import HandoffRecords
from disagg.engines.vllm.siblings import Call, Calls, Place, sibling_handoff_id
from disagg.engines.vllm.tables import TableReader, Tables, blocks_of, cut_of, why_no_cut
from disagg.errors import ContractError, DisaggError, HandoffCancelledError, HandoffError
from disagg.transfer.ranks import RankOutcomes
from disagg.transfer.reports import milliseconds
from disagg.v1.worker_pb2 import Report

_FINISHED_NORMALLY = (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)


@dataclass
class PromptSend:
    """One request's prompt, from its arrival until it has been sent. It has either `assigned` or `call`."""

    request: Any
    ticket: Ticket
    assigned: AssignedChoice | None = None
    call: Call | None = None
    is_of_first_prompt: bool = False  # of its call, so its reply may be the one that carries the offer
    asked_at: float | None = None
    started_at: float | None = None  # when vLLM first gave it blocks
    cached: int = 0
    release_reason: str = ""  # once nobody is to have it


@dataclass(frozen=True)
class HeldBlocks:
    send: PromptSend
    blocks: frozenset[int]  # vLLM's
    pin: SchedulerPin
    outcomes: RankOutcomes


class Sends:
    def __init__(
        self,
        vllm_config: Any,
        manager: Any,
        groups: list[CacheGroup],
        reader: TableReader,
        addresses: list[str],
        settings: Settings,
        records: HandoffRecords,
    ) -> None:
        self._vllm_config = vllm_config
        self._manager = manager
        self._groups = groups
        self._reader = reader
        self._addresses = addresses
        self._settings = settings
        self._records = records
        self._shares_a_port = shares_a_port(vllm_config.parallel_config)
        self._calls = Calls(lambda call: call in self._unfinished_calls())
        self._orders = SendOrders()
        # Other threads read these.
        self.unfinished: dict[str, PromptSend] = {}
        self.unwanted: set[str] = set()  # their handoffs have ended, and the gateway has yet to abort them
        self.held: dict[str, HeldBlocks] = {}

    def add_assigned(self, request: Any, assigned: AssignedChoice) -> None:
        send = PromptSend(request, Ticket(assigned.handoff_id, cut_of(request)), assigned=assigned)
        self._orders.expectations[request.request_id] = send.ticket
        self._add(send)

    def add_for_offer(self, request: Any) -> None:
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
        self._add(PromptSend(request, ticket, call=call, is_of_first_prompt=place.prompt == 0))

    def must_wait(self, request: Any) -> bool:
        """Whether vLLM must give it no blocks for now."""
        if request.request_id in self.unwanted:
            return True
        send = self.unfinished.get(request.request_id)
        return send is not None and send.assigned is not None and send.asked_at is None

    def allocated(self, request: Any) -> None:
        send = self.unfinished.get(request.request_id)
        if send is not None and send.started_at is None:
            send.started_at = time.monotonic()
            send.cached = min(request.prefill_stats.num_cached_tokens, send.ticket.cut)

    def finish(self, request: Any, tables: Tables) -> tuple[bool, Offer | None]:
        """Whether vLLM must hold the request's blocks, and what its reply should carry."""
        request_id = request.request_id
        self.unwanted.discard(request_id)
        send = self.unfinished.pop(request_id, None)
        if send is None:
            return False, None
        try:
            kv_slice = self._slice_of(send, tables)
        except HandoffError as error:
            self._give_up(send, error)
            return False, None
        pin = SchedulerPin(self._manager, self._groups, request)
        self.held[request_id] = HeldBlocks(send, blocks_of(tables), pin, RankOutcomes(len(self._addresses)))
        self._orders.sends[request_id] = SendOrder(send.ticket, kv_slice, request.lora_request)
        if send.assigned is not None:
            send.assigned.publish(_report(send, self._manager.estimate_cached_tokens(request)))
        return True, self._offer(send)

    def make_room(self) -> None:
        """vLLM can run nothing. Unless some blocks are about to be freed anyway, give up the newest that are held."""
        sends = [held.send for held in self.held.values()]
        unfinished = self._unfinished_calls()
        if sends and all(send.call in unfinished and not send.release_reason for send in sends):
            sends[-1].release_reason = LEFT_TO_DECODE

    def take_orders(self) -> SendOrders:
        orders = self._orders
        self._orders = SendOrders()
        for request_id, send in self.unfinished.items():
            if send.assigned is not None and send.started_at is not None:
                orders.renewed.add(request_id)
        unfinished = self._unfinished_calls()
        for request_id, held in self.held.items():
            revocation = _revocation(held)
            if isinstance(revocation, ContractError):
                orders.violations[request_id] = revocation
            elif revocation:
                orders.cancels[request_id] = revocation
            if held.send.call in unfinished:
                orders.renewed.add(request_id)
        return orders

    def hear_asked(self, request_id: str, seconds_ago: float) -> None:
        """One rank's word is enough, since decode reserves on all of its ranks at once."""
        send = self.unfinished.get(request_id)
        if send is None or send.asked_at is not None:
            return
        send.asked_at = time.monotonic() - seconds_ago
        if not send.ticket.cut:
            error = HandoffError(f"prefill has nothing to hand off. {why_no_cut(send.request)}")
            self.hear_ended_early(request_id, error)

    def hear_ended_early(self, request_id: str, error: DisaggError) -> None:
        """If its blocks have been ordered sent meanwhile, that rank will give this error again, as a result."""
        send = self.unfinished.pop(request_id, None)
        if send is not None:
            self.unwanted.add(request_id)
            self._give_up(send, error)

    def hear(self, request_id: str, results: list[Result]) -> None:
        held = self.held[request_id]
        for result in results:
            if held.outcomes.add(result):
                self._orders.cancels[request_id] = f"another rank failed: {result}"
        if not held.outcomes.is_complete:
            return
        del self.held[request_id]
        self._records.record(held.send.ticket.handoff_id, held.outcomes.result)
        if held.send.call is not None and was_cancelled_because(held.outcomes.result, TURNED_AWAY):
            for sibling in self.held.values():
                if sibling.send.call is held.send.call:
                    sibling.send.release_reason = "its request has ended"

    def _add(self, send: PromptSend) -> None:
        self.unfinished[send.request.request_id] = send
        if send.ticket.cut and any(group.window or group.is_state for group in self._groups):
            self._stop_at(send.request, send.ticket.cut)

    def _unfinished_calls(self) -> set[Call]:
        return {send.call for send in self.unfinished.values() if send.call is not None}

    def _give_up(self, send: PromptSend, error: DisaggError) -> None:
        """It will never have blocks to send."""
        self._records.record(send.ticket.handoff_id, error)
        if send.assigned is not None:
            self._orders.cancels[send.request.request_id] = str(error)
            send.assigned.publish(error)

    def _slice_of(self, send: PromptSend, tables: Tables) -> Slice:
        request = send.request
        if request.status not in _FINISHED_NORMALLY or request.num_computed_tokens < send.ticket.cut:
            raise HandoffCancelledError("the request ended on prefill before its prompt was computed", ABORTED)
        kv_slice = self._reader.slice_of(request, tables, send.ticket.cut)
        if any(group.is_state for group in self._groups):  # what vLLM computed, for the validator to compare
            kv_slice = dataclasses.replace(kv_slice, seed_position=request.num_computed_tokens)
        return kv_slice

    def _offer(self, send: PromptSend) -> Offer | None:
        call = send.call
        if call is None or not send.is_of_first_prompt:
            return None
        call.has_offered = True
        offer = Offer(
            remote_request_id=call.first_handoff_id,
            remote_num_tokens=send.ticket.cut,
            remote_sources=self._addresses,
            remote_lease=self._settings.lease,
            remote_cached_tokens=send.cached,
            remote_choices=call.choices,
            remote_later_prompts=call.holds_later_prompts,
        )
        return offer.signed(self._settings.security)

    def _stop_at(self, request: Any, cut: int) -> None:
        """State cannot be rewound, nor a window's oldest block had back, so prefill must not run the last token."""
        request.prompt_token_ids = request.prompt_token_ids[:cut]  # a copy, since siblings may share the list
        del request._all_token_ids[cut:]
        request.num_prompt_tokens = cut
        request.max_tokens = 1
        if hasattr(request, "truncate_block_hashes") and request.block_hashes:
            hash_block_size = self._manager.block_pool.hash_block_size
            request.truncate_block_hashes(hash_block_size, self._vllm_config.num_hash_lookahead_tokens)


def _report(send: PromptSend, now_cached: int) -> Report:
    """`now_cached` is how many of the request's tokens are in the prefix cache, now that it has finished."""
    created = min(now_cached, send.request.num_prompt_tokens) - send.cached
    report = Report(prefill_cached_tokens=send.cached, created_cache_tokens=max(0, created))
    if send.asked_at is not None and send.started_at is not None:
        report.queue_ms = milliseconds(send.started_at - send.asked_at)
        report.prefill_ms = milliseconds(time.monotonic() - send.started_at)
    return report


def _revocation(held: HeldBlocks) -> ContractError | str:
    """Why the handoff must not be sealed, if it must not: a violation, or the reason for a cancel."""
    send = held.send
    broken = held.pin.revocation()
    if isinstance(broken, ContractError):
        return broken
    if broken is not None:
        return str(broken)
    if send.release_reason:
        return send.release_reason
    if send.call is not None and not (send.is_of_first_prompt or send.call.holds_later_prompts):
        return LEFT_TO_DECODE
    return ""


def shares_a_port(parallel_config: Any) -> bool:
    """Whether this is one of several data-parallel ranks behind one HTTP port."""
    return parallel_config.data_parallel_size > 1 and not parallel_config.data_parallel_external_lb
