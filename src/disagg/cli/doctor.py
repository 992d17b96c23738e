"""`disagg doctor`: what this machine can do for a transfer, and what would get in the way."""

import ctypes
import dataclasses
import glob
import os
import re
import resource
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from disagg.cli.output import console, print_json
from disagg.config.schema import ROLES, Config, TransferConfig
from disagg.config.values import format_size, gpu_index, host_of
from disagg.errors import ConfigError
from disagg.transport import library, segments
from disagg.transport.fabric import Fabric, path_of, rdma_ports

LINK_SHM_BYTES = 2 * 4 * 2**20  # both ends of one link
_ALLOCATOR_SETTINGS = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")


@dataclass(frozen=True)
class Facts:
    ucx_version: str
    ucx_library: str
    is_native: bool
    transports: list[str]  # as "transport/device"
    rdma_ports: list[str]  # that the kernel has, and are active
    gpus: list[str]
    shm_free: int
    memlock: int | None  # bytes, or None for no limit
    mapping_problem: str | None
    path_problem: str | None
    environment: Mapping[str, str]


@dataclass(frozen=True)
class Finding:
    check: str
    state: Literal["ok", "warning", "problem"]
    found: str
    remedy: str | None = None


def run_doctor(config: Config, as_json: bool) -> bool:
    """Whether there is no problem. A warning costs only speed."""
    found = list(findings(gather_facts(config), config))
    if as_json:
        print_json({"findings": list(map(dataclasses.asdict, found))})
    out = console()
    for finding in () if as_json else found:
        out.print(
            f"{finding.state:8}{finding.check:12}{finding.found}"
            + (f"\n{'':20}{finding.remedy}" if finding.remedy else "")
        )
    return all(finding.state != "problem" for finding in found)


def gather_facts(config: Config) -> Facts:
    import torch

    source, loop = library.load(config.transfer.ucx_library), library.loop(config.transfer.backend)
    version = ctypes.CDLL("libucp.so.0").ucp_get_version_string
    version.restype = ctypes.c_char_p
    try:
        listing = loop.describe(loop.create_context(dict(config.transfer.ucx)))
    except (OSError, ValueError):
        listing = ""  # the trial of the path says why
    memlock = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    return Facts(
        ucx_version=version().decode(),
        ucx_library=source,
        is_native=library.is_native(loop),
        transports=re.findall(r"resource \d+ .* (\S+/\S+)", listing),
        rdma_ports=[port for port in rdma_ports() if _is_active(port)],
        gpus=[torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())],
        shm_free=shutil.disk_usage("/dev/shm").free if glob.glob("/dev/shm") else 0,
        memlock=None if memlock == resource.RLIM_INFINITY else memlock,
        mapping_problem=_try_mapping(),
        path_problem=_try_path(config.transfer, config.decode.devices[0] if torch.cuda.is_available() else "cpu"),
        environment={k: v for k, v in os.environ.items() if k.startswith(("UCX_", "PYTORCH_")) and k != "UCX_LOG_FILE"},
    )


def findings(facts: Facts, config: Config) -> Iterator[Finding]:
    yield Finding("UCX", "ok", f"{facts.ucx_version}, from the {facts.ucx_library}")
    if facts.is_native:
        yield Finding("data loop", "ok", "compiled")
    else:
        remedy = "Install a C compiler and then disagg again, and leave transfer.backend at auto."
        yield Finding("data loop", "warning", "ucxx, which is several times slower", remedy)
    yield Finding("transports", "ok", " ".join(name for name in facts.transports if name != "self/memory") or "none")
    if facts.path_problem:
        yield Finding("path", "problem", facts.path_problem, "Change transfer.path, or what rules it out.")
    else:
        yield Finding("path", "ok", f"{config.transfer.path} works")
    if overrides := [f"{name}={value}" for name, value in facts.environment.items() if name.startswith("UCX_")]:
        yield Finding("environment", "warning", " ".join(overrides), "These win over the config. Unset any not meant.")
    yield _rdma(facts, config)
    yield from _gpus(facts, config)
    yield from _memory(facts, config)


def _rdma(facts: Facts, config: Config) -> Finding:
    if not facts.rdma_ports:
        return Finding("RDMA", "ok", "this machine has no active port")
    unused = f"{', '.join(facts.rdma_ports)} would go unused: "
    if not any(path_of([name.partition("/")[0]]) == "rdma" for name in facts.transports):
        remedy = (
            "Install a UCX built with InfiniBand support (the wheel's has none), and name it in transfer.ucx_library."
        )
        return Finding("RDMA", "warning", unused + "this UCX has no transport for it", remedy)
    if config.transfer.path == "tcp":
        return Finding("RDMA", "warning", unused + "transfer.path is tcp", "Set it to rdma.")
    for role in ROLES:
        pool = config.pool(role)
        if not pool.nics and host_of(pool.address) in ("127.0.0.1", "::1", "localhost"):
            remedy = f"That is right for one machine. For several, set {role}.address and {role}.nics."
            return Finding("RDMA", "warning", unused + f"{role} keeps to loopback", remedy)
        if pool.nics and not set(",".join(pool.nics).split(",")) & set(facts.rdma_ports):
            return Finding("RDMA", "warning", unused + f"{role}.nics names none of them", f"Add them to {role}.nics.")
    return Finding("RDMA", "ok", ", ".join(facts.rdma_ports))


def _gpus(facts: Facts, config: Config) -> Iterator[Finding]:
    wanted = {device for role in ROLES for device in config.pool(role).devices} - {"cpu"}
    if missing := sorted(device for device in wanted if gpu_index(device) not in range(len(facts.gpus))):
        remedy = "Install a CUDA build of torch, and check the driver and CUDA_VISIBLE_DEVICES; or change `devices`."
        yield Finding(
            "GPUs", "problem", f"the config has {', '.join(missing)}, but {len(facts.gpus)} are visible", remedy
        )
    elif facts.gpus and not any(name.startswith("cuda_ipc/") for name in facts.transports):
        state: Literal["warning", "problem"] = "problem" if wanted else "warning"
        yield Finding("GPUs", state, "this UCX has no cuda_ipc", "Use a UCX built with CUDA, such as the wheel's.")
    else:
        yield Finding("GPUs", "ok", ", ".join(facts.gpus) or "none")

    settings = ",".join(facts.environment.get(name, "") for name in _ALLOCATOR_SETTINGS).replace(" ", "").split(",")
    if harmful := [s for s in settings if s.lower() in ("expandable_segments:true", "backend:cudamallocasync")]:
        found = f"{', '.join(harmful)}: such memory has no ordinary CUDA IPC handle, so cuda_ipc cannot share it"
        yield Finding(
            "allocator",
            "problem" if wanted else "warning",
            found,
            f"Remove it from {' and '.join(_ALLOCATOR_SETTINGS)}.",
        )
    else:
        yield Finding("allocator", "ok", "no PyTorch setting breaks CUDA IPC")


def _memory(facts: Facts, config: Config) -> Iterator[Finding]:
    yield _shared_memory(facts, config)
    if facts.mapping_problem:
        remedy = "Allow memfd_create and mount /proc. Without them each byte is copied twice."
        yield Finding("mapping", "warning", f"pools cannot be mapped: {facts.mapping_problem}", remedy)
    else:
        yield Finding("mapping", "ok", "pools can be mapped, so a handoff on one machine is one copy")
    limit = "unlimited" if facts.memlock is None else format_size(facts.memlock)
    if facts.rdma_ports and facts.memlock is not None:
        remedy = "RDMA pins what it registers. Run `ulimit -l unlimited`, or `docker run --ulimit memlock=-1`."
        yield Finding("memlock", "problem" if config.transfer.path == "rdma" else "warning", limit, remedy)
    else:
        yield Finding("memlock", "ok", limit + ", which matters only for RDMA" * (facts.memlock is not None))


def _shared_memory(facts: Facts, config: Config) -> Finding:
    """Only UCX's posix transport takes room there, and it is off unless the user's own list of transports allows it."""
    free = f"{format_size(facts.shm_free)} free"
    transports = facts.environment.get("UCX_TLS") or config.transfer.ucx.get("TLS", "^posix")
    names_posix = not {"posix", "mm", "sm", "shm", "all"}.isdisjoint(transports.removeprefix("^").split(","))
    if names_posix == transports.startswith("^"):
        return Finding("/dev/shm", "ok", f"{free}, and links take none")
    prefill = config.prefill
    decode = config.decode
    links = prefill.workers * decode.workers * (prefill.tensor_parallel + decode.tensor_parallel - 1)
    found = f"{free}, and {links} link(s) take about {format_size(links * LINK_SHM_BYTES)}"
    if facts.shm_free >= links * LINK_SHM_BYTES:
        return Finding("/dev/shm", "ok", found)
    remedy = "Leave posix out of UCX_TLS. Or enlarge it: `docker run --shm-size=1g`, or a memory emptyDir."
    return Finding("/dev/shm", "problem", found, remedy)


def _is_active(port: str) -> bool:
    with open("/sys/class/infiniband/{}/ports/{}/state".format(*port.split(":"))) as file:
        return "ACTIVE" in file.read()


def _try_mapping() -> str | None:
    try:
        memory = segments.create(4096)
        segments.Mapping(segments.holding([ctypes.addressof(memory)]))
    except OSError as error:
        return str(error)
    return None


def _try_path(transfer: TransferConfig, device: str) -> str | None:
    try:
        Fabric(transfer, loopback=True, device=device).close()
    except ConfigError as error:
        return str(error)
    return None
