"""The standalone indexer's HTTP API, which is that of Dynamo's."""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Annotated, Any

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response, StreamingResponse
from starlette.routing import Route, Router

from disagg.config.schema import Config
from disagg.config.values import join_address
from disagg.errors import ConfigError, DisaggError, RequestError
from disagg.index import tokens
from disagg.index.discovery import Discovery
from disagg.index.prefixes import PrefixLookup
from disagg.index.rank_blocks import spare_memory
from disagg.index.recovery import Recovery
from disagg.index.registry import ConflictError, EngineRegistry, UnknownError
from disagg.index.sockets import Endpoints
from disagg.net import web
from disagg.net.addresses import bind

log = logging.getLogger(__name__)
MAX_BODY_BYTES = 16 * 2**20
_STATUSES = {ConfigError: 400, UnknownError: 404, ConflictError: 409}
Rank = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]


class _Named(msgspec.Struct, kw_only=True):
    model_name: str
    routing_group: str | None = None
    tenant_id: str | None = None  # its older name

    @property
    def name(self) -> tuple[str, str]:
        return self.model_name, self.routing_group or self.tenant_id or "default"


class _Unregistration(_Named, kw_only=True):
    instance_id: Annotated[int, msgspec.Meta(ge=0)]
    dp_rank: Rank | None = None


class _Registration(_Unregistration, kw_only=True):
    endpoint: str
    block_size: Annotated[int, msgspec.Meta(ge=1, le=2**20)] | None = None
    replay_endpoint: str | None = None
    recover_endpoint: str | None = None
    guarded: bool = False


class _Media(msgspec.Struct):
    mm_hash: int


class _BlockMedia(msgspec.Struct):
    mm_objects: list[_Media]


class _Query(_Named, kw_only=True):
    token_ids: msgspec.Raw
    block_mm_infos: list[_BlockMedia | None] | None = None
    lora_name: str | None = None
    cache_salt: str | None = None
    cache_namespace: str | None = None

    @property
    def media(self) -> list[list[int]]:
        blocks = [block.mm_objects if block else [] for block in self.block_mm_infos or ()]
        return [[item.mm_hash & tokens.UINT64_MASK for item in items] for items in blocks]


class _HashQuery(_Named, kw_only=True):
    block_hashes: list[Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]]


class Indexer(Collector):
    def __init__(self, config: Config, engines: EngineRegistry) -> None:
        self._config, self._engines, self._registry = config, engines, CollectorRegistry()
        self._registry.register(self)
        buckets = [scale * 10.0**power for power in range(-5, 0) for scale in (1, 2.5, 5)]
        self._timer = Histogram(
            "disagg_index_query_seconds", "Scoring a prompt", registry=self._registry, buckets=buckets
        )
        posts = {"query": self._query, "query_by_hash": self._query_by_hash}
        posts |= {"register": self._register, "unregister": self._unregister}
        gets = {"workers": self._workers, "dump": self._dump, "health": self._health, "metrics": self._metrics}
        routes = [Route(f"/{name}", _answering(post), methods=["POST"]) for name, post in posts.items()]
        self.app = Router([*routes, *(Route(f"/{name}", get) for name, get in gets.items())])

    def collect(self) -> Iterator[Metric]:
        labels = ["model", "routing_group"]
        blocks = GaugeMetricFamily("disagg_index_blocks", "Main blocks held, over all ranks", labels=labels)
        ranks = GaugeMetricFamily("disagg_index_ranks", "Ranks followed", labels=[*labels, "status"])
        meaning = "Batches applied, and whatever went wrong"
        events = CounterMetricFamily("disagg_index_events", meaning, labels=[*labels, "instance", "rank", "kind"])
        for name, pool in self._engines.models.items():
            blocks.add_metric(name, sum(map(len, pool.index.ranks.values())))
            for status, count in Counter(each.status[0] for each in pool.subscriptions.values()).items():
                ranks.add_metric([*name, status], count)
            for key, subscription in pool.subscriptions.items():
                for kind, count in subscription.counts.items():
                    events.add_metric([*name, *map(str, key), kind], count)
        yield from (blocks, ranks, events)

    def _register(self, body: bytes) -> Response:
        new = msgspec.json.decode(body, type=_Registration)
        if new.guarded and not self._config.index.key:  # or any caller could have the key sent to a server of theirs
            raise ConfigError("to register a guarded worker, the indexer needs index.api_key")
        secret = self._config.security.secret if new.guarded else None
        ranks = {new.dp_rank or 0: Endpoints(new.endpoint, new.replay_endpoint, new.recover_endpoint, secret)}
        self._engines.register(new.name, new.block_size or self._config.index.block_size, new.instance_id, ranks)
        return _json({"status": "ok"}, 201)

    def _unregister(self, body: bytes) -> Response:
        old = msgspec.json.decode(body, type=_Unregistration)
        self._engines.unregister(old.model_name, old.routing_group or old.tenant_id, old.instance_id, old.dp_rank)
        return _json({"status": "ok"})

    def _query(self, body: bytes) -> Response:
        with self._timer.time():
            query = msgspec.json.decode(body, type=_Query)
            packed = tokens.from_json(query.token_ids)
            pool = self._engines.model(query.name)
            salt = query.cache_salt or query.cache_namespace
            return _json(pool.score(pool.index.look_up(packed, query.lora_name, salt, query.media)))

    def _query_by_hash(self, body: bytes) -> Response:
        with self._timer.time():
            pool = self._engines.model((query := msgspec.json.decode(body, type=_HashQuery)).name)
            return _json(pool.score([PrefixLookup(pool.index, query.block_hashes)]))

    async def _workers(self, request: Request) -> Response:
        wanted = {key: value for key, value in request.query_params.items() if key in ("model_name", "routing_group")}
        return _json([worker for worker in self._engines.workers() if wanted.items() <= worker.items()])

    async def _dump(self, request: Request) -> Response:
        return StreamingResponse(_giving_way(self._engines.dump()), media_type="application/json")

    async def _health(self, request: Request) -> Response:
        return Response()

    async def _metrics(self, request: Request) -> Response:
        return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_LATEST)


def _json(value: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, media_type="application/json")


async def _giving_way(parts: Iterator[bytes]) -> AsyncIterator[bytes]:
    """Queries and events get a turn after each part, even if the reader never falls behind."""
    for part in parts:
        if part:
            yield part
        await asyncio.sleep(0)


def _answering(handle: Callable[[bytes], Response]) -> Callable[[Request], Awaitable[Response]]:
    async def answer(request: Request) -> Response:
        try:
            return handle(await web.read_body(request, MAX_BODY_BYTES))
        except msgspec.ValidationError as error:
            return PlainTextResponse(f"The body is not what this route takes: {error}", 422)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            return PlainTextResponse(f"The body is not JSON: {error}", 400)
        except RequestError as error:
            return _json({"error": str(error)}, 413)
        except DisaggError as error:
            return _json({"error": str(error)}, _STATUSES.get(type(error), 503))
        except ClientDisconnect:
            return Response(status_code=499)

    return answer


async def serve_indexer(config: Config) -> None:
    """Serve until cancelled."""
    spare_memory()
    engines = EngineRegistry(recovery := Recovery(config.index))
    with bind(config.index.address, "index.address") as listener:
        discovering = asyncio.create_task(Discovery(config.index, engines, config.security.secret).run())
        log.info("the indexer is serving on http://%s", join_address(*listener.getsockname()[:2]))
        try:
            await web.serve(web.KeyGuard(Indexer(config, engines).app, config.index.key), listener)
        finally:
            discovering.cancel()
            engines.close()
            await recovery.close()
