"""`disagg verify`: the operator's integration test."""

import asyncio
import dataclasses
import itertools
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import httpx
from rich.console import Console
from rich.progress import track

from disagg.cli.output import console, print_json, print_table
from disagg.config.loading import Loaded
from disagg.config.schema import ROLES, Config
from disagg.config.values import format_size
from disagg.contract.layout import Layout
from disagg.engines.checkpoint import Checkpoint
from disagg.errors import DisaggError
from disagg.gateway.cluster_client import ClusterClient
from disagg.launch.cluster import Cluster
from disagg.launch.interrupts import interruptible
from disagg.launch.ports import apart
from disagg.net import wire
from disagg.net.status import fetch_status
from disagg.v1 import contract_pb2, coordinator_pb2
from disagg.v1 import worker_pb2 as pb

NEW_TOKENS = 6
NEW_TOKENS_WITH_DRAFTS = 24  # so that some are accepted, and later steps build on that
_COUNTS = (
    *("kv_bytes", "state_bytes", "recomputed_tokens"),
    *("prefill_cached_tokens", "decode_cached_tokens", "draft_tokens", "accepted_draft_tokens", "store_tokens"),
)
MAX_AUDIT_BYTES = 96 * 2**20  # of one prompt's cache; as float32 it must fit in a gRPC message


@dataclass
class Case:
    prompt: list[int]
    pairing: coordinator_pb2.Pairing
    audit: pb.Audit | None = None
    tokens: list[pb.Token] = field(default_factory=list)
    error: str | None = None


def run_verify(loaded: Loaded, ray: str | None, as_json: bool) -> bool:
    changes = {"debug.audit": True, "transfer.on_failure": "fail", "routing.local_prefill_tokens": 0}
    progress = console(progress=True)
    with interruptible(), Cluster(apart(loaded, changes), progress, ray, is_trial=True) as cluster:
        from disagg.engines.reference.model.loading import Model
        from disagg.verify.comparison import compare

        config = cluster.config
        device = "cpu" if ray else config.decode.devices[0]  # on Ray, the GPUs are the workers'
        workers = [status.worker for status in fetch_status(config).workers]
        layout = wire.decode_layout(workers[-1].layout)
        served = config.model.model_copy(update={"dtype": layout.settings["dtype"]})  # which vLLM may have chosen
        model = Model.load(Checkpoint(served, weights=True, load_format="transformers"), device=device)
        cases = _cases(config, workers, layout, model.vocab_size)
        asyncio.run(_generate(config, cases, workers[-1].max_tokens, progress))
        checks = {"gateway_agrees": _gateway_agrees(cluster, cases[-1])}
        checks["nothing_in_use"] = _becomes_idle(config)

    rows = []
    for case in _shown(cases, "running them in one process", progress):
        row = _describe(case)
        if case.error is None:
            row |= dataclasses.asdict(
                compare(model, layout, config.prefill.chunk_tokens, case.prompt, case.audit, case.tokens)
            )
            row["passed"] &= row["recomputed_tokens"] == 1
        rows.append(row)
    passed = all(checks.values()) and all(row["passed"] for row in rows)
    if as_json:
        print_json({"model": config.model.name, "passed": passed, **checks, "prompts": rows})
    else:
        _print_report(config, rows, checks, passed)
    return passed


def prompt_lengths(edges: Sequence[int], longest: int) -> list[int]:
    """Lengths that put the prompt's end, or the cut one token before it, on each edge and on either side of it."""
    return sorted({length for edge in (0, *edges) for length in range(edge - 1, edge + 3) if 1 <= length <= longest})


def _cases(config: Config, workers: list[coordinator_pb2.Worker], layout: Layout, vocab_size: int) -> list[Case]:
    """Every length once, and every pair of workers at least once."""
    paged = [group for group in layout.groups if not group.is_state]
    token_bytes = max(1, sum(layout.block_bytes(group) // group.block_size for group in paged))
    longest = min(MAX_AUDIT_BYTES // token_bytes, *(max(1, worker.max_tokens - NEW_TOKENS) for worker in workers))
    block_sizes = {worker.events.block_size for worker in workers}  # which vLLM may have chosen
    edges = [size * count for size in block_sizes for count in (1, 2)] + [config.prefill.chunk_tokens]
    edges += [group.window + extra for group in paged if group.window for extra in (0, group.block_size)]
    lengths = prompt_lengths(edges, longest)
    pools = (
        [w.peer for w in workers if w.role == role]
        for role in (coordinator_pb2.ROLE_PREFILL, coordinator_pb2.ROLE_DECODE)
    )
    pairs = list(itertools.product(*pools))
    lengths = sorted(lengths + [lengths[len(lengths) // 2]] * (len(pairs) + 1 - len(lengths)))

    rng = random.Random(0)
    prompts = [rng.choices(range(vocab_size), k=length) for length in lengths]
    routes = list(itertools.islice(itertools.cycle(pairs), len(prompts)))
    # For the prefix caches: one pair gets a prompt twice, and then twice a prompt that leaves it part of the way.
    shared = min(longest, 3 * max(block_sizes) + 3)
    first, *tails = (rng.choices(range(vocab_size), k=k) for k in (shared, shared // 3, shared // 3))
    prompts += [first, first, *(first[: shared - len(tail)] + tail for tail in tails)]
    routes += pairs[:1] * 4
    if config.store.backend != "none":  # another prefill worker, if there is one, can then load it
        prompts, routes = [*prompts, first], [*routes, pairs[-1]]

    cases = []
    for number, (prompt, (prefill, decode)) in enumerate(zip(prompts, routes, strict=True)):
        ticket = contract_pb2.Ticket(handoff_id=f"verify-{number}", cut=len(prompt) - 1)
        handoff: dict[str, Any] = {"prefill": prefill, "ticket": ticket} if ticket.cut else {}
        cases.append(Case(prompt, coordinator_pb2.Pairing(decode=decode, **handoff)))
    return cases


def _shown(cases: list[Case], doing: str, progress: Console) -> Any:
    progress.print(f"{len(cases)} prompts: {doing}")
    return track(cases, "", console=progress, transient=True, disable=not progress.is_terminal)


async def _generate(config: Config, cases: list[Case], limit: int, progress: Console) -> None:
    client = ClusterClient(config)
    audit = all(config.pool(role).engine == "reference" for role in ROLES)  # vLLM does not show its cache or logits
    new_tokens = NEW_TOKENS_WITH_DRAFTS if config.decode.drafts else NEW_TOKENS
    for case in _shown(cases, "running them disaggregated", progress):
        sampling = pb.Sampling(max_tokens=min(new_tokens, limit - len(case.prompt)), ignore_eos=True, logprobs=0)
        try:
            request = pb.GenerateRequest(pairing=case.pairing, tokens=case.prompt, sampling=sampling, audit=audit)
            async for reply in client.generate(request):
                if reply.HasField("audit"):
                    case.audit = reply.audit
                else:
                    case.tokens.append(reply.token)
        except DisaggError as error:
            case.error = str(error)
    await client.close()


def _gateway_agrees(cluster: Cluster, case: Case) -> bool:
    """Whether a client gets, over HTTP, the tokens that were checked."""
    body = {"prompt": case.prompt, "max_tokens": len(case.tokens), "temperature": 0}
    try:
        with httpx.Client(**cluster.gateway_options, timeout=600) as client:
            response = client.post("/v1/completions", json=body | {"ignore_eos": True, "return_token_ids": True})
        choices = response.json().get("choices", [{}])
    except httpx.HTTPError:
        return False
    return bool(choices[0].get("token_ids") == [token.id for token in case.tokens])


def _becomes_idle(config: Config) -> bool:
    """vLLM frees blocks a step after it has answered."""
    for _ in range(20):
        loads = [status.load for status in fetch_status(config).workers]
        if not any(load.blocks_in_use or load.slots_in_use for load in loads):
            return True
        time.sleep(0.1)
    return False


def _describe(case: Case) -> dict[str, Any]:
    report = case.tokens[-1].report if case.tokens else pb.Report()
    return {
        "prompt_tokens": len(case.prompt),
        "prefill_worker": case.pairing.prefill.id or None,
        "decode_worker": case.pairing.decode.id,
        "transport": report.transport or None,
        **{name: getattr(report, name) for name in _COUNTS},
        "error": case.error,
        "passed": False,
    }


def _print_report(config: Config, rows: list[dict[str, Any]], checks: dict[str, bool], passed: bool) -> None:
    def cell(value: bool | float | None) -> str:
        return "-" if value is None else ("equal" if value else "DIFFER") if isinstance(value, bool) else f"{value:.0e}"

    print_table(
        ("prompt", "cached", "drafts", "path", "moved", "bytes", "cache diff", "logit diff", "tokens", "result"),
        (
            (
                row["prompt_tokens"],
                f"{row['prefill_cached_tokens']}, {row['decode_cached_tokens']}",
                f"{row['accepted_draft_tokens']}/{row['draft_tokens']}",
                row["transport"] or "-",
                format_size(row["kv_bytes"] + row["state_bytes"]),
                *(cell(row.get(key)) for key in ("bytes_equal", "cache_error", "logit_error", "tokens_equal")),
                "ok" if row["passed"] else "FAILED",
            )
            for row in rows
        ),
    )
    print("\ncached: tokens reused by prefill, and by decode. drafts: accepted, of those proposed.\n")
    for row in (row for row in rows if not row["passed"]):
        cause = row["error"] or f"it differs, with {row['recomputed_tokens']} of its tokens run by decode"
        print(f"The {row['prompt_tokens']}-token prompt, {row['prefill_worker']} to {row['decode_worker']}: {cause}.")
    print(f"The gateway gives the same tokens: {'yes' if checks['gateway_agrees'] else 'NO'}.")
    print(f"Every block and slot is free again: {'yes' if checks['nothing_in_use'] else 'NO'}.")
    good = sum(row["passed"] for row in rows)
    print(f"{'PASSED' if passed else 'FAILED'}: {good} of {len(rows)} prompts agree on {config.model.name}.")
