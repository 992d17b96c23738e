"""Serves the gateway over HTTP."""

import asyncio
import logging

from disagg.config.schema import Config
from disagg.config.values import join_address
from disagg.gateway.app import Gateway
from disagg.net import web
from disagg.net.addresses import bind

log = logging.getLogger(__name__)


async def serve_gateway(config: Config, leave: asyncio.Event | None = None) -> None:
    """Serve until cancelled, or until `leave` is set and its requests have ended."""
    with bind(config.gateway.address, "gateway.address") as listener:
        gateway = Gateway(config)
        log.info("the gateway is serving on http://%s", join_address(*listener.getsockname()[:2]))
        try:
            app = web.KeyGuard(gateway, config.gateway.key)
            await web.serve(app, listener, leave, config.recovery.drain_timeout)
        finally:
            await gateway.close()
