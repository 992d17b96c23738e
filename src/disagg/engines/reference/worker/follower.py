"""The leader's handle on a rank that runs in a process of its own."""

import contextlib
import threading
from concurrent.futures import Future
from typing import Any

from disagg.engines.reference.worker import commands, replies
from disagg.errors import DisaggError, PeerLostError
from disagg.net.children import spawn


class Follower:
    """`ready` gives the rank's transfer address, and `gone` the error that its exit amounts to."""

    def __init__(self, setup: commands.RankSetup) -> None:
        self.ready = Future[str]()
        self.gone = Future[DisaggError]()
        self._rank = setup.rank
        self._stall_timeout = setup.config.transfer.stall_timeout
        self._calls: dict[int, Future[Any]] = {commands.STARTUP: self.ready}  # those that await a reply, by number
        self._lock = threading.Lock()  # so that no call is added once `gone` is done
        self._process, connection = spawn("disagg", "rank")
        self._pipe = commands.pipe_to_follower(connection)
        self._send(setup)
        self._listener = threading.Thread(target=self._listen, name="disagg-follower", daemon=True)
        self._listener.start()

    def apply(self, command: commands.OneWayCommand) -> None:
        self._send(command)

    def call(self, number: int, call: commands.Call) -> Future[Any]:
        future = Future[Any]()
        future.set_running_or_notify_cancel()  # only the rank can end it
        with self._lock:
            if self.gone.done():
                future.set_exception(self.gone.result())
            else:
                self._calls[number] = future
        self._send(commands.NumberedCall(number, call))
        return future

    def close(self) -> None:
        self._process.kill()  # it holds nothing that outlives it
        self._listener.join()
        self._pipe.close()

    def _send(self, message: commands.ToFollower) -> None:
        with contextlib.suppress(EOFError):  # the listener reports it
            self._pipe.send(message)

    def _listen(self) -> None:
        """Take replies until the rank is gone, and then fail every call that is left."""
        try:
            while True:
                self._receive()
        except TimeoutError:
            self._process.kill()  # which also ends any collective that waits for it
            self._process.wait()
            fate = "fell silent and was killed"
        except EOFError:
            fate = f"exited with status {self._process.wait()}"
        error = PeerLostError(f"rank {self._rank} {fate}")
        with self._lock:
            self.gone.set_result(error)
        while self._calls:
            _, future = self._calls.popitem()
            future.set_exception(error)

    def _receive(self) -> None:
        timeout = self._stall_timeout if self.ready.done() else None  # loading may take any time
        message = self._pipe.receive(timeout)
        if isinstance(message, commands.RankReply):
            replies.resolve(self._calls.pop(message.number), message)
