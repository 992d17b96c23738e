"""Fetches what a subscriber has missed, by ZMQ replay or from `/kv_recover`. It changes nothing."""

import asyncio

import httpx
import zmq
import zmq.asyncio

from disagg import bearer
from disagg.config.schema import IndexConfig
from disagg.errors import PeerLostError
from disagg.index import sockets
from disagg.index.dumps import Recovered, decode_recovery
from disagg.index.events import read_frames
from disagg.index.sockets import Endpoints

MAX_BYTES = 2**30  # of one replay or download


class Recovery:
    """One for all subscriptions, so that their downloads take turns."""

    def __init__(self, config: IndexConfig) -> None:
        self.config, self._turns = config, asyncio.Semaphore(config.downloads)
        timeout, limits = httpx.Timeout(None, connect=config.connect_timeout), httpx.Limits(max_keepalive_connections=0)
        self._http = httpx.AsyncClient(timeout=timeout, limits=limits, trust_env=False)

    async def replay(self, endpoints: Endpoints, start: int) -> list[tuple[int, bytes]]:
        """The batches that the publisher still has from `start` on. They need not begin there."""
        batches, size = [], 0
        try:
            with zmq.asyncio.Socket(sockets.make(zmq.DEALER, str(endpoints.replay), endpoints.secret)) as dealer:
                dealer.rcvhwm = 0  # or the publisher would drop what does not fit
                dealer.connect(str(endpoints.replay))
                async with asyncio.timeout(self.config.recovery_timeout):
                    await dealer.send_multipart([b"", start.to_bytes(8)])
                    while size <= MAX_BYTES:
                        frames = await asyncio.wait_for(dealer.recv_multipart(), self.config.connect_timeout)
                        if (batch := read_frames(frames, replayed=True)) is None:
                            break
                        batches.append(batch)
                        size += len(batch[1])
        except (TimeoutError, zmq.ZMQError) as error:
            raise PeerLostError(f"{endpoints.replay} did not finish a replay: {error or 'it timed out'}") from None
        return batches

    async def download(self, endpoints: Endpoints, start: int | None, end: int | None) -> Recovered:
        """With no `start`, or one that is too old, it is all that the rank holds, and says so."""
        url, body = str(endpoints.recover).rstrip("/").removesuffix("/kv_recover") + "/kv_recover", bytearray()
        wanted = {name: value for name, value in (("start", start), ("end", end)) if value is not None}
        headers = bearer.headers(sockets.http_key(endpoints.secret))
        try:
            async with (
                self._turns,
                asyncio.timeout(self.config.recovery_timeout),
                self._http.stream("GET", url, params=wanted, headers=headers) as response,
            ):
                async for piece in response.raise_for_status().aiter_bytes():
                    body += piece
                    if len(body) > MAX_BYTES:
                        raise PeerLostError(f"{url} sent over {MAX_BYTES} bytes")
        except (TimeoutError, httpx.HTTPError, httpx.InvalidURL) as error:
            raise PeerLostError(f"{url} failed: {str(error).partition(chr(10))[0] or 'it timed out'}") from None
        return await asyncio.to_thread(decode_recovery, bytes(body))

    async def close(self) -> None:
        await self._http.aclose()
