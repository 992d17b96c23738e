"""What an event means for the index, whichever engine sent it and by whichever way it came.

The main group is the full-attention one, whose blocks are found by content. Any other group's block has the same engine
hash as the main block that ends at the same token, and is known by that alone, as its tokens need not line up with it.
"""

from collections.abc import Callable
from typing import NamedTuple

import msgspec

from disagg.contract.reachable import Reach
from disagg.index import tokens
from disagg.index.events import AllBlocksCleared, BlockRemoved, BlockStored, Event, MalformedError, StoredMap, unsigned

TIERS = ("device", "host_pinned", "disk", "external")
MAX_GROUPS = 256
_MEDIA = {"CPU": 1, "CPU_PINNED": 1, "DISK": 2, "STORAGE": 2, "EXTERNAL": 3}
_MAIN = ("full_attention", "mla_attention", "sink_full_attention")
_WINDOWS = ("sliding_window", "sliding_window_mla")


class Stored(NamedTuple):
    hashes: list[int]
    parent: int | None
    contents: list[int]  # one for each hash; none if the group's tokens do not line up
    tier: int = 0
    group: int | None = None  # None for the main group
    reach: Reach | None = None  # of another
    bigram: bool = False


class Removed(NamedTuple):
    hashes: list[int]
    tier: int = 0
    group: int | None = None


class Cleared(NamedTuple):
    pass


Change = Stored | Removed | Cleared


class Translator:
    """For one rank. `drop` hears the reason and the details whenever it leaves an event out."""

    def __init__(self, block_size: int, drop: Callable[[str, str], None]) -> None:
        self._size, self._drop = block_size, drop
        self._main: int | None = None
        self._kinds: dict[int, str] = {}
        self._others: dict[int, Reach] = {}
        self._too_large: dict[int, int] = {}
        self._salts: dict[int, str] = {}  # by engine hash, since vLLM names a salt only on a prompt's first block

    @property
    def misfit(self) -> int | None:
        """The main group's block size, if that is larger than the index's."""
        return next((size for group, size in self._too_large.items() if self._main in (None, group)), None)

    def learn(self, change: Change) -> None:
        """From a change that came some other way."""
        if isinstance(change, Stored) and change.reach and change.group is not None:
            self._others.setdefault(change.group, change.reach)

    def translate(self, event: Event) -> Change | None:
        if isinstance(event, AllBlocksCleared):
            self._salts.clear()
            return Cleared()
        group, tier, hashes = (
            event.group_idx or 0,
            _MEDIA.get((event.medium or "").upper(), 0),
            unsigned(event.block_hashes),
        )
        if isinstance(event, BlockRemoved):
            # A dump does not say which group is the main one, so until that is seen any unknown group may be.
            may_be_main = group not in self._others and self._kinds.get(group, _MAIN[0]) in _MAIN
            is_main = group == self._main or (self._main is None and may_be_main)
            for block in hashes if self._salts and not tier and (is_main or self._main is None) else ():
                self._salts.pop(block, None)
            return Removed(hashes, tier, None if is_main else group)
        if group >= MAX_GROUPS:
            raise MalformedError(f"group_idx is {group}, and the limit is {MAX_GROUPS}")
        if event.kv_cache_spec_kind:
            self._kinds[group] = event.kv_cache_spec_kind
        kind = self._kinds.get(group, "unknown" if group else _MAIN[0])
        parent = None if event.parent_block_hash is None else unsigned([event.parent_block_hash])[0]
        if kind in _MAIN and self._main in (None, group):
            return self._stored_in_main(event, Stored(hashes, parent, [], tier))
        if (reach := self._reach(event, kind)) is None:
            return None
        change = Stored(hashes, parent, [], tier, group, reach)
        lines_up = self._main is None and reach.block_size == self._size
        return (self._with_contents(event, change) if lines_up else None) or change

    def _stored_in_main(self, event: BlockStored, change: Stored) -> Stored | None:
        if event.block_size != self._size:
            is_larger = event.block_size > self._size
            if is_larger:
                self._too_large[event.group_idx or 0] = event.block_size
            details = f"its blocks have {event.block_size} tokens, and the index's {self._size}"
            return self._drop("misconfigured" if is_larger else "partial", details)
        if (whole := self._with_contents(event, change)) is None:
            raise MalformedError(f"the tokens of a stored event do not fill its {len(change.hashes)} blocks")
        self._main = event.group_idx or 0
        return whole

    def _reach(self, event: BlockStored, kind: str) -> Reach | None:
        size, known = event.block_size, self._others.get(group := event.group_idx or 0)
        window = event.kv_cache_spec_sliding_window or (known and known.window) if kind in _WINDOWS else None
        if not (kind in _MAIN or kind == "mamba" or (window or 0) >= 2):
            return None  # a kind that says nothing of hits, or whose rule is not known
        if not size or (known and size < known.block_size) or (size % self._size and self._size % size):
            return self._drop("partial", f"group {group} has an entry of {size} tokens")
        self._others[group] = reach = Reach(size, window or None, kind == "mamba")
        return reach

    def _with_contents(self, event: BlockStored, change: Stored) -> Stored | None:
        try:
            packed, bigram = tokens.from_msgpack(event.token_ids)
        except msgspec.ValidationError as error:
            raise MalformedError(f"token_ids: {error}") from None
        lora = event.lora_name or (f"\0{event.lora_id}" if event.lora_id else None)  # no query can name the second
        salt = _salt_of(event) or self._salts.get(change.parent or 0)
        contents = list(tokens.content_hashes(packed, self._size, tokens.seed_of(lora, salt), bigram=bigram))
        if len(contents) != len(change.hashes):
            return None
        if salt:
            self._salts |= dict.fromkeys(change.hashes, salt)
        return change._replace(contents=contents, bigram=bigram)


def _salt_of(event: BlockStored) -> str | None:
    """Among a first block's extra keys, the adapter's name comes first and the salt last. Media are pairs."""
    if isinstance(event, StoredMap) and (salt := event.cache_salt or event.request_cache_salt):
        return str(salt)
    first = event.extra_keys[0] if event.extra_keys and event.parent_block_hash is None else None
    names = [key for key in first or () if isinstance(key, str)]
    return next(reversed(names[names[:1] == [event.lora_name] :]), None)
