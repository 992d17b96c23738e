"""Finds the best message size and depth for a model and a link, and writes them into the config."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from disagg.bench.messages import Json
from disagg.bench.pair import ProcessPair
from disagg.bench.race import Say
from disagg.bench.remote import agent_options, dial_source
from disagg.bench.rewrite import as_written, rewrite, why_fixed
from disagg.bench.search import MARGIN, PAIRS, WINS, SettingComparison, compare
from disagg.bench.workload import Workload
from disagg.config.schema import Config, TransferConfig

CHOICES: dict[str, list[Any]] = {
    "path": ["cuda_ipc", "shm", "rdma", "tcp"],  # for advice only
    "message_size": [2**18, 2**19, 2**20, 2**21, 2**22, 2**23, 2**24, 2**25],
    "in_flight": [1, 2, 4, 8, 16],
}
NEVER_TUNED = ("checksum", "map_pools", "backend", "staging", "staging_size")


@dataclass
class TuneResult:
    best: Json
    changed: dict[str, str] = field(default_factory=dict)  # each key's reason, as is the next
    kept: dict[str, str] = field(default_factory=dict)
    trials: list[Json] = field(default_factory=list)
    is_written: bool = False

    @property
    def changes(self) -> Json:
        return {key: self.best[key] for key in self.changed}


def tune(
    config: Config, path: Path, workload: Workload, *, peer: str | None, repeats: int, write: bool, say: Say
) -> TuneResult:
    """`config` was loaded from `path`. With a `peer`, the source is on the machine that listens there."""
    remote = None
    agent = None
    if peer:
        remote = dial_source(config, peer)
        agent = agent_options(config, "decode", remote)
    fixed = {key: why_fixed(path, key) for key in CHOICES}
    with ProcessPair(workload, config.transfer, remote=remote, agent=agent) as pair:
        result = search(pair, config.transfer, repeats, fixed, say)
    if write and result.changes:
        rewrite(path, result.changes)
        result.is_written = True
    return result


def search(
    pair: ProcessPair, transfer: TransferConfig, repeats: int, fixed: dict[str, str | None], say: Say
) -> TuneResult:
    """One key at a time. `fixed` says why a key may not change; such a key is still measured, for advice."""
    result = TuneResult({key: getattr(transfer, key) for key in CHOICES})
    fixed = fixed | {"path": "every worker would have to take a path that the file names"}
    for key, values in CHOICES.items():
        if key == "path" and transfer.path != "auto":
            result.kept[key] = "the file requires it, so no other path was tried"
            continue
        if key == "message_size":
            values = [size for size in values if 2 * size <= transfer.staging_size]
        say(f"trying {key}: {', '.join(str(as_written(key, value)) for value in values)}")
        comparison = compare(pair, result.best, key, values, repeats, say)
        result.trials += comparison.trials
        finding = _describe(key, comparison)
        if not comparison.is_confirmed:
            result.kept[key] = finding
        elif fixed.get(key):
            result.kept[key] = f"{finding}, but {fixed[key]}"
        else:
            result.best[key] = comparison.rival
            result.changed[key] = finding
    result.kept |= dict.fromkeys(NEVER_TUNED, "it decides more than speed")
    return result


def _describe(key: str, comparison: SettingComparison) -> str:
    if comparison.rival is None:
        return f"no other value was {MARGIN:.0%} faster"
    rival = as_written(key, comparison.rival)
    record = f"{MARGIN:.0%} faster in {comparison.wins} of {PAIRS} confirming runs"
    if comparison.is_confirmed:
        return f"{rival} took {comparison.gain:.0%} less time, and was at least {record}"
    return f"{rival} seemed faster, but was {record}, and {WINS} are needed"
