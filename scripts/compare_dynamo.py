"""Races `disagg indexer` with Dynamo's: .venv/bin/python scripts/compare_dynamo.py PYTHON_WITH_DYNAMO

Dynamo's listens on every interface, so run this in a network namespace that has only loopback. Each indexer takes
1,048,576 blocks of 128 tokens in events of 64, and then both answer the same queries in turns. Last, both take the same
random stores and removals on several ranks, and must give the same scores.
"""

import contextlib
import http.client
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

BLOCK, WAVES, EVENTS, BLOCKS = 128, 16, 1024, 64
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
        self._port, self._sequences = port, {}
        self.reconnect()

    def reconnect(self):
        self._http = http.client.HTTPConnection("127.0.0.1", self._port)

    def post(self, path, body):
        self._http.request("POST", path, body, {"content-type": "application/json"})
        return json.loads(self._http.getresponse().read())

    def follow(self, model, size, instance, rank=0):
        publisher = zmq.Context.instance().socket(zmq.XPUB)
        publisher.sndhwm, publisher.linger = 0, 0
        endpoint = f"tcp://127.0.0.1:{publisher.bind_to_random_port('tcp://127.0.0.1')}"
        names = {"instance_id": instance, "dp_rank": rank, "model_name": model}
        assert self.post("/register", json.dumps(names | {"endpoint": endpoint, "block_size": size})) == {
            "status": "ok"
        }
        publisher.recv()
        time.sleep(0.3)
        return publisher

    def publish(self, publisher, payload):
        sequence = self._sequences[publisher] = self._sequences.get(publisher, -1) + 1
        publisher.send_multipart([b"", sequence.to_bytes(8), payload], copy=False)

    def await_hit(self, tokens):
        body = query(tokens)
        while self.post("/query", body)["scores"].get("1", {}).get("0") != len(tokens):
            time.sleep(0.02)


def ingest(indexer, waves, longest):
    indexer.reconnect()
    publisher = indexer.follow("big", BLOCK, 1)
    before, started = indexer.process.memory_info().rss, time.perf_counter()
    for last_prompt, payloads in waves:
        for payload in payloads:
            indexer.publish(publisher, payload)
        indexer.await_hit(last_prompt)
    seconds, count = time.perf_counter() - started, WAVES * EVENTS * BLOCKS
    indexer.publish(publisher, longest[1])
    indexer.await_hit(longest[0])
    time.sleep(1)
    rss = indexer.process.memory_info().rss
    return f"{count / seconds:,.0f} blocks/s, {(rss - before) / count:.0f} B/block, RSS {rss >> 20} MiB"


def compare_scores(indexers):
    """Leaves are removed first, as engines do."""
    for indexer in indexers:
        indexer.reconnect()
    choose, held = random.Random(0), {(instance, rank): set() for instance in (2, 3, 4) for rank in (0, 1)}
    publishers = {(i, key): indexer.follow("small", 4, *key) for i, indexer in enumerate(indexers) for key in held}
    prompts = [tuple(choose.choices(range(3), k=choose.randint(1, 8))) for _ in range(2000)]
    for prompt in prompts[:1500]:
        blocks = held[key := choose.choice(list(held))]
        known = next(count for count in range(len(prompt), -1, -1) if not count or prompt[:count] in blocks)
        new = [prompt[:count] for count in range(known + 1, len(prompt) + 1)]
        tokens, parent = [token for token in prompt[known:] for _ in range(4)], hash(prompt[:known]) if known else None
        blocks.update(new)
        leaf = choose.choice(sorted(blocks - {block[:-1] for block in blocks}))
        blocks.remove(leaf)
        events = [stored(list(map(hash, new)), parent, tokens, 4)] * bool(new)
        events.append({"type": "BlockRemoved", "block_hashes": [hash(leaf)], "medium": "GPU"})
        for i, indexer in enumerate(indexers):
            indexer.publish(publishers[i, key], msgspec.msgpack.encode([1.0, events, key[1]]))
    time.sleep(2)
    bodies = [query([token for token in prompt for _ in range(4)], "small") for prompt in prompts]
    answers = [[indexer.post("/query", body) for indexer in indexers] for body in bodies]
    return f"{sum(ours == theirs for ours, theirs in answers)} of {len(answers)} whole replies are equal"


def wave():
    payloads = [prompt_and_batch(BLOCKS)[1] for _ in range(EVENTS - 1)]
    tokens, last = prompt_and_batch(BLOCKS)
    return tokens, [*payloads, last]


waves, longest = [wave() for _ in range(WAVES)], prompt_and_batch(1024)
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
        body, times = query(tokens), {name: [] for name in indexers}
        for indexer in indexers.values():
            indexer.reconnect()
        for name in [name for _ in range(20) for name in indexers for _ in range(25)]:
            started = time.perf_counter()
            assert indexers[name].post("/query", body)["scores"]["1"]["0"] == len(tokens)
            times[name].append((time.perf_counter() - started) * 1e3)
        print(
            f"/query p50, {len(tokens)} tokens:", {name: round(statistics.median(ms), 2) for name, ms in times.items()}
        )
    print(compare_scores([indexers["disagg"], indexers["Dynamo"]]), flush=True)
os._exit(0)  # past the publishers' sockets
