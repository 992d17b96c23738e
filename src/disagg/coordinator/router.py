"""Picks a request's workers and mints its handoff's id. It does no I/O.

With `kv_aware`, the prefill worker picked has the least `queued + RECENT * recent - CACHED * cached`, all in tokens.
A cached token outweighs a queued one because computing it again also evicts another. But for a worker with over `HOT`
times its share of recent work it counts only once, or a prefix that every prompt has would draw them all there. The
decode worker picked has the fewest requests, where having the whole prompt cached counts as `CACHED_REQUESTS` fewer.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from disagg.config.schema import RoutingConfig
from disagg.coordinator.registry import Member, Registry
from disagg.coordinator.table import Column, Mask
from disagg.errors import OverloadedError, UnavailableError
from disagg.index.prefixes import Match
from disagg.v1 import coordinator_pb2 as pb

CACHED = 16.0
RECENT = 0.1
HOT = 1.25
CACHED_REQUESTS = 2.0
MEMORY = 32  # requests for each prefill worker, over which recent work fades to 1/e
_MOST_CHOICES = 8  # of a request, that count before a heartbeat confirms them. Its worker may yet refuse it


class Hits(NamedTuple):
    """A hint of what each worker has cached. Nothing but speed depends on its being right."""

    main: Sequence[Match] = ()  # what a handoff need not send
    usable: Sequence[Match] = ()  # what a worker need not compute


_NO_HITS = Hits()


class Router:
    def __init__(self, registry: Registry, config: RoutingConfig, new_id: Callable[[], str]) -> None:
        self._registry = registry
        self._table = registry.table
        self._config = config
        self._new_id = new_id
        self._picks = itertools.count(1)

    def pair(self, request: pb.PairRequest, hits: Hits = _NO_HITS) -> pb.Pairing:
        table = self._table
        length = max(1, request.prompt_tokens)
        cut = length - 1
        untried = self._untried(request)
        decodes = self._decode_candidates(request, untried)
        held, usable = self._cached_tokens(hits, cut)

        decode_costs = table.requests - CACHED_REQUESTS / length * held
        decode = self._best(decodes, decode_costs)
        if request.decode_only:
            return self._assign_decode(decode, request)
        if cut == 0:
            return self._assign_decode(decode, request, local="the prompt has one token")
        if length - usable[decode.row] <= self._config.local_prefill_tokens:
            return self._assign_decode(decode, request, local="the prompt is within routing.local_prefill_tokens")

        prefills = (table.role == pb.ROLE_PREFILL) & untried
        longest = self._longest_cut(prefills, decodes)
        if longest is None:
            return self._assign_decode(decode, request, fallback=self._why_unpaired(decode))
        if request.resumed and cut > longest:
            return self._assign_decode(decode, request, local="the answer so far is too long for prefill")

        pool_size = int(np.count_nonzero(prefills))
        with_room = prefills & (min(cut, longest) <= table.max_tokens) & (table.requests < table.capacity)
        found = self._best_pair(with_room, self._prefill_costs(prefills, pool_size, usable), decodes)
        if found is None:
            raise OverloadedError("Every prefill worker's queue is full, at prefill.max_queued.")
        prefill, partners = found
        self._assign_prefill(prefill, request, min(cut, longest) - usable[prefill.row], pool_size)
        pairing = self._assign_decode(self._best(partners, decode_costs), request)
        pairing.prefill.CopyFrom(prefill.worker.peer)
        return pairing

    def wants_tokens(self) -> bool:
        """Whether a prompt's tokens could change where it goes. If not, a gateway need not work them out."""
        has_choice = any(self._registry.count(role) > 1 for role in (pb.ROLE_PREFILL, pb.ROLE_DECODE))
        return has_choice or self._config.local_prefill_tokens > 0

    def has_pair(self, request: pb.PairRequest) -> bool:
        """Whether any two workers that the request has not lost have passed their probe."""
        lost = {self._registry.find(peer) for peer in request.lost}

        def is_usable(member: Member) -> bool:
            return self._table.takes_requests(member.row) and member not in lost

        for member in self._registry.rows.values():
            if is_usable(member) and any(is_usable(partner) for partner in member.partners):
                return True
        return False

    def _untried(self, request: pb.PairRequest) -> Mask:
        untried = np.ones(self._table.size, bool)
        for peer in request.lost:
            member = self._registry.find(peer)
            if member and member.ready:  # or its row may be another's by now
                untried[member.row] = False
        return untried

    def _decode_candidates(self, request: pb.PairRequest, untried: Mask) -> Mask:
        """The decode workers that can take the request. Raises the reason if there are none.

        A request that seems too long for all goes to the largest, since only an engine knows its true length.
        """
        table = self._table
        ready = table.role == pb.ROLE_DECODE
        if not ready.any():
            raise UnavailableError("No decode worker is ready.")

        holder = self._registry.members.get(request.decode)
        if holder and holder.ready and ready[holder.row]:
            ready = np.arange(table.size) == holder.row
        with_model = ready & table.has_name(table.model, request.model.config_digest)
        if not with_model.any():
            served = self._registry.rows[int(ready.argmax())].worker.model.name
            raise UnavailableError(f"The workers serve {served}, not {request.model.name}.")
        with_weights = with_model & table.has_name(table.weights, request.weights)
        if not with_weights.any():
            raise UnavailableError("No decode worker has the weights that this answer was begun with.")

        length = min(request.prompt_tokens + max(1, request.max_tokens), table.max_tokens[with_weights].max())
        fitting = with_weights & (length <= table.max_tokens)
        with_room: Mask = fitting & (table.requests < table.capacity)
        if not with_room.any():
            raise OverloadedError("Every decode worker's queue is full, at decode.max_queued.")
        fresh = with_room & untried
        return fresh if fresh.any() else with_room

    def _cached_tokens(self, hits: Hits, cut: int) -> tuple[Column, Column]:
        """For each row, the tokens that a handoff need not send to it, and those that it need not compute."""
        if self._config.policy != "kv_aware":
            hits = _NO_HITS
        held = self._table.cached_tokens(hits.main, cut)
        if hits.usable == hits.main:
            return held, held
        return held, self._table.cached_tokens(hits.usable, cut)

    def _prefill_costs(self, prefills: Mask, pool_size: int, cached: Column) -> Column:
        table = self._table
        if self._config.policy != "kv_aware":
            return table.queued
        is_hot = table.recent > HOT * (table.recent @ prefills) / pool_size
        return table.queued + RECENT * table.recent - np.where(is_hot, 1, CACHED) * cached

    def _best(self, among: Mask, costs: Column) -> Member:
        """The worker with the least cost. Ties go to the one picked longest ago."""
        rows = among.nonzero()[0]
        if self._config.policy != "round_robin":
            their_costs = costs[rows]
            rows = rows[their_costs == their_costs[their_costs.argmin()]]
        row = rows[self._table.picked_at[rows].argmin()]
        return self._registry.rows[int(row)]

    def _best_pair(self, prefills: Mask, costs: Column, decodes: Mask) -> tuple[Member, Mask] | None:
        """The best prefill worker that has partners among `decodes`, and those partners."""
        remaining = prefills.copy()
        while remaining.any():
            prefill = self._best(remaining, costs)
            partners = np.zeros_like(decodes)
            partners[prefill.partner_rows] = True
            partners &= decodes
            if partners.any():
                return prefill, partners
            remaining[prefill.row] = False
        return None

    def _longest_cut(self, prefills: Mask, decodes: Mask) -> int | None:
        """The most that any prefill worker with a partner among `decodes` can hold. None if there is no such worker."""
        remaining = prefills.copy()
        while remaining.any():
            row = int(np.where(remaining, self._table.max_tokens, -np.inf).argmax())
            prefill = self._registry.rows[row]
            if decodes[prefill.partner_rows].any():
                return prefill.worker.max_tokens
            remaining[row] = False
        return None

    def _why_unpaired(self, decode: Member) -> str:
        for prefill, pair in decode.pairs.items():
            if pair in self._registry.unproven:
                return f"{decode.id} has not reached {prefill.id}: {pair.failure or 'its probe has yet to end'}"
        for prefill, other, error in self._registry.mismatches():
            if other is decode:
                return f"{prefill.id} and {decode.id} cannot pair: {error}"
        return "no prefill worker is ready"

    def _assign_prefill(self, prefill: Member, request: pb.PairRequest, tokens: float, pool_size: int) -> None:
        """Count the `tokens` that it is to compute, ahead of its next heartbeat."""
        self._count_request(prefill, request)
        self._table.queued[prefill.row] += tokens
        self._table.recent *= 1 - 1 / (MEMORY * pool_size)
        self._table.recent[prefill.row] += tokens

    def _assign_decode(
        self, decode: Member, request: pb.PairRequest, *, local: str | None = None, fallback: str | None = None
    ) -> pb.Pairing:
        """A pairing that has no prefill worker yet."""
        self._count_request(decode, request)
        worker = decode.worker
        return pb.Pairing(
            handoff_id=self._new_id(), decode=worker.peer, weights=worker.layout.weights, local=local, fallback=fallback
        )

    def _count_request(self, member: Member, request: pb.PairRequest) -> None:
        self._table.picked_at[member.row] = next(self._picks)
        self._table.requests[member.row] += min(max(1, request.choices), _MOST_CHOICES)
