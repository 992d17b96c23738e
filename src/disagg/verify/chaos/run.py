"""Runs the load and the faults together, and judges what came of them."""

import asyncio
import random
import statistics
import time
from typing import Any

import httpx
from rich.console import Console

from disagg.cli.output import console, print_json, print_table
from disagg.config.loading import Loaded
from disagg.config.schema import ROLES
from disagg.config.values import format_size
from disagg.engines.checkpoint import Checkpoint
from disagg.launch.cluster import POLL_SECONDS, Cluster
from disagg.launch.interrupts import interruptible
from disagg.launch.ports import apart
from disagg.net import wire
from disagg.net.status import fetch_status
from disagg.verify.chaos import process_stats
from disagg.verify.chaos.faults import SURVIVORS, FaultInjector
from disagg.verify.chaos.load import NEW_TOKENS, LoadGenerator

Json = dict[str, Any]
CLIENTS, PROMPTS, LONGEST_PROMPT = 16, 24, 100
DEADLINE = 120.0
GROWTH = 0.03  # of private memory, over the second half, that still counts as flat
_RECOVERY_SECONDS = 300.0


def run_chaos(loaded: Loaded, requests: int, faults: int, seed: int, as_json: bool) -> bool:
    config, progress, rng = loaded.config, console(progress=True), random.Random(seed)
    changes: dict[str, object] = {f"{role}.workers": max(2, config.pool(role).workers) for role in ROLES}
    changes["model.dtype"] = config.model.dtype  # so that vLLM computes as the reference does
    changes |= {"debug.audit": True, "transfer.stall_timeout": min(3.0, config.transfer.stall_timeout)}
    with interruptible(), Cluster(apart(loaded, changes), progress, is_trial=True, longest_pause=0.5) as cluster:
        from disagg.engines.reference.model.loading import Model
        from disagg.verify.comparison import compare

        checkpoint = Checkpoint(cluster.config.model, weights=True, load_format="transformers")
        model = Model.load(checkpoint, device=config.decode.devices[0])
        workers = [status.worker for status in fetch_status(cluster.config).workers]
        longest = max(1, min(LONGEST_PROMPT, *(worker.max_tokens - NEW_TOKENS for worker in workers)))
        prompts = [rng.choices(range(model.vocab_size), k=rng.randint(1, longest)) for _ in range(PROMPTS)]
        load, harm = LoadGenerator(prompts, DEADLINE, rng), FaultInjector(cluster, rng)
        report = asyncio.run(_ChaosRun(cluster, load, harm, progress).run(requests, faults))

    progress.print("comparing every answer with one process")
    layout, chunk = wire.decode_layout(workers[-1].layout), config.prefill.chunk_tokens
    comparisons = [compare(model, layout, chunk, prompt, None, tokens) for prompt, tokens in load.answers()]
    report |= {
        "model": config.model.name,
        "requests": load.outcomes.total(),
        "outcomes": dict(load.outcomes),
        "events": dict(load.events),
        "errors": dict(load.errors.most_common(10)),
        "slowest_seconds": round(load.slowest, 1),
        "faults": dict(sorted(harm.counts.items())),
        "logprob_error": max((comparison.logit_error for comparison in comparisons), default=0.0),
        "segments_left": process_stats.segments_left(harm.pids, harm.segment_names),
    }
    processes = report["processes"].values()
    report["checks"] = checks = {
        "no_wrong_token": bool(comparisons) and all(comparison.passed for comparison in comparisons),
        "no_broken_request": not load.outcomes["broken"],
        "none_past_its_deadline": not load.outcomes["past_deadline"],
        "every_process_came_back": report.pop("recovered"),
        "no_block_or_slot_leaked": report["in_use"] == 0,
        # A process connects to each other only when it has to, so a few may differ.
        "no_descriptor_leaked": all(p["descriptors"][1] <= p["descriptors"][0] + len(workers) for p in processes),
        "no_segment_leaked": not report["segments_left"]
        and all(p["segments"][1] <= p["segments"][0] for p in processes),
        "memory_is_flat": all(p["memory"][1] <= p["memory"][0] * (1 + GROWTH) for p in processes),
    }
    report["passed"] = all(checks.values())
    print_json(report) if as_json else _print(report)
    return all(checks.values())


class _ChaosRun:
    def __init__(self, cluster: Cluster, load: LoadGenerator, harm: FaultInjector, progress: Console) -> None:
        self._cluster, self._load, self._harm, self._progress = cluster, load, harm, progress
        self._survivors = {name: harm.note(name) for name in SURVIVORS}
        self._memory: dict[str, list[int]] = {name: [] for name in SURVIVORS}

    async def run(self, requests: int, faults: int) -> Json:
        supervising, started = asyncio.create_task(self._supervise()), time.monotonic()
        _, before = await self._at_rest()
        await self._storm(requests, faults)
        recovered = await self._recovers()
        in_use, after = await self._at_rest()
        supervising.cancel()
        for name in self._cluster.children:
            self._harm.note(name)
        processes = {
            name: {kind: [before[name][kind], after[name][kind]] for kind in before[name]} | {"memory": _ends(samples)}
            for name, samples in self._memory.items()
        }
        seconds = round(time.monotonic() - started, 1)
        return {"seconds": seconds, "recovered": recovered, "in_use": in_use, "processes": processes}

    async def _supervise(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            self._cluster.supervise()

    async def _storm(self, requests: int, faults: int) -> None:
        """The faults are spread over the requests, and the load goes on until both numbers are reached."""
        done, struck, shown = self._load.outcomes.total, self._harm.counts.total, 0

        async def be_a_client(client: httpx.AsyncClient) -> None:
            while done() < requests or struck() < faults:
                await self._load.request(client)

        async with self._client() as client, asyncio.TaskGroup() as tasks:
            clients, waiting_since = [tasks.create_task(be_a_client(client)) for _ in range(CLIENTS)], time.monotonic()
            while (await asyncio.wait(clients, timeout=0.5))[1]:
                is_due = struck() < faults and done() >= requests * (struck() + 1) / (faults + 1)
                if not is_due or await self._harm.strike(tasks):
                    waiting_since = time.monotonic()
                elif time.monotonic() > waiting_since + _RECOVERY_SECONDS:
                    faults = struck()  # something has not come back, which the checks will show
                for name, pids in self._survivors.items():
                    self._memory[name].append(sum(map(process_stats.private_bytes, pids)))
                if (tenths := 10 * done() // requests) > shown:
                    shown = tenths
                    self._progress.print(f"{done()} requests, {struck()} faults")

    async def _recovers(self) -> bool:
        give_up_at, children = time.monotonic() + _RECOVERY_SECONDS, self._cluster.children
        while await self._harm.ready() != children.keys() - {"gateway", "store"}:
            if time.monotonic() > give_up_at:
                return False
            await asyncio.sleep(0.5)
        return all(self._harm.note(name)[0] == pids[0] for name, pids in self._survivors.items())

    async def _at_rest(self) -> tuple[int, dict[str, dict[str, int]]]:
        """Use every worker, and let stalled links close. Then the blocks and slots in use, and what survivors hold."""
        async with self._client() as client:
            await asyncio.gather(*(self._load.request(client, patient=True) for _ in range(2 * CLIENTS)))
        await asyncio.sleep(1.5 * self._cluster.config.transfer.stall_timeout)
        loads = [status.load for status in (await asyncio.to_thread(fetch_status, self._cluster.config)).workers]
        measures = {"descriptors": process_stats.descriptors, "segments": process_stats.segments}
        return sum(load.blocks_in_use + load.slots_in_use for load in loads), {
            name: {kind: sum(map(measure, pids)) for kind, measure in measures.items()}
            for name, pids in self._survivors.items()
        }

    def _client(self) -> httpx.AsyncClient:
        limits = httpx.Limits(keepalive_expiry=2)  # sooner than the gateway closes them
        return httpx.AsyncClient(**self._cluster.gateway_options, timeout=None, limits=limits)


def _ends(samples: list[int]) -> list[int]:
    """The medians of the first and the last fifth of the run's second half."""
    half = samples[len(samples) // 2 :] or [0]
    fifth = max(1, len(half) // 5)
    return [int(statistics.median(half[:fifth])), int(statistics.median(half[-fifth:]))]


def _print(report: Json) -> None:
    def listed(counts: dict[str, int]) -> str:
        return ", ".join(f"{count} {name.replace('_', ' ')}" for name, count in counts.items()) or "none"

    print(f"{report['requests']} requests in {report['seconds']:g} s: {listed(report['outcomes'])}.")
    print(f"The slowest took {report['slowest_seconds']:g} s of its {DEADLINE:g}. In all, {listed(report['events'])}.")
    print(f"{sum(report['faults'].values())} faults: {listed(report['faults'])}.\n")
    print_table(
        ("never killed", "descriptors", "segments", "memory over the second half"),
        (
            (
                name,
                *("{} to {}".format(*held[kind]) for kind in ("descriptors", "segments")),
                " to ".join(map(format_size, held["memory"])),
            )
            for name, held in report["processes"].items()
        ),
    )
    print()
    for message, count in report["errors"].items():
        print(f"{count} x {message!r}")
    for name, passed in report["checks"].items():
        print(f"{name.replace('_', ' ').capitalize()}: {'yes' if passed else 'NO'}.")
    print(f"{'PASSED' if report['passed'] else 'FAILED'} on {report['model']}.")
