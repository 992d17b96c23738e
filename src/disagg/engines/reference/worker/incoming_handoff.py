"""A decode worker's side of one handoff: the receive on its ranks, and the call that has prefill compute and send."""

import asyncio
import contextlib
import time

import grpc

from disagg.contract.slices import Slice
from disagg.engines.reference.cache.block_table import BlockTable
from disagg.engines.reference.cache.values import digest
from disagg.engines.reference.worker import commands
from disagg.engines.reference.worker.engine import ReferenceEngine
from disagg.engines.reference.worker.multi_rank_handoff import MultiRankHandoff
from disagg.errors import HandoffCancelledError, PeerLostError
from disagg.net import rpc, wire
from disagg.transfer.handoff import Receipt
from disagg.v1 import worker_pb2 as pb
from disagg.v1.worker_pb2_grpc import PrefillStub


class IncomingHandoff:
    """It starts when it is made, and fills an admitted `table`. Await `commit`, and `close` it in the end."""

    def __init__(
        self, engine: ReferenceEngine, channels: rpc.Channels, request: pb.GenerateRequest, table: BlockTable
    ) -> None:
        self.ticket = wire.decode_ticket(request.pairing.ticket)
        self._engine = engine
        self._channels = channels
        self._request = request
        self._table = table
        self._skip = table.reused
        kv_slice = Slice.of(
            engine.layout, request.tokens, table.blocks, cut=self.ticket.cut, skip=self._skip, salt=table.salt
        )
        sources = list(request.pairing.prefill.transfer_addresses)
        self._receive = MultiRankHandoff(engine.ranks, commands.StartReceive(self.ticket, kv_slice, sources))
        self._prefill_call = asyncio.create_task(self._call_prefill())

    async def commit(self) -> Receipt:
        """Wait for the commit, or for either side to fail. However this ends, nothing writes the blocks afterwards."""
        receiving = asyncio.ensure_future(self._receive)
        try:
            await asyncio.wait([receiving, self._prefill_call], return_when=asyncio.FIRST_COMPLETED)
            await self._raise_prefill_failure()
            return await self._receive
        finally:
            receiving.add_done_callback(_ignore_error)  # it is reported through `_receive`
            await self._receive.fence()

    def seconds_since_received(self) -> float:
        return time.monotonic() - self._receive.ended_at

    async def audit(self) -> pb.Audit:
        """The cache at the cut, and the digest of what the handoff brought. No step may have run since the commit."""
        whole = await self._engine.read(self._table, 0, self.ticket.cut)
        received = await self._engine.read(self._table, self._skip, self.ticket.cut)
        values = {name: tensor.float().numpy().tobytes() for name, tensor in whole.items()}
        return pb.Audit(decode_digest=digest(received), values=values)

    async def prefill_reply(self) -> pb.PrefillReply:
        """After the commit it only adds to the report, so an empty one stands in if it is late."""
        await asyncio.wait([self._prefill_call], timeout=self._engine.config.transfer.stall_timeout)
        if not self._prefill_call.done():
            return pb.PrefillReply()
        return self._prefill_call.result()

    def close(self) -> None:
        self._prefill_call.cancel()

    async def _call_prefill(self) -> pb.PrefillReply:
        prefill = self._request.pairing.prefill
        if prefill.http_address:  # a vLLM server, which the gateway has called already
            return pb.PrefillReply()
        message = wire.prefill_request(self._request, self._skip)
        call = PrefillStub(self._channels.to(prefill)).Prefill(message)
        try:
            reply: pb.PrefillReply = await call
        except grpc.RpcError as error:
            lost = PeerLostError(f"{prefill.id} was lost: {rpc.describe(error)}")
            return pb.PrefillReply(failure=wire.encode_failure(lost))
        finally:
            call.cancel()  # cancelling this task does not reach a call that is still in its interceptor
        return reply

    async def _raise_prefill_failure(self) -> None:
        """If prefill has failed and the receive has no outcome of its own, end the receive and raise that failure."""
        if not self._prefill_call.done():
            return
        reply = self._prefill_call.result()
        if not reply.HasField("failure"):
            return
        error = wire.decode_failure(reply.failure)
        if isinstance(error, HandoffCancelledError):  # this side has stopped it, so the receive knows the real cause
            return
        if self._receive.cancel():
            with contextlib.suppress(HandoffCancelledError):
                await self._receive
            raise error


def _ignore_error(future: "asyncio.Future[Receipt]") -> None:
    """Keeps asyncio from logging an error that nobody has read."""
    if not future.cancelled():
        future.exception()
