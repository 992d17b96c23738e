"""What the connector's two halves tell each other. vLLM carries these between its own processes."""

from dataclasses import dataclass, field
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from disagg.contract.layout import Layout
from disagg.contract.slices import Slice, Ticket
from disagg.errors import ContractError, DisaggError, HandoffCancelledError
from disagg.transfer.handoff import Handoff, Receipt

Result = Receipt | DisaggError  # of a handoff
ABORTED = "its request was aborted"
# Two reasons for a cancel, on which the other side acts.
TURNED_AWAY = "decode turned its call away"  # prefill frees the request's siblings too
LEFT_TO_DECODE = "prefill could not hold all of its call"  # decode computes the prompt, whatever its policy


def result_of(handoff: Handoff) -> Result:
    """It must be done."""
    try:
        return handoff.wait()
    except DisaggError as error:
        return error.with_traceback(None)


def was_cancelled_because(result: Result, reason: str) -> bool:
    return isinstance(result, HandoffCancelledError) and result.reason == reason


@dataclass
class RankHandshake(KVConnectorHandshakeMetadata):  # type: ignore[misc]
    layout: Layout
    address: str


@dataclass(frozen=True)
class Source:
    """Where a destination asks for a handoff."""

    ticket: Ticket
    addresses: list[str]
    lease: float | None = None  # seconds, if the source holds its blocks already


@dataclass(frozen=True)
class SendOrder:
    ticket: Ticket
    kv_slice: Slice
    adapter: Any  # vLLM's LoRARequest, if there is one. Only the ranks know its weights


@dataclass(frozen=True)
class LoadOrder:
    source: Source
    kv_slice: Slice
    adapter: Any
    blocks_to_zero: dict[str, slice]  # by group; vLLM would have zeroed them, and the handoff may not fill them


@dataclass
class SendOrders:
    """All are by request id."""

    expectations: dict[str, Ticket] = field(default_factory=dict)
    sends: dict[str, SendOrder] = field(default_factory=dict)
    violations: dict[str, ContractError] = field(default_factory=dict)  # of pins, so they must not be sealed
    cancels: dict[str, str] = field(default_factory=dict)  # with the reason
    renewed: set[str] = field(default_factory=set)  # all that must not time out, until a step leaves them out


@dataclass
class LoadOrders:
    """All are by request id."""

    leases: dict[str, Source] = field(default_factory=dict)  # to renew, until they are loaded or declined
    loads: dict[str, LoadOrder | DisaggError] = field(default_factory=dict)
    declines: dict[str, tuple[Source, str]] = field(default_factory=dict)  # with the reason
    cancels: dict[str, str] = field(default_factory=dict)
    failed: list[str] = field(default_factory=list)  # to report to vLLM as failed, which ends their requests
    abandoned: list[str] = field(default_factory=list)  # to report as over, since their requests start afresh


@dataclass
class Orders(KVConnectorMetadata):  # type: ignore[misc]
    """For one step."""

    sending: SendOrders
    loading: LoadOrders
    is_waiting: bool  # the step computes nothing, and requests wait for the other side


@dataclass
class RankNews(KVConnectorWorkerMetadata):  # type: ignore[misc]
    """What happened in one step, by request id."""

    asked: dict[str, float] = field(default_factory=dict)  # expected handoffs that decode asked for, and how long ago
    ended_early: dict[str, DisaggError] = field(default_factory=dict)  # those that ended before they had blocks
    results: dict[str, list[Result]] = field(default_factory=dict)  # of those with blocks, one for each rank

    def __bool__(self) -> bool:
        return bool(self.asked or self.ended_early or self.results)

    def aggregate(self, other: "RankNews") -> "RankNews":
        results = dict(self.results)
        for request_id, theirs in other.results.items():
            results[request_id] = results.get(request_id, []) + theirs
        return RankNews(self.asked | other.asked, other.ended_early | self.ended_early, results)
