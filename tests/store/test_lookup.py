import dataclasses
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st
from support.pools import attention, layout, recurrent
from support.stores import V4, StoredKeys

from disagg.contract.reachable import HitRule, alignment, longest_hit
from disagg.contract.tokens import block_hashes, root_hash
from disagg.store.embedded import EmbeddedBackend
from disagg.store.keys import add_checksum, checked_payload, group_keys_of
from disagg.store.lookup import look_up

reaches = st.builds(HitRule, st.sampled_from([2, 4, 12]), st.none() | st.integers(2, 12), st.booleans(), st.booleans())


@settings(max_examples=400)
@given(st.lists(reaches, min_size=1, max_size=3), st.integers(0, 120), st.randoms(use_true_random=True))
def test_masking_never_changes_a_hit_and_nothing_masked_is_asked_for(groups, limit, rng):
    step, chance, store = alignment(groups), rng.choice((0.7, 0.97, 1)), StoredKeys(groups, limit, ranks=2)
    held = [[{i for i in span if rng.random() < chance} for _ in range(2)] for span in store.spans]
    expected = longest_hit(groups, limit, lambda g, i: all(i in rank for rank in held[g]))
    reachable = set(store.keys(store.masked()))
    present = {
        key
        for g, (_, names) in enumerate(store.groups)
        for n, blocks in zip(names, held[g], strict=True)
        for key in store.of(g, n, blocks)
    }

    def exists(keys):
        assert reachable.issuperset(keys)
        reachable.difference_update(keys)  # nor is any asked for twice
        return [key in present for key in keys]

    floor = rng.choice((0, 0, 2 * step))
    assert look_up(store.groups, store.hashes, limit, exists, floor).length == expected * (expected > floor)


@given(st.lists(reaches, min_size=1, max_size=3), st.integers(1, 120), st.sampled_from([None, 0, 1, 3]))
def test_what_the_store_mask_keeps_serves_a_repeat_and_every_retained_boundary(groups, prompt, every):
    groups = [HitRule(group.block_size, group.window, group.is_state) for group in groups]
    step, store = alignment(groups), StoredKeys(groups, prompt)
    kept = set(store.keys(store.masked(every and every * step, prompt)))
    for limit in (prompt - 1, *range(0, prompt if every != 0 else 0, (every or 1) * step)):
        assert (
            look_up(store.groups, store.hashes, limit, lambda keys: [k in kept for k in keys]).length
            == limit // step * step
        )


def test_a_full_hit_on_a_v4_like_layout_asks_for_534_keys_and_a_poor_one_takes_few_trips():
    store, trips = StoredKeys(V4, 131_072), []
    assert (len(store.keys(store.spans)), len(store.keys(store.masked()))) == (53_760, 11_776)

    def hit(*rules):
        kept = set(store.keys(store.masked(*rules)))
        trips.clear()
        return look_up(
            store.groups, store.hashes, 131_072, lambda keys: trips.append(len(keys)) or [k in kept for k in keys]
        )

    assert (hit().length, trips) == (131_072, [512, 22])
    assert (hit(0, 1000).length, len(trips)) == (768, 7)


def key(groups=None, block_size=8, rank=0, group=0, salt="", lora="", **options):
    (content,) = block_hashes(root_hash(salt, lora), range(8), 8)
    return group_keys_of(layout(*groups or (attention(), recurrent()), **options), block_size, rank)[group].keys(
        [content], [0]
    )[0]


def test_whatever_makes_bytes_differ_makes_keys_differ():
    keys = [
        *(key(), key(group=1), key(salt="a"), key(lora="a"), key(block_size=16), key(settings={"rope": "2"})),
        *(key(tensor_parallel=2), key(tensor_parallel=2, rank=1), key(stages=(1, 3)), key(stages=(1, 3), rank=1)),
        *(key((attention(**change), recurrent())) for change in ({"dtype": "float32"}, {"dim": 8}, {"window": 9})),
        group_keys_of(dataclasses.replace(layout(), weights="other"), 8, 0)[0].keys([b""], [0])[0],
        group_keys_of(layout(), 8, 0)[0].keys([b""], [0])[0],
    ]
    assert len(set(keys)) == len(keys)
    assert key((attention(blocks=99), recurrent())) == key(), "pools of any size share"
    assert key(tensor_parallel=4, rank=1) == key(tensor_parallel=4) != key(tensor_parallel=4, rank=2), "as do replicas"


def test_what_version_1_stored_still_opens():
    """Users keep these. If this fails, do not change the values here: give the format a new version."""
    assert key() == (
        "disagg-v1@70bed427204560e9ec2e9b488a616dee@tp_rank:0@pcp0@dcp0@pp_rank:0"
        "@group:0@de4f46cb915a89ea2fd9f975cf3c6da813189c906c1530917f649efd89cfb690"
    )
    assert add_checksum("key", b"payload").hex() == "9a1e2b56b77b100388e66b97e6cff64d7061796c6f6164"
    assert checked_payload("key", add_checksum("key", b"payload")) == b"payload"
    assert checked_payload("other", add_checksum("key", b"payload")) is None
    assert EmbeddedBackend(Path("f"), 1, 1)._path("key") == "f/2c70e12b7a0646f92279f427c7b38e7334d8e538.kv"
