"""The gateway's calls to vLLM servers, which take token ids over their own completions API."""

import contextlib
import json
from collections.abc import AsyncGenerator, Iterator
from typing import Any

import httpx
from httpx_sse import EventSource, ServerSentEvent
from pydantic import ValidationError

from disagg.engines.vllm.protocol import Offer
from disagg.errors import DisaggError, HandoffError, PeerLostError, RequestError
from disagg.net import bearer
from disagg.v1 import coordinator_pb2
from disagg.v1 import worker_pb2 as pb

Json = dict[str, Any]
# vLLM takes whichever of these a request leaves out from the checkpoint's generation config.
_NEUTRAL_SAMPLING = {
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}


class VllmClient:
    def __init__(self, connect_timeout: float, key: str | None) -> None:
        limits, timeout = (
            httpx.Limits(max_connections=None, keepalive_expiry=2),
            httpx.Timeout(None, connect=connect_timeout),
        )
        headers = bearer.headers(key)
        self._http = httpx.AsyncClient(headers=headers, limits=limits, timeout=timeout, trust_env=False)

    async def prefill(self, request: pb.GenerateRequest) -> Offer:
        peer, body = request.pairing.prefill, {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
        with _calling(peer):
            response = await self._http.post(_url(peer), json=_prompt(request) | body)
            _check(peer, response.json(), response.status_code)
        try:
            return Offer.model_validate(response.json().get("kv_transfer_params"))
        except ValidationError:
            raise HandoffError(f"{peer.id} computed the prompt but did not offer it; its log says why") from None

    async def decode(self, request: pb.GenerateRequest, offer: Offer | None) -> AsyncGenerator[pb.Token, None]:
        """Closing the generator aborts the request."""
        peer, sampling = request.pairing.decode, request.sampling
        body = _prompt(request) | {
            "max_tokens": sampling.max_tokens or request.pairing.max_tokens - len(request.tokens),  # null would be 16
            "temperature": sampling.temperature,
            "top_p": sampling.top_p or 1.0,
            "seed": _seed(request),
            "logprobs": sampling.logprobs if sampling.HasField("logprobs") else None,
            "ignore_eos": sampling.ignore_eos,
            "kv_transfer_params": offer and offer.model_dump(),
            **_NEUTRAL_SAMPLING,
            **dict.fromkeys(("stream", "return_token_ids", "return_tokens_as_token_ids"), True),
        }
        with _calling(peer):
            async with self._http.stream("POST", _url(peer), json=body) as response:
                if not response.is_success:
                    _check(peer, json.loads(await response.aread()), response.status_code)
                async with contextlib.aclosing(EventSource(response).aiter_sse()) as events:
                    async for event in events:
                        for token in _tokens_in(event, peer, sampling.logprobs):
                            yield token
                            if token.finish_reason:
                                return
        raise PeerLostError(f"{peer.id} ended the answer early")

    async def close(self) -> None:
        await self._http.aclose()


def _url(peer: coordinator_pb2.Peer) -> str:
    return f"http://{peer.http_address}/v1/completions"


def _seed(request: pb.GenerateRequest) -> int | None:
    if not request.sampling.HasField("seed"):
        return None
    seed = (
        request.sampling.seed ^ request.generated
    )  # vLLM cannot skip what a seed has drawn, so a resume takes another
    return 2**63 - 1 if seed == -1 else seed  # to vLLM, -1 is no seed


def _prompt(request: pb.GenerateRequest) -> Json:
    return {"prompt": list(request.tokens), "cache_salt": request.cache_salt or None}


@contextlib.contextmanager
def _calling(peer: coordinator_pb2.Peer) -> Iterator[None]:
    try:
        yield
    except (httpx.HTTPError, json.JSONDecodeError) as error:
        raise PeerLostError(f"{peer.id} was lost: {type(error).__name__}: {error}") from None


def _check(peer: coordinator_pb2.Peer, body: Json, status: int) -> None:
    if status != 200 or "error" in body:
        error = body.get("error", body)
        message, code = (error.get("message"), error.get("code")) if isinstance(error, dict) else (error, status)
        raise RequestError(str(message)) if code == 400 else DisaggError(f"{peer.id} failed: {message}")


def _tokens_in(event: ServerSentEvent, peer: coordinator_pb2.Peer, top: int) -> list[pb.Token]:
    if event.data == "[DONE]":
        return []
    chunk = event.json()
    _check(peer, chunk, 200)
    return _tokens(chunk["choices"][0], top)


def _tokens(choice: Json, top: int) -> list[pb.Token]:
    tokens, logprobs = [pb.Token(id=token) for token in choice.get("token_ids") or ()], choice.get("logprobs") or {}
    for index, token in enumerate(tokens if logprobs else ()):
        token.logprob = logprobs["token_logprobs"][index]
        ranked = sorted(logprobs["top_logprobs"][index].items(), key=lambda pair: -pair[1])[:top]
        token.top.extend(pb.Logprob(token=int(name.removeprefix("token_id:")), logprob=value) for name, value in ranked)
    if tokens and choice.get("finish_reason") in ("stop", "length"):
        tokens[-1].finish_reason = choice["finish_reason"]
    return tokens
