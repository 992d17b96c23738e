"""Follows one publisher, and keeps what the index says of it true.

Theory of operation. Batches are applied in sequence. A jump is filled by recovery before the live batch is applied. If
that fails, removals may have been missed, so the rank's blocks are dropped and it is *degraded*: what it announces from
then on is true, but not all. It is whole again after a dump, a replay from 0, a cleared cache or a restart.

A publisher that restarts counts from 0 again, and its subscribers reconnect. So after a reconnection its run is
*in doubt*: a batch that goes backwards means a restart, and a recovery first checks that the run is the same.
"""

import asyncio
import contextlib
import logging
import math
import time
from collections import Counter
from dataclasses import dataclass, field

from xxhash import xxh3_64_intdigest

from disagg.errors import DisaggError, PeerLostError
from disagg.index.changes import Cleared
from disagg.index.dumps import Recovered
from disagg.index.event_queue import EventQueue
from disagg.index.events import AllBlocksCleared, MalformedError, Unreadable, decode_batch, read_frames
from disagg.index.mirror import CacheMirror
from disagg.index.prefixes import PrefixIndex
from disagg.index.recovery import Recovery
from disagg.index.sockets import Endpoints

log = logging.getLogger(__name__)
MAX_RANKS = 1024  # that one publisher's batches may name
_WARN_SECONDS = 10.0  # between warnings of one kind from one publisher
_TURN_SECONDS = 0.002  # of applying, after which queries get a turn


@dataclass
class _Fetched:
    is_whole: bool  # it replaces all that is known
    batches: list[tuple[int, bytes]] = field(default_factory=list)
    download: Recovered | None = None

    @property
    def last(self) -> int:
        """The sequence number that it leads up to, or -1."""
        if self.download:
            return self.download.last
        return self.batches[-1][0] if self.batches else -1


class Subscription:
    """It follows one `rank` if it has a `bit` or its publisher gives dumps. Otherwise a batch may name its own."""

    def __init__(
        self, index: PrefixIndex, endpoints: Endpoints, recovery: Recovery, *, rank: int = 0, bit: int | None = None
    ) -> None:
        self.endpoints = endpoints
        self.counts = Counter[str]()  # of batches, and of each kind of problem
        self._index = index
        self._recovery = recovery
        self._rank = rank
        self._is_one_rank = bool(bit or endpoints.recover)
        self._can_recover = bool(endpoints.replay or endpoints.recover)
        self._queue = EventQueue(endpoints)
        self.mirrors = {rank: CacheMirror(index, self._report, bit)}  # by rank
        self._expected = 0  # the sequence number of the next batch to apply
        self._last_live = -1  # that of the last one that was received live
        self._first_digest: int | None = None  # of batch 0, by which a run is recognised
        self._last_digest: int | None = None  # of the last batch that was applied
        self._has_connected = False
        self._in_doubt = False
        self._is_recovering = self._can_recover  # until it is known what the publisher already holds
        self._degraded_by = ""  # the cause, while it is degraded
        self._retry_at = math.inf  # when all that the publisher holds is next fetched
        self._yielded_at = 0.0
        self._warned_at: dict[str, float] = {}  # by kind of problem
        self._task = asyncio.create_task(self._run())

    @property
    def status(self) -> str:
        if self._oversized_block():
            return "misconfigured"
        if self._degraded_by:
            return "degraded"
        return "recovering" if self._is_recovering else "active"

    @property
    def problem(self) -> str:
        """Why it is misconfigured or degraded, if it is."""
        size = self._oversized_block()
        if size:
            return f"its blocks have {size} tokens, and the index's {self._index.block_size}"
        return self._degraded_by

    def close(self) -> None:
        self._task.cancel()
        self._queue.close()
        while self.mirrors:
            _, mirror = self.mirrors.popitem()
            mirror.close()

    def _oversized_block(self) -> int | None:
        for mirror in self.mirrors.values():
            if mirror.translator.oversized_block:
                return mirror.translator.oversized_block
        return None

    async def _run(self) -> None:
        while True:
            try:
                await self._step()
            except MalformedError as error:
                self._report("malformed", str(error))
            except Exception as error:
                log.exception("following %r failed", self.endpoints.events)
                self._degrade(repr(error))
            await self._give_way()

    async def _step(self) -> None:
        if self._is_recovering and self._has_connected and self._queue.is_empty:
            await self._catch_up()
            return
        await self._wait_for_work()
        if time.monotonic() >= self._retry_at:
            await self._resynchronise()
        elif not self._queue.is_empty:
            await self._on_message(self._queue.take())

    async def _wait_for_work(self) -> None:
        """Until a message is queued or a retry is due."""
        if not self._queue.is_empty:
            return
        timeout = None if self._retry_at == math.inf else self._retry_at - time.monotonic()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._queue.wait()

    async def _on_message(self, frames: list[bytes] | None) -> None:
        if frames is None:  # a connection was made
            self._in_doubt = self._expected > 0
            self._is_recovering = self._can_recover
            self._has_connected = True
            return
        batch = read_frames(frames)
        if batch:
            sequence, payload = batch
            await self._on_live(sequence, payload)

    async def _catch_up(self) -> None:
        """An idle publisher says nothing of what it holds, so it is asked, unless a live batch comes first."""
        fetching = asyncio.create_task(self._try_to_fetch(None))
        waiting = asyncio.create_task(self._queue.wait())
        try:
            await asyncio.wait([fetching, waiting], return_when=asyncio.FIRST_COMPLETED)
            if fetching.done():
                await self._adopt(fetching.result())
        except DisaggError as error:
            self._degrade(f"it did not say what it holds: {error}")
        finally:
            self._is_recovering = not fetching.done()  # a sound batch shows what is missing; after noise, ask again
            fetching.cancel()
            waiting.cancel()

    async def _on_live(self, sequence: int, payload: bytes) -> None:
        if self._has_restarted(sequence, payload):
            self._report("restart", "it has restarted, so its blocks are dropped")
            self._forget()
        if sequence > self._expected or (self._in_doubt and self._can_recover):
            decode_batch(payload)  # this raises for noise, which must not move the sequence
            await self._fill_gap(sequence)
        if sequence < self._expected:
            self.counts["repeated"] += 1
        else:
            self._apply(sequence, payload)
        self._last_live = sequence
        self._in_doubt = False
        self._is_recovering = False

    def _has_restarted(self, sequence: int, payload: bytes) -> bool:
        """A live batch that goes backwards may only be one that a recovery has applied already."""
        if sequence >= self._expected:
            return False
        if self._in_doubt or (self._degraded_by and sequence < self._last_live):
            return True
        return sequence == 0 and self._last_live >= 0 and xxh3_64_intdigest(payload) != self._first_digest

    async def _fill_gap(self, end: int) -> None:
        problem = "recovery stopped short of them" if self._can_recover else "it has no endpoint to recover them from"
        if end > self._expected:
            self.counts["gap"] += 1
        self._is_recovering = True
        try:
            if self._can_recover:
                await self._adopt(await self._try_to_fetch(end))
        except DisaggError as error:
            problem = str(error)
        finally:
            self._is_recovering = False
        if self._expected < end:
            self._degrade(f"batches {self._expected} to {end - 1} are lost: {problem}")
            self._expected = end
        elif self._in_doubt:
            self._degrade(f"it may have restarted: {problem}")

    async def _try_to_fetch(self, end: int | None) -> _Fetched:
        config = self._recovery.config
        for attempt in range(config.tries - 1):
            with contextlib.suppress(DisaggError):
                fetched = await self._fetch(end)
                if fetched.download and fetched.download.problems:
                    raise MalformedError(fetched.download.problems[0])  # the last try makes do without such events
                if end is None or fetched.last >= end - 1 or fetched.is_whole or self._in_doubt:
                    return fetched
            await asyncio.sleep(config.retry_wait * 2**attempt)
        return await self._fetch(end)

    async def _resynchronise(self) -> None:
        with contextlib.suppress(DisaggError):
            await self._adopt(await self._fetch_whole())
        self._schedule_retry()

    async def _fetch(self, end: int | None) -> _Fetched:
        """The batches from the one that is expected, up to `end` if that is given."""
        if self._in_doubt:
            return await self._fetch_in_doubt()
        endpoints = self.endpoints
        start = self._expected
        if endpoints.replay:
            try:
                batches = await self._recovery.replay(endpoints, start, needs_start=bool(endpoints.recover))
                if not endpoints.recover or batches or end is None:
                    return _Fetched(is_whole=False, batches=batches)
            except DisaggError:
                if not endpoints.recover:
                    raise
        download = await self._recovery.download(endpoints, start, end)
        return _Fetched(download.is_whole, download=download)

    async def _fetch_in_doubt(self) -> _Fetched:
        """The run is the same if its replay still has the last batch that was applied. Otherwise all is fetched."""
        if not self.endpoints.recover:
            last = self._expected - 1
            batches = await self._recovery.replay(self.endpoints, last)
            if batches:
                sequence, payload = batches[0]
                if sequence == last and xxh3_64_intdigest(payload) == self._last_digest:
                    return _Fetched(is_whole=False, batches=batches[1:])
        return await self._fetch_whole(needs_start=False)

    async def _fetch_whole(self, *, needs_start: bool = True) -> _Fetched:
        if self.endpoints.recover:
            download = await self._recovery.download(self.endpoints, None, None)
            return _Fetched(download.is_whole or download.last < 0, download=download)
        batches = await self._recovery.replay(self.endpoints, 0, needs_start=needs_start)
        if needs_start and not batches:
            raise PeerLostError("its replay no longer goes back to its start")
        return _Fetched(is_whole=True, batches=batches)

    async def _adopt(self, fetched: _Fetched) -> None:
        if fetched.is_whole:
            self._forget()
        for sequence, payload in fetched.batches:
            if sequence > self._expected:
                self._degrade(f"batches {self._expected} to {sequence - 1} are lost: its replay no longer has them")
            if sequence >= self._expected:
                self._apply(sequence, payload)
            await self._give_way()
        download = fetched.download
        if download:
            for problem in download.problems:
                self._report("malformed", f"a recovered event is left out: {problem}")
            for change in download.changes:
                self.mirrors[self._rank].apply(change)
                await self._give_way()
            self._expected = max(self._expected, download.last + 1)
            self._last_digest = None
        if fetched.last >= 0:
            self.counts["recovery"] += 1
        self._in_doubt = False

    def _apply(self, sequence: int, payload: bytes) -> None:
        self._expected = sequence + 1
        self._last_digest = xxh3_64_intdigest(payload)
        if sequence == 0:
            self._first_digest = self._last_digest
        try:
            _, events, rank = decode_batch(payload)
            mirror = self._mirror_for(rank)
        except MalformedError as error:
            self._report("malformed", f"batch {sequence}: {error}")
            self._schedule_dump()
            return
        mirror.apply_events(events)
        self.counts["batch"] += 1
        if self._degraded_by and (sequence == 0 or any(isinstance(event, AllBlocksCleared) for event in events)):
            self._degraded_by = ""
            self._retry_at = math.inf
        if any(isinstance(event, Unreadable) for event in events):
            self._schedule_dump()

    def _mirror_for(self, rank: int | None) -> CacheMirror:
        if rank is None or self._is_one_rank:
            rank = self._rank
        if rank not in self.mirrors:
            if rank >= MAX_RANKS:
                raise MalformedError(f"its rank is {rank}, and the limit is {MAX_RANKS}")
            self.mirrors[rank] = CacheMirror(self._index, self._report)
        return self.mirrors[rank]

    def _schedule_dump(self) -> None:
        """What could not be read may have been a removal."""
        if self.endpoints.recover:
            self._retry_at = min(self._retry_at, time.monotonic() + self._recovery.config.resync_interval)

    def _forget(self) -> None:
        for mirror in self.mirrors.values():
            mirror.restart()
        self._expected = 0
        self._last_live = -1
        self._in_doubt = False
        self._degraded_by = ""
        self._retry_at = math.inf

    def _degrade(self, why: str) -> None:
        for mirror in self.mirrors.values():
            mirror.apply(Cleared())
        self._degraded_by = why
        self._report("degraded", why)
        self._schedule_retry()

    def _schedule_retry(self) -> None:
        can_retry = self._degraded_by and self._can_recover
        self._retry_at = time.monotonic() + self._recovery.config.resync_interval if can_retry else math.inf

    async def _give_way(self) -> None:
        if time.monotonic() > self._yielded_at + _TURN_SECONDS:
            await asyncio.sleep(0)
            self._yielded_at = time.monotonic()

    def _report(self, kind: str, details: str) -> None:
        self.counts[kind] += 1
        now = time.monotonic()
        if now >= self._warned_at.get(kind, -math.inf) + _WARN_SECONDS:
            self._warned_at[kind] = now
            log.warning("%r: %s (%d so far): %r", self.endpoints.events, kind, self.counts[kind], details)
