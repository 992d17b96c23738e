"""Runs a Mooncake Store on this machine: its master, and a client that lends it memory and so outlives the workers."""

import asyncio
import contextlib
import logging
import subprocess
import time

from disagg.config.schema import StoreConfig
from disagg.config.values import join_address
from disagg.errors import UnavailableError
from disagg.net.addresses import bind, is_wildcard, reachable, reserve
from disagg.net.children import stop_with_parent
from disagg.store.backend import StoreError
from disagg.store.mooncake import MooncakeBackend, find_master

log = logging.getLogger(__name__)
_START_SECONDS = 30.0
_CHECK_SECONDS = 0.25


async def serve_store(config: StoreConfig) -> None:
    """Serve until cancelled, or until either part has died."""
    with reserve(str(config.address), "store.address") as address:
        with bind(address, "store.address") as trial:  # the master takes no host name
            host, port = trial.getsockname()[:2]
        await _serve(config, host, port)


async def _serve(config: StoreConfig, host: str, port: int) -> None:
    flags = [f"--rpc_address={host}", f"--rpc_port={port}", "--metrics_host=127.0.0.1", "--metrics_port=0"]
    command = [str(find_master()), *flags, "--enable_metric_reporting=false", "--minloglevel=2"]
    bound = join_address(host, port)
    address = reachable(bound, None)
    holder = MooncakeBackend(
        address, config.protocol, _START_SECONDS, memory=config.size, host=None if is_wildcard(bound) else host
    )
    give_up_at = time.monotonic() + _START_SECONDS
    is_up = False
    with (
        subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=2, preexec_fn=stop_with_parent()) as master,
        contextlib.closing(holder),
    ):
        try:
            while master.poll() is None:
                try:
                    await asyncio.to_thread(holder.exists, ["is it there"])
                    if not is_up:
                        log.info("the store is serving on %s", address)
                    is_up = True
                except StoreError:
                    if is_up or time.monotonic() > give_up_at:
                        raise
                await asyncio.sleep(_CHECK_SECONDS)
            raise UnavailableError(f"mooncake_master exited with status {master.returncode}.")
        finally:
            master.kill()
