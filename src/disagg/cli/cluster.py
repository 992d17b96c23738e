"""Launches a whole cluster on this machine, and leaves nothing behind."""

import contextlib
import signal
import tempfile
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import httpx
from rich.console import Console

from disagg.addresses import bind
from disagg.checkpoint import Checkpoint
from disagg.cli.child import Child
from disagg.cli.ports import SECTIONS, addresses, check_ports
from disagg.cli.status import fetch_status
from disagg.config.loading import Loaded
from disagg.config.schema import ROLES
from disagg.config.values import any_port, host_of, join_address, split_address
from disagg.errors import ConfigError, UnavailableError
from disagg.store.settings import check_store

POLL_SECONDS = 0.2
_STOP_SECONDS = 8.0  # from SIGINT to SIGKILL
_FIRST_PAUSE, _STEADY_SECONDS = 0.5, 60.0


@dataclass
class Backoff:
    """The pause before a restart doubles each time, until a process has stayed up for a minute."""

    started_at: float
    longest: float
    pause: float = 0.0
    restart_at: float | None = None

    def note_exit(self, now: float) -> None:
        earlier = self.pause if now - self.started_at < _STEADY_SECONDS else 0.0
        self.pause = min(self.longest, max(_FIRST_PAUSE, 2 * earlier))
        self.restart_at = now + self.pause


@contextlib.contextmanager
def apart(loaded: Loaded, changes: Mapping[str, object]) -> Iterator[Loaded]:
    """Free ports and an embedded store of its own, so that `verify` can run beside a cluster with the same config."""
    ports = {f"{section}.address": any_port(getattr(loaded.config, section).address) for section in SECTIONS}
    unset = {f"{role}.{key}": None for role in ROLES for key in ("advertise", "events")}
    with tempfile.TemporaryDirectory(prefix="disagg-store-") as folder:
        yield loaded.override({**ports, **unset, "store.path": folder, **changes}, "disagg verify")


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

    def __init__(self, loaded: Loaded, console: Console, longest_pause: float = 30.0) -> None:
        self._console, self._started, self._longest_pause = console, time.monotonic(), longest_pause
        self.children: dict[str, Child] = {}
        self._reachable_at = self._started  # a probe may fail for a while on a machine that is busy loading
        self._backoffs: dict[str, Backoff] = {}
        check_ports(loaded.config, SECTIONS)
        check_store(loaded.config)
        with contextlib.ExitStack() as held:  # all at once, so that two keys with one port are caught too
            bound = {name: held.enter_context(bind(address, key)) for name, address, key in addresses(loaded.config)}
            chosen = {
                key: join_address(host_of(address), bound[name].getsockname()[1])
                for name, address, key in addresses(loaded.config)
                if name in ("coordinator", "gateway", "store") and not split_address(address)[1]
            }
        self._names = list(bound)
        self._loaded = loaded.override(chosen, "a free port")
        self.config = self._loaded.config

    def __enter__(self) -> Self:
        self._progress(f"finding {self.config.model.name}")
        self.checkpoint = Checkpoint(self.config.model, weights=True)
        try:
            for name in self._names:
                self.children[name] = self._spawn(name)
                self._backoffs[name] = Backoff(time.monotonic(), self._longest_pause)
            self._progress(f"loading it in {sum(self.config.pool(role).workers for role in ROLES)} workers")
            self._wait_until_ready()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for child in self.children.values():
            child.stop()
        deadline = time.monotonic() + _STOP_SECONDS
        for child in self.children.values():
            child.close(deadline)

    @property
    def gateway_options(self) -> dict[str, Any]:
        """For an httpx client."""
        headers = {"Authorization": f"Bearer {key}"} if (key := self.config.gateway.key) else {}
        return {"base_url": f"http://{self.config.gateway.address}", "headers": headers, "trust_env": False}

    def supervise(self) -> None:
        """Notice processes that have exited, and start again those whose pause is over. Call it often."""
        for name, backoff in self._backoffs.items():
            now, child = time.monotonic(), self.children[name]
            if backoff.restart_at is None and (ending := child.ending(name)):
                backoff.note_exit(now)
                self._progress(f"{ending} Restarting {name} in {backoff.pause:g} s.")
            elif backoff.restart_at is not None and now >= backoff.restart_at:
                child.close()
                self.children[name], backoff.started_at, backoff.restart_at = self._spawn(name), now, None

    def _spawn(self, name: str) -> Child:
        section, _, index = name.partition("-")
        return Child([section, "--id", name] if index else [section], self._config_of(name))

    def _config_of(self, name: str) -> Loaded:
        """A worker takes the first devices and NICs that it is given, and its ports as they stand."""
        section, _, index = name.partition("-")
        if not index:
            return self._loaded
        pool = getattr(self.config, section)
        own: dict[str, object] = dict(zip(("devices", "nics"), pool.share(int(index)), strict=True))
        for key in filter(lambda key: getattr(pool, key), ("address", "advertise")):
            host, port = split_address(getattr(pool, key))
            own[key] = join_address(host, port and port + int(index))
        own["events"] = pool.events.model_copy(update={key: port and port + int(index) for key, port in pool.events})
        config = self.config.model_copy(update={section: pool.model_copy(update=own)})
        return self._loaded.model_copy(update={"config": config})

    def _wait_until_ready(self) -> None:
        waiting = set(self.children)
        with self._console.status("") as spinner, httpx.Client(**self.gateway_options) as gateway:
            while waiting:
                spinner.update(f"waiting for {', '.join(sorted(waiting))}")
                time.sleep(POLL_SECONDS)
                for ending in filter(None, (child.ending(name) for name, child in self.children.items())):
                    raise ending
                for name in sorted(waiting & self._ready(gateway)):
                    waiting.remove(name)
                    self._progress(f"{name} is ready")

    def _ready(self, gateway: httpx.Client) -> set[str]:
        try:
            status = fetch_status(self.config)
        except UnavailableError:
            return set()
        for pair in status.mismatches:  # with one config for all, no other pair can do better
            raise ConfigError(f"{pair.prefill} and {pair.decode} cannot pair: {pair.failure.message}")
        self._reachable_at = self._reachable_at if status.unreachable else time.monotonic()
        for pair in status.unreachable[
            : time.monotonic() > self._reachable_at + 2 * self.config.transfer.stall_timeout
        ]:
            raise UnavailableError(f"{pair.prefill} and {pair.decode} failed their probe: {pair.failure.message}")
        ready = {"coordinator", *(worker.worker.peer.id for worker in status.workers if worker.state == "ready")}
        if any(worker.load.store.get("is_up") for worker in status.workers):
            ready.add("store")
        with contextlib.suppress(httpx.HTTPError):
            if (
                ready >= self.children.keys() - {"gateway"}
                and not status.unreachable
                and gateway.get("/health").is_success
            ):
                ready.add("gateway")
        return ready

    def _progress(self, message: str) -> None:
        self._console.print(f"[{time.monotonic() - self._started:5.1f} s] {message}")
