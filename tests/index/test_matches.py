"""What vLLM and its offloaders really send, and the answers that follow, by every way that events can travel."""

import asyncio
import contextlib
from typing import NamedTuple

import msgspec
import pytest
from support.engines import Indexer
from support.waiting import eventually

from disagg.config.schema import IndexConfig, PoolConfig
from disagg.index import protocol, tokens
from disagg.index.publisher import Publisher
from disagg.index.sidecar import Sidecar

SIZE = 16
PROMPT = list(range(100, 100 + 2 * SIZE))
MARK = [7] * SIZE


def stored(hashes=(1, 2), start=0, parent=None, **fields):
    event = {"type": "BlockStored", "block_hashes": hashes, "parent_block_hash": parent, "block_size": SIZE}
    token_ids = PROMPT[start * SIZE : (start + len(hashes)) * SIZE]
    return event | {"token_ids": token_ids, "lora_id": None, "medium": "GPU", "lora_name": None} | fields


def removed(hashes=(1, 2), **fields):
    return {"type": "BlockRemoved", "block_hashes": hashes, "medium": "GPU"} | fields


def placeholders(**fields):
    """As vLLM's OffloadingConnector sends by default."""
    return [stored([block], token_ids=[], block_size=0, medium="CPU", group_idx=0) | fields for block in (1, 2)]


FIRST = stored([1])
SECOND = stored([2], start=1, parent=1)
NO_TOKENS = stored(token_ids=[], medium="CPU")
CHUNK = stored([99], token_ids=PROMPT, block_size=2 * SIZE, medium="cpu")  # LMCache's
SALTED = stored([1], extra_keys=[["pepper"]])
STATE = stored([2], token_ids=PROMPT, group_idx=1, kv_cache_spec_kind="mamba")
WINDOW = {"group_idx": 0, "kv_cache_spec_kind": "sliding_window", "kv_cache_spec_sliding_window": SIZE}
CHUNKED = {"group_idx": 1, "kv_cache_spec_kind": "chunked_local_attention"}
PAIRS = [[token, token + 1] for token in PROMPT[:SIZE]]


class Case(NamedTuple):
    before: list  # a dump is taken between these two batches
    after: list
    scores: tuple  # gpu, cpu and disk
    salt: str = ""


CASES = {
    "two copies, one removed": Case([stored(), stored()], [removed()], (32, 32, 32)),
    "two copies, both removed": Case([stored(), stored(), removed()], [removed()], (0, 0, 0)),
    "two copies of the second block": Case([stored(), SECOND], [removed(), FIRST], (32, 32, 32)),
    "two copies on the CPU": Case([stored(medium="CPU")] * 2, [removed(medium="CPU")], (0, 32, 32)),
    "two copies of a state": Case([stored(), STATE, STATE], [removed([2], group_idx=1)], (32, 32, 32)),
    "no copy of a state": Case([stored(), STATE, STATE], [removed([2], group_idx=1)] * 2, (0, 0, 0)),
    "CPU_TIER1": Case([stored(medium="CPU_TIER1")], [], (0, 32, 32)),
    "CPU_TIER2": Case([stored(medium="CPU_TIER2")], [], (0, 0, 32)),
    "an unknown medium": Case([stored(medium="TAPE")], [], (0, 0, 32)),
    "another machine's": Case([stored(locality="REMOTE")], [], (0, 0, 32)),
    "a lower copy removed": Case([stored(), stored(medium="CPU_TIER1")], [removed(medium="CPU_TIER1")], (32, 32, 32)),
    "a lower copy never stored": Case([stored()], [removed(medium="CPU_TIER2")], (32, 32, 32)),
    "no tokens": Case([stored(), NO_TOKENS], [], (32, 32, 32)),
    "no tokens, and the GPU's removed": Case([stored(), NO_TOKENS], [removed()], (0, 32, 32)),
    "no tokens, before the GPU's": Case([NO_TOKENS], [stored(), removed()], (0, 32, 32)),
    "no tokens, after the GPU's went": Case([stored()], [removed(), NO_TOKENS], (0, 32, 32)),
    "no tokens, and removed": Case([stored()], [NO_TOKENS, removed(), removed(medium="CPU")], (0, 0, 0)),
    "placeholders": Case([stored(), *placeholders(), removed()], [], (0, 32, 32)),
    "an offloaded state": Case(
        [stored(), STATE, *placeholders(), *placeholders(group_idx=1)],
        [removed(), removed([2], group_idx=1)],
        (0, 32, 32),
    ),
    "only the state on the GPU": Case([stored(), STATE, NO_TOKENS, removed()], [], (0, 32, 32)),
    "a chunk": Case([stored(), CHUNK], [], (32, 32, 32)),
    "a chunk, and the GPU's removed": Case([stored(), CHUNK], [removed()], (0, 32, 32)),
    "a chunk removed": Case([CHUNK], [removed([99], medium="cpu")], (0, 0, 0)),
    "a chunk of no whole blocks": Case([stored(), CHUNK | {"block_size": 24, "token_ids": PROMPT[:24]}], [], (32,) * 3),
    "a chunk beside a state": Case([stored(), STATE, CHUNK], [], (32, 32, 32)),
    "an image": Case(
        [stored(extra_keys=[None, [["cat", 3]]])], [stored([3], 1, 1, extra_keys=[[["dog", 3]]])], (16, 16, 16)
    ),
    "an image that offloading leaves out": Case(
        [stored(extra_keys=[None, [["cat", 3]]])], [stored(medium="CPU")], (16, 16, 16)
    ),
    "an image that the GPU tells of later": Case(
        [stored(medium="CPU")], [stored(extra_keys=[None, [["cat", 3]]]), removed()], (0, 16, 16)
    ),
    "an image that a chunk leaves out": Case(
        [stored(extra_keys=[[["cat", 3]], None])], [CHUNK | {"block_hashes": [2]}], (0, 0, 0)
    ),
    "an image in a block's lookahead": Case(
        [stored(extra_keys=[[["cat", SIZE]], [["cat", 0]]], lookahead_token_ids=[[116], [1]])], [], (16, 16, 16)
    ),
    "prompt embeddings": Case([stored(extra_keys=[None, [b"digest"]])], [], (16, 16, 16)),
    "a salted prefix grows": Case([SALTED], [SECOND], (32, 32, 32), "pepper"),
    "a salted prefix grows from a copy": Case([SALTED, SALTED, removed([1])], [SECOND], (32, 32, 32), "pepper"),
    "a salt that offloading leaves out": Case([SALTED, SECOND], [stored(medium="CPU")], (0, 0, 0)),
    "a salted prefix offloaded": Case([SALTED, SECOND, stored(medium="CPU")], [removed()], (0, 32, 32), "pepper"),
    "a salt that a chunk leaves out": Case([SALTED, SECOND], [CHUNK | {"block_hashes": [2]}], (0, 0, 0)),
    "a salted chunk": Case([SALTED, SECOND], [CHUNK | {"block_hashes": [2]}, removed()], (0, 32, 32), "pepper"),
    "a parent only on the CPU": Case([FIRST | {"medium": "CPU"}, SECOND], [], (0, 32, 32)),
    "a parent stored again": Case([stored(), removed([1])], [FIRST], (32, 32, 32)),
    "another kind's removal": Case(
        [stored(), stored(**CHUNKED)], [removed(group_idx=1), stored([5], **CHUNKED)], (32, 32, 32)
    ),
    "bigrams": Case([stored([1], token_ids=PAIRS)], [], (16, 16, 16)),
    "only a window": Case([stored(**WINDOW), removed([1], group_idx=0)], [], (32, 32, 32)),
    "an unreadable neighbour": Case([FIRST, {"type": "BlockStored"}], [stored([5], token_ids=[1]), SECOND], (32,) * 3),
}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))


def batches(case):
    """The last shows that all have been applied, in a way that any rank's groups allow."""
    groups = {event.get("kv_cache_spec_kind") for event in case.before}
    mark = stored([777], token_ids=MARK)
    if "sliding_window" in groups:
        marks = [mark | WINDOW]
    elif "mamba" in groups:
        marks = [mark, mark | {"group_idx": 1, "kv_cache_spec_kind": "mamba"}]
    else:
        marks = [mark]
    return [msgspec.msgpack.encode([1.0, events]) for events in (case.before, case.after, marks)]


@pytest.fixture(scope="module")
def running():
    with Indexer(block_size=SIZE) as indexer:
        yield indexer


@pytest.fixture
def indexer(running):
    yield running
    for instance in running.statuses():
        running.post("/unregister", instance_id=instance)


@pytest.fixture
def publisher():
    with contextlib.closing(Publisher(PoolConfig(block_size=SIZE), "prefill", None)) as opened:
        yield opened


def assert_scores(indexer, instance, case):
    eventually(lambda: str(instance) in indexer.scores(MARK))
    found = indexer.post("/query", token_ids=PROMPT, cache_salt=case.salt).json()["instances"].get(str(instance), {})
    assert tuple(found.get(level, 0) for level in ("gpu", "cpu", "disk")) == case.scores
    assert indexer.settled()[instance] == "active"


def follow_from(indexer, instance, answer, sequence):
    engine = indexer.follow(instance, recover=lambda _: answer)
    engine.sequence = sequence
    assert indexer.settled()[instance] == "active"
    return engine


@each_case
def test_live_and_from_the_indexers_dump(indexer, case):
    before, *rest = batches(case)
    engine = indexer.follow(1)
    engine.publish(payload=before)
    eventually(lambda: indexer.count("batch"))
    dump = indexer.http.get("/dump")
    assert "pepper" not in dump.text
    copy = follow_from(indexer, 2, {"TreeDump": dump.json()["m:default"] | {"last_event_id": 0}}, 1)
    for payload in rest:
        engine.publish(payload=payload)
        copy.publish(payload=payload)
    assert_scores(indexer, 1, case)
    assert_scores(indexer, 2, case)


@each_case
def test_from_the_publishers_dump_and_from_its_history(indexer, publisher, case):
    def recover(**query):
        return indexer.http.get(f"{publisher.endpoints.recover}/kv_recover", params=query).json()

    before, *rest = batches(case)
    publisher.publish(before)
    engine = follow_from(indexer, 1, recover(), 1)
    for payload in rest:
        engine.publish(payload=payload)
        publisher.publish(payload)
    assert list(recover(start=0)) == ["Events"]
    follow_from(indexer, 2, recover(start=0), 3)
    follow_from(indexer, 3, recover(), 3)
    for instance in (1, 2, 3):
        assert_scores(indexer, instance, case)


@each_case
def test_in_the_coordinators_index(publisher, case):
    async def usable():
        def ask(prompt, salt=""):
            answer = sidecar.answer(protocol.MatchRequest(0, tokens.pack(prompt), salt))
            return sum(length for length, _ in answer.usable)

        sidecar = Sidecar(IndexConfig())
        sidecar.follow(protocol.Follow(0, publisher.endpoints, SIZE))
        try:
            async with asyncio.timeout(60):
                while not ask(MARK):
                    await asyncio.sleep(0.005)
            return ask(PROMPT, case.salt)
        finally:
            sidecar.follow(protocol.Follow(0))

    for payload in batches(case):
        publisher.publish(payload)
    assert asyncio.run(usable()) == case.scores[0]
