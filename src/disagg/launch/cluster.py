"""A cluster's life: its ports, its start, and its size."""

import contextlib
import time
from collections.abc import Callable, Mapping
from typing import Any, Self

import httpx
from rich.console import Console

from disagg.config.loading import Loaded
from disagg.config.schema import ROLES, Config, Role
from disagg.config.values import join_address, split_address
from disagg.errors import ConfigError, DisaggError, UnavailableError
from disagg.launch.child import ChildProcess, Process, in_scratch
from disagg.launch.executor import Executor, LocalExecutor
from disagg.launch.model import fetch_model
from disagg.launch.ports import SECTIONS, addresses, check_ports
from disagg.launch.ray import RayExecutor
from disagg.launch.resizing import Resizer, workers_to_add, workers_to_remove
from disagg.launch.scratch import Scratch, new_scratch_id
from disagg.launch.supervisor import Supervisor
from disagg.net import bearer
from disagg.net.addresses import bind, is_loopback, is_wildcard, reserve
from disagg.net.status import fetch_status, ready_workers
from disagg.store.settings import check_store

POLL_SECONDS = 0.2


class Cluster:
    """A context manager: entering returns once every process is ready.

    `config` then has the ports that were chosen, and the model's commit. With `ray`, the workers run on that cluster.
    The other processes always run here, where clients look for them. A trial cluster has an embedded store of its
    own, and leaves no file on any machine.
    """

    def __init__(
        self,
        loaded: Loaded,
        console: Console,
        ray: str | None = None,
        *,
        is_trial: bool = False,
        longest_pause: float = 30.0,
    ) -> None:
        self._loaded = loaded
        self._console = console
        self._ray = ray
        self._scratch_id = new_scratch_id() if is_trial else None
        self._scratch: Scratch | None = None
        self._started = time.monotonic()
        self._supervisor = Supervisor(self._spawn, self._say, longest_pause)
        self.children = self._supervisor.children
        self._reachable_at = self._started

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            if self._scratch_id:
                self._scratch = stack.enter_context(contextlib.closing(Scratch(self._scratch_id)))
                self._loaded = in_scratch(self._loaded, self._scratch)
            check_ports(self.config, SECTIONS)
            check_store(self.config)
            self._executor: Executor = self._join_machines()
            stack.callback(self._executor.close)
            self._executor.check_room(self.config, {role: self.config.pool(role).workers for role in ROLES})
            names = self._choose_ports(stack)
            self._say(f"finding {self.config.model.name}")
            self._loaded = fetch_model(self._loaded, self._load_formats())
            self._resizer = stack.enter_context(contextlib.closing(Resizer(self.config)))
            stack.callback(self._supervisor.close)
            for name in names:
                self._supervisor.add(name)
            self._say(f"loading it in {sum(self.config.pool(role).workers for role in ROLES)} workers")
            self._await_ready(set(names), self._fail_if_any_ended)
            self._close = stack.pop_all().close
        return self

    def __exit__(self, *_: object) -> None:
        self._close()

    @property
    def config(self) -> Config:
        return self._loaded.config

    @property
    def gateway_options(self) -> dict[str, Any]:
        """For an httpx client."""
        headers = bearer.headers(self.config.gateway.key)
        return {"base_url": f"http://{self.config.gateway.address}", "headers": headers, "trust_env": False}

    def supervise(self) -> None:
        """Restart what has exited, and carry out any `disagg resize`. Call it often."""
        self._supervisor.poll()
        self._resizer.serve(self._resize)

    def _load_formats(self) -> list[str]:
        """Of the weights that this machine needs. A trial's answers are compared with the built-in engine's."""
        load_formats = ["transformers"] if self._scratch else []
        if not self._ray:
            load_formats += [self.config.pool(role).load_format for role in ROLES]
        return load_formats

    def _join_machines(self) -> Executor:
        return RayExecutor(self._ray, self._say, self._scratch_id) if self._ray else LocalExecutor(self._scratch)

    def _choose_ports(self, lifetime: contextlib.ExitStack) -> list[str]:
        """The names of the processes. Their ports stay reserved, so that none is lost during a start or a restart."""
        if (host := self._executor.host) and is_loopback(address := self.config.coordinator.address):
            self._override(
                {"coordinator.address": join_address("::" if ":" in host else "0.0.0.0", split_address(address)[1])}
            )
            check_ports(self.config, ["coordinator"])
            check_store(self.config)
        wanted, chosen = list(addresses(self.config)), {}
        with contextlib.ExitStack() as held:  # all at once, so that two keys with one port are caught too
            for name, address, key in wanted:
                if name.partition("-")[0] not in ROLES:
                    chosen[key] = lifetime.enter_context(reserve(address, key))
                    held.enter_context(bind(chosen[key], key))
                elif not self._ray:
                    held.enter_context(bind(lifetime.enter_context(reserve(address, key)), key))
        if host and "store.address" in chosen:
            chosen["store.address"] = join_address(host, split_address(chosen["store.address"])[1])
        self._override(chosen)
        return [name for name, _, _ in wanted]

    def _override(self, values: Mapping[str, object]) -> None:
        self._loaded = self._loaded.override(values)

    def _spawn(self, name: str) -> Process:
        role, _, index = name.partition("-")
        if not index:
            flags = ["--launcher", self._resizer.address] if name == "coordinator" else []
            return ChildProcess(name, self._loaded, flags, self._scratch)
        port = split_address(self.config.coordinator.address)[1]
        passed: dict[str, object] = {"security.token": self.config.security.secret}  # other nodes lack our environment
        passed |= {"gateway.api_key": None, "index.api_key": None}  # a worker has no use for them
        host = self._executor.host
        if host and is_wildcard(self.config.coordinator.address):
            passed["coordinator.address"] = join_address(host, port)
        return self._executor.spawn(
            "prefill" if role == "prefill" else "decode", int(index), self._loaded.override(passed)
        )

    def _resize(self, sizes: Mapping[Role, int], is_abandoned: Callable[[], bool]) -> dict[Role, int]:
        """New workers are ready before old ones drain. If one fails to start, the pools stay as they were."""
        more = {role: max(0, size - self.config.pool(role).workers) for role, size in sizes.items()}
        resized = self._loaded.override({f"{role}.workers": size for role, size in sizes.items()}, "disagg resize")
        self._executor.check_room(self.config, more)
        new = {name for role, count in more.items() for name in workers_to_add(role, count, self.children)}

        def keep_watch() -> None:
            if is_abandoned():
                raise UnavailableError("the resize was given up.")
            self._fail_if_any_ended(new)
            self._supervisor.poll()

        for name in sorted(new):
            self._supervisor.add(name)
        try:
            self._await_ready(set(new), keep_watch)
            ready = ready_workers(fetch_status(self.config))
        except DisaggError:
            self._retire(new)
            raise
        self._loaded = resized
        self._retire(
            {name for role, size in sizes.items() for name in workers_to_remove(role, size, self.children, ready)}
        )
        return {role: self.config.pool(role).workers for role in ROLES}

    def _retire(self, names: set[str]) -> None:
        for name in sorted(names):
            self._say(f"{name} is draining")
            self._supervisor.retire(name, self.config.recovery.drain_timeout)
        while names & self.children.keys():
            time.sleep(POLL_SECONDS)
            self._supervisor.poll()

    def _fail_if_any_ended(self, names: set[str] | None = None) -> None:
        for ending in filter(None, (self.children[name].exit_error() for name in names or self.children)):
            raise ending

    def _await_ready(self, waiting: set[str], keep_watch: Callable[[], None]) -> None:
        with self._console.status("") as spinner, httpx.Client(**self.gateway_options) as gateway:
            while waiting:
                spinner.update(f"waiting for {', '.join(sorted(waiting))}")
                time.sleep(POLL_SECONDS)
                keep_watch()
                for name in sorted(waiting & self._ready(gateway)):
                    waiting.remove(name)
                    self._say(f"{name} is ready")

    def _ready(self, gateway: httpx.Client) -> set[str]:
        try:
            status = fetch_status(self.config)
        except UnavailableError:
            return set()
        for pair in status.mismatches:  # with one config for all, no other pair can do better
            raise ConfigError(f"{pair.prefill} and {pair.decode} cannot pair: {pair.failure.message}")
        patience = 2 * self.config.transfer.stall_timeout  # loading makes probes slow
        if not status.unreachable:
            self._reachable_at = time.monotonic()
        elif time.monotonic() > self._reachable_at + patience:
            pair = status.unreachable[0]
            raise UnavailableError(f"{pair.prefill} and {pair.decode} failed their probe: {pair.failure.message}")
        ready = {"coordinator", *ready_workers(status)}
        if any(worker.load.store.get("is_up") for worker in status.workers):
            ready.add("store")
        with contextlib.suppress(httpx.HTTPError):
            is_rest_ready = ready >= self.children.keys() - {"gateway"} and not status.unreachable
            ready |= {"gateway"} if is_rest_ready and gateway.get("/health").is_success else set()
        return ready

    def _say(self, message: str) -> None:
        self._console.print(f"[{time.monotonic() - self._started:5.1f} s] {message}")
