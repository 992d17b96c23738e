"""Streams of pool memory to and from one peer. native/channel.c has the protocol and its guarantees."""

import enum
import functools
import itertools
import logging
import re
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from disagg.errors import PeerLostError
from disagg.transport import shortages
from disagg.transport.event_loop import EventLoop
from disagg.transport.segments import Mapping

log = logging.getLogger(__name__)
Table = NDArray[np.uint64]
_NO_SEGMENTS = np.empty((0, 3), np.uint64)


@dataclass(frozen=True, eq=False)
class Region:
    """Memory as a sequence of bytes: each unit in turn, and within it each of its runs.

    A run starts at `address + block * block_stride + token * token_stride`. Describing a handoff so takes a row per
    block, not one per block and layer.
    """

    runs: Table  # rows of (address, block_stride, token_stride, length), in bytes
    units: Table  # rows of (first_run, run_count, block, token)


@dataclass(frozen=True)
class Framing:
    """How a stream is cut into messages. Both ends must use the same."""

    message_size: int
    in_flight: int
    checksum: bool


@dataclass(frozen=True)
class Context:
    """A UCX context, the module that made it, and where its channels are heard."""

    loop: Any
    handle: Any
    events: EventLoop

    @functools.cached_property
    def resources(self) -> list[tuple[str, str]]:
        """The (transport, device) pairs that each of its workers opens, such as ("tcp", "lo")."""
        return re.findall(r"resource \d+ .* (\S+)/(\S+)", self.loop.describe(self.handle))

    @property
    def transports(self) -> set[str]:
        return {transport for transport, _ in self.resources}


class Staging(enum.IntEnum):
    """Where a channel's messages are. Unless in the pool itself, each is posted by a call to `post`."""

    NONE = 0
    HOST = 1
    DEVICE = 2


class CudaEvent(Protocol):
    """A point in the work that an engine has queued on its device."""

    def query(self) -> bool:
        """Whether the device has got there."""


class Listener:
    """Hears a channel's events, in order, on the thread that runs its context's event loop."""

    def on_connected(self, lanes: list[str]) -> None:
        """The peer has answered. `lanes` are the endpoint's transports, in UCX's names."""

    def on_opened(self, stream: int, note: bytes) -> None:
        """The peer has posted receives. Answer with `send` or `end`."""

    def on_told(self, stream: int, note: bytes) -> None:
        """The stream's sender has called `tell`."""

    def on_progress(self, stream: int, allowed: int, moved: int) -> None:
        """Staged streams only: the messages within `allowed` bytes may be posted, and `moved` bytes are through."""

    def on_read(self, stream: int, size: int, checksum: int) -> None:
        """Every byte of the region has been read. Answer with `end`."""

    def on_finished(self, stream: int, size: int, checksum: int, note: bytes) -> None:
        """The stream's memory will not be touched again. A receiver gets the note of the sender's `end`."""

    def on_closed(self, reason: str) -> None:
        """The channel is fenced: no stream's memory will be touched again. This is the last event."""


class Channel:
    """No method waits for the peer. A call about a stream that has finished does nothing.

    Once it has closed it holds no descriptor, worker or mapping, whoever still refers to it.
    """

    def __init__(self, context: Context, gpu: int = -1, staging: Staging = Staging.NONE) -> None:
        """Raises PeerLostError if UCX cannot make a worker: ResourceExhaustedError, where that is why."""
        self.staging = staging
        self._loop = context.loop
        self._events = context.events
        self._number = next(context.events.channel_numbers)
        with shortages.BUDGET.admit(self, len(context.resources)):
            try:
                # It is None once the channel has closed.
                self._handle = self._loop.create_channel(context.handle, context.events.hub, self._number, gpu)
            except OSError as error:
                shortages.check_shared_memory(str(error), context.transports)
                raise PeerLostError(f"UCX could not make a worker for the link: {error}") from None
        self._address = bytes(self._loop.address(self._handle))
        self._stale_frames = 0
        self._stream_ids = itertools.count(1)
        self._is_connected = False
        self._mapping: Mapping | None = None
        self._mapping_lock = threading.Lock()  # so that none is taken on after the fence
        self._is_fenced = False
        self.mapped = False  # whether the receiving end copies from the sender's pool

    @property
    def address(self) -> bytes:
        return self._address

    @property
    def is_closed(self) -> bool:
        return self._handle is None

    @property
    def stale_frames(self) -> int:
        handle = self._handle
        if handle is None:
            return self._stale_frames
        return int(self._loop.stale_frames(handle))

    def connect(self, address: bytes, link: int, listener: Listener, ping: float, stall_timeout: float) -> None:
        self._events.listen(self._number, functools.partial(self.guarded, self._deliver, listener))
        try:
            self._loop.connect(self._handle, address, link, ping, stall_timeout)
        except OSError as error:
            self._release()
            raise PeerLostError(f"UCX has no way to reach the peer: {error}") from None
        except RuntimeError:
            self._release()
            raise shortages.no_thread() from None
        self._is_connected = True

    def pull_from(self, mapping: Mapping) -> None:
        """Have later receives copy from the sender's pool. It is unmapped when the channel has been fenced."""
        with self._mapping_lock:
            if not self._is_fenced:
                self._mapping = mapping
                self.mapped = True

    def receive(self, region: Region, framing: Framing, note: bytes, cuda_event: CudaEvent | None = None) -> int:
        """Open a stream into `region`, which must stay valid until it has finished. Returns its id."""
        stream = next(self._stream_ids)
        self._open(stream, region, framing, note)
        return stream

    def cancel(self, stream: int) -> None:
        """Stop receiving. Messages already sent still land, until the stream has finished."""
        self._submit(self._loop.COMMAND_CANCEL, stream, 0)

    def send(self, stream: int, region: Region, framing: Framing, cuda_event: CudaEvent | None = None) -> None:
        self._submit(self._loop.COMMAND_SEND, stream, 0, b"", self._shape(region, framing, _NO_SEGMENTS))

    def tell(self, stream: int, note: bytes) -> None:
        """Give the receiver of a stream a note, without ending it."""
        self._submit(self._loop.COMMAND_TELL, stream, 0, note)

    def post(self, stream: int, address: int) -> None:
        """Send or receive a staged stream's next message, at `address`."""
        self._submit(self._loop.COMMAND_POST, stream, address)

    def end(self, stream: int, note: bytes) -> None:
        """Send nothing more but `note`."""
        self._submit(self._loop.COMMAND_END, stream, 0, note)

    def close(self, *, force: bool = False) -> None:
        """Fence the channel. Unless forced, the peer first gets up to a second to take what has been sent."""
        if self._is_connected:
            self._submit(self._loop.COMMAND_CLOSE, 0, not force)
        else:
            self._release()

    def guarded(self, action: Callable[..., object], *arguments: object) -> None:
        try:
            action(*arguments)
        except PeerLostError as error:
            log.warning("closing a channel: %s", error)
            self.close(force=True)
        except Exception:
            log.exception("closing a channel whose listener failed")
            self.close(force=True)  # a lost event would leave a handoff waiting for ever

    def _submit(self, command: int, *arguments: object) -> None:
        handle = self._handle
        if handle is not None:
            self._loop.submit(handle, command, *arguments)

    def _release(self) -> None:
        """Dropping the handle destroys whatever is left of the worker, and lets go of its context."""
        self._stale_frames = self.stale_frames
        self._handle = None
        self._events.forget(self._number)
        shortages.BUDGET.settle(self)

    def _open(self, stream: int, region: Region, framing: Framing, note: bytes) -> None:
        shape = self._shape(region, framing, self._mapping.table if self._mapping else _NO_SEGMENTS)
        self._submit(self._loop.COMMAND_RECEIVE, stream, 0, note, shape)

    def _shape(
        self, region: Region, framing: Framing, segments: Table
    ) -> tuple[Table, Table, int, int, bool, int, Table]:
        runs = np.ascontiguousarray(region.runs, np.uint64)
        units = np.ascontiguousarray(region.units, np.uint64)
        summed = framing.checksum and not self.staging  # staged messages are summed where they are gathered
        return runs, units, framing.message_size, framing.in_flight, summed, self.staging, segments

    def _deliver(self, listener: Listener, kind: int, stream: int, value: int, checksum: int, note: bytes) -> None:
        match kind:
            case self._loop.EVENT_CONNECTED:
                shortages.BUDGET.settle(self)
                listener.on_connected(note.decode().split())
            case self._loop.EVENT_OPENED:
                self.mapped = bool(value)
                listener.on_opened(stream, note)
            case self._loop.EVENT_TOLD:
                listener.on_told(stream, note)
            case self._loop.EVENT_PROGRESS:
                listener.on_progress(stream, value, checksum)
            case self._loop.EVENT_READ:
                listener.on_read(stream, value, checksum)
            case self._loop.EVENT_FINISHED:
                listener.on_finished(stream, value, checksum, note)
            case self._loop.EVENT_CLOSED:
                with self._mapping_lock:
                    self._is_fenced = True
                    self._mapping = None  # or a dead peer's pool would stay in memory
                self._release()
                listener.on_closed(shortages.explain(note.decode()))
