"""The ports that a config opens."""

import re
from collections.abc import Iterable, Iterator, Mapping

from disagg.config.loading import Loaded
from disagg.config.schema import ROLES, Config
from disagg.config.values import any_port, join_address, split_address
from disagg.net import rpc
from disagg.net.addresses import check_exposure

SECTIONS = ("coordinator", "gateway", *ROLES)


def addresses(config: Config) -> Iterator[tuple[str, str, str]]:
    """Each process's name, its address, and the key that sets it."""
    yield "coordinator", config.coordinator.address, "coordinator.address"
    yield "gateway", config.gateway.address, "gateway.address"
    if config.store.backend == "mooncake" and config.store.address is None:
        yield "store", any_port(config.coordinator.address), "store.address"
    for role in ROLES:
        host, port = split_address(config.pool(role).address)
        for index in range(config.pool(role).workers):
            yield f"{role}-{index}", join_address(host, port and port + index), f"{role}.address"


def check_ports(config: Config, sections: Iterable[str]) -> None:
    """Refuse certificates that do not load, and a port of these sections that would be open to anyone."""
    rpc.Network.of(config)
    for name in sections:
        section, guard = getattr(config, name), None
        if name in ("gateway", "index"):
            guard = f"{name}.api_key", section.key
        elif getattr(section, "engine", None) == "vllm":  # whose HTTP API knows nothing of our certificates
            guard = "security.token", config.security.secret
            arguments = " ".join(section.vllm_args)
            for host in re.findall(r"--host[= ]\[?([\w.:-]+)", arguments):
                check_exposure(join_address(host, 0), f"{name}.vllm_args", config.security, guard)
        check_exposure(section.address, f"{name}.address", config.security, guard)


def apart(loaded: Loaded, changes: Mapping[str, object]) -> Loaded:
    """Free ports and a Mooncake store of its own, so that `verify` can run beside a cluster with the same config."""
    ports = {f"{section}.address": any_port(getattr(loaded.config, section).address) for section in SECTIONS}
    unset = {f"{role}.{key}": None for role in ROLES for key in ("advertise", "events")}
    return loaded.override({**ports, **unset, "store.address": None, **changes}, "disagg verify")
