"""A cluster of vLLM pools answers as one vLLM server does. Both get the same requests in the same order."""

import contextlib
import re
from dataclasses import dataclass

import httpx
import openai
import pytest
from support import vision_model
from support.commands import up, write_config
from support.replies import ask, assert_equal, client_for, comparable
from support.vllm_requests import (
    A_CHAT,
    CHAT,
    COMPLETIONS,
    GREEDY,
    KINDS,
    MESSAGES,
    RESPONSES,
    STORY,
    Kind,
    Route,
    about_images,
    image_url,
)
from support.vllm_servers import POOL, REAL_SERVERS, Server
from support.waiting import eventually

pytestmark = REAL_SERVERS


@dataclass(frozen=True)
class Clients:
    single: openai.OpenAI
    cluster: openai.OpenAI

    def compare(self, path, body):
        """The cluster's reply, which must equal the single server's."""
        expected = ask(self.single, path, body)
        reply = ask(self.cluster, path, body)
        assert_equal(reply, expected)
        return reply


@pytest.fixture(scope="module")
def clients(tmp_path_factory):
    folder = tmp_path_factory.mktemp("differential")
    model = folder / "model"
    vision_model.write_model(model)
    vision_model.write_adapter(folder / "adapter")
    arguments = vision_model.serving_arguments(folder / "adapter")
    pool = POOL | {"vllm_args": POOL["vllm_args"] + arguments}
    config = write_config(folder, model={"name": model, "dtype": "float32"}, prefill=pool, decode=pool)
    with contextlib.ExitStack() as stack:
        single = stack.enter_context(Server(model, None, None, *arguments, "--enable-prompt-tokens-details"))
        _, url = stack.enter_context(up(config))
        single.wait_until_ready()
        yield Clients(stack.enter_context(client_for(single.url)), stack.enter_context(client_for(url)))


def reports_in(reply, path):
    """The `disagg` objects, each of which must be in its place."""
    if reply.body is not None:
        choices = reply.body.get("choices", [])
        holders = [reply.body, *choices] if len(choices) > 1 else [reply.body]
    elif path == RESPONSES:
        holders = [reply.chunks[-1]["response"]]
    elif path == MESSAGES:
        holders = [chunk for chunk in reply.chunks if chunk["type"] == "message_delta"]
    else:
        holders = [chunk for chunk in reply.chunks if is_an_ending(chunk)]
    assert holders
    assert all("disagg" in holder for holder in holders), holders
    return [holder["disagg"] for holder in holders]


def is_an_ending(chunk):
    return not chunk["choices"] or any(choice.get("finish_reason") for choice in chunk["choices"])


def assert_routed(reply, path, route):
    if route is Route.NO_GENERATION:
        assert all("disagg" not in holder for holder in (reply.body or {}, *reply.chunks))
        return
    for report in reports_in(reply, path):
        assert report["fallback"] is None, report
        if report["decode_cached_tokens"] and report["recomputed_tokens"] == 1 and "local" in report:
            assert report["local"] == "Decode has the prompt in its own cache."
        elif route is Route.HANDOFF:
            assert report["transport"], report
            assert report["recomputed_tokens"] == 1, report
            assert "local" not in report
        else:
            assert report["transport"] is None, report
            assert " " in report["local"], "it must be a sentence"


def as_text(reply):
    return "\n".join(f"{path} {value!r}" for path, value in sorted(comparable(reply).items()))


def without_cache_counts(reply):
    return {path: value for path, value in comparable(reply).items() if "cache" not in path}


def cached_tokens(reply):
    return reply.body["usage"]["prompt_tokens_details"]["cached_tokens"]


def requests():
    for kind in KINDS:
        name = f"{kind.path.removeprefix('/v1').removeprefix('/')}: {kind.name}"
        yield pytest.param(kind, False, id=name)
        if kind.streams:
            yield pytest.param(kind, True, id=f"{name}, streamed")


@pytest.mark.parametrize(("kind", "stream"), list(requests()))
def test_a_cluster_answers_as_one_server_does_when_cold_and_again(clients, kind, stream):
    replies = [clients.compare(kind.path, kind.body(stream)) for _ in range(2)]

    cold = replies[0]
    errors = [chunk["error"] for chunk in cold.chunks if "error" in chunk]  # vLLM finds some once a stream has begun
    assert (errors[0]["code"] if errors else cold.status) == kind.status, cold.body
    assert re.search(kind.shows, as_text(cold)), as_text(cold)
    if kind.fields:
        salted = kind.body(stream, with_fields=False) | {"cache_salt": "apart"}
        plain = ask(clients.single, kind.path, salted)
        assert plain.status == 200, plain.body
        assert without_cache_counts(plain) != without_cache_counts(cold), "the fields make no difference"
    for reply in replies:
        assert_routed(reply, kind.path, kind.route)


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
@pytest.mark.parametrize(
    "options",
    [None, {"include_usage": False}, {"include_usage": True, "continuous_usage_stats": True}],
    ids=["none", "no usage", "continuous usage"],
)
def test_a_stream_has_the_usage_that_was_asked_for(clients, path, options):
    prompt = {"messages": A_CHAT["messages"]} if path == CHAT else {"prompt": "{tag} " + STORY}
    body = Kind(str(options), path, GREEDY | prompt | {"stream_options": options}).body(stream=True)
    reply = clients.compare(path, body)
    assert_routed(reply, path, Route.HANDOFF)
    assert {bool(chunk.get("usage")) for chunk in reply.chunks} == {options is not None and options["include_usage"]}


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({}, {"model": "pirate"}),
        (about_images(image_url(2)), about_images(image_url(3))),
    ],
    ids=["another adapter", "another image"],
)
def test_the_same_tokens_with_other_contents_miss_the_cache_and_get_another_answer(clients, request, first, second):
    base = A_CHAT | {"return_token_ids": True}
    bodies = [Kind(request.node.name, CHAT, base | fields).body(stream=False) for fields in (first, second)]
    before, after = (clients.compare(CHAT, body) for body in bodies)
    assert before.body["prompt_token_ids"] == after.body["prompt_token_ids"]
    assert before.body["choices"][0]["token_ids"] != after.body["choices"][0]["token_ids"]
    assert cached_tokens(after) == 0
    assert_routed(after, CHAT, Route.HANDOFF)


def test_cached_tokens_are_those_that_no_worker_computed(clients):
    def complete(prompt, **fields):
        body = GREEDY | {"prompt": prompt, "return_token_ids": True, "ignore_eos": True} | fields
        reply = clients.compare(COMPLETIONS, body)
        assert_routed(reply, COMPLETIONS, Route.HANDOFF)
        return reply

    prompt = list(range(20000, 20100))
    cold = complete(prompt, max_tokens=70)
    assert cached_tokens(cold) == 0
    assert cached_tokens(complete(prompt)) == 96
    assert cached_tokens(complete(prompt[:70] + prompt[:30])) == 64
    assert cached_tokens(complete(prompt, cache_salt="another")) == 0
    assert cached_tokens(complete([prompt, prompt[:70], [8, 9]], n=2, temperature=1, seed=1)) == 96 + 64
    next_turn = prompt + cold.body["choices"][0]["token_ids"] + [5, 6, 7]
    reply = ask(clients.cluster, COMPLETIONS, GREEDY | {"prompt": next_turn})
    assert reply.body["disagg"]["decode_cached_tokens"] == 160
    assert cached_tokens(reply) == 96, "only decode has the last answer, so prefill computes it"


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({}, {"model": "pirate"}),
        ({"model": "pirate"}, {}),
        ({"cache_salt": "ann"}, {"cache_salt": "bob"}),
        (about_images(image_url(4)), about_images(image_url(5))),
    ],
    ids=["to an adapter", "from an adapter", "another salt", "another image"],
)
def test_a_proxy_gets_a_handoff_under_a_lease_only_between_the_same_contents(clients, request, first, second):
    def status():
        return httpx.get(str(clients.cluster.base_url.join("/status")), trust_env=False).json()

    def hand_off(for_prefill, for_decode):
        leased = for_prefill | {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
        offer = ask(prefill, CHAT, leased).body["kv_transfer_params"]
        return ask(decode, CHAT, for_decode | {"kv_transfer_params": offer})

    urls = {worker["role"]: worker["url"] for worker in status()["workers"]}
    ours, theirs = (Kind(request.node.name, CHAT, A_CHAT | fields).body(stream=False) for fields in (first, second))
    before = status()["handoffs"]
    with client_for(urls["prefill"]) as prefill, client_for(urls["decode"]) as decode:
        assert hand_off(ours, theirs).status == 500
        matched = hand_off(ours, ours)
    assert matched.body["choices"] == ask(clients.single, CHAT, ours).body["choices"]
    after = status()["handoffs"]
    assert after["refused"]["CONTENT_MISMATCH"] == before["refused"].get("CONTENT_MISMATCH", 0) + 1
    assert after["validated"] == before["validated"] + 1
    eventually(lambda: not any(worker["blocks_in_use"] for worker in status()["workers"]))
