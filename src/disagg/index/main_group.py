"""One rank's main group: which prefix each engine hash stands for, and which tiers hold it.

Theory of operation. A block's *key* main its content hash onto its parent's key, so it stands for a whole prefix, and
the index is one flat dict for each tier, from key to the ranks that hold it, as bits of an int.

Only the device's events say all that sets a block apart. An offload event may lack the salt, the images, the parent or
the tokens, but it has the same engine hash. So an offloaded block takes the key that its hash already has, and the
device's word corrects any other. A block whose key is not known is counted all the same, and matches once it is.
A removed block's key is remembered for a while, since vLLM may announce an eviction before the copy that it made first.

What only a dump needs is kept in a flat array, at a fraction of a dict's cost.
"""

import itertools
from array import array
from collections.abc import Callable, Collection, Iterable, Sequence

import numpy as np

from disagg.index.changes import DEVICE, TIERS, Stored, block_of_chunk
from disagg.index.tiers import Tier

ROOT_KEY = 1  # the key of the empty prefix
KEY_MULTIPLIER = 0x9E3779B97F4A7C15  # a key is its parent's * KEY_MULTIPLIER + its content hash
KEY_MASK = 2**60 - 1  # Python keeps 60 bits in less memory than 64
KEYS_ONLY = len(TIERS)  # a tier that no query sees, for the keys of a rank that has no main group
LOG_WIDTH = 4  # a block's hash, its parent's (its own, if it has none), its content hash and its key
REMEMBERED = 1024  # removed blocks, at least; a large rank remembers a sixteenth of its size


class MainGroup:
    def __init__(self, holders: Sequence[dict[int, int]], bit: int) -> None:
        self.tiers = [Tier() for _ in range(KEYS_ONLY + 1)]  # which keep each block's key, or None
        self.salts: dict[int, int] = {}  # by engine hash, since vLLM names a salt only on a prompt's first block
        self.log = array("Q")  # a row for each key that was worked out. Rows of removed blocks linger
        self._bit = bit
        self._holders = [*holders, {}]
        self._duplicates: list[dict[int, int]] = [{} for _ in self.tiers]  # by key, how many further hashes have it
        self._removed: dict[int, int] = {}  # keys by engine hash, as is the next
        self._removed_earlier: dict[int, int] = {}
        self._hashes: dict[int, tuple[int, ...]] | None = None  # by key

    def track_hashes(self) -> None:
        """From now on `hashes_of` answers. That costs memory, and only a rank with other groups needs it."""
        self._hashes = {}
        for tier in self.tiers:
            self._list_hashes(tier.blocks.items())

    def hashes_of(self, key: int) -> tuple[int, ...]:
        return self._hashes.get(key, ()) if self._hashes else ()

    def store(self, number: int, change: Stored) -> bool:
        """In the tier of that number. False if it has tokens, and yet some of its blocks are left with no key."""
        parent_key = self._parent_key(change)
        is_authoritative = number in (DEVICE, KEYS_ONLY) and parent_key is not None and bool(change.contents)
        if is_authoritative and parent_key is not None and self._is_all_new(change):
            self._store_new(number, change, parent_key)
            return True
        if not is_authoritative and self._is_contradicted(change, parent_key):
            change = change._replace(contents=[])
        tier = self.tiers[number]
        keys = self._keys_for(change, parent_key, tier.blocks.get if is_authoritative else self._key_of)
        blocks = list(zip(change.hashes, keys, strict=True))
        for other_number, other in enumerate(self.tiers):
            if not other.blocks.keys().isdisjoint(change.hashes):
                self._correct(other_number, blocks)
        new_keys = []
        for block, key in blocks:
            is_new = block not in tier.blocks
            if not is_new or change.copies > 1:
                tier.add_copies(block, change.copies)
            if is_new:
                tier.blocks[block] = key
                new_keys.append(key)
        self._enter(number, new_keys)
        self._list_hashes(blocks)
        if number not in (DEVICE, KEYS_ONLY):
            self.evict(number, tier.overflow())
        self._tidy_log()
        return not change.contents or None not in keys

    def remove(self, number: int, hashes: list[int]) -> None:
        """One copy of each."""
        tier = self.tiers[number]
        if number != DEVICE:
            hashes = [part for chunk in hashes for part in _blocks_of_chunk(tier, chunk)]
        self._age_removed()
        for block in hashes:
            if not tier.drop_extra(block):
                self._take_out(number, block)

    def evict(self, number: int, hashes: list[int]) -> None:
        """Every copy of each."""
        self._age_removed()
        for block in hashes:
            self.tiers[number].extra.pop(block, None)
            self._take_out(number, block)

    def clear(self) -> None:
        for number, tier in enumerate(self.tiers):
            for key in tier.blocks.values():
                self._leave(number, key)
        self.tiers = [Tier() for _ in self.tiers]
        self.salts = {}
        self.log = array("Q")
        self._removed = {}
        self._removed_earlier = {}
        if self._hashes:
            self._hashes = {}

    def _key_of(self, block: int) -> int | None:
        for tier in self.tiers:
            key = tier.blocks.get(block)
            if key is not None:
                return key
        return self._removed.get(block, self._removed_earlier.get(block))

    def _parent_key(self, change: Stored) -> int | None:
        if change.parent_key is not None:
            return change.parent_key
        return ROOT_KEY if change.parent is None else self._key_of(change.parent)

    def _is_all_new(self, change: Stored) -> bool:
        """Whether it has one copy of each of its blocks, and no tier has any."""
        if change.copies != 1 or len(set(change.hashes)) != len(change.hashes):
            return False
        return all(tier.blocks.keys().isdisjoint(change.hashes) for tier in self.tiers if tier.blocks)

    def _store_new(self, number: int, change: Stored, key: int) -> None:
        """Nearly every event comes here, so it works on whole lists. `key` is the parent's."""
        hashes = change.hashes
        keys = []
        for content in change.contents:
            key = (key * KEY_MULTIPLIER + content) & KEY_MASK
            keys.append(key)
        first_parent = hashes[0] if change.parent is None else change.parent
        rows = [0] * (LOG_WIDTH * len(hashes))
        for column, values in enumerate((hashes, [first_parent, *hashes[:-1]], change.contents, keys)):
            rows[column::LOG_WIDTH] = values
        self.log.fromlist(rows)
        if change.salt:
            self.salts.update(dict.fromkeys(hashes, change.salt))
        self.tiers[number].blocks.update(zip(hashes, keys, strict=True))
        self._enter(number, keys)
        self._list_hashes(zip(hashes, keys, strict=True))
        self._tidy_log()

    def _is_contradicted(self, change: Stored, key: int | None) -> bool:
        """Whether its contents, chained onto `key`, miss a key that is known. Then they leave something out."""
        if key is None:
            return False
        for block, content in zip(change.hashes, change.contents, strict=False):
            key = (key * KEY_MULTIPLIER + content) & KEY_MASK
            if self._key_of(block) not in (None, key):
                return True
        return False

    def _keys_for(self, change: Stored, key: int | None, known: Callable[[int], int | None]) -> list[int | None]:
        """`key` is the parent's. A block has the one that is `known`, or else the one that its content gives."""
        if not change.contents:
            return list(map(known, change.hashes))
        keys = []
        rows: list[int] = []
        parent = change.hashes[0] if change.parent is None else change.parent
        for block, content in zip(change.hashes, change.contents, strict=True):
            known_key = known(block)
            if known_key is not None:
                key = known_key
            elif key is not None:
                key = (key * KEY_MULTIPLIER + content) & KEY_MASK
                rows += (block, parent, content, key)
                if change.salt:
                    self.salts[block] = change.salt
            keys.append(key)
            parent = block
        self.log.fromlist(rows)
        return keys

    def _correct(self, number: int, blocks: list[tuple[int, int | None]]) -> None:
        """Give these keys to the blocks that the tier holds under another, or under none."""
        held = self.tiers[number].blocks
        for block, key in blocks:
            old = held.get(block, key)
            if old != key and key is not None:
                self._leave(number, old)
                self._unlist_hash(block, old)
                held[block] = key
                self._enter(number, [key])

    def _take_out(self, number: int, block: int) -> None:
        key = self.tiers[number].blocks.pop(block, None)
        if key is not None:
            self._leave(number, key)
            self._removed[block] = key

    def _enter(self, number: int, keys: Iterable[int | None]) -> None:
        """List this rank among the holders of each key, in that tier."""
        holders = self._holders[number]
        duplicates = self._duplicates[number]
        bit = self._bit
        for key in keys:
            if key is None:
                continue
            ranks = holders.get(key)
            if ranks is None:
                holders[key] = bit  # which all such blocks share, where `|` would make an int for each
            elif ranks & bit:
                duplicates[key] = duplicates.get(key, 0) + 1
            else:
                holders[key] = ranks | bit

    def _leave(self, number: int, key: int | None) -> None:
        if key is None:
            return
        holders = self._holders[number]
        duplicates = self._duplicates[number].pop(key, 0)
        if duplicates > 1:
            self._duplicates[number][key] = duplicates - 1
        if duplicates:
            return
        if holders[key] == self._bit:
            del holders[key]
        else:
            holders[key] ^= self._bit

    def _list_hashes(self, blocks: Iterable[tuple[int, int | None]]) -> None:
        if self._hashes is None:
            return
        for block, key in blocks:
            if key is not None and block not in self._hashes.get(key, ()):
                self._hashes[key] = (*self._hashes.get(key, ()), block)

    def _unlist_hash(self, block: int, key: int | None) -> None:
        if not self._hashes or key is None:
            return
        others = tuple(other for other in self._hashes.pop(key, ()) if other != block)
        if others:
            self._hashes[key] = others

    def _age_removed(self) -> None:
        if len(self._removed) < max(REMEMBERED, len(self.tiers[DEVICE].blocks) // 16):
            return
        forgotten = self._removed_earlier
        self._removed_earlier = self._removed
        self._removed = {}
        if not (self.salts or self._hashes):
            return
        for block, key in forgotten.items():
            present_key = self._key_of(block)
            if present_key is None:
                self.salts.pop(block, None)
            if present_key != key:
                self._unlist_hash(block, key)

    def _tidy_log(self) -> None:
        """Once half of it is dead, keep only the last row of each block that is still known."""
        known: list[Collection[int]] = [self._removed, self._removed_earlier, *(tier.blocks for tier in self.tiers)]
        if len(self.log) // LOG_WIDTH <= 2 * sum(map(len, known)) + REMEMBERED:
            return
        rows = np.frombuffer(self.log, np.uint64).reshape(-1, LOG_WIDTH)
        hashes, from_end = np.unique(rows[::-1, 0], return_index=True)
        is_known = np.isin(hashes, np.fromiter(itertools.chain(*known), np.uint64))
        kept = np.sort(len(rows) - 1 - from_end[is_known])
        self.log = array("Q", rows[kept].tobytes())


def _blocks_of_chunk(tier: Tier, chunk: int) -> list[int]:
    parts = [chunk]
    while block_of_chunk(chunk, len(parts)) in tier.blocks:
        parts.append(block_of_chunk(chunk, len(parts)))
    return parts
