"""What a benchmark's driver and its two processes tell each other. The processes talk only through the driver."""

from typing import Any

import msgspec

Json = dict[str, Any]
MAX_MESSAGE_BYTES = 64 * 2**20  # from a process, which may be on another machine


class AgentOptions(msgspec.Struct):
    """The arguments of `Agent` that say where it listens."""

    address: str = "127.0.0.1:0"
    advertise: str | None = None
    nic: str | None = None
    security: Json = {}


class ProcessSetup(msgspec.Struct, tag=True):
    """The first message to a process that the driver has started."""

    is_source: bool
    transfer: Json
    agent: AgentOptions


class FillPool(msgspec.Struct, tag=True):
    layout: bytes  # a Layout message
    workload: Json  # its other fields
    core: int | None


class OpenContender(msgspec.Struct, tag=True):
    name: str
    kind: str
    options: Json


class CloseContender(msgspec.Struct, tag=True):
    name: str


class SimulatedPrefill(msgspec.Struct):
    """The source takes this long to declare its one chunk, with each layer taking as long as the next."""

    seconds: float
    sends_layers: bool  # as each ends, or else all at the end


class Move(msgspec.Struct, tag=True):
    name: str
    start: float  # on this machine's monotonic clock, or 0 for at once
    mode: str | None
    prefill: SimulatedPrefill | None = None


class Spin(msgspec.Struct, tag=True):
    """Keep a Python thread busy on `core`, or with None stop it."""

    core: int | None


class Swap(msgspec.Struct, tag=True):
    """In the middle of a command: a value for the other process, which the driver answers with that one's."""

    value: Any


class CommandDone(msgspec.Struct, tag=True):
    result: Json


class CommandFailed(msgspec.Struct, tag=True):
    message: str
    is_setting: bool


Command = FillPool | OpenContender | CloseContender | Move | Spin
Reply = Swap | CommandDone | CommandFailed
ToProcess = ProcessSetup | Command | Reply  # a Swap is answered with whatever the other process sent
