"""Takes one choice through as many attempts as it needs."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable

from disagg import wire
from disagg.config.schema import RecoveryConfig
from disagg.errors import PeerLostError, RequestError, UnavailableError
from disagg.gateway.attempts import Attempts
from disagg.gateway.backend import Backend
from disagg.v1 import worker_pb2 as pb

log = logging.getLogger(__name__)
_PAUSE_SECONDS = 0.25


async def generate(
    backend: Backend, attempts: Attempts, config: RecoveryConfig, deliver: Callable[[pb.Token], bool]
) -> None:
    """Until `deliver` says that a token was the last."""
    while True:
        decode = attempts.job.pairing.decode.id
        try:
            if await _attempt(backend, attempts, deliver):
                return
        except PeerLostError as error:
            log.info("a request lost its decode worker: %r", str(error))
            if not attempts.decode_lost(error):
                raise
            await asyncio.sleep(_PAUSE_SECONDS)  # for the coordinator to notice too
        give_up_at = time.monotonic() + config.resume_timeout
        while True:
            offered, refusal = None, None
            try:
                offered = await backend.pair(attempts.wanted())
            except (UnavailableError, RequestError) as error:  # a worker that can hold it may yet come back
                refusal = error
            if attempts.begin(offered):
                break
            if time.monotonic() >= give_up_at:
                raise PeerLostError(f"{decode} was lost, and no other worker took over. {refusal}")
            await asyncio.sleep(_PAUSE_SECONDS)


async def _attempt(backend: Backend, attempts: Attempts, deliver: Callable[[pb.Token], bool]) -> bool:
    """False if its handoff failed."""
    (job := pb.GenerateRequest()).CopyFrom(attempts.job)
    async with backend.watching(job.pairing.decode), contextlib.aclosing(backend.generate(job)) as replies:
        async for reply in replies:
            if reply.HasField("retry"):
                attempts.handoff_failed(wire.decode_failure(reply.retry))
                return False
            attempts.deliver(reply.token)
            if deliver(reply.token):
                return True
    raise PeerLostError(f"{job.pairing.decode.id} ended a request without finishing it")
