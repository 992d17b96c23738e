"""What a request has tried, and what it tries next. This is where every fallback is decided. It does no I/O.

A failed handoff is tried with another prefill worker, and when none is left `on_failure` decides. A request whose
decode worker is lost goes to another.
"""

import copy
from typing import Self

from disagg.config.schema import Config
from disagg.errors import DisaggError, HandoffTimeoutError, UnavailableError
from disagg.v1 import coordinator_pb2 as pb


class Attempts:
    """`description` is what the coordinator is told of the request. `local` is why it wants no handoff, if so."""

    def __init__(self, config: Config, description: pb.PairRequest, local: str | None = None) -> None:
        self.description = description
        self.pairing = pb.Pairing()  # of the present try
        self.abandoned: pb.Pairing | None = None  # the failed try that the present one is the fallback for
        self.retries = 0  # on another prefill worker
        self.resumes = 0  # on another decode worker
        self._most = config.recovery.retries
        self._may_recompute = config.transfer.on_failure == "recompute"
        self._local = local
        self._lost: list[pb.Peer] = []
        self._failed_handoffs = 0  # since the last progress, as is the next
        self._lost_decodes = 0
        self._handoff_error: DisaggError | None = None  # if that is how the last try ended

    def branch(self) -> Self:
        """For one choice of a stream, which goes on by itself from here."""
        branch = copy.copy(self)
        branch.description = copy.copy(self.description)
        branch._lost = list(self._lost)
        return branch

    def progressed(self) -> None:
        """The client has got more of its answer, so the limits start again."""
        self._failed_handoffs = 0
        self._lost_decodes = 0

    def handoff_failed(self, error: DisaggError) -> None:
        self._handoff_error = error
        self._failed_handoffs += 1
        self._lose(self.pairing.prefill)

    def decode_lost(self) -> bool:
        """Whether to go on."""
        self._handoff_error = None
        self._lost_decodes += 1
        self.resumes += 1
        self._lose(self.pairing.decode)
        return self._lost_decodes <= self._most

    def turned_away(self) -> None:
        """There was no room or no handoff. Any worker may be tried again."""
        self._handoff_error = None
        self._failed_handoffs = 0
        self._lost = []

    def wanted(self) -> pb.PairRequest:
        """What to ask of the coordinator."""
        wanted = copy.copy(self.description)
        wanted.lost.extend(self._lost)
        if self._local or self._has_given_up_handoffs:
            wanted.decode_only = True
        if self._handoff_error:
            wanted.failed.CopyFrom(self.pairing)
        return wanted

    def begin(self, offered: pb.Pairing) -> pb.Pairing:
        """Take the coordinator's answer. Raises the cause if it is a fallback, and `on_failure` forbids those."""
        self.abandoned = None
        if self._local:
            offered.local = self._local
        if self._handoff_error and not offered.HasField("prefill"):
            self.abandoned = self.pairing
            offered.ClearField("local")
            offered.fallback = str(self._handoff_error)
        elif self._handoff_error:
            self.retries += 1
        self.pairing = offered
        if offered.HasField("fallback") and not self._may_recompute:
            if isinstance(self._handoff_error, HandoffTimeoutError):
                raise self._handoff_error
            raise UnavailableError(offered.fallback)
        return offered

    def without_coordinator(self) -> pb.Pairing | None:
        """An offer for when the coordinator has none. After a failed handoff, the same decode worker is still there."""
        if self._handoff_error is None:
            return None
        failed = self.pairing
        return pb.Pairing(handoff_id=f"{failed.handoff_id}-alone", decode=failed.decode, weights=failed.weights)

    @property
    def _has_given_up_handoffs(self) -> bool:
        """A request that has waited out `queue_timeout` does not queue again."""
        if self._handoff_error is None:
            return False
        return self._failed_handoffs > self._most or isinstance(self._handoff_error, HandoffTimeoutError)

    def _lose(self, peer: pb.Peer) -> None:
        self._lost.append(pb.Peer(id=peer.id, incarnation=peer.incarnation))
