"""A store that cannot hold a request up: every call has a deadline, and a store that misses one is left alone.

Loads and saves each have a thread and a backend of their own, so that neither waits for the other. A backend never
writes a pool, so an answer that comes late harms nothing.

Every worker shares the values, and one worker's failure to read a value says nothing about it. So a value is removed
only when it has been read twice, and has failed its checksum or had the wrong size both times.
"""

import contextlib
import functools
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import TypeVar

from disagg.config.schema import StoreConfig
from disagg.store.backend import MissError, StoreBackend, StoreError, UnwritableError
from disagg.store.backend_thread import BackendThread
from disagg.store.embedded import EmbeddedBackend
from disagg.store.keys import CHECKSUM_BYTES, add_checksum, checked_payload
from disagg.store.mooncake import MooncakeBackend

BATCH_BYTES = 32 * 2**20  # of one call; each has `store.timeout`
MAX_WAITING_BYTES = 512 * 2**20  # to be saved. More is dropped, unless nothing waits
_LONGEST_REST = 30.0  # seconds for which a slow store is left alone
T = TypeVar("T")


def open_backend(config: StoreConfig) -> StoreBackend:
    if config.backend == "mooncake":
        return MooncakeBackend(str(config.address), config.protocol, 2 * config.timeout)
    return EmbeddedBackend(config.folder, config.size, config.timeout)


class StoreClient:
    """It is thread-safe. `counts` has the values saved and dropped."""

    def __init__(self, config: StoreConfig) -> None:
        self.counts = Counter[str]()
        self._timeout = config.timeout
        self._waiting = 0  # bytes
        self._lock = threading.Lock()
        self._rest = self._timeout  # a store may answer lookups and still be slow to read, so slow loads double this
        self._loads = BackendThread(open_backend(config), "loads", config.timeout)
        self._saves = BackendThread(open_backend(config), "saves", config.timeout)
        for thread in (self._loads, self._saves):
            thread.tried.wait(config.timeout)

    @property
    def is_up(self) -> bool:
        """A store that only refuses writes is up."""
        fault = self._saves.fault
        return self._loads.is_healthy and (fault is None or isinstance(fault, UnwritableError))

    @property
    def is_writable(self) -> bool:
        return self._saves.is_healthy

    def exists(self, keys: list[str]) -> list[bool]:
        return self._ask(lambda backend: backend.exists(keys))

    def load(self, sizes: Mapping[str, int]) -> Iterator[memoryview]:
        """Each payload in turn, checked. Corrupt values are removed, so that they can be saved again."""
        batches = list(_batches({key: size + CHECKSUM_BYTES for key, size in sizes.items()}))
        for number, batch in enumerate(batches):
            values = self._ask(functools.partial(_get, batch))
            payloads, corrupt = _check_all(batch, values)
            if corrupt:
                self._saves.submit(functools.partial(_remove_corrupt, corrupt))
                for unread in batches[number + 1 :]:  # they may be damaged too
                    self._saves.submit(functools.partial(_remove_corrupt, unread))
                raise MissError("corrupt")
            if len(payloads) < len(batch):
                raise MissError("missing")
            if batch is batches[-1]:  # here, as the caller need not ask past the last payload
                self._rest = self._timeout
            yield from payloads

    def save(self, sizes: Mapping[str, int], read: Callable[[str], bytes], touched: Sequence[str] = ()) -> None:
        """`read` is called at once for what there is room to queue. `touched` are then marked as used, in order."""
        for batch in _batches(sizes):
            with self._lock:
                size = sum(batch.values())
                if not self._saves.is_healthy or (self._waiting and self._waiting + size > MAX_WAITING_BYTES):
                    self.counts["dropped"] += len(batch)
                    continue
                self._waiting += size
            payloads = {key: read(key) for key in batch}
            saved = self._saves.submit(functools.partial(_put, payloads))
            saved.add_done_callback(functools.partial(self._count, len(batch), size))
        if touched and self._saves.is_healthy and self._waiting <= MAX_WAITING_BYTES:
            self._saves.submit(lambda backend: backend.exists(touched))

    def flush(self, timeout: float) -> None:
        """Wait, for `timeout` seconds at most, until the saves so far are done or dropped."""
        with contextlib.suppress(StoreError, TimeoutError):
            self._saves.submit(lambda _: None).result(timeout)

    def close(self) -> None:
        self.flush(self._timeout)
        self._loads.close()
        self._saves.close()

    def _ask(self, job: Callable[[StoreBackend], T]) -> T:
        if not self._loads.is_healthy:
            raise MissError("down")
        try:
            return self._loads.submit(job).result(self._timeout)
        except TimeoutError:
            self._rest = min(2 * self._rest, _LONGEST_REST)
            self._loads.give_up(StoreError(f"it took over {self._timeout:g} s"), self._rest)
            raise MissError("slow") from None

    def _count(self, count: int, size: int, result: Future[tuple[int, int]]) -> None:
        saved = 0
        there = 0
        if result.exception() is None:
            saved, there = result.result()
        with self._lock:
            self._waiting -= size
            self.counts.update(saved=saved, dropped=count - saved - there)


def _get(sizes: Mapping[str, int], backend: StoreBackend) -> list[bytes | None]:
    return backend.get(sizes)


def _put(payloads: dict[str, bytes], backend: StoreBackend) -> tuple[int, int]:
    """How many it saved, and how many were there."""
    new = [key for key, is_there in zip(payloads, backend.exists(list(payloads)), strict=True) if not is_there]
    there = len(payloads) - len(new)
    if not new:
        return 0, there
    return backend.put({key: add_checksum(key, payloads.pop(key)) for key in new}), there


def _remove_corrupt(sizes: Mapping[str, int], backend: StoreBackend) -> None:
    suspects = dict(sizes)
    for _ in range(2):
        _, suspects = _check_all(suspects, backend.get(suspects))
        if not suspects:
            return
    backend.remove(list(suspects))


def _check_all(sizes: Mapping[str, int], values: list[bytes | None]) -> tuple[list[memoryview], dict[str, int]]:
    """The payloads of the good values, and the part of `sizes` that is corrupt. An absent value is in neither."""
    payloads = []
    corrupt = {}
    for (key, size), value in zip(sizes.items(), values, strict=True):
        if value is None:
            continue
        payload = checked_payload(key, value) if len(value) == size else None
        if payload is None:
            corrupt[key] = size
        else:
            payloads.append(payload)
    return payloads, corrupt


def _batches(sizes: Mapping[str, int]) -> Iterator[dict[str, int]]:
    batch: dict[str, int] = {}
    total = 0
    for key, size in sizes.items():
        if batch and total + size > BATCH_BYTES:
            yield batch
            batch = {}
            total = 0
        batch[key] = size
        total += size
    if batch:
        yield batch
