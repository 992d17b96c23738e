"""What became of a server's handoffs, for its log, its heartbeats and the gateway. Other threads read it."""

import logging
from collections import OrderedDict

from disagg.engines.vllm.messages import Outcome
from disagg.errors import DisaggError, HandoffCancelledError
from disagg.net import wire
from disagg.transfer.handoff import Receipt, blame
from disagg.transfer.receipts import sum_receipts, transfer_report
from disagg.v1 import worker_pb2 as pb

log = logging.getLogger("vllm.disagg")  # under vLLM's logger, so that it follows vLLM's settings
KEPT_LOADS = 16384


def combine(outcomes: list[Outcome]) -> Outcome:
    """All ranks' outcomes as one: the error that caused the others, or else the sum of the receipts."""
    errors = [outcome for outcome in outcomes if isinstance(outcome, DisaggError)]
    if errors:
        return min(errors, key=blame)
    return sum_receipts([outcome for outcome in outcomes if isinstance(outcome, Receipt)])


class Reports:
    def __init__(self) -> None:
        self.loads: OrderedDict[str, pb.HandoffOutcome] = OrderedDict()  # by handoff id
        self.transports: frozenset[str] = frozenset()
        self.fallbacks = 0

    def record(self, handoff_id: str, outcome: Outcome) -> None:
        if isinstance(outcome, HandoffCancelledError):
            log.info("handoff %r ended early: %r", handoff_id, str(outcome))
        elif isinstance(outcome, DisaggError):
            log.warning("handoff %r failed: %r", handoff_id, str(outcome))
        else:
            self.transports |= {outcome.transport}
            size = outcome.kv_bytes + outcome.state_bytes
            milliseconds = outcome.elapsed * 1e3
            log.info("handoff %r: %d bytes over %s in %.2f ms", handoff_id, size, outcome.transport, milliseconds)

    def record_load(self, handoff_id: str, cut: int, cached: int, outcome: Outcome | None) -> None:
        """With no `outcome`, decode had all that the handoff would have brought."""
        message = pb.HandoffOutcome(report=pb.Report(decode_cached_tokens=cached, recomputed_tokens=1))
        if isinstance(outcome, DisaggError):
            message.failure.CopyFrom(wire.encode_failure(outcome))
            message.report.recomputed_tokens = cut + 1 - cached
        elif outcome is not None:
            message.report.MergeFrom(transfer_report(outcome))
        if outcome is not None:
            self.record(handoff_id, outcome)
        self.loads[handoff_id] = message
        if len(self.loads) > KEPT_LOADS:
            self.loads.popitem(last=False)

    def record_fallback(self, request_id: str, tokens: int, cause: str) -> None:
        self.fallbacks += 1
        log.warning("decode computes %d tokens of request %r itself: %r", tokens, request_id, cause)
