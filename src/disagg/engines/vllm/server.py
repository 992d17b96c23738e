"""Runs one worker of an `engine: vllm` pool: a vLLM server with the connector, in a process group of its own."""

import asyncio
import contextlib
import functools
import os
import secrets
import signal
import sys
from collections.abc import Callable, Coroutine
from typing import Any

import grpc

from disagg.config.schema import Config, Role
from disagg.config.values import any_port, host_of, join_address, split_address
from disagg.engines.vllm.command import check_installed, command_for
from disagg.errors import UnavailableError
from disagg.index.publisher import Publisher, secret_for
from disagg.net import rpc
from disagg.net.addresses import is_wildcard, reachable, reserve
from disagg.net.children import stop_with_parent
from disagg.v1.worker_pb2 import DrainRequest
from disagg.v1.worker_pb2_grpc import MonitorStub

_STOP_SECONDS = 6.0  # less than the launcher gives this process
_POLL_SECONDS = 0.1


async def serve_vllm(config: Config, role: Role, name: str | None, leave: asyncio.Event) -> None:
    """Serve until cancelled or drained. vLLM's HTTP API takes a free port, which only the gateway needs to know."""
    pool = config.pool(role)
    check_installed(pool, role)
    name = name or f"{role}-{secrets.token_hex(3)}"
    # vLLM's own publisher would listen on every interface, unguarded, and has no /kv_recover.
    with (
        reserve(pool.address, f"{role}.address") as address,
        reserve(any_port(pool.address), f"{role}.address") as http_address,
        contextlib.closing(Publisher(pool, role, secret_for(config.security))) as publisher,
        publisher.relaying() as inlet,
    ):
        port = split_address(http_address)[1]
        arguments, environment = command_for(config, role, name, port, (inlet, publisher.endpoints), address)
        await _run(arguments, environment, functools.partial(drain_when_told, config, role, address, leave))


async def _run(
    arguments: list[str], environment: dict[str, str], drain: Callable[[], Coroutine[Any, Any, None]]
) -> None:
    command = [sys.executable, "-P", "-m", "vllm.entrypoints.cli.main", *arguments, "--disable-uvicorn-access-log"]
    server = await asyncio.create_subprocess_exec(
        *command,
        stdin=asyncio.subprocess.DEVNULL,
        stdout=2,
        env=os.environ | environment,
        start_new_session=True,
        preexec_fn=stop_with_parent(),
    )
    exited = asyncio.create_task(server.wait())
    drained = asyncio.create_task(drain())
    try:
        await asyncio.wait([exited, drained], return_when=asyncio.FIRST_COMPLETED)
        if server.returncode is not None:
            raise UnavailableError(f"vLLM exited with status {server.returncode}. Its log is above.")
    finally:
        exited.cancel()
        drained.cancel()
        await _stop_process_group(server.pid)


async def _stop_process_group(group: int) -> None:
    """It waits for the group's last member, which removes vLLM's shared memory."""
    with contextlib.suppress(ProcessLookupError):  # once the whole group has gone
        os.killpg(group, signal.SIGTERM)
        for _ in range(round(_STOP_SECONDS / _POLL_SECONDS)):
            await asyncio.sleep(_POLL_SECONDS)
            os.killpg(group, 0)
        os.killpg(group, signal.SIGKILL)


async def drain_when_told(config: Config, role: Role, address: str, leave: asyncio.Event) -> None:
    """`address` is where the server listens. That is dialled, as the advertised one may work only from elsewhere."""
    await leave.wait()
    security = config.security
    if security.tls and not security.tls.name:  # its certificate has the host by which others reach it
        name = host_of(reachable(address, config.pool(role).advertise))
        security = security.model_copy(update={"tls": security.tls.model_copy(update={"name": name})})
    if is_wildcard(address):
        address = join_address("127.0.0.1", split_address(address)[1])  # a server on :: takes IPv4 too
    network = rpc.Network(security, config.transfer.stall_timeout)
    with contextlib.suppress(grpc.RpcError):  # it has yet to start, or its time is up
        async with network.async_channel(address) as channel:
            await MonitorStub(channel).Drain(DrainRequest(), timeout=config.recovery.drain_timeout)
