"""The engines that a standalone indexer follows, by model, instance and data-parallel rank."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec
import zmq

from disagg.errors import ConfigError, DisaggError, UnavailableError
from disagg.index import dumps
from disagg.index.mirror import CacheMirror
from disagg.index.prefixes import PrefixIndex, PrefixLookup, bits_of
from disagg.index.recovery import Recovery
from disagg.index.sockets import Endpoints
from disagg.index.subscription import Subscription

Json = dict[str, Any]
Name = tuple[str, str]  # a model, and a routing group
_LEVELS = {"gpu": 1, "cpu": 2, "disk": 4}  # how many tiers each score counts
_WORST_FIRST = ("misconfigured", "degraded", "recovering", "active")


class ConflictError(DisaggError):
    pass


class UnknownError(DisaggError):
    pass


@dataclass
class ModelIndex:
    index: PrefixIndex
    subscriptions: dict[tuple[int, int], Subscription] = field(default_factory=dict)  # by instance and rank
    _labels: dict[int, tuple[str, str]] = field(default_factory=dict)  # the same, by bit

    def ranks(self) -> Iterator[tuple[int, int, CacheMirror]]:
        for (instance, _), subscription in self.subscriptions.items():
            yield from ((instance, rank, mirror) for rank, mirror in subscription.mirrors.items())

    def dump(self) -> Iterator[dumps.RankChanges]:
        """Each rank is given as it is when its turn comes, and one that has gone by then holds nothing."""
        for instance, rank, mirror in list(self.ranks()):
            for changes in mirror.blocks.dump():
                yield dumps.RankChanges(instance, rank, changes)

    def score(self, lookups: list[PrefixLookup]) -> Json:
        """In tokens. Each tier's score includes the faster ones."""
        scores: dict[str, dict[str, int]] = {}
        instances: dict[str, Json] = {}
        has_lower_tiers = any(self.index.holders[1:])
        for lookup in lookups:
            for level, tiers in _LEVELS.items():
                if level == "gpu" or has_lower_tiers:
                    found = [
                        (tokens, *self._label(bit)) for tokens, ranks in lookup.usable(tiers) for bit in bits_of(ranks)
                    ]
                for tokens, instance, rank in found:
                    entry = instances.setdefault(
                        instance, {"longest_matched": 0, "gpu": 0, "dp": {}, "cpu": 0, "disk": 0}
                    )
                    entry["longest_matched"], entry[level] = (
                        max(entry["longest_matched"], tokens),
                        max(entry[level], tokens),
                    )
                    entry["dp"][rank] = max(entry["dp"].get(rank, 0), tokens * (level == "gpu"))
                    if level == "gpu":
                        scores.setdefault(instance, {})[rank] = entry["dp"][rank]
        return {"scores": scores, "frequencies": [], "instances": instances}

    def forget_labels(self) -> None:
        self._labels = {}

    def _label(self, bit: int) -> tuple[str, str]:
        if bit not in self._labels:
            self._labels = {mirror.blocks.bit: (str(instance), str(rank)) for instance, rank, mirror in self.ranks()}
        return self._labels[bit]


class EngineRegistry:
    def __init__(self, recovery: Recovery) -> None:
        self._recovery = recovery
        self.models: dict[Name, ModelIndex] = {}

    def model(self, name: Name) -> ModelIndex:
        if name not in self.models:
            raise UnknownError("no indexer for model={} routing_group={}".format(*name))
        return self.models[name]

    def register(self, name: Name, block_size: int, instance: int, ranks: Mapping[int, Endpoints]) -> None:
        """All of `ranks`, or none."""
        pool = self.models.get(name) or ModelIndex(PrefixIndex(block_size))
        for endpoints in ranks.values():
            endpoints.check()
        if block_size != pool.index.block_size:
            sizes = f"existing={pool.index.block_size}, requested={block_size}"
            raise ConflictError("block_size mismatch for model={} routing_group={}: {}".format(*name, sizes))
        added = {}
        with contextlib.ExitStack() as undo:
            for rank, endpoints in ranks.items():
                if (instance, rank) in pool.subscriptions:
                    raise ConflictError(f"instance {instance} dp_rank {rank} already registered")
                try:
                    added[instance, rank] = Subscription(pool.index, endpoints, self._recovery, rank=rank)
                except zmq.ZMQError as error:
                    kind = ConfigError if error.errno == zmq.EINVAL else UnavailableError
                    raise kind(f"cannot subscribe to {endpoints.events}: {error}") from None
                undo.callback(added[instance, rank].close)
            undo.pop_all()
        pool.subscriptions |= added
        self.models[name] = pool

    def unregister(self, model: str, group: str | None, instance: int, rank: int | None = None) -> None:
        """From every routing group, unless one is named."""
        found = [
            (name, key)
            for name, pool in self.models.items()
            for key in (pool.subscriptions if name[0] == model and group in (None, name[1]) else ())
            if key[0] == instance and rank in (None, key[1])
        ]
        if not found:
            raise UnknownError(f"instance {instance} not found")
        for name, key in found:
            (pool := self.models[name]).subscriptions.pop(key).close()
            pool.forget_labels()
            if not pool.subscriptions:
                del self.models[name]

    def workers(self) -> list[Json]:
        found: dict[tuple[Name, int], Json] = {}
        for (model, group), pool in self.models.items():
            for (instance, rank), subscription in pool.subscriptions.items():
                known = {"instance_id": instance, "source": "zmq", "status": "active", "model_name": model}
                known |= {"routing_group": group, "block_size": pool.index.block_size, "endpoints": {}, "listeners": {}}
                worker, (status, problem) = found.setdefault(((model, group), instance), known), subscription.status
                worker["status"] = min(worker["status"], status, key=_WORST_FIRST.index)
                worker["endpoints"][str(rank)] = endpoint = subscription.endpoints.events
                worker["listeners"][str(rank)] = {"endpoint": endpoint, "status": status}
                worker["listeners"][str(rank)] |= {"last_error": problem} if problem else {}
        return list(found.values())

    def dump(self) -> Iterator[bytes]:
        """JSON, in parts that are each quick to make. The fleet may change between them."""
        yield b"{"
        separator = b""
        for name, pool in list(self.models.items()):
            yield separator + msgspec.json.encode(":".join(name)) + b":"
            yield from dumps.encode_dump(pool.dump(), block_size=pool.index.block_size)
            separator = b","
        yield b"}"

    def close(self) -> None:
        while self.models:
            for subscription in self.models.popitem()[1].subscriptions.values():
                subscription.close()
