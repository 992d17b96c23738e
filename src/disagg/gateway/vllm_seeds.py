"""Resumes a seeded answer on vLLM, which cannot skip the random numbers that the answer has already drawn."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Sequence

from disagg.gateway.vllm_http import VllmClient
from disagg.v1 import worker_pb2 as pb


def must_start_over(request: pb.GenerateRequest) -> bool:
    """Such a request takes no handoff, since prefill would compute the answer so far as part of the prompt."""
    is_seeded = request.sampling.HasField("seed") and request.sampling.temperature > 0
    return is_seeded and request.generated > 0 and bool(request.pairing.decode.http_address)


async def start_over(client: VllmClient, request: pb.GenerateRequest) -> AsyncGenerator[pb.Token, None]:
    """Generate the answer again from its seed, and give what follows the tokens that the client has.

    If rounding on this worker leads to other tokens, no run can repeat the first. The answer then goes on from the
    client's tokens, with another seed.
    """
    original = pb.GenerateRequest()
    original.CopyFrom(request)
    del original.tokens[-request.generated :]
    original.generated = 0
    if original.sampling.max_tokens:
        original.sampling.max_tokens += request.generated
    async with contextlib.aclosing(client.decode(original, None)) as tokens:
        if await _begins_with(tokens, request.tokens[-request.generated :]):
            async for token in tokens:
                yield token
            return
    async with contextlib.aclosing(client.decode(request, None)) as tokens:
        async for token in tokens:
            yield token


async def _begins_with(tokens: AsyncIterator[pb.Token], expected: Sequence[int]) -> bool:
    for token_id in expected:
        token = await anext(tokens)
        if token.id != token_id or token.finish_reason:
            return False
    return True
