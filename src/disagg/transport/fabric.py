"""A UCX context set up for one pool and one `transfer.path`, and the names of the paths that UCX may take."""

import glob
import os
from typing import Any

from disagg.config.schema import TransferConfig
from disagg.config.values import gpu_index
from disagg.errors import PeerLostError, ResourceExhaustedError, SettingError
from disagg.transport import library
from disagg.transport.channel import Channel, Context, CudaEvent, Listener
from disagg.transport.event_loop import EventLoop
from disagg.transport.kernels import HostKernels, Kernels
from disagg.transport.staged_channel import StagedChannel
from disagg.transport.staging import Stager

# Each yields to `transfer.ucx`, and that to the same name, prefixed with UCX_, in the environment.
UCX_SETTINGS = {
    "RNDV_THRESH": "1024",  # a half-received eager message never completes once its sender has died
    "MM_ERROR_HANDLING": "y",  # without it, endpoints that report peer errors avoid shared memory
    "ADAPTIVE_PROGRESS": "n",  # pausing or resuming a TCP interface aborts the process if no descriptor is free
    "MM_ALLOC": "md",  # short of shared memory, UCX would fall back on private memory and then crash
    "KEEPALIVE_INTERVAL": "inf",  # links have their own. UCX's takes a peer for dead when it cannot open a file
    "TCP_CONN_NB": "y",  # links share threads, which must not wait for a host that has gone silent
    "TCP_TX_SEG_SIZE": "256k",
    "TCP_RX_SEG_SIZE": "256k",
    "TCP_MAX_IOV": "64",
}
# UCX prefers sysv, which reaches every peer that posix does. Yet each worker would take 4 MiB of /dev/shm for posix.
_TRANSPORTS = {"auto": "^posix", "shm": "sysv", "tcp": "tcp", "rdma": "ib", "cuda_ipc": "sysv,cuda_ipc"}
_PROBE_SECONDS = 10.0


def path_of(lanes: list[str], between_gpus: bool = False) -> str:
    """The path that an endpoint's bytes take. UCX lists first the lane for active messages, which can carry any."""
    if between_gpus and "cuda_ipc" in lanes:
        return "cuda_ipc"
    if lanes[0] in ("posix", "sysv"):
        return "shm"
    return "rdma" if lanes[0].startswith(("rc_", "dc_", "ud_", "srd")) else lanes[0]


def kernels_for(device: str, loop: Any) -> Kernels:
    if device == "cpu":
        return HostKernels(loop)
    from disagg.transport.triton_kernels import TritonKernels

    return TritonKernels(device)


def rdma_ports() -> list[str]:
    return [":".join(path.split("/")[-3::2]) for path in sorted(glob.glob("/sys/class/infiniband/*/ports/*"))]


def check_nics(nics: str, key: str = "nic") -> None:
    """UCX itself only warns of a device that it does not find, and then takes another path."""
    for name in nics.split(","):
        card, _, port = name.partition(":")
        if not os.path.isdir(f"/sys/class/infiniband/{card}/ports/{port}" if port else f"/sys/class/net/{card or '?'}"):
            known = [*sorted(os.listdir("/sys/class/net")), *rdma_ports()]
            raise SettingError(key, f"this machine has no device {name}. It has {', '.join(known)}.")


class Fabric:
    """Makes channels, which are heard while someone runs `events`.

    Raises SettingError unless the path is "auto" or a trial connection really takes it.
    """

    def __init__(
        self,
        config: TransferConfig,
        *,
        loopback: bool,
        device: str = "cpu",
        nic: str | None = None,
        may_leave_loopback: bool = True,
    ) -> None:
        """`loopback` keeps UCX there unless it is told otherwise, which is refused without `may_leave_loopback`."""
        path = config.path
        index = gpu_index(device)
        self._gpu = -1 if index is None else index
        if path == "cuda_ipc" and device == "cpu":
            raise _unavailable(path, "it needs pools in GPU memory, and this one is in host memory")
        if nic:
            check_nics(nic)
        settings = _settings(config, loopback, device, nic)
        library.load(config.ucx_library)
        loop = library.loop(config.backend)
        if device != "cpu" and not library.is_native(loop):
            raise SettingError(
                "transfer.backend", "the ucxx backend moves only host memory. GPUs need the compiled one."
            )
        self.events = EventLoop(loop)
        try:
            context = Context(loop, loop.create_context(settings), self.events)
        except ValueError as error:
            raise SettingError("transfer.ucx", str(error)) from None
        except OSError as error:
            raise _unavailable(path, f"UCX says: {error}") from None
        if not may_leave_loopback:
            _check_loopback(context, config, nic)  # a context listens nowhere until it has a worker
        try:
            found = self._probe(context)
        except ResourceExhaustedError as error:
            raise SettingError("transfer.path", f"{path} cannot be tried, as {error}") from None
        except PeerLostError as error:
            raise _unavailable(path, f"UCX says: {error}") from None
        if path not in ("auto", "cuda_ipc", found):  # cuda_ipc is between processes, so each link checks it
            raise _unavailable(path, f"UCX would use {found}")
        if device != "cpu" and "cuda_copy" not in context.transports:
            problem = f"the UCX from the {library.load()} cannot read GPU memory, as it has no cuda_copy transport"
            raise SettingError(
                "transfer.ucx_library", f"{problem}. Use wheel or one built with CUDA, and check UCX_TLS."
            )
        self._context: Context | None = context
        self.stager = None
        if device != "cpu" or path == "rdma" or config.staging == "always" or not library.is_native(loop):
            self.stager = Stager(kernels_for(device, loop), config.staging_size, config.message_size)

    def channel(self) -> Channel:
        context = self._context
        if context is None:
            raise PeerLostError("the agent is closed")
        return StagedChannel(context, self._gpu, self.stager) if self.stager else Channel(context)

    def record_event(self) -> CudaEvent | None:
        """Where the calling thread's work on the pool's device has got to."""
        return self.stager.kernels.record_event() if self.stager else None

    def close(self) -> None:
        """Its channels' listeners must have heard that they are closed."""
        if self.stager:
            self.stager.close()
        self._context = None

    def _probe(self, context: Context) -> str:
        probe = _Probe()
        ends: list[Channel] = []
        try:
            for _ in range(2):
                ends.append(Channel(context, self._gpu))
            for end, other in (ends, reversed(ends)):
                end.connect(other.address, 0, probe, _PROBE_SECONDS / 4, _PROBE_SECONDS)
            self.events.run_until(lambda: probe.outcomes)
        finally:
            for end in ends:
                end.close()
            self.events.run_until(lambda: all(end.is_closed for end in ends))
        outcome = probe.outcomes[0]
        if isinstance(outcome, PeerLostError):
            raise outcome
        return outcome


class _Probe(Listener):
    def __init__(self) -> None:
        self.outcomes: list[str | PeerLostError] = []

    def on_connected(self, lanes: list[str]) -> None:
        self.outcomes.append(path_of(lanes))

    def on_closed(self, reason: str) -> None:
        self.outcomes.append(PeerLostError(reason))


def _settings(config: TransferConfig, loopback: bool, device: str, nic: str | None) -> dict[str, str]:
    settings = dict(UCX_SETTINGS)
    settings["TLS"] = _TRANSPORTS[config.path]
    if config.path != "auto" and device != "cpu":
        settings["TLS"] += ",cuda_copy"
    may_use_tcp = config.path in ("auto", "tcp") or "TLS" in config.ucx or "UCX_TLS" in os.environ
    if nic:
        settings["NET_DEVICES"] = nic
    elif loopback and may_use_tcp and config.path != "rdma":
        settings["NET_DEVICES"] = "lo"  # UCX would otherwise listen on every interface
    settings.update(config.ucx)
    return {name: value for name, value in settings.items() if f"UCX_{name}" not in os.environ}


def _check_loopback(context: Context, config: TransferConfig, nic: str | None) -> None:
    """Each worker listens on a TCP port of every device that its context has."""
    exposed = [device for transport, device in context.resources if transport == "tcp" and device != "lo"]
    if not exposed:
        return
    key = "transfer.ucx"
    if "UCX_NET_DEVICES" in os.environ:
        change = "Unset UCX_NET_DEVICES in the environment"
    elif "NET_DEVICES" in config.ucx:
        change = "Leave out NET_DEVICES"
    elif nic:
        key = "nic"
        change = "Leave it out"
    else:
        change = "Leave tcp out of UCX_TLS"
    problem = f"UCX's ports on {', '.join(exposed)} would be open to other machines, with no authentication."
    remedy = f"{change}, or set security.token or mutual TLS, or else security.allow_unauthenticated: true."
    raise SettingError(key, f"{problem} {remedy}")


def _unavailable(path: str, why: str) -> SettingError:
    limits = [f"{name}={os.environ[name]}" for name in ("UCX_TLS", "UCX_NET_DEVICES") if name in os.environ]
    remedy = (
        f"The environment sets {' and '.join(limits)}." if limits else "With path: auto, UCX takes the best it has."
    )
    return SettingError("transfer.path", f"{path} is not to be had here: {why}. {remedy}")
