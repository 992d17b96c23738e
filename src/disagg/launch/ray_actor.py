"""What runs on a Ray node: an actor that starts one worker there, as `disagg up` would on its own machine."""

import contextlib
import os
import queue
import time
from typing import Any

from disagg.config.loading import Loaded
from disagg.config.schema import Role
from disagg.config.values import join_address, split_address
from disagg.errors import ConfigError, DisaggError, UnavailableError
from disagg.launch.child import ChildProcess
from disagg.launch.delivery import ConfigReceiver, Recipient
from disagg.launch.executor import config_for_worker
from disagg.launch.model import fetch_model
from disagg.launch.scratch import Scratch
from disagg.net.addresses import is_wildcard

_DELIVERY_SECONDS = 60.0
_POLL_SECONDS = 0.1


class WorkerActor:
    """Its child stops when it does, as the child's standard input closes.

    Ray records its arguments, results and errors, so none of them may hold a secret.
    """

    def __init__(self) -> None:
        import ray

        self._host = ray.util.get_node_ip_address()
        self._receiver = ConfigReceiver(self._host)
        self._signals: queue.SimpleQueue[int] = queue.SimpleQueue()

    def recipient(self) -> Recipient:
        """Where `run` waits for the config."""
        return self._receiver.recipient

    def run(self, role: Role, index: int, folder: str, scratch_id: str | None) -> tuple[bool, str]:
        """Whether it ended for a bad setting, and how."""
        import ray

        with contextlib.suppress(OSError):
            os.chdir(folder)  # for relative paths, where nodes share a file system
        os.environ.pop("OMP_NUM_THREADS", None)  # Ray's would override `threads`
        name = f"{role}-{index}"
        loaded = Loaded()
        try:
            loaded = self._receive_config(name)
            loaded = config_on_node(loaded, role, index, self._host, ray.get_gpu_ids())
            fetch_model(loaded, [loaded.config.pool(role).load_format])
            ending = self._run_child(name, loaded, scratch_id)
        except DisaggError as error:
            return isinstance(error, ConfigError), f"on {self._host}: {loaded.describe(error)}"
        return isinstance(ending, ConfigError), str(ending)

    def signal(self, number: int) -> None:
        self._signals.put(number)

    def _receive_config(self, name: str) -> Loaded:
        give_up_at = time.monotonic() + _DELIVERY_SECONDS
        with contextlib.closing(self._receiver):
            while self._signals.empty():
                config = self._receiver.receive(_POLL_SECONDS)
                if config is not None:
                    return Loaded.model_validate_json(config)
                if time.monotonic() > give_up_at:
                    address = self._receiver.recipient.address
                    raise UnavailableError(f"{name} got no config, as the launcher did not reach {address}.")
        raise UnavailableError(f"{name} stopped.")

    def _run_child(self, name: str, loaded: Loaded, scratch_id: str | None) -> DisaggError:
        with contextlib.ExitStack() as stack:
            scratch = stack.enter_context(contextlib.closing(Scratch(scratch_id))) if scratch_id else None
            child = stack.enter_context(contextlib.closing(ChildProcess(name, loaded, scratch=scratch)))
            while True:
                ending = child.exit_error()
                if ending:
                    return ending
                with contextlib.suppress(queue.Empty):
                    child.signal(self._signals.get(timeout=_POLL_SECONDS))


def config_on_node(loaded: Loaded, role: Role, index: int, host: str, gpus: list[Any]) -> Loaded:
    """Ray shows a worker only its own GPUs. Each takes the NIC whose place in `nics` is the GPU's on the node."""
    nics = loaded.config.pool(role).nics
    loaded = config_for_worker(loaded, role, index)
    pool = loaded.config.pool(role)
    own: dict[str, object] = {"threads": pool.threads or 1, "advertise": host}
    own["address"] = pool.address if is_wildcard(pool.address) else join_address(host, split_address(pool.address)[1])
    if gpus:
        own["devices"] = [f"cuda:{rank}" for rank in range(len(gpus))]
    if nics and gpus and all(str(gpu).isdecimal() for gpu in gpus):
        own["nics"] = [nics[int(gpu) % len(nics)] for gpu in gpus]
    return loaded.override({f"{role}.{key}": value for key, value in own.items()}, "--ray")
