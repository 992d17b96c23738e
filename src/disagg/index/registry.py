"""The engines that a standalone indexer follows, by model, instance and data-parallel rank."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import msgspec
import zmq

from disagg.errors import ConfigError, DisaggError, UnavailableError
from disagg.index import dumps
from disagg.index.model_index import ModelIndex
from disagg.index.recovery import Recovery
from disagg.index.sockets import Endpoints
from disagg.index.subscription import Subscription

Json = dict[str, Any]
_WORST_FIRST = ("misconfigured", "degraded", "recovering", "active")


class ConflictError(DisaggError):
    """A registration clashes with an earlier one."""


class NotRegisteredError(DisaggError):
    """No such model or instance is followed."""


class ModelKey(NamedTuple):
    """Each has an index of its own."""

    model: str
    routing_group: str

    def __str__(self) -> str:
        return f"model={self.model} routing_group={self.routing_group}"


class EngineRegistry:
    def __init__(self, recovery: Recovery) -> None:
        self.models: dict[ModelKey, ModelIndex] = {}
        self._recovery = recovery

    def model(self, key: ModelKey) -> ModelIndex:
        if key not in self.models:
            raise NotRegisteredError(f"no indexer for {key}")
        return self.models[key]

    def register(self, key: ModelKey, block_size: int, instance: int, ranks: Mapping[int, Endpoints]) -> None:
        """All of `ranks`, or none."""
        for endpoints in ranks.values():
            endpoints.check()
        model = self.models.get(key) or ModelIndex(block_size)
        if block_size != model.index.block_size:
            sizes = f"existing={model.index.block_size}, requested={block_size}"
            raise ConflictError(f"block_size mismatch for {key}: {sizes}")
        added = {}
        with contextlib.ExitStack() as undo:
            for rank, endpoints in ranks.items():
                if (instance, rank) in model.subscriptions:
                    raise ConflictError(f"instance {instance} dp_rank {rank} already registered")
                subscription = self._subscribe(model, endpoints, rank)
                undo.callback(subscription.close)
                added[instance, rank] = subscription
            undo.pop_all()
        model.subscriptions |= added
        self.models[key] = model

    def unregister(self, model_name: str, routing_group: str | None, instance: int, rank: int | None = None) -> None:
        """From every routing group unless one is named, and every rank unless one is."""
        is_found = False
        for key, model in list(self.models.items()):
            if key.model != model_name or routing_group not in (None, key.routing_group):
                continue
            for followed_instance, followed_rank in list(model.subscriptions):
                if followed_instance == instance and rank in (None, followed_rank):
                    model.unsubscribe(instance, followed_rank)
                    is_found = True
            if not model.subscriptions:
                del self.models[key]
        if not is_found:
            raise NotRegisteredError(f"instance {instance} not found")

    def workers(self) -> list[Json]:
        """Each instance, as `GET /workers` gives it."""
        workers = []
        for key, model in self.models.items():
            instances: dict[int, dict[int, Subscription]] = {}
            for (instance, rank), subscription in model.subscriptions.items():
                instances.setdefault(instance, {})[rank] = subscription
            for instance, ranks in instances.items():
                workers.append(_describe_instance(key, model.index.block_size, instance, ranks))
        return workers

    def dump(self) -> Iterator[bytes]:
        """JSON, in parts that are each quick to make. Engines may come and go between them."""
        yield b"{"
        separator = b""
        for key, model in list(self.models.items()):
            yield separator + msgspec.json.encode(f"{key.model}:{key.routing_group}") + b":"
            yield from dumps.encode_dump(model.dump(), block_size=model.index.block_size)
            separator = b","
        yield b"}"

    def close(self) -> None:
        while self.models:
            _, model = self.models.popitem()
            for subscription in model.subscriptions.values():
                subscription.close()

    def _subscribe(self, model: ModelIndex, endpoints: Endpoints, rank: int) -> Subscription:
        try:
            return Subscription(model.index, endpoints, self._recovery, rank=rank)
        except zmq.ZMQError as error:
            kind = ConfigError if error.errno == zmq.EINVAL else UnavailableError
            raise kind(f"cannot subscribe to {endpoints.events}: {error}") from None


def _describe_instance(key: ModelKey, block_size: int, instance: int, ranks: Mapping[int, Subscription]) -> Json:
    statuses = [subscription.status for subscription in ranks.values()]
    return {
        "instance_id": instance,
        "source": "zmq",
        "status": min(statuses, key=_WORST_FIRST.index),
        "model_name": key.model,
        "routing_group": key.routing_group,
        "block_size": block_size,
        "endpoints": {str(rank): subscription.endpoints.events for rank, subscription in ranks.items()},
        "listeners": {str(rank): _describe_listener(subscription) for rank, subscription in ranks.items()},
    }


def _describe_listener(subscription: Subscription) -> Json:
    listener = {"endpoint": subscription.endpoints.events, "status": subscription.status}
    if subscription.problem:
        listener["last_error"] = subscription.problem
    return listener
