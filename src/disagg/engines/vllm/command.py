"""The command that starts one vLLM server of a pool. vLLM is given what the user set, and keeps its other defaults."""

import importlib.metadata
import json
import os
import ssl
import sys
from pathlib import Path

from disagg.config.schema import LONGEST_MATCH, Config, PoolConfig, Role, TlsConfig
from disagg.config.values import gpu_index, host_of, join_address
from disagg.engines.checkpoint import Checkpoint
from disagg.engines.interface import api_key
from disagg.engines.vllm.protocol import EVENTS_SECRET, Settings, check_version, connector_config
from disagg.errors import ConfigError, SettingError
from disagg.index.sockets import Endpoints
from disagg.net.addresses import reachable

_DEFAULT_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_LEVEL": "WARNING",
    # A server's ranks are all on this machine.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


def check_installed(pool: PoolConfig, role: Role) -> None:
    """Raise SettingError unless this environment has a vLLM that can run the pool."""
    try:
        version = importlib.metadata.version("vllm")
        check_version(version)
    except importlib.metadata.PackageNotFoundError:
        raise SettingError(f"{role}.engine", f"vLLM is not installed beside disagg, in {sys.prefix}.") from None
    except ConfigError as error:
        raise SettingError(f"{role}.engine", str(error)) from None
    if "cpu" in pool.devices and "cpu" not in version:
        raise SettingError(f"{role}.devices", f"vLLM {version} is not a CPU build. Name this pool's GPUs, like cuda:0.")


def command_for(
    config: Config,
    role: Role,
    name: str | None,
    port: int,
    events: tuple[str, Endpoints] | None = None,
    address: str | None = None,
) -> tuple[list[str], dict[str, str]]:
    """The arguments of `vllm`, and what to add to its environment.

    `port` is for HTTP. `events` are where it publishes, and their relay. `address` is for gRPC, if not the pool's.
    """
    pool = config.pool(role)
    inlet, relay = events or (None, None)
    settings = _connector_settings(config, role, name, port, address or pool.address, relay)
    checkpoint = Checkpoint(config.model, weights=True, load_format=pool.load_format)
    arguments = [
        "serve",
        str(checkpoint.folder.absolute()),
        f"--host={host_of(pool.address)}",
        f"--port={port}",
        f"--served-model-name={config.model.name}",
        "--enable-prompt-tokens-details",
        f"--kv-transfer-config={json.dumps(connector_config(role, config.transfer.on_failure, settings))}",
        *_chosen_arguments(config, role),
    ]
    if inlet and pool.prefix_cache:
        publishing = {"enable_kv_cache_events": True, "publisher": "zmq", "endpoint": inlet}
        arguments.append(f"--kv-events-config={json.dumps(publishing)}")
    if config.security.tls:
        arguments += _tls_arguments(config.security.tls)
    arguments += pool.vllm_args
    if config.security.secret:
        arguments.append("--middleware=disagg.engines.vllm.guard.EveryRoute")
    return arguments, _environment(config, role, relay)


def _connector_settings(
    config: Config, role: Role, name: str | None, port: int, address: str, relay: Endpoints | None
) -> Settings:
    pool = config.pool(role)
    _, nics = pool.share()
    http_address = join_address(host_of(pool.address), port)
    return Settings(
        kv_lease_duration=config.transfer.queue_timeout,
        coordinator=config.coordinator.address,
        http_address=reachable(http_address, pool.advertise and host_of(pool.advertise)),
        https=config.security.tls is not None,
        id=name,
        address=address,
        advertise=pool.advertise,
        nics=nics,
        transfer=config.transfer,
        security=config.security.model_copy(update={"token": None}),  # anyone can read a command line
        weights=config.model.weights,
        max_queued=pool.max_queued,
        max_awaiting=config.decode.max_awaiting,
        events=(relay.events, str(relay.replay), str(relay.recover)) if relay else None,
    )


def _tls_arguments(tls: TlsConfig) -> list[str]:
    arguments = [f"--ssl-certfile={Path(tls.certificate).expanduser()}", f"--ssl-keyfile={Path(tls.key).expanduser()}"]
    if tls.mutual:
        arguments.append(f"--ssl-ca-certs={Path(tls.authority or tls.certificate).expanduser()}")
        arguments.append(f"--ssl-cert-reqs={ssl.CERT_REQUIRED.value}")
    return arguments


def _chosen_arguments(config: Config, role: Role) -> list[str]:
    pool = config.pool(role)
    arguments = []
    if not config.leaves_dtype_to_vllm:
        arguments.append(f"--dtype={config.model.dtype}")
    if config.model.trust_remote_code:
        arguments.append("--trust-remote-code")
    if pool.tensor_parallel > 1:
        arguments.append(f"--tensor-parallel-size={pool.tensor_parallel}")
    if not pool.leaves_to_vllm("block_size"):
        arguments.append(f"--block-size={pool.block_size}")
    # On a CPU, each server would by default demand most of the machine's memory, so a second could not start.
    if "cpu" in pool.devices or not pool.leaves_to_vllm("cache_size"):
        arguments.append(f"--kv-cache-memory-bytes={pool.cache_size}")
        arguments.append("--max-model-len=-1")  # as much as fits, which is what a small cache_size means
    if not pool.leaves_to_vllm("max_requests"):
        arguments.append(f"--max-num-seqs={pool.max_requests}")
    if not pool.leaves_to_vllm("chunk_tokens"):
        arguments.append(f"--max-num-batched-tokens={_batched_tokens(pool)}")
    if not pool.leaves_to_vllm("prefix_cache"):
        arguments.append("--enable-prefix-caching" if pool.prefix_cache else "--no-enable-prefix-caching")
    if pool.drafts and config.decode.speculative:
        drafter = {
            "method": "ngram",
            "num_speculative_tokens": pool.drafts,
            "prompt_lookup_min": config.decode.speculative.min_match,
            "prompt_lookup_max": LONGEST_MATCH,
        }
        arguments.append(f"--speculative-config={json.dumps(drafter)}")
    return arguments


def _batched_tokens(pool: PoolConfig) -> int:
    """vLLM refuses a step too small for all of the requests that it is told to run. Its own default shrinks to fit."""
    requests = 1 if pool.leaves_to_vllm("max_requests") else pool.max_requests
    return max(pool.chunk_tokens, requests * (1 + pool.drafts))


def _environment(config: Config, role: Role, relay: Endpoints | None) -> dict[str, str]:
    pool = config.pool(role)
    environment = {name: value for name, value in _DEFAULT_ENVIRONMENT.items() if name not in os.environ}
    if config.security.secret:
        environment["DISAGG_TOKEN"] = config.security.secret
        environment["VLLM_API_KEY"] = str(api_key(config.security))
    if relay and relay.secret:
        environment[EVENTS_SECRET] = relay.secret
    if pool.threads:
        environment["OMP_NUM_THREADS"] = str(pool.threads)
        environment["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"
    environment["CUDA_VISIBLE_DEVICES"] = _visible_devices(pool, role)
    return environment


def _visible_devices(pool: PoolConfig, role: Role) -> str:
    """`cuda:N` counts among the GPUs that this process sees."""
    devices, _ = pool.share()
    gpus = [index for index in map(gpu_index, devices) if index is not None]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return ",".join(map(str, gpus))
    names = visible.split(",")
    if max(gpus, default=-1) >= len(names):
        raise SettingError(f"{role}.devices", f"there is no cuda:{max(gpus)}, as CUDA_VISIBLE_DEVICES is {visible}.")
    return ",".join(names[index] for index in gpus)
