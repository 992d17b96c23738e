"""The indexer's routes and what it makes of events, over real sockets."""

import json
import signal

import httpx
import msgspec
import pytest
from support.commands import run, started
from support.engines import B, Indexer, blocks, removed, stored
from support.local import free_address
from support.waiting import eventually
from xxhash import xxh3_64_intdigest

from disagg.index.tokens import content_hashes, pack, seed_of

MAMBA = {"group_idx": 1, "kv_cache_spec_kind": "mamba"}


def window(size, tokens):
    return {
        "group_idx": 2,
        "block_size": size,
        "kv_cache_spec_kind": "sliding_window",
        "kv_cache_spec_sliding_window": tokens,
    }


@pytest.fixture(scope="module")
def running():
    with Indexer() as indexer:
        yield indexer


@pytest.fixture
def indexer(running):
    yield running
    for worker in running.http.get("/workers").json():
        running.post("/unregister", instance_id=worker["instance_id"], model_name=worker["model_name"])
    assert running.http.get("/dump").json() == {}


def test_replies_are_dynamos(indexer):
    first, second, other = indexer.follow(7), indexer.follow(7, 1), indexer.follow(8)
    first.publish(stored([1, 2]), stored([3], parent=2, medium="CPU"))
    second.publish(["BlockStored", [1], None, blocks(1), B, None, "GPU"], rank=1)
    other.publish(stored([-1], blocks(1), medium="CPU_PINNED"))
    eventually(lambda: indexer.count("batch") == 3)
    expected = {
        "scores": {"7": {"0": 8, "1": 4}},
        "frequencies": [],
        "instances": {
            "7": {"longest_matched": 12, "gpu": 8, "dp": {"0": 8, "1": 4}, "cpu": 12, "disk": 12},
            "8": {"longest_matched": 4, "gpu": 0, "dp": {"0": 0}, "cpu": 4, "disk": 4},
        },
    }
    assert indexer.post("/query", token_ids=[*blocks(1, 2, 3), 9]).json() == expected
    contents = list(content_hashes(pack(blocks(1, 2, 3)), B, seed_of()))
    signed = [(content + 2**63) % 2**64 - 2**63 for content in contents]
    assert indexer.post("/query_by_hash", block_hashes=signed).json() == expected
    assert indexer.post("/query", token_ids=[]).json() == {"scores": {}, "frequencies": [], "instances": {}}

    endpoint = other.endpoints["endpoint"]
    assert indexer.http.get("/workers").json()[1] == {
        "instance_id": 8,
        "source": "zmq",
        "status": "active",
        "model_name": "m",
        "routing_group": "default",
        "block_size": B,
        "endpoints": {"0": endpoint},
        "listeners": {"0": {"endpoint": endpoint, "status": "active"}},
    }
    block = {"block_hash": 2**64 - 1, "tokens_hash": contents[0], "mm_extra_info": None}
    data = {"stored": {"parent_hash": None, "start_position": None, "blocks": [block]}}
    assert indexer.dump()[-1] == {
        "worker_id": 8,
        "storage_tier": "host_pinned",
        "residency_domain": "worker",
        "event": {"event_id": 3, "data": data, "dp_rank": 0},
    }
    assert indexer.post("/unregister", instance_id=7, dp_rank=0).json() == {"status": "ok"}
    assert indexer.scores(blocks(1, 2)) == {"7": {"1": 4}}


@pytest.mark.parametrize(
    ("path", "body", "status", "says"),
    [
        (
            "/register",
            {"instance_id": 1, "endpoint": "tcp://127.0.0.1:9"},
            409,
            "instance 1 dp_rank 0 already registered",
        ),
        (
            "/register",
            {"instance_id": 2, "endpoint": "tcp://127.0.0.1:9", "block_size": 8},
            409,
            "existing=4, requested=8",
        ),
        ("/register", {"instance_id": 2, "endpoint": "x", "model_name": "new"}, 400, "invalid ZMQ endpoint `x`"),
        ("/register", {"instance_id": 2, "endpoint": "tcp://127.0.0.1:9", "recover_endpoint": "x"}, 400, "recover"),
        ("/register", {"instance_id": "a", "endpoint": "tcp://127.0.0.1:9"}, 422, "instance_id"),
        ("/unregister", {"instance_id": 1, "dp_rank": 5}, 404, "instance 1 not found"),
        ("/query", {"token_ids": [1], "model_name": "z"}, 404, "no indexer for model=z routing_group=default"),
        ("/query", {"token_ids": [1], "tenant_id": "t"}, 404, "routing_group=t"),
        *(("/query", {"token_ids": ids}, 422, "Expected") for ids in ([-1], [2**32], [1.5], "1", [[1]], None)),
        ("/query_by_hash", {"block_hashes": [2**63]}, 422, "block_hashes"),
    ],
)
def test_a_bad_request_is_refused_and_changes_nothing(indexer, path, body, status, says):
    indexer.follow()
    before, response = indexer.http.get("/dump").json(), indexer.post(path, **body)
    assert (response.status_code, says in response.text) == (status, True), response.text
    assert (indexer.http.get("/dump").json(), indexer.statuses()) == (before, {1: "active"})


def test_removals_and_clears_touch_only_their_own_rank(indexer):
    one, two = indexer.follow(1), indexer.follow(2)
    for engine in (one, two):
        engine.publish(stored([1, 2, 3]))
    one.publish(removed(2))
    eventually(lambda: indexer.scores(blocks(1, 2, 3)) == {"1": {"0": 4}, "2": {"0": 12}})
    one.publish(stored([2], parent=1))
    two.publish({"type": "AllBlocksCleared"})
    eventually(lambda: indexer.scores(blocks(1, 2, 3)) == {"1": {"0": 12}})


def test_a_smaller_block_is_dropped_with_few_warnings_and_a_larger_marks_its_worker(indexer, caplog):
    engine, wrong = indexer.follow(), indexer.follow(2)
    for size in (0, 1, 2, 3) * 25:
        engine.publish(stored([5], [5] * size, parent=404, block_size=size))
    wrong.publish(stored([1], blocks(1, 2), block_size=2 * B))
    indexer.settle(engine)
    eventually(lambda: indexer.statuses() == {1: "active", 2: "misconfigured"})
    assert (indexer.count("partial"), caplog.text.count("partial")) == (100, 1)
    assert indexer.scores(blocks(1, 2)) == indexer.scores(blocks(5)) == {}


def test_a_malformed_batch_is_counted_with_its_source_and_harms_nothing(indexer, caplog):
    engine = indexer.follow()
    engine.publish(stored([1]))
    engine.send(b"", b"short", b"")
    for payload in (b"", b"\xc1", b"\x91" * 10**5, msgspec.msgpack.encode([1.0, [{"type": "BlockStored"}]])):
        engine.publish(payload=payload)
    engine.publish(stored([2], parent=1))
    eventually(lambda: indexer.hit(1, 2) == 2)
    assert (indexer.count("malformed"), indexer.statuses()) == (5, {1: "active"})
    assert engine.endpoints["endpoint"] in caplog.text


@pytest.mark.parametrize(
    "event",
    [
        None,
        [],
        {"type": "BlockStored"},
        {"type": 7},
        ["BlockRemoved", ["five"]],
        msgspec.Raw(msgspec.msgpack.encode(removed(5, medium="??")).replace(b"??", b"\xff\xfe")),
        msgspec.Raw(b"\x81\x80\x01"),  # a map whose key is a map
        *(stored([5], tokens) for tokens in ([], [1], ["a"] * B, [-1] * B, 7)),
        stored([5], block_size=2 * B),
        stored([5], group_idx=999),
        stored([5], extra_keys="salt"),
        stored([5], [5], medium="CPU"),
    ],
)
def test_an_event_that_cannot_be_understood_costs_only_itself(indexer, event):
    engine = indexer.follow()
    engine.publish(stored([9]))
    engine.publish(stored([1]), event, removed(9), stored([2], parent=1))
    indexer.settle(engine)
    assert (indexer.hit(1, 2), indexer.hit(9), indexer.hit(5)) == (2, 0, 0)
    assert (indexer.count("malformed"), indexer.statuses()) == (1, {1: "active"})


def test_a_query_that_names_its_images_matches_past_them(indexer):
    digest = "0123456789abcdef" * 4
    engine = indexer.follow()
    engine.publish(stored([1, 2, 3], extra_keys=[[["first", 0], "s"], [[digest, 1]], None]))
    indexer.settle(engine)

    def hit(mm_hash):
        infos = [{"mm_objects": [{"mm_hash": each, "offsets": []}]} for each in (xxh3_64_intdigest(b"first"), mm_hash)]
        return indexer.hit(1, 2, 3, cache_salt="s", block_mm_infos=[*infos, None])

    assert (hit(0x0123456789ABCDEF), hit(7), indexer.hit(1, 2, 3, cache_salt="s")) == (3, 1, 0)


@pytest.mark.parametrize(
    ("first", "later", "owner"),
    [
        ({"extra_keys": [["a"]]}, {}, {"cache_salt": "a"}),
        ({"cache_salt": "a"}, {"cache_salt": "a"}, {"cache_salt": "a"}),
        ({"lora_name": "a", "extra_keys": [["a"]]}, {"lora_name": "a"}, {"lora_name": "a"}),
        (
            {"lora_name": "a", "extra_keys": [["a", "a"]]},
            {"lora_name": "a"},
            {"lora_name": "a", "cache_salt": "a"},
        ),
        ({"lora_id": 1}, {"lora_id": 1}, None),
    ],
)
def test_salts_and_adapters_never_match_across(indexer, first, later, owner):
    engine = indexer.follow()
    engine.publish(stored([1], **first), stored([2], parent=1, **later))
    indexer.settle(engine)
    for asker in (
        {},
        {"cache_salt": "a"},
        {"cache_salt": "b"},
        {"lora_name": "a"},
        {"lora_name": "a", "cache_salt": "a"},
    ):
        assert indexer.hit(1, 2, **asker) == 2 * (asker == owner)


def test_eagles_bigrams_match_a_plain_query(indexer):
    indexer.follow().publish(stored([1, 2], [[token, token + 1] for token in range(2 * B)]))
    eventually(lambda: indexer.scores(list(range(2 * B + 1))) == {"1": {"0": 2 * B}})
    assert indexer.scores([*range(2 * B), 0]) == {"1": {"0": B}}


@pytest.mark.parametrize("order", [1, -1])
def test_a_hit_ends_at_a_state_checkpoint_whichever_event_comes_first(indexer, order):
    engine, plain, main = indexer.follow(), indexer.follow(2), stored([1, 2, 3, 4, 5], group_idx=0)
    for event in [main, stored([3], blocks(1, 2, 3, 4, 5), **MAMBA)][::order]:
        engine.publish(event)
    plain.publish(main)
    eventually(lambda: indexer.scores(blocks(1, 2, 3, 4, 5)) == {"1": {"0": 3 * B}, "2": {"0": 5 * B}})
    assert indexer.hit(1, 2) == 0
    engine.publish(removed(3, group_idx=1))
    eventually(lambda: not indexer.hit(1, 2, 3, 4, 5))
    assert indexer.statuses() == {1: "active", 2: "active"}


def test_a_hit_needs_its_whole_window_even_of_smaller_masked_blocks(indexer):
    engine, small = indexer.follow(), window(1, 3)  # the last two tokens of each block, which end with its hash
    engine.publish(stored([1, 2, 3]), stored([10, 1, 20, 2, 30, 3], blocks(1, 2, 3), **small))
    eventually(lambda: indexer.hit(1, 2, 3) == 3)
    engine.publish(removed(30, 2, group_idx=2))
    eventually(lambda: indexer.hit(1, 2, 3) == 1)


def test_a_model_with_only_a_window_needs_only_that(indexer):
    engine = indexer.follow()
    engine.publish(stored([1, 2, 3, 4], **window(B, 2 * B)), removed(1, 2, group_idx=2))
    eventually(lambda: indexer.hit(1, 2, 3, 4, 5) == 4)
    assert indexer.hit(1, 2, 3) == 0


def test_an_api_key_guards_it():
    with Indexer(api_key="key") as indexer:
        assert indexer.http.get("/workers").status_code == 401
        assert indexer.http.get("/workers", headers={"Authorization": "Bearer key"}).json() == []


def test_the_command_serves_and_refuses_what_cannot_work(tmp_path):
    def register():
        try:
            body = {"instance_id": 1, "model_name": "m", "endpoint": "tcp://127.0.0.1:9"}
            return httpx.post(f"http://{address}/register", content=json.dumps(body), trust_env=False).is_success
        except httpx.TransportError:
            return False

    with started("indexer", "--port", (address := free_address()).rpartition(":")[2], "--block-size", 64) as process:
        eventually(register)
        assert httpx.get(f"http://{address}/workers", trust_env=False).json()[0]["block_size"] == 64
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 0
    for flags, says in (
        (("--block-size", 0), "--block-size: index.block_size"),
        (("--address", "192.0.2.1:1"), "api_key"),
    ):
        result = run("indexer", *flags)
        assert (result.returncode, says in result.stderr) == (2, True), result.stderr
