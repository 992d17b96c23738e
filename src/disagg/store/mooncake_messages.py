"""The messages between a MooncakeBackend and its client's process. Each request has one reply, or `CallFailed`."""

import msgspec


class ConnectClient(msgspec.Struct, tag=True):
    """The first request, and only the first. Its reply is `CallDone`."""

    host: str
    master: str
    protocol: str
    memory: int  # bytes that the client lends the store


class TryTransfer(msgspec.Struct, tag=True):
    unused_key: str


class TransferTried(msgspec.Struct, tag=True):
    problem: str | None  # why the store's memory was not reached


class FindKeys(msgspec.Struct, tag=True):
    keys: list[str]


class KeysFound(msgspec.Struct, tag=True):
    exists: list[bool]


class GetValues(msgspec.Struct, tag=True):
    sizes: dict[str, int]


class ValuesRead(msgspec.Struct, tag=True):
    values: list[bytes | None]


class PutValues(msgspec.Struct, tag=True):
    values: dict[str, bytes]


class ValuesWritten(msgspec.Struct, tag=True):
    count: int


class RemoveKeys(msgspec.Struct, tag=True):
    """Its reply is `CallDone`."""

    keys: list[str]


class CallDone(msgspec.Struct, tag=True):
    pass


class CallFailed(msgspec.Struct, tag=True):
    problem: str


Request = ConnectClient | TryTransfer | FindKeys | GetValues | PutValues | RemoveKeys
Reply = TransferTried | KeysFound | ValuesRead | ValuesWritten | CallDone | CallFailed
