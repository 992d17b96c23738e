"""The index against a plain model of it, and its readers against malformed input."""

import json

import msgspec
from hypothesis import given
from hypothesis import strategies as st
from support.engines import B, blocks, removed, stored

from disagg.index import _ids, dumps, tokens
from disagg.index.events import MalformedError, decode_batch
from disagg.index.prefixes import Index
from disagg.index.replica import Replica

prompts = st.lists(st.integers(0, 1), min_size=1, max_size=5).map(tuple)


def hits(index, prompt):
    return {
        bit: length
        for length, ranks in index.look_up(tokens.pack(blocks(*prompt)))[0].usable()
        for bit in (1, 2, 4)
        if bit & ranks
    }


@given(
    st.lists(st.tuples(st.integers(0, 2), st.sampled_from("sssrcx"), prompts), max_size=150),
    st.lists(prompts, min_size=5),
)
def test_it_agrees_with_sets_of_prefixes_and_so_does_its_dump(steps, questions):
    index, copy, held, states = Index(B), Index(B), [set(), set(), set()], [None, None, None]
    replicas = [Replica(index, lambda *_: None) for _ in held]
    for rank, action, prompt in steps:
        chain = [prompt[: end + 1] for end in range(len(prompt))]
        if action == "s":
            held[rank].update(chain)
        elif action == "r":
            held[rank].discard(prompt)
        elif action == "c":
            states[rank] = {prompt, *(states[rank] or ())}
        else:
            held[rank], states[rank] = set(), None if states[rank] is None else set()
        event = {
            "s": stored(list(map(hash, chain)), blocks(*prompt)),
            "r": removed(hash(prompt)),
            "c": stored([hash(prompt)], [], group_idx=1, kv_cache_spec_kind="mamba"),
            "x": {"type": "AllBlocksCleared"},
        }[action]
        replicas[rank].hear(decode_batch(msgspec.msgpack.encode([0, [event]])).events)
    for replica in replicas:
        dump = dumps.encode((0, 0, 0, change) for change in replica.holdings.dump()) | {"last_event_id": 0}
        twin = Replica(copy, None)
        assert all(map(twin.apply, dumps.decode_recovery(msgspec.json.encode({"TreeDump": dump})).changes))
    for prompt in questions:
        expected = {}
        for rank, (main, state) in enumerate(zip(held, states, strict=True)):
            for end in range(1, len(prompt) + 1):
                if all(prompt[: n + 1] in main for n in range(end)) and (state is None or prompt[:end] in state):
                    expected[1 << rank] = end * B
        assert hits(index, prompt) == hits(copy, prompt) == expected
    for replica in replicas:
        replica.close()
    assert not any(index.holders)


@given(st.lists(st.integers(-1, 2**32) | st.integers(0, 300), max_size=40), st.binary(max_size=12), st.integers(0, 200))
def test_the_compiled_readers_agree_with_msgspec_and_survive_anything(ids, noise, cut):
    expected = tokens.pack(ids) if all(0 <= token < 2**32 for token in ids) else None
    text, packed = json.dumps(ids, indent=cut % 2 or None).encode(), msgspec.msgpack.encode(ids)
    assert (_ids.from_msgpack(packed), _ids.from_json(text)) == (expected, expected if ids else None)
    for read, sound in ((_ids.from_json, text), (_ids.from_msgpack, packed)):
        assert len(read(sound[:cut] + noise) or b"") % 4 == 0


@given(st.integers(0, 160), st.binary(min_size=1, max_size=3))
def test_a_batch_with_bytes_changed_is_applied_or_malformed(place, noise):
    sound = msgspec.msgpack.encode(
        [0, [stored([1], extra_keys=[["s"]]), ["BlockStored", [2], 1, blocks(2), B], removed(1)], 0]
    )
    replica = Replica(index := Index(B), lambda *_: None)
    try:
        replica.hear(decode_batch(sound[:place] + noise + sound[place + len(noise) :]).events)
    except MalformedError:
        assert not any(index.holders)
