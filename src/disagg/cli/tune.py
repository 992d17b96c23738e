"""`disagg tune`: finds the best path, message size and depth for a model and a link, and writes the config."""

import contextlib
import hmac
import io
import os
import secrets
import shutil
import socket
import tempfile
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap

from disagg.addresses import bind, check_exposure
from disagg.bench.ends import End, Line
from disagg.bench.pair import Pair
from disagg.bench.race import Entry, turn_length
from disagg.bench.workload import Workload
from disagg.cli.output import console, print_json, print_table
from disagg.config.loading import load_config
from disagg.config.schema import Config, Role, TransferConfig
from disagg.config.values import format_size, host_of, join_address, split_address
from disagg.config.yaml import encoding_of
from disagg.errors import ConfigError, DisaggError, PeerLostError

Json = dict[str, Any]
CHOICES: dict[str, list[Any]] = {
    "path": ["cuda_ipc", "shm", "rdma", "tcp"],
    "message_size": [2**18, 2**19, 2**20, 2**21, 2**22, 2**23, 2**24, 2**25],
    "in_flight": [1, 2, 4, 8, 16],
}
MARGIN = 0.05  # a change must gain this much, so that noise does not rewrite a config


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
    End(Line(connection), True, config.transfer, **_where(config, "prefill", connection.getsockname()[0])).serve()


def run_tune(
    config: Config, path: Path, workload: Workload, peer: str | None, repeats: int, write: bool, as_json: bool
) -> None:
    remote, where = None, None
    if peer:
        try:
            connection = socket.create_connection(split_address(peer), config.transfer.stall_timeout)
            connection.settimeout(None)  # it may still be starting
            connection.sendall(_proof(config, connection.recv(32, socket.MSG_WAITALL)))
            is_welcome = connection.recv(1)
        except ValueError as error:
            raise ConfigError(f"--peer: {error}") from None
        except OSError as error:
            raise PeerLostError(
                f"nothing answers at {peer} ({error}). Run `disagg tune --listen` there first."
            ) from None
        if not is_welcome:
            raise ConfigError(f"--peer: {peer} has another security.token.")
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        remote, where = Line(connection), _where(config, "decode", connection.getsockname()[0])
    with Pair(workload, config.transfer, remote=remote, where=where) as pair:
        best, trials = _search(pair, config.transfer, repeats)
    changes = {key: value for key, value in best.items() if value != getattr(config.transfer, key)}
    if write and changes:
        rewrite(path, {key: _written(key, value) for key, value in changes.items()})
    if as_json:
        print_json({"best": best, "changed": changes, "written": bool(write and changes), "trials": trials})
        return
    rows = ([*(_written(key, t[key]) for key in CHOICES), t["transport"], f"{t['median_ms']:.2f}"] for t in trials)
    print_table((*CHOICES, "took", "median ms"), rows)
    said = ", ".join(f"{key}: {_written(key, value)}" for key, value in changes.items())
    done = f"Wrote {said} to {path}." if write else f"The best is {said}."
    print(f"\n{done}" if changes else f"\nNothing is {MARGIN:.0%} faster than what {path} has.")


def _search(pair: Pair, transfer: TransferConfig, repeats: int) -> tuple[Json, list[Json]]:
    """One key at a time. The value so far runs in turn with the others, and keeps its place unless clearly beaten."""
    best, trials, say = {key: getattr(transfer, key) for key in CHOICES}, [], console(progress=True).print
    for key, values in CHOICES.items():
        entries = {}
        for value in dict.fromkeys([best[key], *values]):
            if key == "message_size" and 2 * value > transfer.staging_size:
                continue
            try:
                pair.open(str(value), "disagg", **best | {key: value})
                (entry := Entry(pair, str(value))).run(1)
                entries[value] = entry
            except DisaggError as error:
                pair.close(str(value))
                say(f"{key} {value} is left out: {error}")
        if not entries:
            raise PeerLostError("no path reaches the other side")
        say(f"trying {key}: {', '.join(str(_written(key, value)) for value in entries)}")
        for _ in range(repeats):
            for entry in entries.values():
                entry.run(turn_length(pair))
        for value, entry in entries.items():
            trials.append(best | {key: value} | entry.summary())
            if not (pair.close(entry.name) and trials[-1]["exact"]):
                raise DisaggError(f"with {key} {value} the bytes that arrived were not those sent")
        held = entries.get(best[key])
        rivals = {v: e for v, e in entries.items() if not (held and key == "path" and _took(e) == _took(held))}
        winner = min(rivals, key=lambda value: rivals[value].median, default=best[key])
        if held is None or entries[winner].median < (1 - MARGIN) * held.median:
            best[key] = winner
    return best, trials


def _took(entry: Entry) -> str:
    return str(entry.moves[0]["transport"])


def _written(key: str, value: Any) -> Any:
    return format_size(value).replace(" ", "") if key == "message_size" and value % 2**18 == 0 else value


def _as_written(key: str, among: Json) -> str:
    return next((other for other in among if str(other).strip().lower() == key), key)


def rewrite(path: Path, changes: Json) -> None:
    """Set keys of the `transfer` section. Comments, encoding and line ends stay, and it is replaced in one step."""
    raw, path = path.read_bytes(), path.resolve()
    encoding = encoding_of(raw)
    text, yaml = raw.decode(encoding), YAML()
    yaml.preserve_quotes, yaml.width = True, 4096
    yaml.indent(mapping=2, sequence=4, offset=2)
    out, plain = io.StringIO(), text.replace("\r\n", "\n")
    if (data := yaml.load(plain)) is None:  # it has only comments
        out.write(plain.rstrip("\n") + "\n" * bool(plain.strip()))
        data = CommentedMap()
    if data.get(section := _as_written("transfer", data)) is None:
        data[section] = CommentedMap()
    data[section].update({_as_written(key, data[section]): value for key, value in changes.items()})
    yaml.dump(data, out)
    try:
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_bytes(out.getvalue().replace("\n", "\r\n" if "\r\n" in text else "\n").encode(encoding))
            load_config(draft)
            shutil.copymode(path, draft)
            os.replace(draft, path)
    except OSError as error:
        raise ConfigError(f"{path}: cannot write it: {error.strerror}. The best settings are {changes}.") from None
