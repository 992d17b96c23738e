"""The data loop in Python, on ucxx, for installs that have no compiler. native/channel.c has the protocol.

It has the compiled module's interface and speaks to it on the wire, but takes only staged streams in host memory,
because ucxx cannot scatter or gather. Nor can ucxx withdraw a receive, so none is posted until its message has been
announced by UCX itself. It holds the GIL, and so slows down beside busy Python threads.
"""

import ctypes
import math
import os
import queue
import select
import struct
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from disagg.transport.channel import Region
from disagg.transport.kernels import Locator
from disagg.transport.numpy_kernels import checksum as checksum
from disagg.transport.numpy_kernels import copy_pieces as copy_pieces
from disagg.transport.numpy_kernels import copy_region as copy_region

_environment = dict(os.environ)
from ucxx._lib import libucxx as api  # noqa: E402
from ucxx._lib.arr import Array  # noqa: E402

for _name in os.environ.keys() - _environment.keys():  # importing it sets UCX defaults that would override ours
    del os.environ[_name]

# The order of native/parcel.h.
PING, OPEN, CREDIT, PULL, READY, COPIED, CANCEL, END, TELL, BYE = range(10)
COMMAND_RECEIVE, COMMAND_SEND, COMMAND_TELL, COMMAND_POST, COMMAND_END, COMMAND_CANCEL, COMMAND_CLOSE = range(10, 17)
EVENT_CONNECTED, EVENT_OPENED, EVENT_TOLD, EVENT_PROGRESS, EVENT_READ, EVENT_FINISHED, EVENT_CLOSED = range(17, 24)
_HEADER, _CONTROL_TAG, _SEQUENCE_BITS, _MAX_NOTE = struct.Struct("<4Q"), 2**63, 24, 64 << 20
_SPIN_SECONDS, _CLOSE_SECONDS, _PROGRESS_BURST = 500e-6, 1.0, 32
Event = tuple[int, int, int, int, int, bytes]
Hub = queue.SimpleQueue[Event | threading.Thread | None]  # a thread is one that is ending, and None is a wake


@dataclass
class _Stream:
    receiving: bool
    size: int = -1  # until a sender has its region
    message_size: int = 1
    credit: int = 0
    ready: int = 0
    announced: bool = False
    posted: int = 0
    moved: int = 0
    addresses: dict[int, int] = field(default_factory=dict)  # receiver: by message, until it arrives
    requests: dict[int, Any] = field(default_factory=dict)
    retired: int = 0
    told: tuple[int, int] = (0, 0)
    stopped: bool = False  # it has reported its read, or sent its cancel
    end: bytes | None = None

    def length(self, message: int) -> int:
        return min(self.message_size, self.size - message * self.message_size)


class Handle:
    def __init__(self, context: Any, hub: Hub, number: int) -> None:
        self._hub = hub
        self._number = number
        self._wake = -1
        self.worker: Any = api.UCXWorker(context)
        self.worker.init_blocking_progress_mode()
        self.address, self.stale_frames = bytes(self.worker.address), 0
        self._commands: deque[tuple[Any, ...]] = deque()
        self._streams: dict[int, _Stream] = {}
        self._inbox: deque[tuple[Any, bytearray]] = deque()
        self._outbox: deque[tuple[Any, bytes]] = deque()
        self._wake, self._fault, self._leave_by, self._peer_left = os.eventfd(0, os.EFD_NONBLOCK), "", math.inf, False
        self._connected = False

    def __del__(self) -> None:
        if self._wake >= 0:
            os.close(self._wake)

    def connect(self, address: bytes, link: int, ping: float, stall_timeout: float) -> None:
        try:
            peer = api.UCXAddress.create_from_buffer(address)
            self._endpoint = self.worker.create_endpoint_from_worker_address(peer, endpoint_error_handling=True)
        except api.UCXError as error:
            raise OSError(str(error)) from None
        self._link, self._heard_at = link, time.monotonic()
        threading.Thread(target=self._run, args=(ping, stall_timeout), name="disagg-channel", daemon=True).start()

    def submit(self, command: int, stream: int, value: int, note: bytes = b"", shape: Any = None) -> None:
        sizes = shape and (Locator(Region(*shape[:2])).size, shape[2])
        self._commands.append((command, stream, value, note, sizes))
        os.eventfd_write(self._wake, 1)

    def _run(self, ping: float, stall_timeout: float) -> None:
        pinged_at = busy_at = -math.inf
        try:
            while not self._fault:
                if self._work():
                    busy_at = time.monotonic()
                now, draining = time.monotonic(), self._outbox or any(s.end is not None for s in self._streams.values())
                if now > self._leave_by or (self._peer_left and not draining):
                    self._fault = "the link was shut down"
                elif now - self._heard_at > stall_timeout:
                    self._fault = "it showed no sign of life within the stall timeout"
                elif now - pinged_at >= ping and self._leave_by == math.inf:
                    self._frame(PING, 0)
                    pinged_at = now
                elif now - busy_at > _SPIN_SECONDS * bool(self._streams):
                    self._rest(min(pinged_at + ping, self._leave_by) - now)
                else:
                    os.sched_yield()
        except Exception as error:
            self._fault = str(error)
        finally:
            self._fence()

    def _rest(self, seconds: float) -> None:
        armed, waiting = self.worker.arm(), select.poll()
        for descriptor in (self._wake, self.worker.epoll_file_descriptor)[: 1 + armed]:
            waiting.register(descriptor, select.POLLIN)
        if any(descriptor == self._wake for descriptor, _ in waiting.poll(max(1.0, 1e3 * seconds * armed))):
            os.eventfd_read(self._wake)

    def _fence(self) -> None:
        try:
            self._endpoint.close_blocking()
            self.worker.cancel_inflight_requests()
        finally:
            frames = [frame for _, frame in (*self._inbox, *self._outbox)]  # they must outlive the worker
            self._streams, self._inbox, self._outbox, self._endpoint, self.worker = {}, deque(), deque(), None, None
            frames.clear()
            self._hub.put(threading.current_thread())
            self._emit(EVENT_CLOSED, 0, 0, 0, self._fault.encode())

    def _emit(self, kind: int, stream: int, value: int, checksum: int, note: bytes) -> None:
        self._hub.put((self._number, kind, stream, value, checksum, note))

    def _work(self) -> bool:
        busy = bool(self._commands)
        while self._commands:
            self._obey(*self._commands.popleft())
        for _ in range(_PROGRESS_BURST):
            if not self.worker.progress_once():
                break
            busy = True
        while (found := self.worker.tag_probe(api.UCXXTag(0), api.UCXXTagMask(0), remove=True)).matched:
            self._take(found)
            busy = True
        while self._inbox and self._inbox[0][0].completed:
            request, frame = self._inbox.popleft()
            request.check_error()
            self._hear(bytes(frame[_HEADER.size :]), *_HEADER.unpack_from(frame))
        while self._outbox and self._outbox[0][0].completed:
            self._outbox.popleft()[0].check_error()
        for number, stream in list(self._streams.items()):
            if self._step(number, stream):
                busy, self._heard_at = True, time.monotonic()
        self._endpoint.raise_on_error()  # last, so that what a dying peer had sent still counts
        return busy

    def _frame(self, kind: int, stream: int, value: int = 0, note: bytes = b"") -> None:
        frame = _HEADER.pack(self._link, kind, stream, value) + note
        self._outbox.append((self._endpoint.tag_send(Array(frame), api.UCXXTag(_CONTROL_TAG)), frame))

    def _take(self, found: Any) -> None:
        tag, length = found.sender_tag.value, found.length
        if tag == _CONTROL_TAG and _HEADER.size <= length <= _MAX_NOTE:
            self._inbox.append((self.worker.tag_recv_with_handle(Array(frame := bytearray(length)), found), frame))
            return
        stream, message = self._streams.get(tag >> _SEQUENCE_BITS), tag % 2**_SEQUENCE_BITS
        if stream is None or message not in stream.addresses or length > stream.length(message):
            raise OSError("it sent a message that was not asked for")
        request = self.worker.tag_recv_with_handle(_memory(stream.addresses.pop(message), length), found)
        stream.requests[message] = request, length

    def _hear(self, note: bytes, link: int, kind: int, number: int, value: int) -> None:
        if link != self._link:
            self.stale_frames += 1
            return
        self._heard_at, stream = time.monotonic(), self._streams.get(number)
        if not self._connected:
            self._connected = True
            self._emit(EVENT_CONNECTED, 0, 0, 0, _lanes(self._endpoint.handle))
        if kind == BYE:
            self._peer_left = True
            self._say_goodbye()
        elif kind == OPEN and not stream:
            self._streams[number] = _Stream(False, credit=value, announced=not value)
            self._emit(EVENT_OPENED, number, 0, 0, note)
        elif kind == CREDIT and stream:
            stream.credit = value
        elif kind == READY and stream:
            stream.ready = stream.size
        elif kind == TELL and stream and stream.receiving:
            self._emit(EVENT_TOLD, number, 0, 0, note)
        elif kind == CANCEL and stream:
            self._end(number, stream, b"")
        elif kind == END and stream and stream.receiving:
            stream.posted, stream.end = min(stream.posted, value), note
        else:
            self.stale_frames += kind != PING

    def _obey(self, command: int, number: int, value: int, note: bytes, sizes: tuple[int, int]) -> None:
        stream = self._streams.get(number)
        if command == COMMAND_CLOSE and value:
            self._say_goodbye()
        elif command == COMMAND_CLOSE:
            self._fault = "the channel was closed by force"
        elif command == COMMAND_RECEIVE:
            self._streams[number] = _Stream(True, *sizes)
            self._frame(OPEN, number, 0, note)
        elif stream is None or stream.end is not None:
            pass
        elif command == COMMAND_SEND:
            stream.size, stream.message_size = sizes
            stream.ready = stream.size
            if stream.announced:
                self._frame(READY, number)
        elif command == COMMAND_TELL:
            self._frame(TELL, number, 0, note)
        elif command == COMMAND_POST and not stream.stopped:
            self._post(number, stream, value)
        elif command == COMMAND_END:
            self._end(number, stream, note)
        elif command == COMMAND_CANCEL:
            self._cancel(number, stream)

    def _post(self, number: int, stream: _Stream, address: int) -> None:
        message, stream.posted = stream.posted, stream.posted + 1
        if stream.receiving:
            stream.addresses[message] = address
            self._frame(CREDIT, number, stream.posted)
        else:
            tag, length = api.UCXXTag(number << _SEQUENCE_BITS | message), stream.length(message)
            stream.requests[message] = self._endpoint.tag_send(_memory(address, length), tag), length

    def _step(self, number: int, stream: _Stream) -> bool:
        before = stream.retired
        while stream.retired in stream.requests and stream.requests[stream.retired][0].completed:
            request, length = stream.requests.pop(stream.retired)
            request.check_error()
            if length == stream.length(stream.retired):
                stream.moved += length
            else:
                self._cancel(number, stream)
            stream.retired += 1
        allowed = stream.ready if stream.receiving else min(stream.ready, stream.credit * stream.message_size)
        if stream.end is not None:
            if stream.retired >= stream.posted:
                del self._streams[number]
                self._emit(EVENT_FINISHED, number, stream.moved, 0, stream.end * stream.receiving)
        elif not stream.stopped and stream.size >= 0:
            if stream.told != (allowed, stream.moved):
                stream.told = allowed, stream.moved
                self._emit(EVENT_PROGRESS, number, allowed, stream.moved, b"")
            if not stream.receiving and stream.moved == stream.size:
                stream.stopped = True
                self._emit(EVENT_READ, number, stream.moved, 0, b"")
        return stream.retired > before

    def _end(self, number: int, stream: _Stream, note: bytes) -> None:
        if stream.end is None:
            self._frame(END, number, stream.posted, note)
            stream.end = note

    def _cancel(self, number: int, stream: _Stream) -> None:
        if not stream.stopped and stream.end is None:
            self._frame(CANCEL, number)
        stream.stopped = True

    def _say_goodbye(self) -> None:
        if self._leave_by == math.inf:
            self._frame(BYE, 0)
            self._leave_by = time.monotonic() + _CLOSE_SECONDS


def _memory(address: int, length: int) -> Any:
    return Array(np.frombuffer(memoryview((ctypes.c_char * length).from_address(address)), np.uint8))


def _lanes(endpoint: int) -> bytes:
    """ucxx does not wrap `ucp_ep_query`. These are UCX's `ucp_transport_entry_t` and `ucp_ep_attr_t`."""

    class Attributes(ctypes.Structure):
        _fields_ = (
            ("field_mask", ctypes.c_uint64),
            ("name_and_addresses", ctypes.c_char * (32 + 2 * 128)),
            ("entries", ctypes.c_void_p),
            ("count", ctypes.c_uint),
            ("entry_size", ctypes.c_size_t),
            ("later_fields", ctypes.c_char * 64),
        )

    entries = (ctypes.c_char_p * 2 * 16)()
    attributes = Attributes(1 << 3, b"", ctypes.addressof(entries), len(entries), ctypes.sizeof(entries[0]))
    if ctypes.CDLL("libucp.so.0").ucp_ep_query(ctypes.c_void_p(endpoint), ctypes.byref(attributes)):
        raise OSError("UCX would not say which transports the link takes")
    return b" ".join(entry[0] or b"" for entry in entries[: attributes.count])


def create_context(settings: dict[str, str]) -> Any:
    try:
        return api.UCXContext(settings, (api.Feature.TAG, api.Feature.WAKEUP))
    except api.UCXError as error:
        raise OSError(str(error)) from None


def describe(context: Any) -> str:
    return str(context.info)


def create_hub() -> Hub:
    return Hub()


def create_channel(context: Any, hub: Hub, number: int, gpu: int) -> Handle:
    try:
        return Handle(context, hub, number)
    except api.UCXError as error:
        raise OSError(str(error)) from None


def address(handle: Handle) -> bytes:
    return handle.address


def stale_frames(handle: Handle) -> int:
    return handle.stale_frames


def next_events(hub: Hub, seconds: float) -> list[Event]:
    try:
        events = [hub.get(timeout=seconds)]
    except queue.Empty:
        return []
    events += [hub.get() for _ in range(hub.qsize())]
    for event in events:
        if isinstance(event, threading.Thread):  # so that a closed agent leaves no thread in UCX, as a fork needs
            event.join()
    return [event for event in events if isinstance(event, tuple)]


def wake(hub: Hub) -> None:
    hub.put(None)


connect, submit = Handle.connect, Handle.submit
