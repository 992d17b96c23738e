"""Does harm to a cluster's own processes."""

import asyncio
import contextlib
import os
import random
import signal
import subprocess
from collections import Counter
from collections.abc import Iterator
from typing import cast

from disagg.errors import UnavailableError
from disagg.launch.child import ChildProcess
from disagg.launch.cluster import Cluster
from disagg.net.status import fetch_status, ready_workers
from disagg.verify.chaos import process_stats

SURVIVORS = ("gateway", "prefill-0", "decode-0")  # never killed, so that a leak has all of the run to show
KINDS = (
    *("kill prefill", "kill decode", "kill coordinator", "drain prefill", "drain decode"),
    *("pause prefill", "pause decode", "pause coordinator"),
)


class FaultInjector:
    def __init__(self, cluster: Cluster, rng: random.Random) -> None:
        self._cluster, self._rng = cluster, rng
        self.counts, self.pids, self.segment_names = Counter[str](), set[int](), set[str]()
        self._paused: set[str] = set()

    async def ready(self) -> set[str]:
        """The processes that are up and running, as the coordinator knows them."""
        try:
            status = await asyncio.to_thread(fetch_status, self._cluster.config)
        except UnavailableError:
            return set()
        names = {"coordinator", *ready_workers(status)}
        return {name for name in names - self._paused if not self._cluster.children[name].exit_error()}

    async def strike(self, tasks: asyncio.TaskGroup) -> bool:
        """One of the kinds that have been tried least. False if none has a victim. Faults may overlap."""
        ready, least = sorted(await self.ready()), min(self.counts[kind] for kind in KINDS)
        choices = [
            (kind, name)
            for kind in KINDS
            for name in ready
            if self.counts[kind] <= least + 1
            and name.startswith(kind.split()[1])
            and (kind.startswith("pause") or name not in SURVIVORS)
        ]
        if not choices:
            return False
        kind, name = self._rng.choice(choices)
        self.counts[kind] += 1
        pids = self.note(name)
        if kind.startswith("pause"):
            self._paused.add(name)
            tasks.create_task(self._pause(name, pids))
        else:
            self._cluster.children[name].signal(signal.SIGKILL if kind.startswith("kill") else signal.SIGTERM)
        return True

    def note(self, name: str) -> list[int]:
        """Its process ids, which are kept to see what they leave behind."""
        self.pids.update(pids := process_stats.process_tree(cast(ChildProcess, self._cluster.children[name]).pid))
        self.segment_names.update(*map(process_stats.named_segments, pids))
        return pids

    async def _pause(self, name: str, pids: list[int]) -> None:
        """Half are over before anyone gives it up."""
        try:
            with paused(pids):
                await asyncio.sleep(self._cluster.config.transfer.stall_timeout * self._rng.uniform(0.1, 2.0))
        finally:
            self._paused.remove(name)


@contextlib.contextmanager
def paused(pids: list[int]) -> Iterator[None]:
    """A shell resumes them when its input closes. So they cannot stay frozen, even if this process is killed."""
    command = ["sh", "-c", 'read -r _; kill -CONT "$@"', "sh", *map(str, pids)]
    nowhere = subprocess.DEVNULL
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=nowhere, stderr=nowhere, start_new_session=True):
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGSTOP)
        yield
