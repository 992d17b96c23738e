"""What the connector's two halves tell each other. vLLM carries these between its own processes."""

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from disagg.contract.layout import Layout
from disagg.contract.slices import Slice, Ticket
from disagg.errors import DisaggError
from disagg.transfer.handoff import Receipt
from disagg.vllm_protocol import Offer


@dataclass
class Greeting(KVConnectorHandshakeMetadata):  # type: ignore[misc]
    layout: Layout
    address: str


@dataclass
class Orders(KVConnectorMetadata):  # type: ignore[misc]
    """For one step. The first three are by request id."""

    sends: dict[str, tuple[Ticket, Slice]] = field(default_factory=dict)
    loads: dict[str, tuple[Offer, Slice] | DisaggError] = field(default_factory=dict)
    releases: list[str] = field(default_factory=list)  # sends that nobody will ask for
    renewals: list[Offer] = field(default_factory=list)
    declines: list[Offer] = field(default_factory=list)
    idle: bool = False  # the step computes nothing


@dataclass
class Outcomes(KVConnectorWorkerMetadata):  # type: ignore[misc]
    """Of the handoffs that ended in one step: by request id, one for each rank."""

    results: dict[str, list[Receipt | DisaggError]]

    def aggregate(self, other: "Outcomes") -> "Outcomes":
        ids = self.results.keys() | other.results.keys()
        return Outcomes({name: self.results.get(name, []) + other.results.get(name, []) for name in ids})
