"""The kv-events vectors, against the product's own code."""

import msgspec
from support.vectors import cases, of_kind

from disagg.index import tokens
from disagg.index.events import MalformedError, decode_batch, read_frames, unsigned


def plain(value):
    return (
        {"hex": value.hex()} if isinstance(value, bytes) else list(map(plain, value)) if type(value) is list else value
    )


def described(event):
    fields = {name: value for name, value in msgspec.structs.asdict(event).items() if value is not None}
    if "block_hashes" in fields:
        fields["block_hashes"] = unsigned(event.block_hashes)
    if "parent_block_hash" in fields:
        (fields["parent_block_hash"],) = unsigned([event.parent_block_hash])
    if "token_ids" in fields:
        fields["token_ids"] = ids = msgspec.msgpack.decode(event.token_ids)
        is_bigram = isinstance(ids[0], list)
        flat = [*(pair[0] for pair in ids), ids[-1][1]] if is_bigram else ids
        assert tokens.from_msgpack(event.token_ids) == (tokens.pack(flat), is_bigram)
    return {"type": event.__struct_config__.tag} | {name: plain(value) for name, value in fields.items()}


@of_kind("kv-events", "payload")
def test_payload(case):
    try:
        ts, events, rank = decode_batch(bytes.fromhex(case["input"]["hex"]))
        found = {"ts": ts, "dp_rank": rank, "events": list(map(described, events))}
    except MalformedError:
        found = {"error": "malformed"}
    assert found == case["expect"]


@of_kind("kv-events", "frames")
def test_frames(case):
    try:
        batch = read_frames(
            list(map(bytes.fromhex, case["input"]["frames"])), replayed=case["input"]["socket"] == "dealer"
        )
        found = {"seq": batch[0], "payload": batch[1].hex()} if batch else {"end": True}
    except MalformedError:
        found = {"error": "malformed"}
    assert found == case["expect"]


@of_kind("kv-events", "token_hash")
def test_token_hash(case):
    given = case["input"]
    seed, packed = tokens.seed_of(given["lora_name"], given["cache_namespace"]), tokens.pack(given["token_ids"])
    hashes = list(tokens.content_hashes(packed, given["block_size"], seed, bigram=given["bigram"]))
    assert hashes == case["expect"]["u64"] == unsigned(case["expect"]["i64"])


def test_no_vector_is_of_another_kind():
    assert {case["kind"] for case in cases("kv-events")} == {"payload", "frames", "token_hash"}
