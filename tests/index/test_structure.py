"""The index against a plain model of it, and its readers against malformed input."""

import contextlib
import json
import random
from collections import Counter

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.engines import B, blocks, removed, stored

from disagg.index import _ids, dumps, main_group, snapshot, tiers, tokens
from disagg.index.changes import Stored
from disagg.index.events import MalformedError, decode_batch
from disagg.index.mirror import CacheMirror
from disagg.index.prefixes import PrefixIndex

MEDIA = ("GPU", "CPU")


def ignore(*_):
    pass


def hear(mirror, *events):
    mirror.apply_events(decode_batch(msgspec.msgpack.encode([0, events])).events)


def hits(index, prompt, tier_count=1, salt=None):
    (lookup,) = index.look_up(tokens.pack(blocks(*prompt)), salt=salt)
    return {bit: length for length, ranks in lookup.usable(tier_count) for bit in (1, 2, 4) if bit & ranks}


def reload(mirror):
    pieces = [dumps.RankChanges(0, 0, changes) for changes in mirror.blocks.dump()]
    recovered = dumps.decode_recovery(b'{"TreeDump":%b}' % b"".join(dumps.encode_dump(pieces, last_event_id=0)))
    assert not recovered.problems
    mirror.restart()
    for change in recovered.changes:
        mirror.apply(change)


class Model:
    """One rank, as counts of prefixes. A prefix begins with its salt."""

    def __init__(self, chance, is_hybrid):
        self.chance = chance
        self.is_hybrid = is_hybrid
        self.copies = Counter()  # by group, medium and prefix

    def step(self, prefix):
        """Does something at random, and gives the events that vLLM would."""
        action = self.chance.choices(["store", "offload", "remove", "clear"], [30, 15, 80, 1])[0]
        held = list(+self.copies)
        if action == "store":
            return self.store(prefix)
        if action == "clear" or not held:
            self.copies.clear()
            return [{"type": "AllBlocksCleared"}]
        group, medium, prefix = self.chance.choice(held)
        if action == "remove":
            self.copies[group, medium, prefix] -= 1
            return [removed(hash(prefix), medium=medium, group_idx=group)]
        self.copies[group, "CPU", prefix] += 1
        return [stored([hash(prefix)], [], block_size=0, medium="CPU", group_idx=group)]

    def store(self, prefix):
        start = self.chance.choice([1, *(end for end in range(2, len(prefix)) if self.copies[0, "GPU", prefix[:end]])])
        chain = [prefix[: end + 1] for end in range(start, len(prefix))]
        self.copies.update((0, "GPU", each) for each in chain)
        event = stored(list(map(hash, chain)), blocks(*prefix[start:]), hash(prefix[:start]) if start > 1 else None)
        if start == 1 and prefix[0]:
            event["extra_keys"] = [[str(prefix[0])]]
        if not self.is_hybrid:
            return [event]
        self.copies[1, "GPU", prefix] += 1
        return [event, stored([hash(prefix)], [], group_idx=1, kv_cache_spec_kind="mamba")]

    def hit(self, prefix, media):
        longest = 0
        for end in range(2, len(prefix) + 1):
            if not any(self.copies[0, medium, prefix[:end]] for medium in media):
                break
            if not self.is_hybrid or any(self.copies[1, medium, prefix[:end]] for medium in media):
                longest = (end - 1) * B
        return longest


@pytest.mark.parametrize("seed", range(8))
def test_it_agrees_with_counts_of_prefixes_through_any_number_of_dumps(seed, monkeypatch):
    monkeypatch.setattr(main_group, "REMEMBERED", 2)
    monkeypatch.setattr(snapshot, "BLOCKS_PER_STEP", 5)
    chance = random.Random(seed)
    index = PrefixIndex(B)
    ranks = [(CacheMirror(index, ignore), Model(chance, is_hybrid)) for is_hybrid in (False, False, True)]

    def any_prefix():
        return tuple(chance.choices((0, 1), k=chance.randint(2, 5)))

    for _ in range(1500):
        mirror, model = chance.choice(ranks)
        hear(mirror, *model.step(any_prefix()))
        if chance.random() < 0.03:
            reload(mirror)
        prefix = any_prefix()
        for count in (1, 2):
            expected = {mirror.blocks.bit: model.hit(prefix, MEDIA[:count]) for mirror, model in ranks}
            found = hits(index, prefix[1:], count, "1" if prefix[0] else None)
            assert found == {bit: length for bit, length in expected.items() if length}
    for mirror, _ in ranks:
        mirror.close()
    assert not any(index.holders)


def test_what_is_kept_of_removed_blocks_stays_bounded(monkeypatch):
    monkeypatch.setattr(main_group, "REMEMBERED", 8)
    held = main_group.MainGroup([{} for _ in range(main_group.KEYS_ONLY)], 1)
    held.track_hashes()
    for block in range(2, 2000):
        held.store(0, Stored([block], None, [block], salt=5))
        held.remove(0, [block])
    keys = [(main_group.KEY_MULTIPLIER + block) & main_group.KEY_MASK for block in range(2, 2000)]
    assert 0 < len(held.salts) == sum(len(held.hashes_of(key)) for key in keys) <= 16
    assert len(held.log) <= 50 * main_group.LOG_WIDTH


def test_an_offloader_that_announces_no_evictions_loses_its_oldest_blocks(monkeypatch):
    monkeypatch.setattr(tiers, "MAX_OFFLOADED", 4)
    index = PrefixIndex(B)
    mirror = CacheMirror(index, ignore)
    hear(mirror, *(stored([block], medium=medium) for block in range(1, 11) for medium in MEDIA))
    assert len(mirror.blocks) == 10 + 4
    hear(mirror, removed(*range(1, 11)))
    assert [block for block in range(1, 11) if hits(index, [block], 2)] == [7, 8, 9, 10]


@given(st.lists(st.integers(-1, 2**32) | st.integers(0, 300), max_size=40), st.binary(max_size=12), st.integers(0, 200))
def test_the_compiled_readers_agree_with_msgspec_and_survive_anything(ids, noise, cut):
    expected = tokens.pack(ids) if all(0 <= token < 2**32 for token in ids) else None
    text, packed = json.dumps(ids, indent=cut % 2 or None).encode(), msgspec.msgpack.encode(ids)
    assert (_ids.from_msgpack(packed), _ids.from_json(text)) == (expected, expected if ids else None)
    for read, sound in ((_ids.from_json, text), (_ids.from_msgpack, packed)):
        assert len(read(sound[:cut] + noise) or b"") % 4 == 0


@given(st.integers(0, 260), st.binary(min_size=1, max_size=3))
def test_a_batch_with_bytes_changed_is_heard_or_malformed_and_leaves_nothing_behind(place, noise):
    events = [
        stored([1], extra_keys=[[["image", 0], "s"]]),
        ["BlockStored", [2], 1, blocks(2), B],
        ["BlockStored", [3], 2, blocks(3, 4), 2 * B, None, "cpu"],
        removed(1),
    ]
    sound = msgspec.msgpack.encode([0, events, 0])
    index = PrefixIndex(B)
    mirror = CacheMirror(index, ignore)
    with contextlib.suppress(MalformedError):
        mirror.apply_events(decode_batch(sound[:place] + noise + sound[place + len(noise) :]).events)
    count = len(mirror.blocks)
    reload(mirror)
    assert len(mirror.blocks) == count
    mirror.close()
    assert not any(index.holders)
