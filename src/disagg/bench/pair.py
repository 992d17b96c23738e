"""Drives a source and a destination process."""

import os
import subprocess
import time
from collections.abc import Mapping
from typing import Any, Self

from disagg.bench.contenders import Json
from disagg.bench.ends import Line, encode_workload
from disagg.bench.workload import Workload
from disagg.config.schema import TransferConfig
from disagg.errors import ConfigError, DisaggError
from disagg.net.children import spawn

_LEAD_SECONDS = 0.002  # from naming a start to the start


class ProcessPair:
    """Each end has a core of its own, if there are two. With a `remote` line, the source is on another machine."""

    def __init__(
        self,
        workload: Workload,
        transfer: TransferConfig,
        *,
        environment: Mapping[str, str] = {},
        remote: Line | None = None,
        where: Json | None = None,
        one_core: bool = False,
    ) -> None:
        self._processes: list[subprocess.Popen[bytes]] = []
        self._in_step, self.cores = remote is None and not one_core, sorted(os.sched_getaffinity(0))
        hello = {"transfer": transfer.model_dump(mode="json"), "where": where or {}}
        source = remote or self._spawn(hello | {"source": True}, environment)
        self._lines = source, self._spawn(hello | {"source": False}, environment)
        cores = (None, None) if remote else (self.cores[-one_core], self.cores[-1])
        try:
            self.size = self._ask(*({"do": "load", "workload": encode_workload(workload), "core": c} for c in cores))[1]
        except BaseException:
            self.__exit__()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for line in self._lines:
            line.close()
        for process in self._processes:
            try:
                process.wait(3)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()

    def open(self, name: str, kind: str, **options: Any) -> None:
        self._ask(command := {"do": "open", "name": name, "kind": kind, "options": options}, command)

    def close(self, name: str) -> bool:
        """Whether nothing has been written outside the pieces."""
        return bool(self._ask(command := {"do": "close", "name": name}, command)[1]["exact"])

    def move(self, name: str, mode: str | None = None) -> Json:
        """With a core each, the ends start at one instant and the later's time counts. Else the destination's."""
        start = time.monotonic() + _LEAD_SECONDS if self._in_step else 0
        source, destination = self._ask(command := {"do": "move", "name": name, "start": start, "mode": mode}, command)
        return destination | {"ms": max(source["ms"] * self._in_step, destination["ms"])}

    def spin(self, busy: bool) -> None:
        """A busy Python thread in the destination, on the core that `one_core` leaves free."""
        self._ask({"do": "spin", "core": None}, {"do": "spin", "core": self.cores[0] if busy else None})

    def _spawn(self, hello: Json, environment: Mapping[str, str]) -> Line:
        process, ours = spawn("disagg", "bench-end", environment={**os.environ, **environment})
        self._processes.append(process)
        (line := Line(ours)).send(hello)
        return line

    def _ask(self, *commands: Json) -> list[Json]:
        for line, command in zip(self._lines, commands, strict=True):
            line.send(command)
        answers = [line.receive() for line in self._lines]
        failures = [answer for answer in answers if "error" in answer]
        while swapping := [end for end, answer in enumerate(answers) if "swap" in answer]:
            for end in swapping:
                self._lines[end].send(answers[1 - end])
            answers = [self._lines[end].receive() if end in swapping else answers[end] for end in (0, 1)]
        for failure in failures or [answer for answer in answers if "error" in answer]:
            raise (ConfigError if failure["is_setting"] else DisaggError)(failure["error"])
        return answers
