"""Every field of a request is obeyed, cannot change the answer, or is refused by name."""

import asyncio
import json

import httpx
import pytest

from disagg.engines.reference.api.requests import ChatRequest, CompletionRequest
from disagg.errors import RequestError
from disagg.gateway.vllm_http import VllmClient
from disagg.v1 import worker_pb2 as pb

QUESTION = {"role": "user", "content": "Hi"}
BODIES = {CompletionRequest: {"prompt": "Hi"}, ChatRequest: {"messages": [QUESTION]}}


def parse(kind, **fields):
    return kind.parse(json.dumps(BODIES[kind] | fields).encode())


@pytest.mark.parametrize("kind", BODIES)
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("structured_outputs", {"choice": ["yes", "no"]}),
        ("guided_json", {}),
        ("allowed_token_ids", [1]),
        ("bad_words", ["no"]),
        ("chat_template", "{{ 1 }}"),
        ("truncate_prompt_tokens", 5),
        ("prompt_logprobs", 0),
        ("tool_choice", "required"),
        ("never_heard_of", False),
    ],
)
def test_a_field_that_is_not_obeyed_is_refused_by_name(kind, name, value):
    with pytest.raises(RequestError, match=f"^{name} is not supported") as refusal:
        parse(kind, **{name: value})
    assert refusal.value.param == name


@pytest.mark.parametrize(
    ("kind", "fields", "path"),
    [
        (CompletionRequest, {"continue_final_message": True}, "continue_final_message"),
        (ChatRequest, {"add_special_tokens": True}, "add_special_tokens"),
        (ChatRequest, {"stream_options": {"new": 1}}, "stream_options.new"),
        (ChatRequest, {"messages": [QUESTION, QUESTION | {"tool_calls": [{}]}]}, "messages.1.tool_calls"),
        (ChatRequest, {"messages": [QUESTION | {"prefix": True}]}, "messages.0.prefix"),
        (
            ChatRequest,
            {"messages": [QUESTION | {"content": [{"type": "text", "text": "Hi", "image_url": "x"}]}]},
            "messages.0.content.0.image_url",
        ),
    ],
)
def test_nested_fields_and_those_of_the_other_route_are_refused_too(kind, fields, path):
    with pytest.raises(RequestError, match=f"^{path} is not supported"):
        parse(kind, **fields)


@pytest.mark.parametrize("kind", BODIES)
def test_what_clients_send_by_default_changes_nothing(kind):
    defaults = {"n": 1, "best_of": 1, "top_p": 1, "top_k": -1, "logit_bias": {}, "echo": False, "tools": []}
    penalties = {"frequency_penalty": 0, "presence_penalty": 0.0, "repetition_penalty": 1.0}
    records = {"user": "ann", "metadata": {"run": "1"}, "store": True, "service_tier": "auto", "priority": 0}
    nulls = dict.fromkeys(("stop", "seed", "logprobs", "structured_outputs", "reasoning_effort", "never_heard_of"))
    options = {"include_usage": True, "continuous_usage_stats": True, "include_obfuscation": False}
    request = parse(kind, **defaults, **penalties, **records, **nulls, tool_choice="auto", stream_options=options)
    assert request.sampling(0) == parse(kind).sampling(0)


def test_a_reply_can_be_sent_back_as_the_openai_client_dumps_it():
    unset = dict.fromkeys(("refusal", "audio", "function_call", "reasoning"))
    content = [{"type": "text", "text": "a", "cache_control": {"type": "ephemeral"}}, {"type": "text", "text": "b"}]
    message = {"role": "assistant", "content": content, "annotations": [], "tool_calls": [], **unset}
    assert parse(ChatRequest, messages=[message]).messages[0].turn() == {"role": "assistant", "content": "a\nb"}


def test_vllm_is_left_no_sampling_parameter_to_take_from_the_checkpoint(monkeypatch):
    bodies = []

    async def refuse(transport, request):
        bodies.append(json.loads(request.content))
        return httpx.Response(400, json={"error": {"message": "seen", "code": 400}})

    monkeypatch.setattr(httpx.AsyncHTTPTransport, "handle_async_request", refuse)
    request = pb.GenerateRequest(tokens=[1], sampling=parse(CompletionRequest, seed=-1).sampling(0))
    request.pairing.decode.http_address = "127.0.0.1:1"

    async def decode():
        await anext(VllmClient(1, None).decode(request, None))

    with pytest.raises(RequestError, match="seen"):
        asyncio.run(decode())
    neutral = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "max_tokens": 16}
    neutral |= {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
    assert {name: bodies[0].get(name) for name in neutral} == neutral
    assert bodies[0]["seed"] not in (None, -1), "vLLM takes both to mean no seed"
