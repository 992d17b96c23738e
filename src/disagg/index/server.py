"""The standalone indexer's HTTP API, which is that of Dynamo's."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response, StreamingResponse
from starlette.routing import Route, Router

from disagg.config.schema import Config
from disagg.config.values import join_address
from disagg.errors import ConfigError, DisaggError, RequestError
from disagg.index import tokens
from disagg.index.bodies import HashQueryBody, QueryBody, RegisterBody, UnregisterBody
from disagg.index.discovery import Discovery
from disagg.index.metrics import IndexerMetrics
from disagg.index.prefixes import PrefixLookup
from disagg.index.recovery import Recovery
from disagg.index.registry import ConflictError, EngineRegistry, NotRegisteredError
from disagg.index.sockets import Endpoints
from disagg.net import web
from disagg.net.addresses import bind

log = logging.getLogger(__name__)
MAX_BODY_BYTES = 16 * 2**20
_HTTP_STATUSES = {ConfigError: 400, NotRegisteredError: 404, ConflictError: 409}


class Indexer:
    def __init__(self, config: Config, engines: EngineRegistry) -> None:
        self._config = config
        self._engines = engines
        self._metrics = IndexerMetrics(engines)
        routes = [
            Route("/query", _with_body(self._query), methods=["POST"]),
            Route("/query_by_hash", _with_body(self._query_by_hash), methods=["POST"]),
            Route("/register", _with_body(self._register), methods=["POST"]),
            Route("/unregister", _with_body(self._unregister), methods=["POST"]),
            Route("/workers", self._workers),
            Route("/dump", self._dump),
            Route("/health", self._health),
            Route("/metrics", self._render_metrics),
        ]
        self.app = Router(routes)

    def _register(self, raw: bytes) -> Response:
        body = msgspec.json.decode(raw, type=RegisterBody)
        if body.guarded and not self._config.index.key:  # or any caller could have the key sent to a server of theirs
            raise ConfigError("to register a guarded worker, the indexer needs index.api_key")
        secret = self._config.security.secret if body.guarded else None
        endpoints = Endpoints(body.endpoint, body.replay_endpoint, body.recover_endpoint, secret)
        block_size = body.block_size or self._config.index.block_size
        self._engines.register(body.key, block_size, body.instance_id, {body.dp_rank or 0: endpoints})
        return _json({"status": "ok"}, 201)

    def _unregister(self, raw: bytes) -> Response:
        body = msgspec.json.decode(raw, type=UnregisterBody)
        self._engines.unregister(body.model_name, body.named_group, body.instance_id, body.dp_rank)
        return _json({"status": "ok"})

    def _query(self, raw: bytes) -> Response:
        with self._metrics.query_seconds.time():
            body = msgspec.json.decode(raw, type=QueryBody)
            packed = tokens.from_json(body.token_ids)
            model = self._engines.model(body.key)
            lookups = model.index.look_up(packed, body.lora_name, body.salt, body.media)
            return _json(model.score(lookups))

    def _query_by_hash(self, raw: bytes) -> Response:
        with self._metrics.query_seconds.time():
            body = msgspec.json.decode(raw, type=HashQueryBody)
            model = self._engines.model(body.key)
            return _json(model.score([PrefixLookup(model.index, body.block_hashes)]))

    async def _workers(self, request: Request) -> Response:
        workers = self._engines.workers()
        for name in ("model_name", "routing_group"):
            if name in request.query_params:
                workers = [worker for worker in workers if worker[name] == request.query_params[name]]
        return _json(workers)

    async def _dump(self, request: Request) -> Response:
        return StreamingResponse(_giving_way(self._engines.dump()), media_type="application/json")

    async def _health(self, request: Request) -> Response:
        return Response()

    async def _render_metrics(self, request: Request) -> Response:
        return Response(self._metrics.render(), media_type=CONTENT_TYPE_LATEST)


def _json(value: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, media_type="application/json")


async def _giving_way(parts: Iterator[bytes]) -> AsyncIterator[bytes]:
    """Queries and events get a turn after each part, even if the reader never falls behind."""
    for part in parts:
        if part:
            yield part
        await asyncio.sleep(0)


def _with_body(handle: Callable[[bytes], Response]) -> Callable[[Request], Awaitable[Response]]:
    """An endpoint that gives `handle` the request's body, and turns its errors into replies."""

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
            return _json({"error": str(error)}, _HTTP_STATUSES.get(type(error), 503))
        except ClientDisconnect:
            return Response(status_code=499)

    return answer


async def serve_indexer(config: Config) -> None:
    """Serve until cancelled."""
    recovery = Recovery(config.index)
    engines = EngineRegistry(recovery)
    with bind(config.index.address, "index.address") as listener:
        discovering = asyncio.create_task(Discovery(config.index, engines, config.security.secret).run())
        host, port = listener.getsockname()[:2]
        log.info("the indexer is serving on http://%s", join_address(host, port))
        try:
            await web.serve(web.KeyGuard(Indexer(config, engines).app, config.index.key), listener)
        finally:
            discovering.cancel()
            engines.close()
            await recovery.close()
