"""What one choice has tried, and what it tries next. It does no I/O.

A failed handoff is tried with another prefill worker, and when none is left `on_failure` decides. A request whose
decode worker is lost starts again with its answer so far as part of the prompt, so no token is generated twice.
"""

from disagg.errors import DisaggError
from disagg.gateway.vllm_seeds import must_start_over
from disagg.index.tokens import pack
from disagg.v1 import coordinator_pb2
from disagg.v1 import worker_pb2 as pb


class Attempts:
    """`job` is the request for the present attempt."""

    def __init__(self, job: pb.GenerateRequest, model: coordinator_pb2.Model, retries: int) -> None:
        self.job, self._model, self._most = job, model, retries
        self._report = pb.Report()  # what no one worker knows
        self._lost: list[coordinator_pb2.Peer] = []
        self._failed_handoffs = self._lost_decodes = 0  # since the last token
        self._handoff_error: DisaggError | None = None  # if that is how the last attempt ended

    def deliver(self, token: pb.Token) -> None:
        """Note a token that the client will get, and complete its report."""
        job = self.job
        job.tokens.append(token.id)
        job.generated += 1
        job.sampling.max_tokens -= job.sampling.max_tokens > 0
        token.report.MergeFrom(self._report)
        self._failed_handoffs = self._lost_decodes = 0

    def handoff_failed(self, error: DisaggError) -> None:
        self._handoff_error, self._failed_handoffs = error, self._failed_handoffs + 1
        self._lose(self.job.pairing.prefill)

    def decode_lost(self, error: DisaggError) -> bool:
        """Whether to go on."""
        self._handoff_error, self._lost_decodes = None, self._lost_decodes + 1
        self._lose(self.job.pairing.decode)
        self._report.resumes += 1
        return self._lost_decodes <= self._most

    def turned_away(self) -> None:
        """Decode is alive, but has no room or no handoff. Any worker may be tried again."""
        self._handoff_error, self._failed_handoffs, self._lost = None, 0, []

    def wanted(self) -> coordinator_pb2.PairRequest:
        """What to ask of the coordinator."""
        return coordinator_pb2.PairRequest(
            prompt_tokens=len(self.job.tokens),
            tokens=pack(self.job.tokens),
            cache_salt=self.job.cache_salt,
            max_tokens=self.job.sampling.max_tokens,
            model=self._model,
            lost=self._lost,
            failed=self.job.pairing if self._handoff_error else None,
            resumed=self.job.generated > 0,
            weights=self.job.pairing.weights if self.job.generated else "",
        )

    def begin(self, offered: coordinator_pb2.Pairing | None) -> bool:
        """Take the coordinator's answer, or None if it had none. False if there is then nowhere to go."""
        pairing, report = self.job.pairing, self._report
        if not self._handoff_error or (offered and offered.HasField("prefill") and self._failed_handoffs <= self._most):
            if offered is None:
                return False
            report.retries += self._handoff_error is not None
            report.ClearField("handoff_id")
            report.ClearField("prefill_worker")
            pairing.CopyFrom(offered)
            if must_start_over(self.job):
                pairing.ClearField("prefill")
                pairing.ClearField("ticket")
            return True
        report.handoff_id, report.prefill_worker = pairing.ticket.handoff_id, pairing.prefill.id
        pairing.ClearField("prefill")
        pairing.ClearField("ticket")
        pairing.fallback = str(self._handoff_error)
        return True

    def _lose(self, peer: coordinator_pb2.Peer) -> None:
        self._lost.append(coordinator_pb2.Peer(id=peer.id, incarnation=peer.incarnation))
