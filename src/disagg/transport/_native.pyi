"""The compiled data loop. native/channel.h lists what each command and event carries."""

from typing import NewType

from numpy import uint64
from numpy.typing import NDArray

Context = NewType("Context", object)
Handle = NewType("Handle", object)

COMMAND_RECEIVE: int
COMMAND_SEND: int
COMMAND_ADVANCE: int
COMMAND_END: int
COMMAND_CANCEL: int
COMMAND_CLOSE: int
EVENT_CONNECTED: int
EVENT_OPENED: int
EVENT_READ: int
EVENT_FINISHED: int
EVENT_CLOSED: int

def create_context(settings: dict[str, str], /) -> Context: ...
def create_channel(context: Context, /) -> Handle: ...
def address(channel: Handle, /) -> bytes: ...
def connect(channel: Handle, address: bytes, link: int, ping_interval: float, stall_timeout: float, /) -> None: ...
def submit(
    channel: Handle,
    command: int,
    stream: int,
    value: int,
    note: bytes = ...,
    shape: tuple[NDArray[uint64], NDArray[uint64], int, int, bool, NDArray[uint64]] = ...,
    /,
) -> None: ...
def next_event(channel: Handle, /) -> tuple[int, int, int, int, bytes] | None:
    """Wait, without the GIL, for (event, stream, value, checksum, note). None once the channel has closed."""

def stale_frames(channel: Handle, /) -> int: ...
def copy_pieces(pairs: NDArray[uint64], length: int, /) -> None:
    """memcpy `length` bytes for each (to, from) row of addresses: the benchmark's baseline."""
