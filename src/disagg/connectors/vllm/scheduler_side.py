"""The connector's half in vLLM's scheduler: it turns requests' block tables into slices.

The cut is always one token short of the prompt's end. vLLM holds a finished prefill's blocks until every rank reports
the send, and neither caches nor decodes from a destination's until every rank reports the load.
"""

import dataclasses
import logging
import secrets
import time
from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from pydantic import ValidationError
from vllm.v1.request import RequestStatus

from disagg import wire
from disagg.connectors.vllm.groups import CacheGroup
from disagg.connectors.vllm.messages import Greeting, Orders, Outcomes
from disagg.contract.layout import Layout
from disagg.contract.slices import Slice, Ticket
from disagg.errors import ContractError, DisaggError, RequestError, Violation
from disagg.transfer.handoff import Receipt, blame
from disagg.v1 import coordinator_pb2
from disagg.v1 import worker_pb2 as pb
from disagg.vllm_protocol import Offer, Settings

log = logging.getLogger("vllm.disagg")  # under vLLM's logger, so that it follows vLLM's settings
REPORTS = 16384  # kept for the gateway to fetch
_NULL_BLOCK = 0


@dataclasses.dataclass
class _Request:
    cut: int
    is_source: bool
    offer: Offer | DisaggError | None = None  # destination: until its load is ordered
    renew_at: float = 0.0
    cached: int = 0
    handoff_id: str = ""
    is_unwanted: bool = False
    blocks: int = 0  # of vLLM's, that its handoff holds
    outcomes: list[Receipt | DisaggError] = dataclasses.field(default_factory=list)


class SchedulerSide:
    layout: Layout  # once the ranks have greeted it
    addresses: list[str]

    def __init__(self, vllm_config: Any, kv_cache_config: Any, groups: list[CacheGroup], settings: Settings) -> None:
        self._vllm_config, self._kv_cache_config, self._groups = vllm_config, kv_cache_config, groups
        self._lease, self._roles = settings.kv_lease_duration, vllm_config.kv_transfer_config
        self._orders, self._security = Orders(), settings.security
        self._requests: dict[str, _Request] = {}  # those whose handoff has yet to begin
        self._moving: dict[str, _Request] = {}
        # Other threads read these, and call the next three methods.
        self.live: dict[str, Any] = {}
        self.reports: OrderedDict[str, pb.HandoffOutcome] = OrderedDict()
        self.transports: frozenset[str] = frozenset()
        self.fallbacks = 0

    @property
    def queued_tokens(self) -> int:
        return sum(max(0, r.num_prompt_tokens - r.num_computed_tokens) for r in list(self.live.values()))

    def moving(self) -> list[tuple[coordinator_pb2.Progress, int]]:
        """Each handoff under way, and how many blocks it holds."""
        return [
            (
                coordinator_pb2.Progress(
                    handoff_id=r.handoff_id, cut=r.cut, computed=r.cut, stage="transfer" * r.is_source
                ),
                r.blocks,
            )
            for r in list(self._moving.values())
        ]

    def release(self, handoff_id: str) -> None:
        for known in list(self._moving.values()):
            known.is_unwanted |= known.handoff_id == handoff_id

    def greet(self, greetings: Mapping[int, Greeting]) -> None:
        self.layout, self.addresses = greetings[0].layout, [greetings[rank].address for rank in sorted(greetings)]

    def add(self, request: Any) -> None:
        self.live[request.request_id] = request
        params, cut = request.kv_transfer_params or {}, len(request.prompt_token_ids or ()) - 1
        # Embeddings have no hash to check. A request for prompt logprobs computes its whole prompt in any case.
        can_move = cut >= 1 and request.prompt_embeds is None and not _skips_caches(request)
        if params.get("do_remote_prefill") and can_move:
            self._requests[request.request_id] = _Request(cut, False, self._read_offer(params))
        elif params.get("do_remote_prefill"):  # also how vLLM says that it has turned a request away
            self._decline(self._read_offer(params))
        elif params.get("do_remote_decode") and can_move and self._roles.is_kv_producer:
            self._requests[request.request_id] = _Request(cut, True)
            if any(group.window or group.is_state for group in self._groups):
                self._stop_at(request, cut)

    def lacking(self, request: Any, cached: int) -> int:
        """How many tokens a handoff would bring, beyond those that are `cached` here."""
        if (known := self._requests.get(request.request_id)) is None:
            return 0
        known.cached = cached
        return 0 if known.is_source else max(0, known.cut - cached)

    def allocated(self, request: Any, blocks: Any, lacking: int) -> None:
        if (known := self._requests.get(request.request_id)) is None or known.is_source:
            return None
        offer = self._requests.pop(request.request_id).offer
        known.handoff_id = offer.remote_request_id if isinstance(offer, Offer) else ""
        if not lacking:
            self._decline(offer)
            return self._report(known)
        self._moving[request.request_id], known.blocks = known, _count_blocks(blocks.get_block_ids())
        try:
            if not isinstance(offer, Offer):
                raise offer or RequestError("there is no offer")
            if known.cached + lacking != known.cut:
                raise ContractError(Violation.END_MISMATCH, "the end of vLLM's load", known.cached + lacking, known.cut)
            shared = [{block.block_id for block in held if block.block_hash is not None} for held in blocks.blocks]
            piece = self._slice(request, blocks.get_block_ids(), known.cut, known.cached, shared)
            self._orders.loads[request.request_id] = offer, piece
        except DisaggError as error:
            self._orders.loads[request.request_id] = error.with_traceback(None)
            self._decline(offer)
        return None

    def finished(self, request: Any, tables: Sequence[Sequence[int]]) -> Offer | None:
        """With an offer, vLLM must keep the request's blocks."""
        self.live.pop(request.request_id, None)
        if (known := self._requests.pop(request.request_id, None)) is None:
            return None
        self._decline(known.offer)
        normally = request.status in (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)
        if not (known.is_source and normally and request.num_computed_tokens >= known.cut):
            return None
        try:
            piece = self._slice(request, tables, known.cut, 0, [()] * len(tables))
        except ContractError as error:
            log.error("request %r cannot be handed off: %s", request.request_id, error)
            return None
        if any(group.is_state for group in self._groups):  # what vLLM computed, for the validator to compare
            piece = dataclasses.replace(piece, seed_position=request.num_computed_tokens)
        known.handoff_id, self._moving[request.request_id] = secrets.token_hex(8), known
        known.blocks = _count_blocks(tables)
        self._orders.sends[request.request_id] = Ticket(known.handoff_id, known.cut), piece
        return Offer(
            remote_request_id=known.handoff_id,
            remote_num_tokens=known.cut,
            remote_sources=self.addresses,
            remote_lease=self._lease,
            remote_cached_tokens=min(known.cached, known.cut),
        ).signed(self._security)

    def take_orders(self, *, idle: bool) -> Orders:
        orders, self._orders, now = self._orders, Orders(), time.monotonic()
        for known in self._requests.values():
            if isinstance(known.offer, Offer) and now >= known.renew_at:
                orders.renewals.append(known.offer)
                known.renew_at = now + max(0.3, known.offer.remote_lease / 6)
        orders.idle = idle
        orders.releases = [request for request, known in self._moving.items() if known.is_unwanted]
        return orders

    def hear(self, outcomes: Outcomes) -> None:
        for request, results in outcomes.results.items():
            (known := self._moving[request]).outcomes += results
            if len(known.outcomes) == self.layout.ranks:
                self._report(self._moving.pop(request))

    def _read_offer(self, params: Mapping[str, Any]) -> Offer | DisaggError:
        if not self._roles.is_kv_consumer:
            return RequestError("this server's kv_role is kv_producer, so it does not load")
        try:
            offer = Offer.model_validate({**params, "do_remote_prefill": True, "do_remote_decode": False})
        except ValidationError as error:
            first = error.errors()[0]
            return RequestError(f"kv_transfer_params are not from disagg: {first['loc'][0]}: {first['msg']}")
        return offer if offer.is_genuine(self._security) else RequestError("kv_transfer_params are not signed")

    def _stop_at(self, request: Any, cut: int) -> None:
        """State cannot be rewound, nor a window's oldest block had back, so prefill must not run the last token."""
        del request.prompt_token_ids[cut:], request._all_token_ids[cut:]
        request.num_prompt_tokens, request.max_tokens = cut, 1
        if hasattr(request, "truncate_block_hashes") and request.block_hashes:
            size = self._kv_cache_config.hash_block_size
            request.truncate_block_hashes(size, self._vllm_config.num_hash_lookahead_tokens)

    def _slice(
        self, request: Any, tables: Sequence[Sequence[int]], cut: int, skip: int, shared: Sequence[Collection[int]]
    ) -> Slice:
        ours, splits = {}, {}
        for group, table in zip(self._groups, tables, strict=True):
            split = splits[group.name] = self.layout.group(group.name).blocks // self._kv_cache_config.num_blocks
            if group.is_state:
                table = table[: max(1, len(table) - group.scratch_slots)][-1:]
            ours[group.name] = [block * split + part for block in table for part in range(split)]
        media = "".join(f"\0{m.identifier}@{m.mm_position.offset}" for m in request.mm_features or ())
        lora = request.lora_request.lora_name if request.lora_request else ""
        salt = (request.cache_salt or "") + media
        piece = Slice.of(self.layout, request.prompt_token_ids, ours, cut=cut, skip=skip, salt=salt, lora=lora)
        for (name, split), taken in zip(splits.items(), shared, strict=True):
            for block in {_NULL_BLOCK, *taken}.intersection((piece.blocks[name] // split).tolist()):
                found = f"{block}, which is {'null' if block == _NULL_BLOCK else 'shared'}"
                raise ContractError(Violation.BAD_BLOCK_ID, f"an id in vLLM's {name} table", found, "the request's own")
        return piece

    def _decline(self, offer: Offer | DisaggError | None) -> None:
        if isinstance(offer, Offer):
            self._orders.declines.append(offer)

    def _report(self, known: _Request) -> None:
        outcome = pb.HandoffOutcome(report=pb.Report(decode_cached_tokens=known.cached, recomputed_tokens=1))
        if errors := [result for result in known.outcomes if isinstance(result, DisaggError)]:
            log.warning("handoff %r failed: %r", known.handoff_id, str(error := min(errors, key=blame)))
            outcome.failure.CopyFrom(wire.encode_failure(error))
            outcome.report.recomputed_tokens = known.cut + 1 - known.cached
            self.fallbacks += not known.is_source and self._roles.kv_load_failure_policy == "recompute"
        elif known.outcomes:
            receipt = Receipt._total([result for result in known.outcomes if isinstance(result, Receipt)])
            size, self.transports = receipt.kv_bytes + receipt.state_bytes, self.transports | {receipt.transport}
            log.info(
                "handoff %r: %d bytes over %s in %.2f ms",
                known.handoff_id,
                size,
                receipt.transport,
                receipt.elapsed * 1e3,
            )
            outcome.report.MergeFrom(receipt._report())
        if not known.is_source:
            self.reports[known.handoff_id] = outcome
            if len(self.reports) > REPORTS:
                self.reports.popitem(last=False)


def _skips_caches(request: Any) -> bool:
    return any(getattr(request, name, False) for name in ("skip_reading_external_kv", "skip_reading_prefix_cache"))


def _count_blocks(tables: Sequence[Sequence[int]]) -> int:
    return sum(len(table) - table.count(_NULL_BLOCK) for table in tables)
