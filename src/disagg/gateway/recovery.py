"""Takes one choice through as many attempts as it needs."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Callable

from disagg.config.schema import RecoveryConfig
from disagg.errors import DisaggError, PeerLostError, RequestError, UnavailableError
from disagg.gateway.attempts import Attempts
from disagg.gateway.cluster_client import ClusterClient, RetryableHandoffError
from disagg.v1 import worker_pb2 as pb

log = logging.getLogger(__name__)
_PAUSE_SECONDS = 0.25


async def generate(
    cluster: ClusterClient, attempts: Attempts, config: RecoveryConfig, deliver: Callable[[pb.Token], bool]
) -> None:
    """Until `deliver` says that a token was the last."""
    give_up_at, delivered = math.inf, 0
    while True:
        try:
            if await _attempt(cluster, attempts, deliver):
                return
            refusal: DisaggError | None = None
        except PeerLostError as error:
            log.info("a request lost its decode worker: %r", str(error))
            if not attempts.decode_lost(refusal := error):
                raise
        except UnavailableError as error:  # an answer that has begun cannot be told to come again later
            if not attempts.job.generated:
                raise
            attempts.turned_away()
            refusal = error
        if refusal and (give_up_at == math.inf or attempts.job.generated > delivered):
            give_up_at, delivered = time.monotonic() + config.resume_timeout, attempts.job.generated
        await _pair_again(cluster, attempts, refusal, give_up_at)


async def _pair_again(
    cluster: ClusterClient, attempts: Attempts, refusal: DisaggError | None, give_up_at: float
) -> None:
    while True:
        if refusal:
            if time.monotonic() >= give_up_at:
                raise PeerLostError(f"Its decode worker was lost, and no other took over. {refusal}")
            await asyncio.sleep(_PAUSE_SECONDS)  # for the coordinator to notice too
        offered = None
        try:
            offered = await cluster.pair(attempts.wanted())
        except (UnavailableError, RequestError) as error:  # a worker that can hold it may yet come back
            refusal = error
        if attempts.begin(offered):
            return


async def _attempt(cluster: ClusterClient, attempts: Attempts, deliver: Callable[[pb.Token], bool]) -> bool:
    """False if its handoff failed."""
    (job := pb.GenerateRequest()).CopyFrom(attempts.job)
    try:
        async with cluster.watching(job.pairing.decode), contextlib.aclosing(cluster.generate(job)) as replies:
            async for reply in replies:
                attempts.deliver(reply.token)
                if deliver(reply.token):
                    return True
    except RetryableHandoffError as error:
        attempts.handoff_failed(error)
        return False
    raise PeerLostError(f"{job.pairing.decode.id} ended a request without finishing it")
