"""No request keeps a worker's event loop, and with it the other clients and the heartbeats, to itself."""

import asyncio
import json
import threading

import httpx
import pytest

from disagg.config.schema import Config
from disagg.engines.reference.api.app import WorkerApi
from disagg.engines.reference.api.choices import ChoiceTasks
from disagg.engines.reference.api.replies import ChatReply
from disagg.engines.reference.api.requests import ChatRequest
from disagg.engines.reference.api.text import LONG_TEXT
from disagg.engines.reference.api.tokens import Logprob, Token

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, "ignore_eos": True}


class InstantService:
    """It has every token at once, as a worker does whose client has fallen behind."""

    max_tokens = 4096

    def check(self, prompt, max_tokens):
        pass

    def submit(self, choices):
        tasks = ChoiceTasks()
        for choice in choices:
            tasks.start(self._generate(choice, tasks), release=lambda: None)
        return tasks

    async def _generate(self, choice, tasks):
        top = [Logprob(token, -1.0) for token in range(choice.sampling.top_logprobs)]
        for left in reversed(range(choice.sampling.max_tokens)):
            for delta in choice.output.add(Token(65, -1.0, top, None if left else "length")):
                tasks.put(delta)


@pytest.fixture
def client(llama, load_tokenizer):
    api = WorkerApi(Config(), "decode", load_tokenizer(llama), InstantService())
    yield httpx.AsyncClient(transport=httpx.ASGITransport(api.app), base_url="http://worker")
    api.stop()


def test_small_requests_are_served_while_any_number_of_large_bodies_are_parsed(client, monkeypatch):
    release, parse = threading.Event(), ChatRequest.parse

    def held_parse(body):
        if len(body) > LONG_TEXT:
            assert release.wait(60), "the small request was never served"
        return parse(body)

    async def run():
        malformed = json.dumps({"messages": [1] * LONG_TEXT})
        large = [asyncio.create_task(client.post("/v1/chat/completions", content=malformed)) for _ in range(40)]
        await asyncio.sleep(0.1)
        small = await client.post("/v1/chat/completions", json=CHAT)
        release.set()
        return small, await asyncio.gather(*large)

    monkeypatch.setattr(ChatRequest, "parse", held_parse)
    small, large = asyncio.run(run())
    assert small.status_code == 200
    assert {response.json()["error"]["message"] for response in large} == {"messages.0: Input should be an object."}


@pytest.mark.parametrize("stream", [False, True])
def test_a_large_reply_is_built_a_little_in_each_turn_of_the_loop(client, monkeypatch, stream):
    turn, tokens_by_turn, choices_by_turn = [0], {}, {}

    def count(method, by_turn):
        original = getattr(ChatReply, method)

        def counted(*arguments, **options):
            by_turn[turn[0]] = by_turn.get(turn[0], 0) + 1
            return original(*arguments, **options)

        monkeypatch.setattr(ChatReply, method, counted)

    async def run():
        body = CHAT | {"n": 20, "max_tokens": 100, "logprobs": True, "top_logprobs": 5, "stream": stream}
        posting = asyncio.create_task(client.post("/v1/chat/completions", json=body))
        while not posting.done():
            turn[0] += 1
            await asyncio.sleep(0)
        return posting.result()

    count("_logprobs", tokens_by_turn)
    count("_content", choices_by_turn)
    response = asyncio.run(run())
    assert sum(tokens_by_turn.values()) == response.text.count("top_logprobs") == 2000
    assert max(tokens_by_turn.values()) <= 20
    if not stream:
        assert [len(choice["logprobs"]["content"]) for choice in response.json()["choices"]] == [100] * 20
        assert max(choices_by_turn.values()) == 1
