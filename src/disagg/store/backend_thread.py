"""A thread that does one kind of the store's work, loads or saves, and knows whether the store can take it."""

import contextlib
import logging
import math
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Literal, TypeVar

from disagg.store.backend import MissError, StoreBackend, StoreError

log = logging.getLogger(__name__)
_RETRY_SECONDS = 0.5
_OUTAGE_GAP_SECONDS = 60.0  # failures that are closer together than this are one outage, which is logged once
T = TypeVar("T")


class BackendThread:
    """While it has a `fault`, its backend is checked twice a second and given nothing else."""

    def __init__(self, backend: StoreBackend, work: Literal["loads", "saves"], timeout: float) -> None:
        self.fault: Exception | None = StoreError("it has not been tried yet")
        self.tried = threading.Event()
        self._backend = backend
        self._work = work
        self._timeout = timeout
        self._check = backend.check_loads if work == "loads" else backend.check_saves
        self._jobs: queue.SimpleQueue[tuple[Callable[[StoreBackend], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._rest_until = 0.0
        self._failed_at = -math.inf
        self._has_warned = False
        threading.Thread(target=self._run, name=f"disagg-store-{work}", daemon=True).start()

    @property
    def is_healthy(self) -> bool:
        return self.fault is None

    def submit(self, job: Callable[[StoreBackend], T]) -> Future[T]:
        future = Future[T]()
        self._jobs.put((job, future))
        return future

    def give_up(self, fault: Exception, rest: float = 0.0) -> None:
        """The backend is left alone for `rest` seconds."""
        now = time.monotonic()
        if now - self._failed_at > _OUTAGE_GAP_SECONDS:
            log.warning("the store takes no %s for now: %s", self._work, fault)
            self._has_warned = True
        self._failed_at = now
        self._rest_until = max(self._rest_until, now + rest)
        self.fault = fault.with_traceback(None)  # whose frames hold a batch of values

    def close(self) -> None:
        self._jobs.put(None)

    def _run(self) -> None:
        with contextlib.closing(self._backend):
            while True:
                if not self.is_healthy and self._jobs.empty() and time.monotonic() >= self._rest_until:
                    self._probe()
                try:
                    entry = self._jobs.get(timeout=_RETRY_SECONDS)
                except queue.Empty:
                    continue
                if entry is None:
                    return
                job, future = entry
                self._do(job, future)

    def _probe(self) -> None:
        try:
            self._check()  # it may have to connect, so it is not timed
            started = time.monotonic()
            self._check()
            if time.monotonic() - started > self._timeout:
                raise StoreError(f"it took over {self._timeout:g} s")
        except (StoreError, OSError) as error:
            if self.tried.is_set():
                self.give_up(error)
            else:  # it may only be starting
                self.fault = error
        else:
            if self._has_warned:
                log.info("the store takes %s again", self._work)
            self._has_warned = False
            self.fault = None
        self.tried.set()

    def _do(self, job: Callable[[StoreBackend], Any], future: Future[Any]) -> None:
        if not self.is_healthy:
            future.set_exception(MissError("down"))
            return
        try:
            result = job(self._backend)
        except Exception as error:
            self.give_up(error)
            future.set_exception(MissError("down"))
        else:
            future.set_result(result)
