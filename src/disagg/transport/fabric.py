"""A UCX context set up for one `transfer.path`, and the names of the paths that UCX may take."""

import os
import queue

from disagg.errors import PeerLostError, SettingError
from disagg.transport.channel import Channel, Listener
from disagg.transport.library import native

# Each yields to the same name, prefixed with UCX_, in the environment.
_SETTINGS = {
    "RNDV_THRESH": "1024",  # a half-received eager message never completes once its sender has died
    "MM_ERROR_HANDLING": "y",  # without it, endpoints that report peer errors avoid shared memory
    "KEEPALIVE_INTERVAL": "1s",
    "TCP_TX_SEG_SIZE": "256k",
    "TCP_RX_SEG_SIZE": "256k",
}
_TRANSPORTS = {"shm": "posix,sysv", "tcp": "tcp", "rdma": "ib"}
_PROBE_SECONDS = 10.0


def path_of(lanes: list[str]) -> str:
    """The path that an endpoint's bytes take. UCX lists first the lane for active messages, which carries them."""
    lane = lanes[0]
    if lane in ("posix", "sysv"):
        return "shm"
    return "rdma" if lane.startswith(("rc_", "dc_", "ud_", "srd")) else lane


class Fabric:
    """Makes channels. Raises SettingError unless `path` is "auto" or a trial connection really takes it."""

    def __init__(self, path: str, *, loopback: bool) -> None:
        if path == "cuda_ipc":
            raise _unavailable(path, "it needs pools in GPU memory, and only host memory is supported")
        settings = dict(_SETTINGS)
        if path != "auto":
            settings["TLS"] = _TRANSPORTS[path]
        if loopback and path in ("auto", "tcp"):
            settings["NET_DEVICES"] = "lo"  # UCX would otherwise listen on every interface
        try:
            self._context = native.create_context({k: v for k, v in settings.items() if f"UCX_{k}" not in os.environ})
            found = self._probe()
        except (OSError, PeerLostError) as error:
            raise _unavailable(path, f"UCX says: {error}") from None
        if path not in ("auto", found):
            raise _unavailable(path, f"UCX would use {found}")

    def channel(self) -> Channel:
        return Channel(self._context)

    def _probe(self) -> str:
        ends, probe = (self.channel(), self.channel()), _Probe()
        try:
            for end, other in (ends, reversed(ends)):
                end.connect(other.address, 0, probe, _PROBE_SECONDS / 4, _PROBE_SECONDS)
            outcome = probe.outcomes.get()
        finally:
            for end in ends:
                end.close()
            for end in ends:
                end.join()
        if isinstance(outcome, PeerLostError):
            raise outcome
        return outcome


class _Probe(Listener):
    def __init__(self) -> None:
        self.outcomes: queue.SimpleQueue[str | PeerLostError] = queue.SimpleQueue()

    def on_connected(self, lanes: list[str]) -> None:
        self.outcomes.put(path_of(lanes))

    def on_closed(self, reason: str) -> None:
        self.outcomes.put(PeerLostError(reason))


def _unavailable(path: str, why: str) -> SettingError:
    limits = [f"{name}={os.environ[name]}" for name in ("UCX_TLS", "UCX_NET_DEVICES") if name in os.environ]
    remedy = (
        f"The environment sets {' and '.join(limits)}." if limits else "With path: auto, UCX takes the best it has."
    )
    return SettingError("transfer.path", f"{path} is not to be had here: {why}. {remedy}")
