"""A stream that loses its decode worker equals one that does not."""

import json
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.local import LocalCluster
from support.steps import held_at_step
from support.waiting import eventually

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
COMMON = {"max_tokens": 24, "temperature": 0, "ignore_eos": True, "stream": True}
TEXT = {"prompt": "Once upon a time"}
MESSAGES = {"messages": [{"role": "user", "content": "Hello there"}]}
USAGE = {"stream_options": {"include_usage": True}}


@pytest.fixture(scope="module")
def running(llama):
    with LocalCluster(llama, decode={"workers": 2, "prefix_cache": False}, prefill={"prefix_cache": False}) as made:
        yield made


@pytest.fixture
def cluster(running):
    yield running
    eventually(running.is_idle)
    running.restart_stopped_workers()


def stream_of(cluster, path, body, on_chunk=lambda count: None):
    chunks = []
    with cluster.http.stream("POST", path, json=body) as response:
        for line in response.iter_bytes():
            chunks.append(line)
            on_chunk(len(chunks))
    events = b"".join(chunks).decode().split("\n\n")
    assert events[-2:] == ["data: [DONE]", ""]
    return [json.loads(event.removeprefix("data: ")) for event in events[:-2]]


def broken_stream_of(cluster, path, body, step):
    with held_at_step(cluster.pool("decode"), step) as held, ThreadPoolExecutor(1) as threads:
        has_begun = []
        streaming = threads.submit(stream_of, cluster, path, body, has_begun.append)
        eventually(lambda: held and has_begun)
        stopping = ThreadPoolExecutor(1).submit(cluster.stop, held[0])  # which ends once the step is let go
        chunks = streaming.result()
    stopping.result()
    return chunks


def joined(chunks):
    """All that a client makes of a stream, but for the values of log-probabilities."""
    assert len({chunk["id"] for chunk in chunks}) == 1
    parts = defaultdict(list)
    for chunk in chunks:
        parts["usage"] += [chunk["usage"]] if chunk.get("usage") else []
        for choice in chunk["choices"]:
            delta = choice.get("delta", {})
            logprobs = choice.get("logprobs") or {}
            index = choice["index"]
            parts[index, "text"] += choice.get("text") or delta.get("content") or ""
            parts[index, "roles"] += [delta["role"]] if "role" in delta else []
            parts[index, "ends"] += [choice["finish_reason"]] if choice["finish_reason"] else []
            parts[index, "token ids"] += choice.get("token_ids") or []
            parts[index, "offsets"] += logprobs.get("text_offset") or []
            parts[index, "tokens"] += logprobs.get("tokens") or [each["bytes"] for each in logprobs.get("content", ())]
    return parts


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (COMPLETIONS, TEXT | USAGE),
        (COMPLETIONS, TEXT | {"logprobs": 1, "return_token_ids": True}),
        (COMPLETIONS, {"prompt": ["One", "Another one"], "n": 2, "temperature": 1, "seed": 3} | USAGE),
        (CHAT, MESSAGES | USAGE | {"logprobs": True}),
        (CHAT, MESSAGES | {"temperature": 1, "seed": 3}),
    ],
    ids=["text", "tokens", "seeded choices", "chat", "seeded chat"],
)
def test_a_resumed_stream_equals_an_unbroken_one(cluster, path, fields):
    expected = stream_of(cluster, path, COMMON | fields)
    chunks = broken_stream_of(cluster, path, COMMON | fields, step=9)
    assert joined(chunks) == joined(expected)
    assert chunks[-1]["disagg"]["resumes"] == 1


def test_a_stop_string_that_spans_the_loss_still_ends_the_answer(cluster):
    body = COMMON | TEXT | {"max_tokens": 200, "return_token_ids": True}
    whole = joined(stream_of(cluster, COMPLETIONS, body | {"logprobs": 0}))
    tokens = whole[0, "tokens"]
    text = "".join(whole[0, "text"])
    pairs = [(at, tokens[at] + tokens[at + 1]) for at in range(4, len(tokens) - 1)]
    start, stop = next((at, pair) for at, pair in pairs if pair.isascii() and pair not in "".join(tokens[: at + 1]))
    chunks = broken_stream_of(cluster, COMPLETIONS, body | {"stop": stop}, step=start + 2)
    assert "".join(joined(chunks)[0, "text"]) == text[: text.index(stop)]
    assert (joined(chunks)[0, "ends"], chunks[-1]["disagg"]["resumes"]) == (["stop"], 1)
