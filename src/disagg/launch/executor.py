"""Where workers run."""

from collections.abc import Mapping
from typing import Protocol

from disagg.config.loading import Loaded
from disagg.config.schema import Config, Role
from disagg.config.values import join_address, split_address
from disagg.launch.child import ChildProcess, Process
from disagg.launch.scratch import Scratch


class Executor(Protocol):
    host: str | None  # by which workers reach this machine, if some may be on others

    def check_room(self, config: Config, more: Mapping[Role, int]) -> None:
        """Raise ConfigError, which says what is lacking, unless that many more workers fit."""

    def spawn(self, role: Role, index: int, loaded: Loaded) -> Process: ...
    def close(self) -> None: ...


class LocalExecutor:
    host: str | None = None

    def __init__(self, scratch: Scratch | None) -> None:
        self._scratch = scratch

    def check_room(self, config: Config, more: Mapping[Role, int]) -> None:
        """Workers may share cores and GPUs, and each checks its own devices."""

    def spawn(self, role: Role, index: int, loaded: Loaded) -> Process:
        return ChildProcess(f"{role}-{index}", config_for_worker(loaded, role, index), scratch=self._scratch)

    def close(self) -> None:
        """It holds nothing."""


def config_for_worker(loaded: Loaded, role: Role, index: int) -> Loaded:
    """A worker takes the first devices and NICs that it is given, and its ports as they stand."""
    pool = loaded.config.pool(role)
    own: dict[str, object] = dict(zip(("devices", "nics"), pool.share(index), strict=True))
    for key in filter(lambda key: getattr(pool, key), ("address", "advertise")):
        host, port = split_address(getattr(pool, key))
        own[key] = join_address(host, port and port + index)
    own["events"] = {key: port and port + index for key, port in pool.events}
    return loaded.override({f"{role}.{key}": value for key, value in own.items()})
