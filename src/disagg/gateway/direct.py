"""Sends a request to workers that the caller names, with no coordinator and no retry. `disagg verify` uses it."""

from dataclasses import dataclass
from typing import Self

import msgspec

from disagg.config.schema import Config
from disagg.gateway.attempts import Attempts
from disagg.gateway.client import JSON_REQUEST
from disagg.gateway.exchange import Exchange
from disagg.gateway.failures import Json
from disagg.gateway.request import Api, read_request
from disagg.gateway.whole import read_reply
from disagg.gateway.workers import Workers
from disagg.net import rpc
from disagg.v1 import coordinator_pb2 as pb
from disagg.v1.worker_pb2 import Audit, Outcome


@dataclass(frozen=True)
class DirectReply:
    body: Json
    prefill_audit: Audit | None
    decode_audit: Audit | None


class DirectClient:
    """Make it on the event loop that is to use it."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._channels = rpc.Channels(rpc.Network.of(config))
        self._workers = Workers(config, self._channels)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._workers.close()
        await self._channels.close()

    async def complete(self, body: Json, pairing: pb.Pairing, audit: bool = False) -> DirectReply:
        """A request to /v1/completions with one choice. Raises DisaggError on any failure."""
        api = Api.COMPLETIONS
        request = read_request("POST", api.value, [JSON_REQUEST], msgspec.json.encode(body), api)
        patience = self._config.transfer.queue_timeout  # an audit is large
        async with Exchange(self._workers, request, pairing, audit=audit, report_seconds=patience) as exchange:
            reply = await read_reply(exchange, Attempts(self._config, pb.PairRequest()))
        return DirectReply(
            msgspec.json.decode(reply.body), _audit(exchange.prefilled.get(0)), _audit(exchange.decoded.get(0))
        )


def _audit(outcome: Outcome | None) -> Audit | None:
    return outcome.audit if outcome and outcome.HasField("audit") else None
