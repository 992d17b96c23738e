"""A rank in a process of its own: both ends of its pipe to the leader. It lives exactly as long as that pipe."""

import contextlib
import functools
import logging
import os
import select
import threading
from collections.abc import Callable
from concurrent.futures import Future
from multiprocessing.connection import Connection
from typing import Any

import torch

from disagg.engines.checkpoint import Checkpoint
from disagg.engines.reference.cache.storage import as_bytes
from disagg.engines.reference.model.probe import plan_cache
from disagg.engines.reference.worker import commands
from disagg.engines.reference.worker.commands import RankReply, RankSetup
from disagg.engines.reference.worker.rank import Rank
from disagg.errors import DisaggError, PeerLostError, SettingError
from disagg.net import wire
from disagg.net.children import spawn
from disagg.transfer.handoff import Receipt
from disagg.v1.contract_pb2 import Failure

log = logging.getLogger(__name__)


class Follower:
    """The leader's end. `ready` gives the rank's transfer address, and `gone` the error that its exit amounts to."""

    def __init__(self, setup: RankSetup) -> None:
        self._rank, self._stall_timeout = setup.rank, setup.config.transfer.stall_timeout
        self._process, ours = spawn("disagg", "rank")
        self._pipe, self._lock = Connection(ours.detach()), threading.Lock()
        self.ready, self.gone = Future[str](), Future[DisaggError]()
        self._calls: dict[int, Future[Any]] = {0: self.ready}
        self._write(setup)
        self._listener = threading.Thread(target=self._listen, name="disagg-follower", daemon=True)
        self._listener.start()

    def apply(self, order: commands.OneWayCommand) -> None:
        self._write((0, order))

    def call(self, number: int, call: commands.Call) -> Future[Any]:
        future = Future[Any]()
        future.set_running_or_notify_cancel()  # only the rank can end it
        with self._lock:
            if self.gone.done():
                future.set_exception(self.gone.result())
            else:
                self._calls[number] = future
        self._write((number, call))
        return future

    def close(self) -> None:
        self._process.kill()  # it holds nothing that outlives it
        self._listener.join()
        self._pipe.close()

    def _write(self, message: object) -> None:
        with contextlib.suppress(OSError):  # the listener reports it
            self._pipe.send_bytes(commands.encode(message))

    def _listen(self) -> None:
        fate = ""
        with contextlib.suppress(EOFError, OSError):
            while self._pipe.poll(self._stall_timeout if self.ready.done() else None):
                answer: RankReply = commands.decode(self._pipe.recv_bytes(), RankReply)
                if answer.number == commands.PING:
                    continue
                future = self._calls.pop(answer.number)
                if answer.setting:
                    future.set_exception(SettingError(*answer.setting))
                elif answer.failure:
                    future.set_exception(wire.decode_failure(Failure.FromString(answer.failure)))
                else:
                    future.set_result(answer.text or answer.receipt or _tensors(answer))
            self._process.kill()  # which also ends any collective that waits for it
            fate = "fell silent and was killed"
        status = self._process.wait()
        error = PeerLostError(f"rank {self._rank} {fate or f'exited with status {status}'}")
        with self._lock:
            self.gone.set_result(error)
        while self._calls:
            self._calls.popitem()[1].set_exception(error)


def follow() -> None:
    """The rank's end, on standard input."""
    pipe, lock = Connection(os.dup(0)), threading.Lock()
    setup: RankSetup = commands.decode(pipe.recv_bytes(), RankSetup)

    def write(answer: RankReply) -> None:
        with lock, contextlib.suppress(OSError):
            pipe.send_bytes(commands.encode(answer))

    def reply(number: int, result: Future[Any]) -> None:
        write(_answer(number, result))

    def fail_as_one(step: Future[Any]) -> None:
        if error := step.exception():  # the other ranks would wait for this one in a collective
            log.error("rank %d failed in a step", setup.rank, exc_info=error)
            os._exit(1)

    config, ready = setup.config, Future[str]()
    arguments = functools.partial(write, RankReply(commands.PING)), config.transfer.stall_timeout / 4
    threading.Thread(target=_keep_in_touch, args=arguments, name="disagg-leader", daemon=True).start()
    try:
        checkpoint = Checkpoint(config.model, weights=True, load_format="transformers")
        plan = plan_cache(checkpoint, config.pool(setup.role), setup.role, setup.weights)
        rank = Rank(config, setup.role, checkpoint, plan, setup.rank, setup.meeting_file)
    except DisaggError as error:
        ready.set_exception(error)
        return reply(0, ready)
    ready.set_result(rank.agent.address)
    reply(0, ready)
    with contextlib.suppress(EOFError, OSError):
        while True:
            number, command = commands.decode(pipe.recv_bytes(), tuple[int, commands.OneWayCommand | commands.Call])
            if not number:
                rank.apply(command)
                continue
            result = rank.call(number, command)
            if isinstance(command, commands.RunStep | commands.LoadFromStore | commands.SaveToStore):
                result.add_done_callback(fail_as_one)
            result.add_done_callback(functools.partial(reply, number))
    return None


def _keep_in_touch(ping: Callable[[], None], interval: float) -> None:
    """Exits with the leader, even while the rank is loading or waiting in a collective."""
    watch = select.poll()
    watch.register(0, select.POLLRDHUP)
    while not watch.poll(interval * 1e3):
        ping()
    os._exit(0)


def _answer(number: int, future: Future[Any]) -> RankReply:
    if isinstance(error := future.exception(), SettingError):
        return RankReply(number, setting=(error.key, error.problem))
    if isinstance(error, DisaggError):
        return RankReply(number, failure=wire.encode_failure(error).SerializeToString())
    match result := future.result():
        case str():
            return RankReply(number, text=result)
        case Receipt():
            return RankReply(number, receipt=result)
        case dict():
            values = {k: (str(t.dtype).removeprefix("torch."), list(t.shape), as_bytes(t)) for k, t in result.items()}
            return RankReply(number, values=values)
    return RankReply(number)  # the leader has the same logits


def _tensors(answer: RankReply) -> dict[str, torch.Tensor]:
    def tensor(dtype: torch.dtype, shape: list[int], data: bytes) -> torch.Tensor:
        return (torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0, dtype=dtype)).view(shape)

    return {
        name: tensor(getattr(torch, kind), shape, data) for name, (kind, shape, data) in (answer.values or {}).items()
    }
