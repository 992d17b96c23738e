"""What a worker's leader tells its ranks, and what they answer. Between processes these travel as MessagePack."""

from typing import Any

import msgspec
import numpy as np

from disagg.config.schema import Config, Role
from disagg.contract.slices import Slice, Ticket
from disagg.engines.reference.model.runner import Row
from disagg.transfer.handoff import Receipt

PING = -1


class RankSetup(msgspec.Struct):
    config_json: str
    role: Role
    weights: str
    rank: int
    meeting_file: str

    @property
    def config(self) -> Config:
        return Config.model_validate_json(self.config_json)


class RecycleBlocks(msgspec.Struct, tag=True):
    group: str
    blocks: list[int]


class CopyState(msgspec.Struct, tag=True):
    group: str
    source: int
    target: int
    position: int


class AdvanceSend(msgspec.Struct, tag=True):
    send: int  # the number of its call
    computed: int


class CancelHandoff(msgspec.Struct, tag=True):
    handoff: int
    reason: str


class RunStep(msgspec.Struct, tag=True):
    rows: list[Row]
    drafted: bool


class StartSend(msgspec.Struct, tag=True):
    ticket: Ticket
    kv_slice: Slice
    computed: int


class StartReceive(msgspec.Struct, tag=True):
    ticket: Ticket
    kv_slice: Slice
    sources: list[str]


class ReadValues(msgspec.Struct, tag=True):
    blocks: dict[str, list[int]]
    start: int
    stop: int


class LoadFromStore(msgspec.Struct, tag=True):
    hashes: list[bytes]
    blocks: dict[str, dict[int, int]]  # by group and ordinal


class SaveToStore(msgspec.Struct, tag=True):
    hashes: list[bytes]
    blocks: dict[str, dict[int, int]]
    touched: dict[str, int]  # how many of a group's first blocks to mark as used


OneWayCommand = RecycleBlocks | CopyState | AdvanceSend | CancelHandoff  # carried out at once, in turn, with no answer
Call = RunStep | StartSend | StartReceive | ReadValues | LoadFromStore | SaveToStore


class RankReply(msgspec.Struct):
    """To the call with this number. Number 0 says that the rank is ready, and PING that it is still alive."""

    number: int
    failure: bytes = b""  # a Failure message
    setting: tuple[str, str] | None = None  # in its place, a SettingError's key and problem
    text: str = ""  # its address, or why a load missed
    receipt: Receipt | None = None
    values: dict[str, tuple[str, list[int], bytes]] | None = None  # dtype, shape and bytes


def encode(message: object) -> bytes:
    return msgspec.msgpack.encode(message, enc_hook=lambda ids: np.asarray(ids, "<i8").tobytes())


def decode(data: bytes, kind: Any) -> Any:
    return msgspec.msgpack.decode(data, type=kind, dec_hook=lambda _, ids: np.frombuffer(ids, "<i8"))
