"""Picks a request's workers, by compatibility and then by load, and mints its ticket. It does no I/O."""

import itertools
from collections.abc import Callable
from typing import Any

from disagg.config.schema import RoutingConfig
from disagg.coordinator.registry import Member, Registry
from disagg.errors import OverloadedError, RequestError, UnavailableError
from disagg.v1 import contract_pb2
from disagg.v1 import coordinator_pb2 as pb


class Router:
    def __init__(self, registry: Registry, config: RoutingConfig, new_id: Callable[[], str]) -> None:
        self._registry, self._config, self._new_id = registry, config, new_id
        self._turns = itertools.count(1)

    def pair(self, request: pb.PairRequest) -> pb.Pairing:
        """The cut leaves decode the prompt's last token, so that all sampling is done there."""
        lost, cut = {self._registry.find(peer) for peer in request.lost}, request.prompt_tokens - 1
        decoders = self._decoders(request, lost)
        if cut == 0 or request.prompt_tokens <= self._config.local_prefill_tokens:
            return _pairing(self._pick(decoders, _requests))

        usable = set(decoders)
        prefills = [p for p in self._taking(pb.ROLE_PREFILL) if p not in lost and not usable.isdisjoint(p.partners)]
        fitting = [prefill for prefill in prefills if cut <= prefill.worker.max_tokens]
        if prefills and not fitting and not request.resumed:
            most = 1 + max(prefill.worker.max_tokens for prefill in prefills)
            problem = f"The prompt has {request.prompt_tokens} tokens, but prefill.cache_size allows at most {most}."
            raise RequestError(problem, "prompt")
        if not fitting:
            decode = self._pick(decoders, _requests)
            return _pairing(decode, fallback=self._why_alone(decode, prefills))
        prefill = self._pick(_with_room(fitting, "prefill"), lambda member: member.load.queued_tokens)
        decode = self._pick([decode for decode in prefill.partners if decode in usable], _requests)
        prefill.load.queued_tokens += cut
        ticket = contract_pb2.Ticket(handoff_id=self._new_id(), cut=cut)
        return _pairing(decode, prefill=prefill.worker.peer, ticket=ticket)

    def has_pair(self, request: pb.PairRequest) -> bool:
        """Whether any two workers that it has not lost have passed their probe."""
        lost = {self._registry.find(peer) for peer in request.lost}
        prefills = (prefill for prefill in self._registry.ready(pb.ROLE_PREFILL) if prefill not in lost)
        return any(not (p.load.draining or d.load.draining or d in lost) for p in prefills for d in p.partners)

    def _taking(self, role: int) -> list[Member]:
        return [member for member in self._registry.ready(role) if not member.load.draining]

    def _decoders(self, request: pb.PairRequest, lost: set[Member | None]) -> list[Member]:
        if request.prompt_tokens < 1:
            raise RequestError("The prompt is empty.", "prompt")
        if not (ready := self._taking(pb.ROLE_DECODE)):
            raise UnavailableError("No decode worker is ready.")
        wanted = request.model.config_digest
        if not (serving := [member for member in ready if wanted in ("", member.worker.model.config_digest)]):
            raise UnavailableError(f"The workers serve {ready[0].worker.model.name}, not {request.model.name}.")
        length = request.prompt_tokens + max(1, request.max_tokens)
        if not (fitting := [member for member in serving if length <= member.worker.max_tokens]):
            raise RequestError(
                f"The maximum context length is {max(member.worker.max_tokens for member in serving)} tokens, but the "
                f"request needs {length}: {request.prompt_tokens} in the prompt and {length - request.prompt_tokens} "
                "to generate.",
                "prompt",
            )
        return _with_room([member for member in fitting if member not in lost] or fitting, "decode")

    def _pick(self, members: list[Member], load: Callable[[Member], int]) -> Member:
        """Ties go to the one picked longest ago."""
        by_load = self._config.policy != "round_robin"
        member = min(members, key=lambda member: (load(member) if by_load else 0, member.picked_at))
        member.picked_at = next(self._turns)
        member.load.requests += 1  # an estimate, until its next heartbeat
        return member

    def _why_alone(self, decode: Member, too_small: list[Member]) -> str:
        if too_small:
            return "no prefill worker can hold the prompt and its answer so far"
        for prefill, pair in decode.pairs.items():
            if pair in self._registry.unproven:
                return f"{decode.id} has not reached {prefill.id}: {pair.failure or 'its probe has yet to end'}"
        for prefill, other, error in self._registry.mismatches():
            if other is decode:
                return f"{prefill.id} and {decode.id} cannot pair: {error}"
        return "no prefill worker is ready"


def _with_room(members: list[Member], role: str) -> list[Member]:
    if free := [member for member in members if not 0 < member.worker.capacity <= member.load.requests]:
        return free
    raise OverloadedError(f"Every {role} worker's queue is full, at {role}.max_queued.")


def _pairing(decode: Member, **rest: Any) -> pb.Pairing:
    return pb.Pairing(decode=decode.worker.peer, max_tokens=decode.worker.max_tokens, **rest)


def _requests(member: Member) -> int:
    return member.load.requests
