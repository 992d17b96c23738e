"""What a worker's leader tells its ranks, and what they reply. Between processes these travel over a `Pipe`."""

import socket
from typing import Any

import msgspec
import numpy as np
from msgspec.msgpack import Decoder, Encoder

from disagg.config.schema import Config, Role
from disagg.contract.slices import Slice, Ticket
from disagg.engines.reference.model.runner import Row
from disagg.net.pipe import Pipe
from disagg.transfer.handoff import Receipt

STARTUP = 0  # the number under which a rank replies to its setup; calls count from 1


class RankSetup(msgspec.Struct, tag=True):
    """The first message to a follower. It replies with its transfer address, once it has loaded the model."""

    config_json: str
    role: Role
    weights: str
    rank: int
    rendezvous_file: str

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


class OfferSlice(msgspec.Struct, tag=True):
    call_number: int  # of the ExpectSend
    kv_slice: Slice  # the blocks that are pinned. They are named to the send only with their chunks


class AdvanceSend(msgspec.Struct, tag=True):
    call_number: int  # of the ExpectSend
    computed: int
    blocks: dict[str, list[int]]


class CancelHandoff(msgspec.Struct, tag=True):
    call_number: int  # of the ExpectSend or StartReceive
    reason: str


class RunStep(msgspec.Struct, tag=True):
    """Gives the logits, on the leader only."""

    rows: list[Row]
    drafted: bool
    send: int | None = None  # the number of the ExpectSend to which the one row's layers go as they are computed


class ExpectSend(msgspec.Struct, tag=True):
    """Gives a Receipt. The send has no blocks until an OfferSlice."""

    ticket: Ticket


class StartReceive(msgspec.Struct, tag=True):
    """Gives a Receipt."""

    ticket: Ticket
    kv_slice: Slice
    sources: list[str]


class ReadValues(msgspec.Struct, tag=True):
    """Gives what `Storage.read` does."""

    blocks: dict[str, list[int]]
    start: int
    stop: int


class LoadFromStore(msgspec.Struct, tag=True):
    """Gives the reason for a miss, or None."""

    hashes: list[bytes]
    blocks: dict[str, dict[int, int]]  # by group and ordinal


class SaveToStore(msgspec.Struct, tag=True):
    hashes: list[bytes]
    blocks: dict[str, dict[int, int]]  # by group and ordinal
    touched: dict[str, int]  # how many of a group's first blocks to mark as used


OneWayCommand = (
    RecycleBlocks | CopyState | OfferSlice | AdvanceSend | CancelHandoff
)  # carried out at once, with no reply
Call = RunStep | ExpectSend | StartReceive | ReadValues | LoadFromStore | SaveToStore


class NumberedCall(msgspec.Struct, tag=True):
    number: int
    call: Call


class EncodedTensor(msgspec.Struct):
    dtype: str
    shape: list[int]
    data: bytes


class RankReply(msgspec.Struct, tag=True):
    """To the call with this number. At most one of the other fields is set."""

    number: int
    failure: bytes | None = None  # a Failure message
    setting_error: tuple[str, str] | None = None  # a SettingError's key and problem
    text: str | None = None  # its address, or why a load missed
    receipt: Receipt | None = None
    values: dict[str, EncodedTensor] | None = None


class RankAlive(msgspec.Struct, tag=True):
    """Sent at intervals, so that the leader can tell a busy rank from a frozen one."""


ToFollower = RankSetup | OneWayCommand | NumberedCall
ToLeader = RankReply | RankAlive


def pipe_to_follower(connection: socket.socket) -> Pipe[ToLeader]:
    return Pipe(connection, Decoder(ToLeader), Encoder(enc_hook=_encode_block_ids))


def pipe_to_leader(connection: socket.socket) -> Pipe[ToFollower]:
    return Pipe(connection, Decoder(ToFollower, dec_hook=_decode_block_ids))


def _encode_block_ids(block_ids: Any) -> bytes:
    """A slice's arrays are the only values here that MessagePack has no type for."""
    return np.asarray(block_ids, "<i8").tobytes()


def _decode_block_ids(_type: type, data: bytes) -> Any:
    return np.frombuffer(data, "<i8")
