"""Picks a request's workers, by compatibility and then by load, and mints its ticket. It does no I/O."""

import itertools
from collections.abc import Callable
from typing import Any

from disagg.config.schema import RoutingConfig
from disagg.coordinator.registry import Member, Registry
from disagg.errors import RequestError, UnavailableError
from disagg.v1 import contract_pb2
from disagg.v1 import coordinator_pb2 as pb


class Router:
    def __init__(self, registry: Registry, config: RoutingConfig, new_id: Callable[[], str]) -> None:
        self._registry, self._config, self._new_id = registry, config, new_id
        self._turns = itertools.count(1)

    def pair(self, request: pb.PairRequest) -> pb.Pairing:
        """The cut leaves decode the prompt's last token, so that all sampling is done there."""
        decoders, cut = self._decoders(request), request.prompt_tokens - 1
        if cut == 0 or request.prompt_tokens <= self._config.local_prefill_tokens:
            return _pairing(self._pick(decoders, _requests))

        partners = {decode: self._registry.partners(decode) for decode in decoders}
        if not any(partners.values()):
            decode = self._pick(decoders, _requests)
            return _pairing(decode, fallback=self._why_alone(decode))
        fitting = {decode: [p for p in prefills if cut <= p.worker.max_tokens] for decode, prefills in partners.items()}
        if not any(fitting.values()):
            most = 1 + max(prefill.worker.max_tokens for prefills in partners.values() for prefill in prefills)
            problem = f"The prompt has {request.prompt_tokens} tokens, but prefill.cache_size allows at most {most}."
            raise RequestError(problem, "prompt")
        decode = self._pick([decode for decode in decoders if fitting[decode]], _requests)
        prefill = self._pick(fitting[decode], lambda member: member.load.queued_tokens)
        prefill.load.queued_tokens += cut
        ticket = contract_pb2.Ticket(handoff_id=self._new_id(), cut=cut)
        return _pairing(decode, prefill=prefill.worker.peer, ticket=ticket)

    def _decoders(self, request: pb.PairRequest) -> list[Member]:
        if request.prompt_tokens < 1:
            raise RequestError("The prompt is empty.", "prompt")
        if not (ready := self._registry.ready(pb.ROLE_DECODE)):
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
        return fitting

    def _pick(self, members: list[Member], load: Callable[[Member], int]) -> Member:
        """Ties go to the one picked longest ago."""
        by_load = self._config.policy != "round_robin"
        member = min(members, key=lambda member: (load(member) if by_load else 0, member.picked_at))
        member.picked_at = next(self._turns)
        member.load.requests += 1  # an estimate, until its next heartbeat
        return member

    def _why_alone(self, decode: Member) -> str:
        for prefill, other, error in self._registry.mismatches():
            if other is decode:
                return f"{prefill.id} and {decode.id} cannot pair: {error}"
        return "no prefill worker is ready"


def _pairing(decode: Member, **rest: Any) -> pb.Pairing:
    return pb.Pairing(decode=decode.worker.peer, max_tokens=decode.worker.max_tokens, **rest)


def _requests(member: Member) -> int:
    return member.load.requests
