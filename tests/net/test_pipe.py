import asyncio
import os
import socket
import sys
import threading

import msgspec
import pytest
from msgspec.msgpack import Decoder

from disagg.net.children import spawn
from disagg.net.pipe import AsyncPipe, Pipe

CHILD = """
import os, time
from msgspec.msgpack import Decoder
from disagg.net.children import on_parent_exit, parent_socket
from disagg.net.pipe import Pipe

on_parent_exit(lambda: os._exit(7))
pipe = Pipe(parent_socket(), Decoder(int))
pipe.send(pipe.receive() + 1)
time.sleep(600)
"""


class Blob(msgspec.Struct):
    sender: int
    data: bytes


@pytest.fixture
def sockets():
    near, far = socket.socketpair()
    with near, far:
        yield near, far


def test_large_messages_from_several_threads_arrive_whole(sockets):
    near, far = (Pipe(end, Decoder(Blob)) for end in sockets)
    blobs = [Blob(sender, bytes([sender]) * 2**21) for sender in range(4)]
    threads = [threading.Thread(target=near.send, args=(blob,)) for blob in blobs]
    for thread in threads:
        thread.start()
    assert sorted((far.receive(60) for _ in blobs), key=lambda blob: blob.sender) == blobs


def test_silence_a_wrong_type_and_the_end_are_told_apart(sockets):
    near, far = (Pipe(end, Decoder(int)) for end in sockets)
    with pytest.raises(TimeoutError):
        far.receive(0.01)
    near.send("text")
    with pytest.raises(msgspec.DecodeError):
        far.receive()
    near.close()
    with pytest.raises(EOFError):
        far.receive()
    with pytest.raises(EOFError):
        far.send(1)


def test_a_message_over_the_limit_ends_the_pipe(sockets):
    Pipe(sockets[0], Decoder()).send(bytes(100))
    with pytest.raises(EOFError, match="over the limit of 64"):
        Pipe(sockets[1], Decoder(), max_message_bytes=64).receive()


def test_a_pipe_on_an_event_loop_talks_to_a_blocking_one(sockets):
    blocking = Pipe(sockets[0], Decoder(int))

    async def talk():
        pipe = await AsyncPipe.open(sockets[1], Decoder(int))
        blocking.send(1)
        pipe.send(await pipe.receive() + 1)
        assert blocking.receive(60) == 2
        blocking.close()
        with pytest.raises(EOFError):
            await pipe.receive()
        pipe.close()

    asyncio.run(talk())


def test_a_busy_child_hears_that_its_parent_has_gone(tmp_path):
    (tmp_path / "child.py").write_text(CHILD)
    process, connection = spawn(
        "child", environment=os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    )
    pipe = Pipe(connection, Decoder(int))
    pipe.send(1)
    assert pipe.receive(60) == 2
    pipe.close()
    assert process.wait(60) == 7
