"""Server-sent events, as the gateway writes them and as it reads vLLM's."""

import asyncio
import json

import pytest
from starlette.responses import Response

from disagg.engines.reference.api.replies import DONE, event
from disagg.errors import DisaggError, PeerLostError
from disagg.gateway.vllm_http import VllmClient
from disagg.net import web
from disagg.net.addresses import bind
from disagg.v1 import worker_pb2


def test_an_event_is_one_line_whatever_its_text():
    assert event({"text": "a\n\u2028\x85é"}) == b'data: {"text":"a\\n\\u2028\\u0085\\u00e9"}\n\n'
    assert DONE == b"data: [DONE]\n\n"


def chunk(token, text="", finish_reason=None):
    """vLLM does not escape what is not ASCII."""
    choice = {"text": text, "token_ids": [token], "finish_reason": finish_reason}
    return f"data: {json.dumps({'choices': [choice]}, ensure_ascii=False)}\n\n"


async def tokens_from(stream):
    with bind("127.0.0.1:0", "address") as listener:
        leave = asyncio.Event()
        serving = asyncio.create_task(web.serve(Response(stream, media_type="text/event-stream"), listener, leave))
        request = worker_pb2.GenerateRequest(
            pairing={"decode": {"http_address": f"127.0.0.1:{listener.getsockname()[1]}"}}
        )
        client = VllmClient(60, None)
        try:
            return [token.id async for token in client.decode(request, None)]
        finally:
            await client.close()
            leave.set()
            await serving


def test_a_unicode_line_separator_in_the_text_does_not_end_an_event():
    stream = chunk(1, "\u2028") + ": ping\n\n" + chunk(2, "\x85", "length") + "data: [DONE]\n\n"
    assert asyncio.run(tokens_from(stream)) == [1, 2]


@pytest.mark.parametrize(
    ("ending", "kind", "message"),
    [
        ("data: [DONE]\n\n", PeerLostError, "ended the answer early"),
        ('data: {"choi', PeerLostError, "ended the answer early"),
        ('data: {"error": {"message": "no memory", "code": 500}}\n\n', DisaggError, "no memory"),
    ],
)
def test_a_stream_that_does_not_finish_its_answer_is_an_error(ending, kind, message):
    with pytest.raises(kind, match=message):
        asyncio.run(tokens_from(chunk(1) + ending))
