"""Serves the gateway over HTTP."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Iterator

import uvicorn

from disagg import rpc
from disagg.config.schema import Config
from disagg.config.values import join_address
from disagg.gateway.app import Gateway

log = logging.getLogger(__name__)


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # signals are the caller's, who cancels


async def serve_gateway(config: Config) -> None:
    """Serve until cancelled."""
    with rpc.bind(config.gateway.address, "gateway.address") as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it; tokens are small
        gateway = Gateway(config)
        settings = uvicorn.Config(
            gateway.app, log_config=None, access_log=False, lifespan="off", timeout_graceful_shutdown=1
        )
        server = _Server(settings)
        serving = asyncio.create_task(server.serve([listener]))
        log.info("the gateway is serving on http://%s", join_address(*listener.getsockname()[:2]))
        try:
            await asyncio.shield(serving)
        finally:
            server.should_exit = True
            await serving
            await gateway.backend.close()
