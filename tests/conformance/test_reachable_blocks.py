"""The reachable-blocks vectors, against the product's own code."""

from hypothesis import given
from hypothesis import strategies as st
from support.vectors import of_kind

from disagg.contract.reachable import HitRule, alignment, longest_hit
from disagg.store.keys import GroupKeys


def reach(group):
    return HitRule(group["block"], group.get("window"), group["type"] == "state", group["eagle"])


@of_kind("reachable-blocks", "hit")
def test_hit(case):
    groups, present = list(map(reach, case["input"]["groups"])), case["input"]["present"]
    length = longest_hit(groups, case["input"]["max_tokens"], lambda g, i: present[g][i : i + 1] == "1")
    loads = ["".join("01"[i in group.used(length)] for i in range(length // group.block_size)) for group in groups]
    assert {"hit_tokens": length, "load_masks": loads} == case["expect"]


def bits(mask):
    return None if mask is None else "".join("01"[kept] for kept in mask)


@of_kind("reachable-blocks", "mask")
def test_mask(case):
    given = case["input"]
    blocks, rules = (
        range(given["start_block"], given["end_block"]),
        map(given.get, ("alignment", "retention", "prompt_tokens")),
    )
    assert bits(reach(given["group"]).mask(blocks, *rules)) == case["expect"]["mask"]


@of_kind("reachable-blocks", "masks")
def test_masks(case):
    given = case["input"]
    step = alignment(groups := list(map(reach, given["groups"])))
    spans = [range(given["tokens"] // step * step // group.block_size) for group in groups]
    found = {"alignment": step, "all_keys": sum(map(len, spans))}
    for name, rules in (("lookup", ()), ("store", (given["retention"], given["prompt_tokens"]))):
        masks = [group.mask(span, step, *rules) for group, span in zip(groups, spans, strict=True)]
        found[f"{name}_masks"] = list(map(bits, masks))
        found[f"{name}_keys"] = sum(len(s) if mask is None else sum(mask) for mask, s in zip(masks, spans, strict=True))
    assert {name: found[name] for name in case["expect"]} == case["expect"]


@of_kind("reachable-blocks", "keys")
def test_keys(case):
    given = case["input"]
    names = GroupKeys(*map(given.get, ("prefix", "model", "tp_rank", "pp_rank", "group")))
    hashes, each = list(map(bytes.fromhex, given["hashes"])), given["block"] // given["hash_block"]
    assert names.keys(hashes, range(len(hashes) // each), each) == case["expect"]["keys"]


reaches = st.builds(HitRule, st.sampled_from([2, 4, 6]), st.none() | st.integers(2, 12), st.booleans(), st.booleans())


@given(st.lists(reaches, min_size=1, max_size=3), st.integers(0, 60), st.randoms(use_true_random=True))
def test_the_longest_hit_is_the_longest_length_that_every_group_accepts(groups, limit, rng):
    present = [{i for i in range(limit // group.block_size) if rng.random() < 0.9} for group in groups]
    lengths = range(0, limit + 1, alignment(groups))
    best = max(n for n in lengths if all(set(g.needed(n)) <= have for g, have in zip(groups, present, strict=True)))
    assert longest_hit(groups, limit, lambda g, i: i in present[g]) == best
