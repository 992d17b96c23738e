"""Serves the gateway over HTTP."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Iterator

import uvicorn

from disagg.addresses import bind
from disagg.config.schema import Config
from disagg.config.values import join_address
from disagg.gateway.app import Gateway

log = logging.getLogger(__name__)


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # signals are the caller's, who cancels


async def serve_gateway(config: Config, leave: asyncio.Event | None = None) -> None:
    """Serve until cancelled, or until `leave` is set and its requests have ended."""
    with bind(config.gateway.address, "gateway.address") as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it; tokens are small
        gateway = Gateway(config)
        server = _Server(uvicorn.Config(gateway.app, log_config=None, access_log=False, lifespan="off", ws="none"))
        serving, leaving = map(asyncio.create_task, (server.serve([listener]), (leave or asyncio.Event()).wait()))
        log.info("the gateway is serving on http://%s", join_address(*listener.getsockname()[:2]))
        try:
            await asyncio.wait([serving, leaving], return_when=asyncio.FIRST_COMPLETED)
            server.should_exit = True
            await asyncio.wait([serving], timeout=config.recovery.drain_timeout)
        finally:
            server.should_exit = True
            await asyncio.wait([serving], timeout=1)
            server.force_exit = True
            for task in (leaving, *server.server_state.tasks):
                task.cancel()
            for connection in list(server.server_state.connections):
                connection.transport.abort()
            await serving
            await gateway.backend.close()
