"""Races `disagg indexer` with Dynamo's: .venv/bin/python scripts/compare_dynamo.py PYTHON_WITH_DYNAMO

Dynamo's listens on every interface, so run this in a network namespace that has only loopback. Each indexer takes
1,048,576 blocks of 128 tokens in events of 64, and then both answer the same queries in turns. Last, both take the same
random stores and removals on several ranks, and must give the same scores.
"""

import contextlib
import http.client
import itertools
import json
import os
import random
import socket
import statistics
import subprocess
import sys
import time

import msgspec
import numpy as np
import psutil
import zmq

BLOCK = 128  # tokens
BLOCKS = 64  # in an event
EVENTS = 1024  # in a wave
WAVES = 16
rng = np.random.default_rng(0)


def stored(hashes, parent, tokens, size=BLOCK, medium="GPU"):
    fields = {"block_hashes": hashes, "parent_block_hash": parent, "token_ids": tokens, "block_size": size}
    return {"type": "BlockStored", **fields, "lora_id": None, "medium": medium, "lora_name": None}


def prompt_and_batch(blocks):
    tokens = rng.integers(0, 150_000, blocks * BLOCK).tolist()
    event = stored(rng.integers(0, 2**64, blocks, np.uint64).tolist(), None, tokens)
    return tokens, msgspec.msgpack.encode([1.0, [event], 0])


def query(tokens, model="big"):
    return msgspec.json.encode({"token_ids": tokens, "model_name": model})


class Indexer:
    def __init__(self, command, port):
        self.process = psutil.Popen(
            [*command, "--port", str(port)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        while socket.socket().connect_ex(("127.0.0.1", port)):
            time.sleep(0.05)
        self._port = port
        self._sequences = {}  # by publisher
        self.reconnect()

    def reconnect(self):
        self._http = http.client.HTTPConnection("127.0.0.1", self._port)

    def post(self, path, body):
        self._http.request("POST", path, body, {"content-type": "application/json"})
        return json.loads(self._http.getresponse().read())

    def follow(self, model, size, instance, rank=0):
        publisher = zmq.Context.instance().socket(zmq.XPUB)
        publisher.sndhwm = 0
        publisher.linger = 0
        endpoint = f"tcp://127.0.0.1:{publisher.bind_to_random_port('tcp://127.0.0.1')}"
        names = {"instance_id": instance, "dp_rank": rank, "model_name": model}
        reply = self.post("/register", json.dumps(names | {"endpoint": endpoint, "block_size": size}))
        assert reply == {"status": "ok"}
        publisher.recv()
        time.sleep(0.3)
        return publisher

    def publish(self, publisher, payload):
        sequence = self._sequences.get(publisher, -1) + 1
        self._sequences[publisher] = sequence
        publisher.send_multipart([b"", sequence.to_bytes(8), payload], copy=False)

    def await_hit(self, tokens):
        body = query(tokens)
        while self.post("/query", body)["scores"].get("1", {}).get("0") != len(tokens):
            time.sleep(0.02)


def ingest(indexer, waves, longest):
    indexer.reconnect()
    publisher = indexer.follow("big", BLOCK, 1)
    before = indexer.process.memory_info().rss
    started = time.perf_counter()
    for last_prompt, payloads in waves:
        for payload in payloads:
            indexer.publish(publisher, payload)
        indexer.await_hit(last_prompt)
    seconds = time.perf_counter() - started
    count = WAVES * EVENTS * BLOCKS
    indexer.publish(publisher, longest[1])
    indexer.await_hit(longest[0])
    time.sleep(1)
    rss = indexer.process.memory_info().rss
    return f"{count / seconds:,.0f} blocks/s, {(rss - before) / count:.0f} B/block, RSS {rss >> 20} MiB"


def tokens_of(prompt):
    """A block of four equal tokens for each value."""
    return [value for value in prompt for _ in range(4)]


def store_and_evict(held, prompt, chance):
    """The events of a rank that stores `prompt` and then, as engines do, evicts a leaf. `held` has its prefixes."""
    known = len(prompt)
    while known and prompt[:known] not in held:
        known -= 1
    new = [prompt[:count] for count in range(known + 1, len(prompt) + 1)]
    events = []
    if new:
        parent = hash(prompt[:known]) if known else None
        events.append(stored([hash(prefix) for prefix in new], parent, tokens_of(prompt[known:]), 4))
    held.update(new)
    leaf = chance.choice(sorted(held - {prefix[:-1] for prefix in held}))
    held.remove(leaf)
    events.append({"type": "BlockRemoved", "block_hashes": [hash(leaf)], "medium": "GPU"})
    return events


def compare_scores(ours, theirs):
    chance = random.Random(0)
    held = {(instance, rank): set() for instance in (2, 3, 4) for rank in (0, 1)}
    publishers = {}
    for indexer in (ours, theirs):
        indexer.reconnect()
        for instance, rank in held:
            publishers[indexer, instance, rank] = indexer.follow("small", 4, instance, rank)
    prompts = [tuple(chance.choices(range(3), k=chance.randint(1, 8))) for _ in range(2000)]
    for prompt in prompts[:1500]:
        instance, rank = chance.choice(list(held))
        events = store_and_evict(held[instance, rank], prompt, chance)
        for indexer in (ours, theirs):
            indexer.publish(publishers[indexer, instance, rank], msgspec.msgpack.encode([1.0, events, rank]))
    time.sleep(2)
    equal = 0
    for prompt in prompts:
        body = query(tokens_of(prompt), "small")
        if ours.post("/query", body) == theirs.post("/query", body):
            equal += 1
    return f"{equal} of {len(prompts)} whole replies are equal"


def time_queries(indexers, tokens):
    """Each one's median, in ms. They take turns of 25 queries."""
    body = query(tokens)
    times = {name: [] for name in indexers}
    for indexer in indexers.values():
        indexer.reconnect()
    for _, name, _ in itertools.product(range(20), indexers, range(25)):
        started = time.perf_counter()
        assert indexers[name].post("/query", body)["scores"]["1"]["0"] == len(tokens)
        times[name].append((time.perf_counter() - started) * 1e3)
    return {name: round(statistics.median(ms), 2) for name, ms in times.items()}


def wave():
    payloads = [prompt_and_batch(BLOCKS)[1] for _ in range(EVENTS - 1)]
    tokens, last = prompt_and_batch(BLOCKS)
    return tokens, [*payloads, last]


waves = [wave() for _ in range(WAVES)]
longest = prompt_and_batch(1024)
commands = {
    "disagg": [sys.executable, "-m", "disagg", "indexer"],
    "Dynamo": [sys.argv[1], "-c", "import sys, dynamo._core as core; core.run_kv_indexer(sys.argv[1:])"],
}
commands["Dynamo, one thread"] = [*commands["Dynamo"], "--threads", "1"]
zmq.Context.instance().linger = 0
with contextlib.ExitStack() as stack:
    indexers = {}
    for port, (name, command) in enumerate(commands.items(), 18090):
        indexers[name] = Indexer(command, port)
        stack.callback(indexers[name].process.kill)
        print(f"{name}: {ingest(indexers[name], waves, longest)}", flush=True)
    for tokens in (waves[3][0], longest[0]):
        print(f"/query p50, {len(tokens)} tokens: {time_queries(indexers, tokens)}", flush=True)
    print(compare_scores(indexers["disagg"], indexers["Dynamo"]), flush=True)
os._exit(0)  # past the publishers' sockets
