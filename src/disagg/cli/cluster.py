"""Launches a whole cluster on this machine, and leaves nothing behind."""

import contextlib
import http.client
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Self

from rich.console import Console

from disagg import rpc
from disagg.checkpoint import Checkpoint
from disagg.cli.status import fetch_status
from disagg.config.loading import Loaded
from disagg.config.schema import ROLES, Config
from disagg.config.values import join_address, split_address
from disagg.errors import ConfigError, DisaggError, UnavailableError

POLL_SECONDS = 0.2
_STOP_SECONDS = 8.0  # from SIGTERM to SIGKILL


@dataclass
class Child:
    name: str
    process: "subprocess.Popen[bytes]"
    last_words: IO[bytes]  # its stdout

    def failure(self) -> DisaggError:
        """Why it exited."""
        self.last_words.seek(0)
        code, message = self.process.returncode, self.last_words.read().decode(errors="replace").strip()
        if code == 2 and message:
            return ConfigError(message)
        ending = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
        return UnavailableError(f"{self.name} {ending}" + (f": {message}" if message else "."))


def addresses(config: Config) -> Iterator[tuple[str, str, str]]:
    """Each process's name, its address, and the key that sets it."""
    yield "coordinator", config.coordinator.address, "coordinator.address"
    yield "gateway", config.gateway.address, "gateway.address"
    for role in ROLES:
        host, port = split_address(config.pool(role).address)
        for index in range(config.pool(role).workers):
            yield f"{role}-{index}", join_address(host, port and port + index), f"{role}.address"


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Within this, SIGTERM and SIGHUP raise KeyboardInterrupt as SIGINT does, but only the first of them."""
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    previous = {number: signal.getsignal(number) for number in numbers}

    def interrupt(*_: object) -> None:
        for number in numbers:
            signal.signal(number, lambda *_: None)
        raise KeyboardInterrupt

    for number in numbers:
        if (number, previous[number]) != (signal.SIGHUP, signal.SIG_IGN):  # as under nohup
            signal.signal(number, interrupt)
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


class Cluster:
    """A context manager: entering returns once every process is ready. `config` then has the ports that were chosen."""

    def __init__(self, loaded: Loaded, console: Console) -> None:
        self._console, self._started = console, time.monotonic()
        self.children: list[Child] = []
        with contextlib.ExitStack() as held:  # all at once, so that two keys with one port are caught too
            bound = {
                name: held.enter_context(rpc.bind(address, key)) for name, address, key in addresses(loaded.config)
            }
            chosen = {
                key: join_address(split_address(address)[0], bound[name].getsockname()[1])
                for name, address, key in addresses(loaded.config)
                if name in ("coordinator", "gateway") and not split_address(address)[1]
            }
        self._loaded = loaded.override(chosen, "a free port")
        self.config = self._loaded.config

    def __enter__(self) -> Self:
        self._progress(f"finding {self.config.model.name}")
        self.checkpoint = Checkpoint(self.config.model, weights=True)
        try:
            for name, address, key in addresses(self.config):
                self._spawn(name, key.partition(".")[0], address)
            self._progress(f"loading it in {len(self.children) - 2} workers")
            self._wait_until_ready()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for child in self.children:
            child.process.terminate()
        deadline = time.monotonic() + _STOP_SECONDS
        for child in self.children:
            with child.last_words, child.process, contextlib.suppress(BrokenPipeError):
                try:
                    child.process.wait(max(0.0, deadline - time.monotonic()))
                except subprocess.TimeoutExpired:
                    child.process.kill()

    def exited(self) -> list[Child]:
        return [child for child in self.children if child.process.poll() is not None]

    def gateway(self) -> contextlib.closing[http.client.HTTPConnection]:
        return contextlib.closing(http.client.HTTPConnection(*split_address(self.config.gateway.address), timeout=600))

    def _spawn(self, name: str, command: str, address: str) -> None:
        flags = ["--id", name, "--address", address] if command in ROLES else []
        last_words = tempfile.TemporaryFile()  # noqa: SIM115 (closed on exit)
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "disagg", command, "--launched", *flags],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=last_words,
            env={**os.environ, "HF_HUB_OFFLINE": "1"},  # all must use the files that were just found
            start_new_session=True,  # Ctrl-C is for the launcher, which stops them in its own time
        )
        self.children.append(Child(name, process, last_words))
        if process.stdin:
            process.stdin.write(self._config_of(name).model_dump_json().encode() + b"\n")

    def _config_of(self, name: str) -> Loaded:
        """A worker takes the first devices and NICs that it is given, and its advertised port as it stands."""
        section, _, index = name.partition("-")
        if not index:
            return self._loaded
        pool = getattr(self.config, section)
        first = int(index) * pool.tensor_parallel
        devices, nics = zip(*map(pool.placement, range(first, first + pool.tensor_parallel)), strict=True)
        own: dict[str, object] = {"devices": devices, "nics": tuple(filter(None, nics))}
        if pool.advertise:
            host, port = split_address(pool.advertise)
            own["advertise"] = join_address(host, port and port + int(index))
        config = self.config.model_copy(update={section: pool.model_copy(update=own)})
        return self._loaded.model_copy(update={"config": config})

    def _wait_until_ready(self) -> None:
        waiting = {child.name for child in self.children}
        with self._console.status("") as spinner:
            while waiting:
                spinner.update(f"waiting for {', '.join(sorted(waiting))}")
                time.sleep(POLL_SECONDS)
                for child in self.exited():
                    raise child.failure()
                for name in sorted(waiting & self._ready()):
                    waiting.remove(name)
                    self._progress(f"{name} is ready")

    def _ready(self) -> set[str]:
        ready = set()
        with contextlib.suppress(UnavailableError, OSError, http.client.HTTPException):
            status = fetch_status(self.config.coordinator.address)
            for pair in status.mismatches:  # with one config for all, no other pair can do better
                raise ConfigError(f"{pair.prefill} and {pair.decode} cannot pair: {pair.failure.message}")
            ready = {"coordinator", *(worker.worker.peer.id for worker in status.workers if worker.state == "ready")}
            if ready >= {child.name for child in self.children} - {"gateway"}:
                with self.gateway() as connection:
                    connection.request("GET", "/health")
                    ready |= {"gateway"} if connection.getresponse().status == 200 else set()
        return ready

    def _progress(self, message: str) -> None:
        self._console.print(f"[{time.monotonic() - self._started:5.1f} s] {message}")
