"""Fetches what a subscriber has missed, by ZMQ replay or from `/kv_recover`. It changes nothing."""

import asyncio
from dataclasses import dataclass, field

import httpx
import zmq
import zmq.asyncio

from disagg.config.schema import IndexConfig
from disagg.errors import PeerLostError
from disagg.index import sockets
from disagg.index.dumps import Recovered, decode_recovery
from disagg.index.events import SEQUENCE_BYTES, read_frames
from disagg.index.sockets import Endpoints
from disagg.net import bearer

MAX_BYTES = 2**30  # of one replay or download
HIGH_WATER_MARK = 1000  # messages that vLLM 0.32's replay socket queues. It drops the rest, even its end marker
_LULL_SECONDS = 0.25  # of silence after that many, which then means that the rest were dropped


@dataclass
class _Replay:
    wanted: int  # the next sequence number
    batches: list[tuple[int, bytes]] = field(default_factory=list)
    size: int = 0

    def add(self, sequence: int, payload: bytes) -> None:
        self.batches.append((sequence, payload))
        self.size += len(payload)
        self.wanted = sequence + 1


class Recovery:
    """One for all subscriptions, so that their downloads take turns."""

    def __init__(self, config: IndexConfig) -> None:
        self.config = config
        self._turns = asyncio.Semaphore(config.downloads)
        timeout = httpx.Timeout(None, connect=config.connect_timeout)
        limits = httpx.Limits(max_keepalive_connections=0)
        self._http = httpx.AsyncClient(timeout=timeout, limits=limits, trust_env=False)

    async def replay(self, endpoints: Endpoints, start: int, *, needs_start: bool = False) -> list[tuple[int, bytes]]:
        """The batches that the publisher still has from `start` on. They may begin later, unless it `needs_start`."""
        replay = _Replay(start)
        try:
            async with asyncio.timeout(self.config.recovery_timeout):
                is_complete = False
                while not is_complete and replay.size <= MAX_BYTES:
                    is_complete = await self._replay_more(endpoints, replay, needs_start)
        except (TimeoutError, zmq.ZMQError) as error:
            raise PeerLostError(f"{endpoints.replay} did not finish a replay: {str(error) or 'it timed out'}") from None
        return replay.batches

    async def _replay_more(self, endpoints: Endpoints, replay: _Replay, needs_start: bool) -> bool:
        """Asks once, and keeps the answer as far as it is unbroken. Says whether that is surely all.

        Each request has a new socket, so that its queue starts empty and nothing of an earlier answer arrives.
        """
        count = 0
        with zmq.asyncio.Socket(sockets.make(zmq.DEALER, str(endpoints.replay), endpoints.secret)) as dealer:
            dealer.rcvhwm = 0
            dealer.connect(str(endpoints.replay))
            await dealer.send_multipart([b"", replay.wanted.to_bytes(SEQUENCE_BYTES)])
            while replay.size <= MAX_BYTES:
                patience = self.config.connect_timeout if count < HIGH_WATER_MARK else _LULL_SECONDS
                try:
                    frames = await asyncio.wait_for(dealer.recv_multipart(), patience)
                except TimeoutError:
                    if count:
                        return False
                    raise
                batch = read_frames(frames, replayed=True)
                if batch is None:
                    return count < HIGH_WATER_MARK  # the marker may have fitted where the last batches did not
                sequence, payload = batch
                if sequence > replay.wanted and count:
                    return False
                if sequence > replay.wanted and needs_start:
                    raise PeerLostError(f"its replay no longer has batch {replay.wanted}")
                if sequence >= replay.wanted:
                    replay.add(sequence, payload)
                    count += 1
        return False

    async def download(self, endpoints: Endpoints, start: int | None, end: int | None) -> Recovered:
        """With no `start`, or one that is too old, it is all that the rank holds, and says so."""
        url = str(endpoints.recover).rstrip("/").removesuffix("/kv_recover") + "/kv_recover"
        body = bytearray()
        wanted = {name: value for name, value in (("start", start), ("end", end)) if value is not None}
        headers = bearer.headers(sockets.http_key(endpoints.secret))
        try:
            async with (
                self._turns,
                asyncio.timeout(self.config.recovery_timeout),
                self._http.stream("GET", url, params=wanted, headers=headers) as response,
            ):
                async for chunk in response.raise_for_status().aiter_bytes():
                    body += chunk
                    if len(body) > MAX_BYTES:
                        raise PeerLostError(f"{url} sent over {MAX_BYTES} bytes")
        except (TimeoutError, httpx.HTTPError, httpx.InvalidURL) as error:
            first_line = str(error).partition("\n")[0]
            raise PeerLostError(f"{url} failed: {first_line or 'it timed out'}") from None
        return await asyncio.to_thread(decode_recovery, bytes(body))

    async def close(self) -> None:
        await self._http.aclose()
