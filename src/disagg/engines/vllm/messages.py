"""What the connector's two halves tell each other. vLLM carries these between its own processes."""

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from disagg.contract.layout import Layout
from disagg.contract.slices import Slice, Ticket
from disagg.errors import DisaggError, HandoffCancelledError, HandoffError
from disagg.transfer.handoff import Receipt

Outcome = Receipt | DisaggError  # of a handoff, on one rank
# Two reasons for a cancel, on which the other side acts.
TURNED_AWAY = "decode turned its call away"  # prefill frees the request's siblings too
LEFT_TO_DECODE = "prefill could not hold all of its call"  # decode computes the prompt, whatever its policy


def was_cancelled_because(outcome: Outcome, reason: str) -> bool:
    return isinstance(outcome, HandoffCancelledError) and str(outcome).endswith(reason)


@dataclass
class RankHandshake(KVConnectorHandshakeMetadata):  # type: ignore[misc]
    layout: Layout
    address: str


@dataclass(frozen=True)
class Source:
    """Where a destination asks for a handoff."""

    ticket: Ticket
    addresses: list[str]


@dataclass(frozen=True)
class LoadOrder:
    source: Source
    kv_slice: Slice
    blocks_to_zero: dict[str, slice]  # by group; vLLM would have zeroed them, and the handoff may not fill them


@dataclass
class SendOrders:
    """The keys are request ids."""

    sends: dict[str, tuple[Ticket, Slice]] = field(default_factory=dict)
    revocations: dict[str, HandoffError] = field(default_factory=dict)  # sends that must not be sealed, and why
    renewals: list[str] = field(default_factory=list)


@dataclass
class LoadOrders:
    """The first three are by request id."""

    loads: dict[str, LoadOrder | DisaggError] = field(default_factory=dict)
    failed: list[str] = field(default_factory=list)  # to report to vLLM as failed, which ends their requests
    abandoned: list[str] = field(default_factory=list)  # to report as over, since their requests start afresh
    renewals: list[Source] = field(default_factory=list)
    declines: list[tuple[Source, str]] = field(default_factory=list)  # with the reason


@dataclass
class Orders(KVConnectorMetadata):  # type: ignore[misc]
    """For one step."""

    sending: SendOrders
    loading: LoadOrders
    idle: bool  # the step computes nothing


@dataclass
class Outcomes(KVConnectorWorkerMetadata):  # type: ignore[misc]
    """Of the handoffs that ended in one step: by request id, one for each rank."""

    results: dict[str, list[Outcome]]

    def aggregate(self, other: "Outcomes") -> "Outcomes":
        ids = self.results.keys() | other.results.keys()
        return Outcomes({name: self.results.get(name, []) + other.results.get(name, []) for name in ids})
