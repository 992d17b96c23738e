"""Runs one worker of an `engine: vllm` pool: a vLLM server with the connector, in a process group of its own."""

import asyncio
import contextlib
import os
import secrets
import signal
import sys

import grpc

from disagg.config.schema import Config, Role
from disagg.config.values import any_port, split_address
from disagg.engines.vllm.command import check_installed, command_for
from disagg.errors import DisaggError, UnavailableError
from disagg.index.publisher import Publisher, secret_for
from disagg.net import rpc
from disagg.net.addresses import reserve
from disagg.net.children import stop_with_parent
from disagg.net.status import fetch_status
from disagg.v1.worker_pb2 import DrainRequest
from disagg.v1.worker_pb2_grpc import ConnectorStub

_STOP_SECONDS = 6.0  # less than the launcher gives this process
_POLL_SECONDS = 0.1


async def serve_vllm(config: Config, role: Role, name: str | None, leave: asyncio.Event) -> None:
    """Serve until cancelled or drained. vLLM's HTTP API takes a free port, which only the gateway needs to know."""
    check_installed(config.pool(role), role)
    name = name or f"{role}-{secrets.token_hex(3)}"
    # vLLM's own publisher would listen on every interface, unguarded, and has no /kv_recover.
    with (
        reserve(any_port(config.pool(role).address), f"{role}.address") as address,
        contextlib.closing(Publisher(config.pool(role), role, secret_for(config.security))) as publisher,
        publisher.relaying() as inlet,
    ):
        port = split_address(address)[1]
        arguments, environment = command_for(config, role, name, port, (inlet, publisher.endpoints))
        await _run(config, name, leave, arguments, environment)


async def _run(
    config: Config, name: str, leave: asyncio.Event, arguments: list[str], environment: dict[str, str]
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
    drained = asyncio.create_task(_drain(config, name, leave))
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


async def _drain(config: Config, name: str, leave: asyncio.Event) -> None:
    """The server chose its own gRPC port, so the coordinator is asked for that."""
    await leave.wait()
    channels = rpc.Channels(rpc.Network.of(config))
    with contextlib.suppress(DisaggError, grpc.RpcError):
        cluster = await asyncio.to_thread(fetch_status, config)
        for status in cluster.workers:
            peer = status.worker.peer
            if peer.id == name:
                await ConnectorStub(channels.to(peer)).Drain(DrainRequest(), timeout=config.recovery.drain_timeout)
    await channels.close()
