"""Keeps the followed engines equal to those in a watched list, and those at the addresses of a DNS name."""

import asyncio
import logging
import socket
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from xxhash import xxh3_64_intdigest

from disagg.config.schema import EngineConfig, IndexConfig
from disagg.config.values import join_address, split_advertised
from disagg.config.yaml import read_file, read_yaml
from disagg.errors import ConfigError, DisaggError, UnavailableError
from disagg.index.registry import EngineRegistry, ModelKey, NotRegisteredError
from disagg.index.sockets import Endpoints

log = logging.getLogger(__name__)
_JAVASCRIPT_BITS = 53  # of the largest integer that it holds exactly


class EngineEntry(EngineConfig):
    host: str
    instance_id: int | None = None

    @property
    def instance(self) -> int:
        """By default a hash of the engine's address, small enough for JavaScript."""
        if self.instance_id is not None:
            return self.instance_id
        address = join_address(self.host, self.events_port)
        return xxh3_64_intdigest(address.encode()) >> (64 - _JAVASCRIPT_BITS)

    def endpoints(self, rank: int, secret: str | None) -> Endpoints:
        """Rank `r` is at each port plus `r`."""

        def url(scheme: str, port: int) -> str:
            return f"{scheme}://{join_address(self.host, port + rank)}"

        replay = None if self.replay_port is None else url("tcp", self.replay_port)
        recover = None if self.recover_port is None else url("http", self.recover_port)
        return Endpoints(url("tcp", self.events_port), replay, recover, secret if self.guarded else None)


class Discovery:
    """A source that cannot be read keeps the engines that it last gave."""

    def __init__(self, config: IndexConfig, engines: EngineRegistry, secret: str | None) -> None:
        self._config = config
        self._engines = engines
        self._secret = secret
        self._defaults = config.model_dump(include=set(EngineConfig.model_fields))
        self._list_text = b""
        self._listed: list[EngineEntry] = []
        self._resolved: list[EngineEntry] = []
        self._followed: set[EngineEntry] = set()
        self._read_list()

    async def run(self) -> None:
        """A problem is logged once, however long it lasts."""
        logged: set[str] = set()
        while True:
            problems = set()
            for refresh in (self._read_list, self._resolve):
                try:
                    await asyncio.to_thread(refresh)
                except DisaggError as error:
                    problems.add(str(error))
            problems |= self._reconcile()
            for problem in problems - logged:
                log.warning("%s", problem)
            logged = problems
            await asyncio.sleep(self._config.discovery_interval)

    def _reconcile(self) -> set[str]:
        """It returns the problems."""
        wanted = dict.fromkeys([*self._listed, *self._resolved])  # as an ordered set
        for entry in self._followed - wanted.keys():
            self._unfollow(entry)
        problems = set()
        for entry in wanted:
            if entry in self._followed:
                continue
            try:
                self._follow(entry)
            except DisaggError as error:
                problems.add(f"the engine at {entry.host!r} is not followed: {error}")
        return problems

    def _follow(self, entry: EngineEntry) -> None:
        key = ModelKey(entry.model_name, entry.routing_group)
        ranks = {rank: entry.endpoints(rank, self._secret) for rank in range(entry.dp_size)}
        self._engines.register(key, entry.block_size, entry.instance, ranks)
        self._followed.add(entry)

    def _unfollow(self, entry: EngineEntry) -> None:
        self._followed.remove(entry)
        try:
            self._engines.unregister(entry.model_name, entry.routing_group, entry.instance)
        except NotRegisteredError:
            log.info("%s had been unregistered already", entry.host)

    def _read_list(self) -> None:
        path = self._config.engines
        if not path:
            return
        text = read_file(Path(path).expanduser(), path, "a list of engines")
        if not text or text == self._list_text:  # an empty file is more likely half written than meant
            return
        self._listed = [self._entry(item, place) for item, place in _items_of(text, path)]
        self._list_text = text

    def _entry(self, item: Any, place: str) -> EngineEntry:
        fields = dict(item) if isinstance(item, dict) else {"host": item}
        address = str(fields.get("host") or "").removeprefix("tcp://")
        try:
            host, port = split_advertised(address)
            fields["host"] = host
            if port:
                fields["events_port"] = port
            return EngineEntry.model_validate(self._defaults | fields)
        except ValidationError as error:
            first = error.errors()[0]
            raise ConfigError(f"{place}: {first['loc'][0]}: {first['msg']}.") from None
        except ValueError as error:
            raise ConfigError(f"{place}: {error}") from None

    def _resolve(self) -> None:
        name = self._config.dns
        if not name:
            return
        try:
            found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            if getattr(error, "errno", None) in (socket.EAI_NONAME, socket.EAI_NODATA):  # a service with no engine
                self._resolved = []
            raise UnavailableError(f"{name!r} does not resolve: {error}") from None
        chosen_family = min(family for family, *_ in found)  # or an engine with two addresses would count twice
        hosts = [str(address[0]) for family, *_, address in found if family == chosen_family]
        self._resolved = [EngineEntry(host=host, **self._defaults) for host in hosts]


def _items_of(text: bytes, path: str) -> list[tuple[Any, str]]:
    """The items of a list of engines, each with its place for errors to name."""
    items, tree = read_yaml(text, path)
    if isinstance(items, str):  # a host on each line
        return [(host, path) for host in items.split()]
    if not items:
        return []
    if not isinstance(items, list) or tree is None:
        raise ConfigError(f"{path}: it must hold a list of engines.")
    places = [f"{path}:{node.start_mark.line + 1}" for node in tree.value]
    return list(zip(items, places, strict=True))
