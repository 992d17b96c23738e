"""`disagg verify`: starts a cluster, and checks its answers against the same model in one process."""

import asyncio
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import httpx
from rich.console import Console
from rich.progress import track

from disagg.config.loading import Loaded
from disagg.config.schema import ROLES, Config
from disagg.engines.checkpoint import Checkpoint
from disagg.errors import DisaggError
from disagg.gateway.direct import DirectClient
from disagg.launch.cluster import Cluster
from disagg.launch.interrupts import interruptible
from disagg.net import wire
from disagg.net.status import fetch_status
from disagg.verify.cases import NEW_TOKENS, NEW_TOKENS_WITH_DRAFTS, Case, choose_cases
from disagg.verify.results import GeneratedToken, HandoffAudit, PromptResult, ReferenceComparison, VerifyReport
from disagg.verify.trial import trial_config

T = TypeVar("T")
_SETTINGS = {"debug.audit": True, "transfer.on_failure": "fail", "routing.local_prefill_tokens": 0}
_GATEWAY_TIMEOUT_SECONDS = 600
_IDLE_POLLS = 20
_IDLE_POLL_SECONDS = 0.1


@dataclass
class _CaseOutput:
    case: Case
    audit: HandoffAudit | None = None
    tokens: list[GeneratedToken] = field(default_factory=list)
    report: dict[str, Any] = field(default_factory=dict)  # the reply's `disagg`
    error: str | None = None


def verify_cluster(loaded: Loaded, ray: str | None, progress: Console) -> VerifyReport:
    with interruptible(), Cluster(trial_config(loaded, _SETTINGS), progress, ray, is_trial=True) as cluster:
        # These import torch, which takes seconds, so a config that cannot start is refused first.
        from disagg.engines.reference.model.loading import Model
        from disagg.verify.comparison import compare

        config = cluster.config
        workers = [status.worker for status in fetch_status(config).workers]
        layout = wire.decode_layout(workers[-1].layout)
        served = config.model.model_copy(update={"dtype": layout.settings["dtype"]})  # which vLLM may have chosen
        device = "cpu" if ray else config.decode.devices[0]  # on Ray, the GPUs are the workers'
        model = Model.load(Checkpoint(served, weights=True, load_format="transformers"), device=device)

        cases = choose_cases(config, workers, layout, model.vocab_size)
        tracked_cases = _track(cases, "running them disaggregated", progress)
        outputs = asyncio.run(_generate_all(config, tracked_cases, workers[-1].max_tokens))
        gateway_agrees = _gateway_agrees(cluster, outputs[-1])
        nothing_in_use = _becomes_idle(config)

    results = []
    for output in _track(outputs, "running them in one process", progress):
        comparison = None
        if output.error is None:
            prompt = output.case.prompt
            comparison = compare(model, layout, config.prefill.chunk_tokens, prompt, output.audit, output.tokens)
        results.append(_prompt_result(output, comparison))
    return VerifyReport(config.model.name, gateway_agrees, nothing_in_use, results)


def _track(prompts: Sequence[T], step: str, progress: Console) -> Iterable[T]:
    progress.print(f"{len(prompts)} prompts: {step}")
    return track(prompts, "", console=progress, transient=True, disable=not progress.is_terminal)


async def _generate_all(config: Config, cases: Iterable[Case], length_limit: int) -> list[_CaseOutput]:
    async with DirectClient(config) as client:
        return [await _generate(client, config, case, length_limit) for case in cases]


async def _generate(client: DirectClient, config: Config, case: Case, length_limit: int) -> _CaseOutput:
    can_audit = all(config.pool(role).engine == "reference" for role in ROLES)  # vLLM shows no cache or logits
    new_tokens = NEW_TOKENS_WITH_DRAFTS if config.decode.drafts else NEW_TOKENS
    body = _greedy_body(case.prompt, min(new_tokens, length_limit - len(case.prompt)))
    try:
        reply = await client.complete(body, case.pairing, can_audit)
    except DisaggError as error:
        return _CaseOutput(case, error=str(error))

    output = _CaseOutput(case, report=reply.body["disagg"])
    decode = reply.decode_audit
    if can_audit and case.pairing.HasField("prefill"):
        if reply.prefill_audit is None or decode is None:
            return _CaseOutput(case, error="a worker did not show its cache")
        output.audit = HandoffAudit(reply.prefill_audit.digest, decode.digest, decode.values)
    (choice,) = reply.body["choices"]
    logprobs = choice["logprobs"]["token_logprobs"]
    for step, token in enumerate(choice["token_ids"]):
        logits = decode.logits[step] if decode is not None else b""
        output.tokens.append(GeneratedToken(token, logprobs[step], logits))
    return output


def _greedy_body(prompt: list[int], max_tokens: int) -> dict[str, Any]:
    """It leaves vLLM no penalty to take from the checkpoint's generation config."""
    return {
        "prompt": prompt,
        "max_tokens": max_tokens,
        "temperature": 0,
        "repetition_penalty": 1,
        "presence_penalty": 0,
        "frequency_penalty": 0,
        "ignore_eos": True,
        "return_token_ids": True,
        "logprobs": 0,
    }


def _gateway_agrees(cluster: Cluster, output: _CaseOutput) -> bool:
    body = _greedy_body(output.case.prompt, len(output.tokens))
    try:
        with httpx.Client(**cluster.gateway_options, timeout=_GATEWAY_TIMEOUT_SECONDS) as client:
            response = client.post("/v1/completions", json=body)
    except httpx.HTTPError:
        return False
    if not response.is_success:
        return False
    token_ids: list[int] | None = response.json()["choices"][0].get("token_ids")
    return token_ids == [token.id for token in output.tokens]


def _becomes_idle(config: Config) -> bool:
    """vLLM frees blocks a step after it has answered."""
    for _ in range(_IDLE_POLLS):
        loads = [status.load for status in fetch_status(config).workers]
        if not any(load.blocks_in_use or load.slots_in_use for load in loads):
            return True
        time.sleep(_IDLE_POLL_SECONDS)
    return False


def _prompt_result(output: _CaseOutput, comparison: ReferenceComparison | None) -> PromptResult:
    def count(name: str) -> int:
        return output.report.get(name) or 0

    return PromptResult(
        prompt_tokens=len(output.case.prompt),
        prefill_worker=output.case.pairing.prefill.id or None,
        decode_worker=output.case.pairing.decode.id,
        transport=output.report.get("transport"),
        kv_bytes=count("kv_bytes"),
        state_bytes=count("state_bytes"),
        recomputed_tokens=count("recomputed_tokens"),
        prefill_cached_tokens=count("prefill_cached_tokens"),
        decode_cached_tokens=count("decode_cached_tokens"),
        draft_tokens=count("draft_tokens"),
        accepted_draft_tokens=count("accepted_draft_tokens"),
        store_tokens=count("store_tokens"),
        error=output.error,
        comparison=comparison,
    )
