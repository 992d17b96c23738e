"""Every field of a request is obeyed, cannot change the answer, or is refused by name."""

import json

import pytest
from pydantic import TypeAdapter, ValidationError

from disagg.engines.reference.api.requests import MAX_CONTAINERS, ChatRequest, CompletionRequest
from disagg.errors import RequestError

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
        (ChatRequest, {"kv_transfer_params": {"remote_host": "far"}}, "kv_transfer_params.remote_host"),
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


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        (ChatRequest, {"messages": [1] * 1000}),
        (ChatRequest, {"messages": [{}] * 1000}),
        (ChatRequest, {"messages": [QUESTION | {"content": [1] * 1000}]}),
        (ChatRequest, {"documents": [1] * 1000}),
        (ChatRequest, {"documents": [dict.fromkeys(map(str, range(1000)))]}),
        (ChatRequest, {"stop": [1] * 60}),
        (ChatRequest, {"stop_token_ids": [-1] * 1000}),
        (ChatRequest, {"kv_transfer_params": {"prompt_token_ids": [-1] * 1000}}),
    ],
    ids=lambda value: str(value)[:50],
)
def test_validation_stops_at_the_first_bad_item(kind, fields):
    with pytest.raises(ValidationError) as refusal:
        kind.model_validate_json(json.dumps(BODIES[kind] | fields))
    assert refusal.value.error_count() <= 2, "one for each of a message's required fields"


@pytest.mark.parametrize("prompt", [[[-1] * 1000], [[-1]] * 1000], ids=["tokens", "prompts"])
def test_validation_stops_at_the_first_bad_token_of_a_prompt(prompt):
    with pytest.raises(RequestError, match="token ids from 0 up"):
        parse(CompletionRequest, prompt=prompt)
    with pytest.raises(ValidationError) as refusal:
        TypeAdapter(CompletionRequest.model_fields["prompt"].annotation).validate_python(prompt)
    assert refusal.value.error_count() == 2, "one as strings, and one as token ids"


@pytest.mark.parametrize("item", [[], {}], ids=["arrays", "objects"])
def test_a_body_of_too_many_containers_is_refused_unparsed_even_in_an_ignored_field(item):
    most = MAX_CONTAINERS - 4  # the body, its messages, the one message, and the list itself
    parse(ChatRequest, user="\\", metadata=[item] * most)
    with pytest.raises(RequestError, match=f"limit of {MAX_CONTAINERS} JSON arrays and objects"):
        parse(ChatRequest, user="\\", metadata=[item] * (most + 1))


def test_brackets_and_quotes_in_text_are_not_containers():
    text = '{"a": ["\\", [{' * MAX_CONTAINERS
    assert parse(CompletionRequest, prompt=text).prompt == [text]
