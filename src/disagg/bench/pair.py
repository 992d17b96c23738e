"""Drives a source and a destination process."""

import os
import socket
import subprocess
import time
from collections.abc import Mapping
from typing import Any, Self

import msgspec
from msgspec.msgpack import Decoder

from disagg.bench import messages
from disagg.bench.messages import AgentOptions, Json
from disagg.bench.workload import Workload
from disagg.config.schema import TransferConfig
from disagg.errors import ConfigError, DisaggError, PeerLostError
from disagg.net import wire
from disagg.net.children import spawn
from disagg.net.pipe import Pipe

_LEAD_SECONDS = 0.002  # from naming a start to the start
_EXIT_SECONDS = 3


class ProcessPair:
    """Each has a core of its own, if there are two. With a `remote` connection, the source is on another machine."""

    def __init__(
        self,
        workload: Workload,
        transfer: TransferConfig,
        *,
        environment: Mapping[str, str] = {},
        remote: socket.socket | None = None,
        agent: AgentOptions | None = None,
        one_core: bool = False,
    ) -> None:
        self._cores = sorted(os.sched_getaffinity(0))
        self._starts_together = remote is None and not one_core
        self._processes: list[subprocess.Popen[bytes]] = []
        self._pipes: list[Pipe[messages.Reply]] = []  # to the source, and to the destination
        setup = messages.ProcessSetup(True, transfer.model_dump(mode="json"), agent or AgentOptions())
        try:
            if remote:
                self._pipes.append(_pipe_to_process(remote))
            else:
                self._spawn(setup, environment)
            self._spawn(msgspec.structs.replace(setup, is_source=False), environment)
            self.size = self._fill_pools(workload, is_remote=remote is not None, one_core=one_core)
        except BaseException:
            self.__exit__()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for pipe in self._pipes:
            pipe.close()
        for process in self._processes:
            try:
                process.wait(_EXIT_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()

    def open(self, name: str, kind: str, **options: Any) -> None:
        command = messages.OpenContender(name, kind, options)
        self._ask(command, command)

    def close(self, name: str) -> bool:
        """Whether nothing has been written outside the pieces."""
        command = messages.CloseContender(name)
        _, destination = self._ask(command, command)
        return bool(destination["exact"])

    def move(self, name: str, mode: str | None = None, prefill: messages.SimulatedPrefill | None = None) -> Json:
        """With a core each, the two start at one instant and the later one's time counts. Else the destination's."""
        start = time.monotonic() + _LEAD_SECONDS if self._starts_together else 0
        command = messages.Move(name, start, mode, prefill)
        source, destination = self._ask(command, command)
        if self._starts_together:
            destination["ms"] = max(source["ms"], destination["ms"])
        return destination

    def spin(self, *, busy: bool) -> None:
        """A busy Python thread in the destination, on the core that `one_core` leaves free."""
        self._ask(messages.Spin(None), messages.Spin(self._cores[0] if busy else None))

    def _spawn(self, setup: messages.ProcessSetup, environment: Mapping[str, str]) -> None:
        process, connection = spawn("disagg.bench.process", environment={**os.environ, **environment})
        self._processes.append(process)
        self._pipes.append(_pipe_to_process(connection))
        self._pipes[-1].send(setup)

    def _fill_pools(self, workload: Workload, *, is_remote: bool, one_core: bool) -> Json:
        """How many pieces and bytes a move has."""
        layout = wire.encode_layout(workload.layout).SerializeToString()
        fields = {name: value for name, value in vars(workload).items() if name != "layout"}
        source_core = None
        destination_core = None
        if not is_remote:
            destination_core = self._cores[-1]
            source_core = destination_core if one_core else self._cores[0]
        _, size = self._ask(
            messages.FillPool(layout, fields, source_core), messages.FillPool(layout, fields, destination_core)
        )
        return size

    def _ask(self, *commands: messages.Command) -> list[Json]:
        """Give the source and the destination a command each, and return their results."""
        try:
            for pipe, command in zip(self._pipes, commands, strict=True):
                pipe.send(command)
            first_replies = [pipe.receive() for pipe in self._pipes]
            replies = self._relay_exchanges(first_replies)
        except (EOFError, msgspec.DecodeError):
            raise PeerLostError("the benchmark's other process has gone") from None
        for reply in first_replies + replies:  # a later failure may be only the first one's echo
            if isinstance(reply, messages.CommandFailed):
                raise ConfigError(reply.message) if reply.is_setting else DisaggError(reply.message)
        return [reply.result for reply in replies if isinstance(reply, messages.CommandDone)]

    def _relay_exchanges(self, replies: list[messages.Reply]) -> list[messages.Reply]:
        """Give each process that waits for the other's value what that one sent, until neither waits."""
        replies = list(replies)
        while True:
            waiting = [index for index, reply in enumerate(replies) if isinstance(reply, messages.Swap)]
            if not waiting:
                return replies
            for index in waiting:
                self._pipes[index].send(replies[1 - index])
            for index in waiting:
                replies[index] = self._pipes[index].receive()


def _pipe_to_process(connection: socket.socket) -> Pipe[messages.Reply]:
    return Pipe(connection, Decoder(messages.Reply), max_message_bytes=messages.MAX_MESSAGE_BYTES)
