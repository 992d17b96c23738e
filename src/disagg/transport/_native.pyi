"""The compiled data loop. native/parcel.h lists what each command and event carries."""

from typing import NewType

from numpy import int64, uint64
from numpy.typing import NDArray

Context = NewType("Context", object)
Hub = NewType("Hub", object)
Handle = NewType("Handle", object)

COMMAND_RECEIVE: int
COMMAND_SEND: int
COMMAND_TELL: int
COMMAND_POST: int
COMMAND_END: int
COMMAND_CANCEL: int
COMMAND_CLOSE: int
EVENT_CONNECTED: int
EVENT_OPENED: int
EVENT_TOLD: int
EVENT_PROGRESS: int
EVENT_READ: int
EVENT_FINISHED: int
EVENT_CLOSED: int

def create_context(settings: dict[str, str], /) -> Context: ...
def describe(context: Context, /) -> str: ...
def create_hub() -> Hub: ...
def create_channel(context: Context, hub: Hub, number: int, gpu: int, /) -> Handle: ...
def address(channel: Handle, /) -> bytes: ...
def connect(channel: Handle, address: bytes, link: int, ping_interval: float, stall_timeout: float, /) -> None:
    """Raises RuntimeError if no thread can be started."""

def submit(
    channel: Handle,
    command: int,
    stream: int,
    value: int,
    note: bytes = ...,
    shape: tuple[NDArray[uint64], NDArray[uint64], int, int, bool, int, NDArray[uint64]] = ...,
    /,
) -> None: ...
def next_events(hub: Hub, seconds: float, /) -> list[tuple[int, int, int, int, int, bytes]]:
    """Wait, without the GIL, for events or a `wake`. Each is (channel number, event, stream, value, checksum, note)."""

def wake(hub: Hub, /) -> None: ...
def stale_frames(channel: Handle, /) -> int: ...
def copy_region(
    runs: NDArray[int64], units: NDArray[int64], place: tuple[int, int, int], buffer: int, length: int, gather: bool, /
) -> None:
    """Copy between `buffer` and the bytes that start at `place`: a unit, a run of it, and an offset in that."""

def checksum(address: int, length: int, position: int, /) -> int: ...
def copy_pieces(pieces: NDArray[uint64], /) -> None:
    """memcpy each row of (to, from, length): the benchmark's baseline."""
