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
from disagg.launch.messages import FatalError
from disagg.launch.model import fetch_model
from disagg.launch.scratch import Scratch
from disagg.net.addresses import is_wildcard

_DELIVERY_SECONDS = 60.0
_POLL_SECONDS = 0.1


class WorkerActor:
    """The worker stops when this actor dies, because its pipe closes.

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

    def run(self, role: Role, index: int, folder: str, scratch_id: str | None) -> FatalError:
        """Run the worker in `folder`, the launcher's working directory. Returns why it exited."""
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
            exit_error = self._run_child(name, loaded, scratch_id)
        except DisaggError as error:
            message = f"on {self._host}: {loaded.describe(error)}"
            return FatalError(message, is_config_error=isinstance(error, ConfigError))
        return FatalError(str(exit_error), is_config_error=isinstance(exit_error, ConfigError))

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
            scratch = None
            if scratch_id:
                scratch = stack.enter_context(contextlib.closing(Scratch(scratch_id)))
            child = stack.enter_context(contextlib.closing(ChildProcess(name, loaded, scratch=scratch)))
            while True:
                error = child.exit_error()
                if error:
                    return error
                with contextlib.suppress(queue.Empty):
                    child.signal(self._signals.get(timeout=_POLL_SECONDS))


def config_on_node(loaded: Loaded, role: Role, index: int, host: str, gpus: list[Any]) -> Loaded:
    """A worker's config for the node at `host`, where Ray has given it `gpus`.

    Ray shows a worker only its own GPUs, so they count from 0. The node's GPU n takes the pool's NIC n.
    """
    nics = loaded.config.pool(role).nics
    loaded = config_for_worker(loaded, role, index)
    pool = loaded.config.pool(role)
    address = pool.address
    if not is_wildcard(address):
        _, port = split_address(address)
        address = join_address(host, port)
    changes: dict[str, object] = {"threads": pool.threads or 1, "advertise": host, "address": address}
    if gpus:
        changes["devices"] = [f"cuda:{rank}" for rank in range(len(gpus))]
    if nics and gpus and all(str(gpu).isdecimal() for gpu in gpus):
        changes["nics"] = [nics[int(gpu) % len(nics)] for gpu in gpus]
    return loaded.override({f"{role}.{key}": value for key, value in changes.items()}, "--ray")
