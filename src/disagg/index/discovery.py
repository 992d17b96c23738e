"""Keeps a fleet equal to a watched list of engines, and to the addresses of a DNS name."""

import asyncio
import logging
import socket
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError
from xxhash import xxh3_64_intdigest

from disagg.config.schema import EngineConfig, IndexConfig
from disagg.config.values import join_address, split_advertised
from disagg.config.yaml import read_file, read_yaml
from disagg.errors import ConfigError, DisaggError, UnavailableError
from disagg.index.registry import EngineRegistry, UnknownError
from disagg.index.sockets import Endpoints

log = logging.getLogger(__name__)


class EngineEntry(EngineConfig):
    host: str
    instance_id: int | None = None

    @property
    def instance(self) -> int:
        """By default a hash of where it is, small enough for JavaScript."""
        where = join_address(self.host, self.events_port).encode()
        return xxh3_64_intdigest(where) >> 11 if self.instance_id is None else self.instance_id

    def ranks(self, secret: str | None) -> dict[int, Endpoints]:
        def at(scheme: str, port: int | None, rank: int) -> str | None:
            return None if port is None else f"{scheme}://{join_address(self.host, port + rank)}"

        ports = ("tcp", self.events_port), ("tcp", self.replay_port), ("http", self.recover_port)
        found = {rank: [at(*port, rank) for port in ports] for rank in range(self.dp_size)}
        return {rank: Endpoints(str(live), replay, recover, secret) for rank, (live, replay, recover) in found.items()}


class Discovery:
    """A source that cannot be read keeps the engines that it last gave."""

    def __init__(self, config: IndexConfig, engines: EngineRegistry, secret: str | None) -> None:
        self._config, self._engines, self._secret = config, engines, secret
        self._defaults = config.model_dump(include=set(EngineConfig.model_fields))
        self._text, self._listed = b"", list[EngineEntry]()
        self._resolved: list[EngineEntry] = []
        self._followed: set[EngineEntry] = set()
        self._problems: set[str] = set()
        self._read_list()

    async def run(self) -> None:
        while True:
            problems = set()
            for refresh in (self._read_list, self._resolve):
                try:
                    await asyncio.to_thread(refresh)
                except DisaggError as error:
                    problems.add(str(error))
            problems |= self._reconcile()
            for problem in problems - self._problems:
                log.warning("%s", problem)
            self._problems = problems
            await asyncio.sleep(self._config.discovery_interval)

    def _reconcile(self) -> set[str]:
        wanted, problems = dict.fromkeys([*self._listed, *self._resolved]), set()
        for engine in self._followed - wanted.keys():
            self._followed.remove(engine)
            try:
                self._engines.unregister(engine.model_name, engine.routing_group, engine.instance)
            except UnknownError:
                log.info("%s had been unregistered already", engine.host)
        for engine in (engine for engine in wanted if engine not in self._followed):
            name, secret = (engine.model_name, engine.routing_group), self._secret if engine.guarded else None
            try:
                self._engines.register(name, engine.block_size, engine.instance, engine.ranks(secret))
                self._followed.add(engine)
            except DisaggError as error:
                problems.add(f"the engine at {engine.host!r} is not followed: {error}")
        return problems

    def _read_list(self) -> None:
        if not (path := self._config.engines):
            return
        text = read_file(Path(path).expanduser(), path, "a list of engines")
        if text != self._text and text:  # an empty file is more likely half written than meant
            entries, tree = read_yaml(text, path)
            entries = entries.split() if isinstance(entries, str) else entries or []  # a host on each line
            if not isinstance(entries, list):
                raise ConfigError(f"{path}: it must hold a list of engines.")
            is_list = tree and isinstance(tree.value, list)
            places = [f"{path}:{node.start_mark.line + 1}" for node in tree.value] if tree and is_list else []
            self._listed = list(map(self._engine, entries, places or [path] * len(entries)))
            self._text = text

    def _engine(self, entry: Any, place: str) -> EngineEntry:
        try:
            fields = dict(entry) if isinstance(entry, dict) else {"host": entry}
            host, port = split_advertised(str(fields.get("host") or "").removeprefix("tcp://"))
            own = fields | {"host": host} | ({"events_port": port} if port else {})
            return TypeAdapter(EngineEntry).validate_python(self._defaults | own)
        except ValidationError as error:
            raise ConfigError(f"{place}: {error.errors()[0]['loc'][0]}: {error.errors()[0]['msg']}.") from None
        except ValueError as error:
            raise ConfigError(f"{place}: {error}") from None

    def _resolve(self) -> None:
        if not (name := self._config.dns):
            return
        try:
            found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            if getattr(error, "errno", None) in (socket.EAI_NONAME, socket.EAI_NODATA):  # a service with no engine
                self._resolved = []
            raise UnavailableError(f"{name!r} does not resolve: {error}") from None
        family = min(entry[0] for entry in found)  # or an engine with two addresses would count twice
        self._resolved = [EngineEntry(host=str(entry[4][0]), **self._defaults) for entry in found if entry[0] == family]
