"""Runs one worker of an `engine: vllm` pool: a vLLM server with the connector, in a process group of its own."""

import asyncio
import contextlib
import importlib.metadata
import json
import os
import secrets
import signal
import sys

import grpc

from disagg import rpc
from disagg.addresses import reachable, reserve
from disagg.checkpoint import Checkpoint
from disagg.children import stop_with_parent
from disagg.cli.status import fetch_status
from disagg.config.schema import LONGEST_MATCH, Config, Role
from disagg.config.values import any_port, gpu_index, host_of, join_address, split_address
from disagg.errors import ConfigError, SettingError, UnavailableError
from disagg.index.publisher import Publisher, secret_for
from disagg.index.sockets import Endpoints
from disagg.v1.worker_pb2 import DrainRequest
from disagg.v1.worker_pb2_grpc import ConnectorStub
from disagg.vllm_protocol import EVENTS_SECRET, Settings, api_key, check_version, connector_config

_STOP_SECONDS = 6.0  # less than the launcher gives this process


def check_installed(role: Role) -> None:
    try:
        check_version(importlib.metadata.version("vllm"))
    except importlib.metadata.PackageNotFoundError:
        raise SettingError(f"{role}.engine", f"vLLM is not installed beside disagg, in {sys.prefix}.") from None
    except ConfigError as error:
        raise SettingError(f"{role}.engine", str(error)) from None


def command_for(
    config: Config, role: Role, name: str | None, port: int, events: tuple[str, Endpoints] | None = None
) -> tuple[list[str], dict[str, str]]:
    """The arguments of `vllm`, and what to add to its environment. `events` are where it publishes, and their relay."""
    pool, host = config.pool(role), host_of(config.pool(role).address)
    devices, nics = pool.share()
    settings = Settings(
        kv_lease_duration=config.transfer.queue_timeout,
        coordinator=config.coordinator.address,
        http_address=reachable(join_address(host, port), pool.advertise and host_of(pool.advertise)),
        id=name,
        address=pool.address,
        advertise=pool.advertise,
        nics=nics,
        transfer=config.transfer,
        security=config.security.model_copy(update={"token": None}),  # anyone can read a command line
        capacity=pool.capacity,
        events=events and (events[1].events, str(events[1].replay), str(events[1].recover)),
    )
    options = {
        "host": host,
        "port": port,
        "served-model-name": config.model.name,
        "dtype": config.model.dtype,
        "tensor-parallel-size": pool.tensor_parallel,
        "block-size": pool.block_size,
        "kv-cache-memory-bytes": pool.cache_size,
        "max-model-len": -1,  # as much as fits
        "max-num-seqs": pool.max_requests,
        "max-num-batched-tokens": max(pool.chunk_tokens, pool.max_requests * (1 + pool.drafts)),
        "kv-transfer-config": json.dumps(connector_config(role, config.transfer.on_failure, settings)),
    }
    if events and pool.prefix_cache:
        options["kv-events-config"] = json.dumps(
            {"enable_kv_cache_events": True, "publisher": "zmq", "endpoint": events[0]}
        )
    if pool.drafts and (speculative := config.decode.speculative):
        lookup = {"prompt_lookup_min": speculative.min_match, "prompt_lookup_max": LONGEST_MATCH}
        options["speculative-config"] = json.dumps({"method": "ngram", "num_speculative_tokens": pool.drafts, **lookup})
    arguments = ["serve", str(Checkpoint(config.model, weights=True).folder.absolute())]
    arguments += [f"--{option}={value}" for option, value in options.items()]
    arguments += ["--enable-prefix-caching" if pool.prefix_cache else "--no-enable-prefix-caching", *pool.vllm_args]

    defaults = {"VLLM_NO_USAGE_STATS": "1", "VLLM_LOGGING_LEVEL": "WARNING", "VLLM_HOST_IP": "127.0.0.1"}
    defaults |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo")  # its ranks are on this machine
    environment = {name: value for name, value in defaults.items() if name not in os.environ}
    if token := config.security.secret:
        environment |= {"DISAGG_TOKEN": token, "VLLM_API_KEY": str(api_key(config.security))}
        arguments.append("--middleware=disagg.connectors.vllm.guard.EveryRoute")
    if events and events[1].secret:
        environment[EVENTS_SECRET] = events[1].secret
    if pool.threads:
        environment |= {"OMP_NUM_THREADS": str(pool.threads), "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    gpus = [index for index in map(gpu_index, devices) if index is not None]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [str(index) for index in range(1 + max(gpus, default=-1))] if visible is None else visible.split(",")
    if max(gpus, default=-1) >= len(names):
        raise SettingError(f"{role}.devices", f"there is no cuda:{max(gpus)}, as CUDA_VISIBLE_DEVICES is {visible}.")
    return arguments, environment | {"CUDA_VISIBLE_DEVICES": ",".join(names[index] for index in gpus)}


async def serve_vllm(config: Config, role: Role, name: str | None, leave: asyncio.Event) -> None:
    """Serve until cancelled or drained. vLLM's HTTP API takes a free port, which only the gateway needs to know."""
    check_installed(role)
    name = name or f"{role}-{secrets.token_hex(3)}"
    # vLLM's own publisher would listen on every interface, unguarded, and has no /kv_recover.
    with (
        reserve(any_port(config.pool(role).address), f"{role}.address") as address,
        contextlib.closing(Publisher(config.pool(role), role, secret_for(config.security))) as publisher,
        publisher.relaying() as inlet,
    ):
        port = split_address(address)[1]
        await _run(config, name, leave, *command_for(config, role, name, port, (inlet, publisher.endpoints)))


async def _run(
    config: Config, name: str, leave: asyncio.Event, arguments: list[str], environment: dict[str, str]
) -> None:
    server = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "vllm.entrypoints.cli.main", *arguments, "--disable-uvicorn-access-log"),
        stdin=asyncio.subprocess.DEVNULL,
        stdout=2,
        env=os.environ | environment,
        start_new_session=True,
        preexec_fn=stop_with_parent(),
    )
    endings = [asyncio.create_task(server.wait()), asyncio.create_task(_drain(config, name, leave))]
    try:
        await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        if server.returncode is not None:
            raise UnavailableError(f"vLLM exited with status {server.returncode}. Its log is above.")
    finally:
        for ending in endings:
            ending.cancel()
        with contextlib.suppress(ProcessLookupError):  # once the whole group has gone
            os.killpg(server.pid, signal.SIGTERM)
            for _ in range(int(_STOP_SECONDS * 10)):  # its last member removes its shared memory
                await asyncio.sleep(0.1)
                os.killpg(server.pid, 0)
            os.killpg(server.pid, signal.SIGKILL)


async def _drain(config: Config, name: str, leave: asyncio.Event) -> None:
    await leave.wait()
    channels = rpc.Channels(rpc.Network.of(config))
    with contextlib.suppress(UnavailableError, grpc.RpcError):
        for status in (await asyncio.to_thread(fetch_status, config)).workers:
            if (peer := status.worker.peer).id == name:
                await ConnectorStub(channels.to(peer)).Drain(DrainRequest(), timeout=config.recovery.drain_timeout)
    await channels.close()
