"""Picks a request's workers and mints its ticket. It does no I/O.

With `kv_aware`, the prefill worker picked has the least `queued + RECENT * recent - CACHED * cached`, all in tokens.
A cached token outweighs a queued one because computing it again also evicts another. But for a worker with over `HOT`
times its share of recent work it counts only once, or a prefix that every prompt has would draw them all there. The
decode worker picked has the fewest requests, where having the whole prompt cached counts as `CACHED_REQUESTS` fewer.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from disagg.config.schema import RoutingConfig
from disagg.coordinator.registry import Member, Registry
from disagg.coordinator.table import Mask
from disagg.errors import OverloadedError, RequestError, UnavailableError
from disagg.index.prefixes import Match
from disagg.v1 import contract_pb2
from disagg.v1 import coordinator_pb2 as pb

CACHED, RECENT, HOT, CACHED_REQUESTS = 16.0, 0.1, 1.25, 2.0
MEMORY = 32  # requests for each prefill worker, over which recent work fades to 1/e


class Hits(NamedTuple):
    """A hint of what each worker has cached. Nothing but speed depends on its being right."""

    main: Sequence[Match] = ()  # what a handoff need not send
    usable: Sequence[Match] = ()  # what a worker need not compute


_NO_HITS = Hits()


class Router:
    def __init__(self, registry: Registry, config: RoutingConfig, new_id: Callable[[], str]) -> None:
        self._registry, self._table, self._config, self._new_id = registry, registry.table, config, new_id
        self._turns = itertools.count(1)

    def pair(self, request: pb.PairRequest, hits: Hits = _NO_HITS) -> pb.Pairing:
        """The cut leaves decode the prompt's last token, so that all sampling is done there."""
        table, length, cut = self._table, request.prompt_tokens, request.prompt_tokens - 1
        decoders = self._decoders(request, untried := self._untried(request))
        is_aware = self._config.policy == "kv_aware"
        held = table.spread(hits.main if is_aware else (), cut)
        usable = table.spread(hits.usable, cut) if is_aware and hits.usable != hits.main else held
        decode_costs = table.requests - CACHED_REQUESTS / length * held
        decode = self._best(decoders, decode_costs)
        if cut == 0 or length - usable[decode.row] <= self._config.local_prefill_tokens:
            return self._pairing(decode)

        prefills = (table.taking == pb.ROLE_PREFILL) & untried
        fitting = prefills & (cut <= table.max_tokens)
        costs, count = table.queued, max(1, int(np.count_nonzero(prefills)))
        if is_aware:
            is_hot = table.recent > HOT * (table.recent @ prefills) / count
            costs = costs + RECENT * table.recent - np.where(is_hot, 1, CACHED) * usable
        if not (found := self._best_pair(fitting & (table.requests < table.capacity), costs, decoders)):
            return self._pairing(decode, fallback=self._why_alone(request, decode, decoders, prefills))
        prefill, partners = found
        self._count(prefill)
        table.queued[prefill.row] += cut - usable[prefill.row]
        table.recent *= 1 - 1 / (MEMORY * count)
        table.recent[prefill.row] += cut - usable[prefill.row]
        ticket = contract_pb2.Ticket(handoff_id=self._new_id(), cut=cut)
        return self._pairing(self._best(partners, decode_costs), prefill=prefill.worker.peer, ticket=ticket)

    def has_pair(self, request: pb.PairRequest) -> bool:
        """Whether any two workers that it has not lost have passed their probe."""
        lost, taking = set(map(self._registry.find, request.lost)), self._table.taking
        usable = (member for member in self._registry.rows.values() if taking[member.row] and member not in lost)
        return any(taking[other.row] and other not in lost for member in usable for other in member.partners)

    def _untried(self, request: pb.PairRequest) -> Mask:
        untried = np.ones(self._table.size, bool)
        for member in filter(None, map(self._registry.find, request.lost)):
            untried[member.row] &= not member.ready  # or its row may be another's by now
        return untried

    def _decoders(self, request: pb.PairRequest, untried: Mask) -> Mask:
        table, length = self._table, request.prompt_tokens + max(1, request.max_tokens)
        if request.prompt_tokens < 1:
            raise RequestError("The prompt is empty.", "prompt")
        if not (ready := table.taking == pb.ROLE_DECODE).any():
            raise UnavailableError("No decode worker is ready.")
        if not (serving := ready & table.named(table.model, request.model.config_digest)).any():
            served = self._registry.rows[int(ready.argmax())].worker.model.name
            raise UnavailableError(f"The workers serve {served}, not {request.model.name}.")
        if not (serving := serving & table.named(table.weights, request.weights)).any():
            raise UnavailableError("No decode worker has the weights that this answer was begun with.")
        if not (fitting := serving & (length <= table.max_tokens)).any():
            raise RequestError(
                f"The maximum context length is {table.max_tokens[serving].max():.0f} tokens, but the request needs "
                f"{length}: {request.prompt_tokens} in the prompt and {length - request.prompt_tokens} to generate.",
                "prompt",
            )
        if not (free := fitting & (table.requests < table.capacity)).any():
            raise OverloadedError("Every decode worker's queue is full, at decode.max_queued.")
        fresh: Mask = free & untried
        return fresh if fresh.any() else free

    def _best(self, among: Mask, costs: NDArray[np.float64]) -> Member:
        """Ties go to the one picked longest ago."""
        rows = among.nonzero()[0]
        if self._config.policy != "round_robin":
            rows = rows[(theirs := costs[rows]) == theirs[theirs.argmin()]]
        return self._registry.rows[int(rows[self._table.picked_at[rows].argmin()])]

    def _best_pair(self, prefills: Mask, costs: NDArray[np.float64], decoders: Mask) -> tuple[Member, Mask] | None:
        """The best prefill worker that has partners among `decoders`, and those."""
        prefills, partners = prefills.copy(), np.zeros_like(decoders)
        while prefills.any():
            prefill = self._best(prefills, costs)
            partners[prefill.partner_rows] = True
            if (partners := partners & decoders).any():
                return prefill, partners
            prefills[prefill.row] = False
        return None

    def _why_alone(self, request: pb.PairRequest, decode: Member, decoders: Mask, prefills: Mask) -> str:
        """Raises, if decode should not compute the prompt in their place."""
        if largest := self._best_pair(prefills, -self._table.max_tokens, decoders):
            if self._best_pair(
                prefills & (request.prompt_tokens - 1 <= self._table.max_tokens), self._table.queued, decoders
            ):
                raise OverloadedError("Every prefill worker's queue is full, at prefill.max_queued.")
            if request.resumed:
                return ""
            most = f"prefill.cache_size allows at most {1 + largest[0].worker.max_tokens}"
            raise RequestError(f"The prompt has {request.prompt_tokens} tokens, but {most}.", "prompt")
        for prefill, pair in decode.pairs.items():
            if pair in self._registry.unproven:
                return f"{decode.id} has not reached {prefill.id}: {pair.failure or 'its probe has yet to end'}"
        for prefill, other, error in self._registry.mismatches():
            if other is decode:
                return f"{prefill.id} and {decode.id} cannot pair: {error}"
        return "no prefill worker is ready"

    def _count(self, member: Member) -> None:
        self._table.picked_at[member.row] = next(self._turns)
        self._table.requests[member.row] += 1

    def _pairing(self, decode: Member, fallback: str = "", **handoff: Any) -> pb.Pairing:
        self._count(decode)
        known: dict[str, Any] = {"max_tokens": decode.worker.max_tokens, "weights": decode.worker.layout.weights}
        return pb.Pairing(decode=decode.worker.peer, fallback=fallback or None, **known, **handoff)
