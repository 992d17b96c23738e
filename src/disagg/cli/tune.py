"""`disagg tune`: finds the best message size and depth for a model and a link, and writes them into the config."""

import contextlib
import hmac
import secrets
import socket
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from disagg.bench.ends import BenchProcess, Line
from disagg.bench.pair import ProcessPair
from disagg.bench.rewrite import as_written, rewrite, why_fixed
from disagg.bench.search import MARGIN, PAIRS, WINS, SettingComparison, compare
from disagg.bench.workload import Workload
from disagg.cli.output import console, print_json, print_table
from disagg.config.schema import Config, Role, TransferConfig
from disagg.config.values import host_of, join_address, split_address
from disagg.errors import ConfigError, PeerLostError
from disagg.launch.interrupts import interruptible
from disagg.net.addresses import bind, check_exposure

Json = dict[str, Any]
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


def _where(config: Config, role: Role, host: str) -> Json:
    pool = config.pool(role)
    advertise = pool.advertise and host_of(pool.advertise)
    where = {"address": join_address(host, 0), "advertise": advertise, "nic": pool.placement(0)[1]}
    return where | {"security": config.security.model_dump()}


def _proof(config: Config, challenge: bytes) -> bytes:
    """That the caller has the token, which itself must not cross an unencrypted line."""
    return bytes.fromhex(config.security.derive(f"tune {challenge.hex()}") or "00" * 32)


def _accept(config: Config, listener: socket.socket) -> socket.socket:
    while True:
        connection = listener.accept()[0]
        with contextlib.suppress(OSError):
            connection.settimeout(config.transfer.stall_timeout)
            connection.sendall(challenge := secrets.token_bytes(32))
            with connection.makefile("rb", buffering=0) as reader:
                proof = b"".join(reader.read(1) or b"" for _ in range(32))
            if hmac.compare_digest(proof, _proof(config, challenge)):
                connection.sendall(b"+")
                connection.settimeout(None)
                return connection
        connection.close()


def serve_source(config: Config, address: str) -> None:
    """The prefill machine's part, for one search."""
    with bind(address, "--listen") as listener:
        check_exposure(address, "--listen", config.security, ("security.token", config.security.secret))
        print(f"Waiting for `disagg tune --peer {join_address(*listener.getsockname()[:2])}`", flush=True)
        connection = _accept(config, listener)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    BenchProcess(
        Line(connection), True, config.transfer, **_where(config, "prefill", connection.getsockname()[0])
    ).serve()


def run_tune(
    config: Config, path: Path, workload: Workload, peer: str | None, repeats: int, write: bool, as_json: bool
) -> None:
    remote = None
    where = None
    if peer:
        connection = _dial(config, peer)
        remote = Line(connection)
        where = _where(config, "decode", connection.getsockname()[0])
    fixed = {key: why_fixed(path, key) for key in CHOICES}
    with interruptible():
        with ProcessPair(workload, config.transfer, remote=remote, where=where) as pair:
            outcome = search(pair, config.transfer, repeats, fixed)
        changes = {key: outcome.best[key] for key in outcome.changed}
        is_written = write and bool(changes)
        if is_written:
            rewrite(path, changes)
    if as_json:
        report = {"best": outcome.best, "changed": changes, "written": is_written, "kept": outcome.kept}
        print_json(report | {"gains": outcome.changed, "trials": outcome.trials})
        return
    _print(outcome, config.transfer)
    print(f"\nWrote {path}." if is_written else f"\n{path} is unchanged.")


def _dial(config: Config, peer: str) -> socket.socket:
    try:
        connection = socket.create_connection(split_address(peer), config.transfer.stall_timeout)
        connection.settimeout(None)  # it may still be starting
        connection.sendall(_proof(config, connection.recv(32, socket.MSG_WAITALL)))
        is_welcome = connection.recv(1)
    except ValueError as error:
        raise ConfigError(f"--peer: {error}") from None
    except OSError as error:
        raise PeerLostError(f"nothing answers at {peer} ({error}). Run `disagg tune --listen` there first.") from None
    if not is_welcome:
        raise ConfigError(f"--peer: {peer} has another security.token.")
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def search(pair: ProcessPair, transfer: TransferConfig, repeats: int, fixed: dict[str, str | None]) -> TuneResult:
    """One key at a time. `fixed` says why a key may not change; such a key is still measured, for advice."""
    say = console(progress=True).print
    outcome = TuneResult({key: getattr(transfer, key) for key in CHOICES})
    fixed = fixed | {"path": "every worker would have to take a path that the file names"}
    for key, values in CHOICES.items():
        if key == "path" and transfer.path != "auto":
            outcome.kept[key] = "the file requires it, so no other path was tried"
            continue
        if key == "message_size":
            values = [size for size in values if 2 * size <= transfer.staging_size]
        say(f"trying {key}: {', '.join(str(as_written(key, value)) for value in values)}")
        comparison = compare(pair, outcome.best, key, values, repeats, say)
        outcome.trials += comparison.trials
        finding = _describe(key, comparison)
        if not comparison.is_confirmed:
            outcome.kept[key] = finding
        elif fixed.get(key):
            outcome.kept[key] = f"{finding}, but {fixed[key]}"
        else:
            outcome.best[key] = comparison.rival
            outcome.changed[key] = finding
    outcome.kept |= dict.fromkeys(NEVER_TUNED, "it decides more than speed")
    return outcome


def _describe(key: str, comparison: SettingComparison) -> str:
    if comparison.rival is None:
        return f"no other value was {MARGIN:.0%} faster"
    rival = as_written(key, comparison.rival)
    record = f"{MARGIN:.0%} faster in {comparison.wins} of {PAIRS} confirming runs"
    if comparison.is_confirmed:
        return f"{rival} took {comparison.gain:.0%} less time, and was at least {record}"
    return f"{rival} seemed faster, but was {record}, and {WINS} are needed"


def _print(outcome: TuneResult, transfer: TransferConfig) -> None:
    rows = []
    for trial in outcome.trials:
        settings = [as_written(key, trial[key]) for key in CHOICES]
        rows.append([*settings, trial["transport"], f"{trial['median_ms']:.2f}"])
    print_table((*CHOICES, "took", "median ms"), rows)
    print()
    for key in CHOICES:
        present = as_written(key, getattr(transfer, key))
        if key in outcome.changed:
            print(f"{key} goes from {present} to {as_written(key, outcome.best[key])}: {outcome.changed[key]}.")
        else:
            print(f"{key} stays {present}: {outcome.kept[key]}.")
    print(f"{', '.join(NEVER_TUNED)} and the rest stay as they are: they decide more than speed.")
