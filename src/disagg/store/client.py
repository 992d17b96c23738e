"""A store that cannot hold a request up: every call has a deadline, and a store that misses one is left alone.

Loads and saves each have a thread and a backend of their own, so that neither waits for the other. A backend never
writes a pool, so an answer that comes late harms nothing.
"""

import contextlib
import functools
import logging
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from disagg.config.schema import StoreConfig
from disagg.store.backend import Backend, StoreError
from disagg.store.embedded import EmbeddedBackend
from disagg.store.keys import CHECKSUM_BYTES, seal, unseal
from disagg.store.mooncake import MooncakeBackend

log = logging.getLogger(__name__)
BATCH_BYTES = 32 * 2**20  # of one call; each has `store.timeout`
MAX_WAITING_BYTES = 512 * 2**20  # to be saved. More is dropped, unless nothing waits
_RETRY_SECONDS, _LONGEST_REST = 0.5, 30.0
T = TypeVar("T")


class MissError(StoreError):
    """Its only argument is the cause: missing, corrupt, slow or down."""


def open_backend(config: StoreConfig) -> Backend:
    if config.backend == "mooncake":
        return MooncakeBackend(str(config.address), config.protocol, 2 * config.timeout)
    return EmbeddedBackend(config.folder, config.size, config.timeout)


class _Lane:
    """While its backend is not well, it is tried twice a second and given nothing else."""

    def __init__(self, backend: Backend, name: str, timeout: float) -> None:
        self._backend, self._name, self._timeout = backend, name, timeout
        self._jobs: queue.SimpleQueue[tuple[Callable[[Backend], Any], Future[Any]] | None] = queue.SimpleQueue()
        self.is_well, self.tried, self._has_warned = False, threading.Event(), False
        self.rest_until = 0.0
        threading.Thread(target=self._run, name=f"disagg-store-{name}", daemon=True).start()

    def submit(self, job: Callable[[Backend], T]) -> Future[T]:
        self._jobs.put((job, future := Future[T]()))
        return future

    def give_up(self, why: object) -> None:
        if not self._has_warned:
            log.warning("the store takes no %s until it answers again: %s", self._name, why)
        self.is_well, self._has_warned = False, True

    def close(self) -> None:
        self._jobs.put(None)

    def _run(self) -> None:
        with contextlib.closing(self._backend):
            while True:
                if not self.is_well and self._jobs.empty() and time.monotonic() >= self.rest_until:
                    self._try()
                with contextlib.suppress(queue.Empty):
                    if (entry := self._jobs.get(timeout=_RETRY_SECONDS)) is None:
                        return
                    self._do(*entry)

    def _try(self) -> None:
        try:
            for _ in range(2):  # the first may have to connect
                started = time.monotonic()
                self._backend.exists(["is it there"])
            if time.monotonic() - started < self._timeout:
                self.is_well, self._has_warned = True, False
        except (StoreError, OSError) as error:
            if self.tried.is_set():  # it may only be starting
                self.give_up(error)
        self.tried.set()

    def _do(self, job: Callable[[Backend], Any], future: Future[Any]) -> None:
        try:
            if not self.is_well:
                raise MissError("down")
            future.set_result(job(self._backend))
        except Exception as error:
            self.give_up(error)
            future.set_exception(MissError("down"))


class Client:
    """It is thread-safe. `counts` has the values saved and dropped."""

    def __init__(self, config: StoreConfig) -> None:
        self._timeout, self.counts, self._waiting, self._lock = config.timeout, Counter[str](), 0, threading.Lock()
        self._rest = self._timeout  # a store may answer lookups and still be slow to read, so slow loads double this
        self._loads, self._saves = (_Lane(open_backend(config), name, config.timeout) for name in ("loads", "saves"))
        for lane in (self._loads, self._saves):
            lane.tried.wait(config.timeout)

    @property
    def is_well(self) -> bool:
        return self._loads.is_well and self._saves.is_well

    def exists(self, keys: list[str]) -> list[bool]:
        return self._ask(lambda backend: backend.exists(keys))

    def load(self, sizes: Mapping[str, int]) -> Iterator[memoryview]:
        """Each payload in turn, checked. A bad value is removed, so that it can be saved again."""
        batches, unread = _batches({key: size + CHECKSUM_BYTES for key, size in sizes.items()}), len(sizes)
        for batch in batches:
            values = self._ask(lambda backend: backend.get(batch))  # noqa: B023
            payloads = {
                key: unseal(key, v) if v and len(v) == batch[key] else None
                for key, v in zip(batch, values, strict=True)
            }
            if bad := [key for key, payload in payloads.items() if payload is None]:
                is_corrupt = values.count(None) < len(bad)
                bad += [key for later in batches for key in later] if is_corrupt else []  # they may be damaged too
                self._saves.submit(lambda backend: backend.remove(bad))  # noqa: B023
                raise MissError("corrupt" if is_corrupt else "missing")
            if not (unread := unread - len(batch)):  # the caller need not ask past the last payload
                self._rest = self._timeout
            yield from (payload for payload in payloads.values() if payload is not None)

    def save(self, sizes: Mapping[str, int], read: Callable[[str], bytes], touched: Sequence[str] = ()) -> None:
        """`read` is called at once for what there is room to queue. `touched` are then marked as used, in order."""
        for batch in _batches(sizes):
            with self._lock:
                size = sum(batch.values())
                if not self._saves.is_well or (self._waiting and self._waiting + size > MAX_WAITING_BYTES):
                    self.counts["dropped"] += len(batch)
                    continue
                self._waiting += size
            payloads = {key: read(key) for key in batch}
            saved = self._saves.submit(functools.partial(_put, payloads))
            saved.add_done_callback(functools.partial(self._count, len(batch), size))
        if touched and self._saves.is_well and self._waiting <= MAX_WAITING_BYTES:
            self._saves.submit(lambda backend: backend.exists(touched))

    def close(self) -> None:
        """Waiting saves get `store.timeout` to finish."""
        with contextlib.suppress(StoreError, TimeoutError):
            self._saves.submit(lambda _: None).result(self._timeout)
        self._loads.close()
        self._saves.close()

    def _ask(self, job: Callable[[Backend], T]) -> T:
        if not self._loads.is_well:
            raise MissError("down")
        try:
            return self._loads.submit(job).result(self._timeout)
        except TimeoutError:
            self._rest = min(2 * self._rest, _LONGEST_REST)
            self._loads.rest_until = time.monotonic() + self._rest
            self._loads.give_up(f"it took over {self._timeout:g} s")
            raise MissError("slow") from None

    def _count(self, count: int, size: int, result: Future[tuple[int, int]]) -> None:
        saved, there = (0, 0) if result.exception() else result.result()
        with self._lock:
            self._waiting -= size
            self.counts.update(saved=saved, dropped=count - saved - there)


def _put(payloads: dict[str, bytes], backend: Backend) -> tuple[int, int]:
    """How many it saved, and how many were there."""
    new = [key for key, is_there in zip(payloads, backend.exists(list(payloads)), strict=True) if not is_there]
    return backend.put({key: seal(key, payloads.pop(key)) for key in new}) if new else 0, len(payloads)


def _batches(sizes: Mapping[str, int]) -> Iterator[dict[str, int]]:
    batch, total = dict[str, int](), 0
    for key, size in sizes.items():
        if batch and total + size > BATCH_BYTES:
            yield batch
            batch, total = {}, 0
        batch[key], total = size, total + size
    yield from [batch] if batch else []
