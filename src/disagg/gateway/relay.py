"""Takes one client's request to the workers, and their reply back."""

import asyncio

from disagg.errors import ContractError, DisaggError, PeerLostError
from disagg.gateway.attempts import Attempts
from disagg.gateway.chunk_stream import ChunkStream
from disagg.gateway.client import HttpClient
from disagg.gateway.exchange import Exchange
from disagg.gateway.failures import FailedHandoffError
from disagg.gateway.metrics import Metrics
from disagg.gateway.named_stream import relay_named_events
from disagg.gateway.request import Api, ClientRequest
from disagg.gateway.resuming import ResumedChoice
from disagg.gateway.retry_loop import RetryLoop
from disagg.gateway.whole import read_reply
from disagg.gateway.workers import Workers
from disagg.v1.coordinator_pb2 import Pairing


class Relay:
    """Until the client has been sent anything, a retry starts the whole request again."""

    def __init__(self, request: ClientRequest, attempts: Attempts, client: HttpClient, metrics: Metrics) -> None:
        self.attempts = attempts
        self._request = request
        self._client = client
        self._metrics = metrics
        self._timer = metrics.timer(client.arrived_at)
        self._chunks: ChunkStream | None = None
        if request.api in (Api.COMPLETIONS, Api.CHAT) and request.get("stream", bool):
            self._chunks = ChunkStream(request, client, self._timer)
        self._loss: PeerLostError | None = None  # which ended the try that a stream had begun with

    async def run(self, retry_loop: RetryLoop, workers: Workers) -> None:
        await retry_loop.run(self)
        if self._loss is None:
            self._count_finished(self.attempts, self._request.choice_count)
            return
        if self._chunks is None or self._request.has("prompt_embeds"):
            raise PeerLostError(f"{self._loss}. Only completions and chats of text or token ids can be resumed.")
        try:
            await self._resume(self._chunks, self._loss, retry_loop, workers)
        except DisaggError:
            await self._chunks.flush()
            raise
        await self._chunks.end_resumed()

    async def prepare(self, pairing: Pairing) -> ClientRequest:
        return self._chunks.request if self._chunks else self._request

    async def relay(self, exchange: Exchange) -> None:
        if not exchange.is_stream:
            await self._client.reply(await read_reply(exchange, self.attempts))
            return
        try:
            if self._chunks:
                await self._chunks.relay(exchange, self.attempts)
            else:
                await relay_named_events(exchange, self.attempts, self._client, self._timer)
        except DisaggError as error:
            if self._chunks and self._chunks.has_begun:
                await self._chunks.flush()
            if not self._client.has_headers or isinstance(error, ContractError):
                raise
            if not isinstance(error, PeerLostError | FailedHandoffError):
                raise DisaggError(str(error)) from None  # which is not tried again
            self._loss = PeerLostError(str(error))

    async def _resume(self, chunks: ChunkStream, loss: PeerLostError, retry_loop: RetryLoop, workers: Workers) -> None:
        self.attempts.progressed()
        resumed = []
        for index in range(self._request.choice_count):
            if chunks.delivered[index].report is None:
                resumed.append(ResumedChoice(chunks, index, self.attempts.branch(), workers))
        try:
            async with asyncio.TaskGroup() as tasks:
                for choice in resumed:
                    tasks.create_task(choice.run(retry_loop, loss))
        except* DisaggError as errors:
            raise errors.exceptions[0] from None
        self._count_finished(self.attempts, self._request.choice_count - len(resumed))
        for choice in resumed:
            self._count_finished(choice.attempts, 1)

    def _count_finished(self, attempts: Attempts, choices: int) -> None:
        if self._request.api is not None:
            self._metrics.count_finished(attempts, choices)
