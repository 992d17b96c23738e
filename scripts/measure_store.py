"""Times the prefix store: .venv/bin/python scripts/measure_store.py

First three ways to find a 131,072-token hit in a real Mooncake store, each from the hashes to its length. Then the
first token of a 2,048-token SmolLM2 prompt on a worker that has never seen it, with and without a store that has.
"""

import contextlib
import itertools
import statistics
import sys
import tempfile
import time
from pathlib import Path

import httpx

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.commands import up, write_config
from support.local import free_address, greedy
from support.oracle import prompt_of
from support.stores import V4, StoredKeys, mooncake

from disagg.contract.reachable import longest_hit
from disagg.store.lookup import look_up
from disagg.store.mooncake import MooncakeBackend

TOKENS = 131_072


def time_lookups(backend):
    store = StoredKeys(V4, TOKENS)
    masked = store.masked()
    backend.put(dict.fromkeys(store.keys(masked), bytes(64)))
    asked = []

    def exists(keys):
        asked.append(len(keys))
        return backend.exists(keys)

    def in_one_trip(blocks):
        answers = iter(exists(store.keys(blocks)))
        present = [dict(zip(wanted, answers, strict=False)) for wanted in blocks]
        return longest_hit(V4, TOKENS, lambda group, block: present[group].get(block, False))

    ways = {
        "two steps": lambda: look_up(store.groups, store.hashes, TOKENS, exists).length,
        "masked": lambda: in_one_trip(masked),  # the mask is made beforehand, in its favour
        "unmasked": lambda: in_one_trip(store.spans),
    }
    times = {name: [] for name in ways}
    counts = {}
    for _, name, _ in itertools.product(range(10), ways, range(5)):
        asked.clear()
        started = time.perf_counter()
        assert ways[name]() == TOKENS
        times[name].append((time.perf_counter() - started) * 1e3)
        counts[name] = sum(asked)
    for name in ways:
        print(f"{name}: {counts[name]} keys, {statistics.median(times[name]):.2f} ms", flush=True)


def time_first_tokens(folder, backend):
    """Two prefill workers take turns, and decode keeps no prefix, so each repeat goes to a cold pair."""
    sections = {"prefill": {"workers": 2, "threads": 1}, "decode": {"prefix_cache": False, "threads": 1}}
    store = {"backend": backend, "path": folder / "store", "size": "1GiB"}
    with up(write_config(folder, **sections, store=store, routing={"policy": "round_robin"})) as (_, url):

        def ask(prompt):
            started = time.perf_counter()
            reply = httpx.post(f"{url}/v1/completions", json=greedy(prompt, 1), timeout=600, trust_env=False).json()
            seconds = time.perf_counter() - started
            time.sleep(1)
            return f"{seconds:.2f} s ({reply['disagg']['store_tokens']} loaded)", reply["choices"][0]["token_ids"]

        for seed in range(2):
            ask(prompt_of(40, seed))
        for seed in range(1 if backend == "none" else 2):
            first, token = ask(prompt_of(2048, seed))
            repeat, same = ask(prompt_of(2048, seed))
            assert token == same
            print(f"{backend}: first {first}, repeated {repeat}", flush=True)


with tempfile.TemporaryDirectory() as folder:
    address = free_address()
    with (
        mooncake(write_config(Path(folder), store={"size": "256MiB"}), address),
        contextlib.closing(MooncakeBackend(address, "tcp", 60)) as backend,
    ):
        time_lookups(backend)
    for name in ("none", "embedded", "mooncake"):
        time_first_tokens(Path(folder), name)
