"""Threads for whatever may block: users' callbacks and pins, the coordinator, and greetings."""

import logging
import math
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any, TypeVar

log = logging.getLogger(__name__)
Job = Callable[[], object]
T = TypeVar("T")
_IDLE_SECONDS = 1.0  # after which a thread ends, unless no other is idle


class ElasticThreads(Executor):
    """No job waits for another, as each takes an idle thread or starts one.

    A job is never refused or lost. When no thread can start, it waits for one of those that there are.
    """

    def __init__(self, name: str, limit: float = math.inf) -> None:
        """Raises RuntimeError if not even the first thread can start."""
        self._name = name
        self._limit = limit
        self._lock = threading.Lock()
        self._threads: set[threading.Thread] = set()
        self._idle: list[queue.SimpleQueue[Job | None]] = []  # their inboxes. The last is used first, so others end
        self._backlog: deque[Job] = deque()
        self._is_closed = False
        self._start_thread()

    def run(self, job: Job) -> None:
        with self._lock:
            if self._idle:
                self._idle.pop().put(job)
                return
            self._backlog.append(job)
        self.tend()

    def submit(self, function: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Future[T]:
        """For a gRPC server."""
        future = Future[T]()

        def job() -> None:
            try:
                future.set_result(function(*arguments, **keywords))
            except Exception as error:
                future.set_exception(error)

        self.run(job)
        return future

    def tend(self) -> None:
        """Start a thread if a job is waiting for one. Call this every so often, since a shortage may have passed."""
        if self._backlog and len(self._threads) < self._limit:
            try:
                self._start_thread()
            except RuntimeError:
                log.warning("this process cannot start a thread, so handoffs may wait for each other")

    def close(self, seconds: float = 0.0) -> None:
        """Give jobs that long to end. Later jobs still run, but no idle thread stays."""
        with self._lock:
            self._is_closed = True
            while self._idle:
                self._idle.pop().put(None)
            threads = self._threads - {threading.current_thread()}
        deadline = time.monotonic() + seconds
        for thread in threads:
            if thread.is_alive():
                thread.join(deadline - time.monotonic())

    def _start_thread(self) -> None:
        thread = threading.Thread(target=self._work, name=self._name, daemon=True)
        with self._lock:
            self._threads.add(thread)
        try:
            thread.start()
        except RuntimeError:
            with self._lock:
                self._threads.remove(thread)
            raise

    def _work(self) -> None:
        inbox = queue.SimpleQueue[Job | None]()
        while self._do_next_job(inbox):
            pass

    def _do_next_job(self, inbox: queue.SimpleQueue[Job | None]) -> bool:
        """Whether there was one. It is a method of its own so that an idle thread keeps nothing of its last job."""
        job = self._next_job(inbox)
        if job is None:
            with self._lock:
                self._threads.discard(threading.current_thread())
            return False
        try:
            job()
        except BaseException:
            log.exception("a job failed on %s", self._name)
        return True

    def _next_job(self, inbox: queue.SimpleQueue[Job | None]) -> Job | None:
        with self._lock:
            if self._backlog:
                return self._backlog.popleft()
            if self._is_closed:
                return None
            self._idle.append(inbox)
        try:
            return inbox.get(timeout=_IDLE_SECONDS)
        except queue.Empty:
            with self._lock:
                if inbox in self._idle and len(self._idle) > 1:
                    self._idle.remove(inbox)
                    return None
        return inbox.get()
