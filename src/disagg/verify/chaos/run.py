"""Starts a cluster, runs the chaos scenario on it, and judges what came of it."""

import asyncio
import random

from rich.console import Console

from disagg.config.loading import Loaded
from disagg.config.schema import ROLES
from disagg.engines.checkpoint import Checkpoint
from disagg.launch.cluster import Cluster
from disagg.launch.interrupts import interruptible
from disagg.net import wire
from disagg.net.status import fetch_status
from disagg.verify.chaos.faults import FaultInjector
from disagg.verify.chaos.load import NEW_TOKENS, LoadGenerator
from disagg.verify.chaos.results import ChaosChecks, ChaosReport
from disagg.verify.chaos.scenario import ChaosScenario, ScenarioResult
from disagg.verify.results import ReferenceComparison
from disagg.verify.trial import trial_config

DEADLINE_SECONDS = 120.0  # for one request
_PROMPTS = 24
_LONGEST_PROMPT = 100
_FLAT_GROWTH = 0.03  # of private memory, over the second half, that still counts as flat


def verify_under_chaos(loaded: Loaded, progress: Console, *, requests: int, faults: int, seed: int) -> ChaosReport:
    config = loaded.config
    rng = random.Random(seed)
    with interruptible(), Cluster(_chaos_config(loaded), progress, is_trial=True, max_restart_delay=0.5) as cluster:
        # These import torch, which takes seconds, so a config that cannot start is refused first.
        from disagg.engines.reference.model.loading import Model
        from disagg.verify.comparison import compare

        checkpoint = Checkpoint(cluster.config.model, weights=True, load_format="transformers")
        model = Model.load(checkpoint, device=config.decode.devices[0])
        workers = [status.worker for status in fetch_status(cluster.config).workers]
        prompts = _random_prompts(rng, model.vocab_size, min(worker.max_tokens for worker in workers))
        load = LoadGenerator(prompts, DEADLINE_SECONDS, rng)
        injector = FaultInjector(cluster, rng)
        scenario = ChaosScenario(cluster, load, injector, progress, requests=requests, faults=faults)
        result = asyncio.run(scenario.run())

    progress.print("comparing every answer with one process")
    layout = wire.decode_layout(workers[-1].layout)
    comparisons = [
        compare(model, layout, config.prefill.chunk_tokens, prompt, audit=None, tokens=tokens)
        for prompt, tokens in load.answers()
    ]
    segments_left = injector.segments_left()
    return ChaosReport(
        seconds=round(result.seconds, 1),
        in_use=result.in_use,
        processes=result.processes,
        model=config.model.name,
        requests=load.outcomes.total(),
        outcomes={str(outcome): count for outcome, count in load.outcomes.items()},
        events=dict(load.events),
        errors=dict(load.errors.most_common(10)),
        slowest_seconds=round(load.slowest_seconds, 1),
        faults={str(kind): count for kind, count in sorted(injector.counts.items())},
        logprob_error=max((comparison.logit_error for comparison in comparisons), default=0.0),
        segments_left=segments_left,
        checks=_judge(result, load, comparisons, segments_left=segments_left, workers=len(workers)),
    )


def _chaos_config(loaded: Loaded) -> Loaded:
    config = loaded.config
    changes: dict[str, object] = {
        "model.dtype": config.model.dtype,  # so that vLLM computes as the reference does
        "debug.audit": True,
        "transfer.stall_timeout": min(3.0, config.transfer.stall_timeout),
    }
    for role in ROLES:
        changes[f"{role}.workers"] = max(2, config.pool(role).workers)  # one to kill, and one that survives
    return trial_config(loaded, changes)


def _random_prompts(rng: random.Random, vocab_size: int, length_limit: int) -> list[list[int]]:
    longest = max(1, min(_LONGEST_PROMPT, length_limit - NEW_TOKENS))
    return [rng.choices(range(vocab_size), k=rng.randint(1, longest)) for _ in range(_PROMPTS)]


def _judge(
    result: ScenarioResult,
    load: LoadGenerator,
    comparisons: list[ReferenceComparison],
    *,
    segments_left: int,
    workers: int,
) -> ChaosChecks:
    descriptors = [use.descriptors for use in result.processes.values()]
    segments = [use.segments for use in result.processes.values()]
    memory = [use.memory for use in result.processes.values()]
    return ChaosChecks(
        no_wrong_token=bool(comparisons) and all(comparison.passed for comparison in comparisons),
        no_broken_request=load.outcomes["broken"] == 0,
        none_past_its_deadline=load.outcomes["past_deadline"] == 0,
        every_process_came_back=result.recovered,
        no_block_or_slot_leaked=result.in_use == 0,
        # A process connects to a worker only when it has to, so it may gain a descriptor for each.
        no_descriptor_leaked=all(after <= before + workers for before, after in descriptors),
        no_segment_leaked=segments_left == 0 and all(after <= before for before, after in segments),
        memory_is_flat=all(after <= before * (1 + _FLAT_GROWTH) for before, after in memory),
    )
