"""Workers on a Ray cluster. Each has a placement group, and in it an actor that runs the same process as ever."""

import contextlib
import importlib.util
import logging
import math
import os
import signal
import socket
import time
from collections.abc import Callable, Mapping

from disagg.config.loading import Loaded
from disagg.config.schema import Config, PoolConfig, Role
from disagg.config.values import join_address, split_address
from disagg.errors import ConfigError, DisaggError, UnavailableError
from disagg.launch.child import Process
from disagg.launch.delivery import ConfigSender
from disagg.launch.ray_actor import WorkerActor
from disagg.net.addresses import is_loopback

_CONNECT_SECONDS, _WAITING_SECONDS = 10.0, 5.0


def needs_of(pool: PoolConfig) -> dict[str, int]:
    """Of one worker, whose ranks must share a node."""
    gpus = pool.tensor_parallel * any(device != "cpu" for device in pool.devices)
    return {"CPU": pool.tensor_parallel * (pool.threads or 1)} | ({"GPU": gpus} if gpus else {})


def check_fit(config: Config, more: Mapping[Role, int], nodes: list[dict[str, float]]) -> None:
    """`nodes` has what is free on each. The largest workers are placed first."""
    left, needs = [dict(node) for node in nodes], {role: needs_of(config.pool(role)) for role in more}
    for role in sorted(more, key=lambda role: (needs[role].get("GPU", 0), needs[role]["CPU"]), reverse=True):
        for placed in range(more[role]):
            if node := next((n for n in left if all(n.get(k, 0) >= v for k, v in needs[role].items())), None):
                node.update({kind: node[kind] - count for kind, count in needs[role].items()})
                continue
            lacking = [kind for kind, count in needs[role].items() if all(n.get(kind, 0) < count for n in left)]
            each = " and ".join(f"{count} {kind}" for kind, count in needs[role].items())
            free = "; ".join(", ".join(f"{node.get(kind, 0):g} {kind}" for kind in needs[role]) for node in nodes)
            raise ConfigError(
                f"The Ray cluster lacks {' and '.join(lacking or needs[role])} for {more[role] - placed} of "
                f"{more[role]} new {role} workers. Each needs {each} on one node, and its nodes have free: {free}."
            )


class RayExecutor:
    def __init__(self, address: str, say: Callable[[str], None], scratch_id: str | None) -> None:
        if not importlib.util.find_spec("ray"):
            raise ConfigError("--ray needs Ray, which disagg's `ray` extra has.")
        _check_address(address)
        import ray

        on_sigterm = signal.getsignal(signal.SIGTERM)
        try:
            ray.init(address, logging_level=logging.ERROR)
        except (ConnectionError, RuntimeError, ValueError) as error:
            raise UnavailableError(f"--ray: cannot join the cluster at {address} from this machine: {error}") from None
        signal.signal(signal.SIGTERM, on_sigterm)  # Ray's prints a stack, and lets a second one cut the wind-up short
        self._say = say
        self._scratch_id = scratch_id
        here = ray.util.get_node_ip_address()
        self.host: str | None = None if is_loopback(join_address(here, 0)) else here

    def check_room(self, config: Config, more: Mapping[Role, int]) -> None:
        from ray._private.state import available_resources_per_node

        check_fit(config, more, list(available_resources_per_node().values()))

    def spawn(self, role: Role, index: int, loaded: Loaded) -> Process:
        return _RayProcess(role, index, loaded, self._say, self._scratch_id)

    def close(self) -> None:
        import ray

        ray.shutdown()


def _check_address(address: str) -> None:
    """Ray itself would try for many minutes."""
    if address == "auto":
        return
    try:
        socket.create_connection(split_address(address), _CONNECT_SECONDS).close()
    except ValueError:
        raise ConfigError(f'--ray: "{address}" is not auto, or the head\'s address, like 10.0.0.5:6379.') from None
    except OSError as error:
        raise UnavailableError(f"--ray: no Ray cluster answers at {address}: {error}.") from None


class _RayProcess:
    """Neither the group nor the actor is detached, so Ray removes both if the launcher dies."""

    def __init__(
        self, role: Role, index: int, loaded: Loaded, say: Callable[[str], None], scratch_id: str | None
    ) -> None:
        import ray
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        self._ray = ray
        self._name = f"{role}-{index}"
        self._say = say
        self._loaded = loaded
        self._needs = needs_of(loaded.config.pool(role))
        self._warn_at = time.monotonic() + _WAITING_SECONDS
        self._group = ray.util.placement_group([dict(self._needs)])
        self._actor = ray.remote(
            num_cpus=self._needs["CPU"],
            num_gpus=self._needs.get("GPU", 0),
            max_concurrency=2,
            scheduling_strategy=PlacementGroupSchedulingStrategy(self._group),
        )(WorkerActor).remote()
        self._recipient = self._actor.recipient.remote()
        self._sender: ConfigSender | None = None
        self._run = self._actor.run.remote(role, index, os.getcwd(), scratch_id)

    def signal(self, number: int) -> None:
        self._actor.signal.remote(int(number))

    def exit_error(self) -> DisaggError | None:
        self._deliver_config()
        if time.monotonic() > self._warn_at:
            self._warn_at = math.inf
            if not self._is_placed():
                self._say(f"{self._name} is waiting for a node that has free: {self._needs}")
        if not self._ray.wait([self._run], timeout=0)[0]:
            return None
        try:
            is_setting, message = self._ray.get(self._run)
        except self._ray.exceptions.RayError as error:
            is_lost = isinstance(error, self._ray.exceptions.RayActorError)
            cause = "lost its Ray actor or its node." if is_lost else f"failed on Ray: {error}"
            return UnavailableError(f"{self._name} {cause}")
        return (ConfigError if is_setting else UnavailableError)(message)

    def close(self, deadline: float = 0.0) -> None:
        if self._is_placed():
            self._ray.wait([self._run], timeout=max(0.0, deadline - time.monotonic()))
        if self._sender:
            self._sender.close()
        self._ray.kill(self._actor)
        self._ray.util.remove_placement_group(self._group)

    def _deliver_config(self) -> None:
        """Once the actor has started."""
        if self._sender or not self._ray.wait([self._recipient], timeout=0)[0]:
            return
        with contextlib.suppress(self._ray.exceptions.RayError):  # `run` fails too, and is reported
            self._sender = ConfigSender(self._ray.get(self._recipient), self._loaded.model_dump_json().encode())

    def _is_placed(self) -> bool:
        return bool(self._ray.util.placement_group_table(self._group)["state"] == "CREATED")
