"""Replies of the OpenAI API, reduced to what must not depend on the server that gave them or on timing."""

import contextlib
import itertools
import json
import re
from dataclasses import dataclass

import httpx2
import openai
import pytest

LOGPROB_TOLERANCE = 1e-3  # float32 sums differ with how tokens were batched

_IDS = {"id", "item_id", "call_id", "request_id", "signature", "system_fingerprint"}  # the last is a config's id
_RANDOM_PART = re.compile(r"[0-9a-f]{8,}")
_FIELD_COUNT = re.compile(r"<dict of \d+ items>")  # in vLLM's validation errors. It counts the gateway's field too
_TIMES = {"created", "created_at", "completed_at"}
_GROWING_TEXTS = {"text", "content", "reasoning", "arguments", "delta", "thinking", "partial_json"}
_GROWING_LISTS = {"token_ids", "tokens", "token_logprobs", "top_logprobs", "text_offset", "content", "logprobs"}


@dataclass(frozen=True)
class Event:
    name: str | None
    data: dict | str


@dataclass(frozen=True)
class Reply:
    """A stream has `events`, and any other reply a `body`."""

    status: int
    content_type: str
    body: dict | None
    events: list[Event]

    @property
    def chunks(self):
        return [event.data for event in self.events if isinstance(event.data, dict)]


def client_for(url):
    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, timeout=240, http_client=http)


def ask(client, path, body):
    """Send `body` with the client's own method for `path`, if it has one. None is a GET, and bytes go as they are."""
    try:
        response = _send(client, path, body)
    except openai.APIStatusError as error:
        response = error.response
    content_type = response.headers["content-type"]
    if content_type.startswith("text/event-stream"):
        return Reply(response.status_code, content_type, None, _events_of(response.text))
    return Reply(response.status_code, content_type, response.json(), [])


def _send(client, path, body):
    url = str(client.base_url.join(path))
    if body is None:
        return client.get(url, cast_to=httpx2.Response)
    if isinstance(body, bytes):
        return client.post(url, cast_to=httpx2.Response, content=body)
    resources = {
        "/v1/chat/completions": (client.chat.completions, "messages"),
        "/v1/completions": (client.completions, "prompt"),
        "/v1/responses": (client.responses, "input"),
    }
    resource, prompt_field = resources.get(path, (None, None))
    if prompt_field not in body or "model" not in body:
        return client.post(url, cast_to=httpx2.Response, body=body)
    arguments = {name: body[name] for name in ("model", "stream", prompt_field) if name in body}
    raw = resource.with_raw_response.create(**arguments, extra_body=body)
    raw.http_response.read()
    parsed = raw.parse()
    if body.get("stream"):
        with contextlib.suppress(openai.APIError):  # for an error event, which is compared like any other
            assert list(parsed), "the client read no chunk"
    return raw.http_response


def _events_of(text):
    assert text.endswith("\n\n"), "the last event is unfinished"
    events = []
    for block in text.removesuffix("\n\n").split("\n\n"):
        fields = dict(line.split(": ", 1) for line in block.split("\n"))
        data = fields["data"]
        events.append(Event(fields.get("event"), data if data == "[DONE]" else json.loads(data)))
    return events


def comparable(reply):
    """Each of the reply's values, by its path. It has no `disagg`, times, random ids or boundaries between chunks."""
    ids = {}
    values = {"status": reply.status, "content-type": reply.content_type}
    if reply.body is not None:
        values |= _flatten(_mask(reply.body, ids), "body")
    numbers = [chunk["sequence_number"] for chunk in reply.chunks if "sequence_number" in chunk]
    assert numbers == list(range(len(numbers)))
    for position, (_, events) in enumerate(itertools.groupby(reply.events, _what_it_continues)):
        joined = {}
        for event in events:
            _join(joined, _mask(event.data, ids), f"{position}:{event.name or 'data'}")
        for path, value in joined.items():
            values |= _flatten(value, path)
    return values


def assert_equal(reply, expected):
    ours = comparable(reply)
    theirs = comparable(expected)
    assert ours["status"] == theirs["status"], reply.body
    paths = ours.keys() | theirs.keys()
    if any("choices.1." in path for path in paths):  # vLLM gives one choice's counts, and the gateway all prompts'
        paths = {path for path in paths if "cache" not in path}
    differences = {}
    for path in sorted(paths):
        value = ours.get(path, "<absent>")
        wanted = theirs.get(path, "<absent>")
        if isinstance(wanted, float) and "logprob" in path:
            is_equal = value == pytest.approx(wanted, abs=LOGPROB_TOLERANCE)
        else:
            is_equal = value == wanted and type(value) is type(wanted)
        if not is_equal:
            differences[path] = f"{path}: {value!r}, where one server gives {wanted!r}"
    assert not differences, "\n".join(list(differences.values())[:20])


def _mask(value, ids, key=None):
    """Ids keep their prefixes and are numbered as they appear, so that it still shows which are the same."""
    if isinstance(value, dict):
        return {name: _mask(item, ids, name) for name, item in value.items() if name != "disagg"}
    if isinstance(value, list):
        return [_mask(item, ids) for item in value]
    if key in _IDS and isinstance(value, str):
        return _RANDOM_PART.sub(lambda found: ids.setdefault(found[0], f"<{len(ids)}>"), value)
    if key == "message" and isinstance(value, str):
        return _FIELD_COUNT.sub("<dict>", value)
    if key in _TIMES or key == "sequence_number":
        return type(value).__name__
    return value


def _flatten(value, path):
    if isinstance(value, dict) and value:
        children = value.items()
    elif isinstance(value, list) and value:
        children = enumerate(value)
    else:
        return {path: value}
    flat = {}
    for name, child in children:
        flat |= _flatten(child, f"{path}.{name}")
    return flat


def _what_it_continues(event):
    """Events in a row for which this is the same might have come as one."""
    data = event.data
    if not isinstance(data, dict):
        return object()
    if data.get("choices"):
        return "choices"
    if event.name and event.name.endswith("delta") and event.name != "message_delta":
        return (event.name, data.get("index"), data.get("output_index"), data.get("content_index"))
    return object()


def _join(joined, value, path):
    """Add a chunk. Every path that any chunk has is kept. One that does not grow keeps each value that it took."""
    key = path.rpartition(".")[2]
    if key == "usage" and value is None:  # OpenAI's chunks and the gateway's have this, and vLLM's do not
        return
    seen = joined.setdefault(path, [])
    if value is None:
        return
    if isinstance(value, dict):
        for name, item in value.items():
            _join(joined, item, f"{path}.{name}")
    elif key in ("choices", "tool_calls"):
        for item in value:
            _join(joined, item, f"{path}.{item['index']}")
    elif isinstance(value, str) and key in _GROWING_TEXTS:
        seen[:] = ["".join([*seen, value])]
    elif isinstance(value, list) and key in _GROWING_LISTS:
        seen.extend(value)
    elif path.endswith(("usage.completion_tokens", "usage.total_tokens")):  # running counts
        seen[:] = [max([*seen, value])]
    elif value not in seen:
        seen.append(value)
