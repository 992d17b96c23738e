"""Turns one rank's events into changes. It learns the rank's cache groups from them as it goes."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from disagg.contract.reachable import HitRule
from disagg.index import tokens
from disagg.index.changes import (
    DEVICE,
    DISK,
    EXTERNAL,
    HOST,
    MAX_GROUPS,
    Change,
    Cleared,
    Removed,
    Stored,
    block_of_chunk,
)
from disagg.index.events import (
    DECODING_ERRORS,
    AllBlocksCleared,
    BlockRemoved,
    BlockStored,
    Event,
    MalformedError,
    RemovedMap,
    StoredMap,
    Unreadable,
    unsigned,
)

ReportProblem = Callable[[str, str], None]  # takes the kind of problem, and the details
_MEDIA = {
    **dict.fromkeys(("", "GPU", "DEVICE", "NPU", "XPU", "HPU", "TPU"), DEVICE),
    **dict.fromkeys(("CPU", "CPU_PINNED", "CPU_TIER1"), HOST),
    **dict.fromkeys(("CPU_TIER2", "DISK", "STORAGE"), DISK),
}
_MAIN = ("full_attention", "mla_attention", "sink_full_attention")
_WINDOWS = ("sliding_window", "sliding_window_mla")


class Translator:
    """It calls `report` whenever it leaves an event out. `salt_of` takes an engine hash."""

    def __init__(self, block_size: int, report: ReportProblem, salt_of: Callable[[int], int]) -> None:
        self._size = block_size
        self._report = report
        self._salt_of = salt_of
        self._main: int | None = None  # the main group's number, once it is known
        self._kinds: dict[int, str] = {}  # by group, as are the next two
        self._others: dict[int, HitRule] = {}
        self._too_large: dict[int, int] = {}  # block sizes

    @property
    def oversized_block(self) -> int | None:
        """The main group's block size on the device, if that is larger than the index's."""
        for group, size in self._too_large.items():
            if self._main in (None, group):
                return size
        return None

    def learn(self, change: Change) -> None:
        """From a change that came some other way."""
        if isinstance(change, Stored) and change.hit_rule and change.group is not None:
            self._others.setdefault(change.group, change.hit_rule)

    def preview(self, events: Iterable[Event | Unreadable]) -> None:
        """A batch's removals come first and name no kind, so after a dump only its later events say whose they are."""
        if self._main is None:
            for event in events:
                if isinstance(event, BlockStored):
                    self._learn_kind(event)

    def translate(self, event: Event) -> Change | None:
        """Raises MalformedError. The changes of earlier events must have been applied."""
        if isinstance(event, AllBlocksCleared):
            return Cleared()
        group = event.group_idx or 0
        if group >= MAX_GROUPS:
            raise MalformedError(f"group_idx is {group}, and the limit is {MAX_GROUPS}")
        tier = _tier_of(event)
        hashes = unsigned(event.block_hashes)
        if isinstance(event, BlockRemoved):
            return Removed(hashes, tier, None if self._is_main(event, tier) else group)
        self._learn_kind(event)
        parent = None if event.parent_block_hash is None else unsigned([event.parent_block_hash])[0]
        change = Stored(hashes, parent, [], tier)
        if tier != DEVICE:
            return self._offloaded(event, change)
        kind = self._kinds.get(group, "unknown" if group else _MAIN[0])
        if kind in _MAIN and self._is_main(event, tier):
            return self._stored_in_main(event, change)
        return self._stored_in_other(event, change, kind)

    def _learn_kind(self, event: BlockStored) -> None:
        group = event.group_idx or 0
        if event.kv_cache_spec_kind and group < MAX_GROUPS:
            self._kinds[group] = event.kv_cache_spec_kind

    def _is_main(self, event: BlockStored | BlockRemoved, tier: int) -> bool:
        """A dump does not say which group is the main one, so until that is seen any unknown group may be."""
        if event.group_idx is None and tier != DEVICE:
            return True  # LMCache knows nothing of groups
        group = event.group_idx or 0
        if self._main is not None:
            return group == self._main
        return group not in self._others and self._kinds.get(group, _MAIN[0]) in _MAIN

    def _stored_in_main(self, event: BlockStored, change: Stored) -> Stored | None:
        details = f"its blocks have {event.block_size} tokens, and the index's {self._size}"
        if event.block_size < self._size:
            self._report("partial", details)
            return None
        packed, bigram = _tokens_of(event)
        _check_filled(event, packed, bigram)
        if event.block_size > self._size:
            self._too_large[event.group_idx or 0] = event.block_size
            self._report("misconfigured", details)
            return None
        self._main = event.group_idx or 0
        return self._with_contents(event, change, packed, bigram)

    def _stored_in_other(self, event: BlockStored, change: Stored, kind: str) -> Stored | None:
        hit_rule = self._hit_rule(event, kind)
        if hit_rule is None:
            return None
        group = event.group_idx or 0
        change = change._replace(group=group, hit_rule=hit_rule)
        if self._main is None and hit_rule.block_size == self._size:
            packed, bigram = _tokens_of(event)
            if _is_filled(event, packed, bigram):
                change = self._with_contents(event, change, packed, bigram)
        self._others[group] = hit_rule
        return change

    def _offloaded(self, event: BlockStored, change: Stored) -> Stored | None:
        """Its block size is the offloader's own, and says nothing of the engine's."""
        if not self._is_main(event, change.tier):
            group = event.group_idx or 0
            return change._replace(group=group, hit_rule=self._others[group]) if group in self._others else None
        packed, bigram = _tokens_of(event)
        if not packed:
            return change
        parts, remainder = divmod(event.block_size, self._size)
        if remainder or not parts:
            self._report("partial", f"an offloaded chunk has {event.block_size} tokens, and a block {self._size}")
            return change  # its removal will name these hashes, and some may be those of whole blocks
        _check_filled(event, packed, bigram)
        hashes = [block_of_chunk(chunk, from_end) for chunk in change.hashes for from_end in reversed(range(parts))]
        return self._with_contents(event, change._replace(hashes=hashes), packed, bigram)

    def _hit_rule(self, event: BlockStored, kind: str) -> HitRule | None:
        group = event.group_idx or 0
        size = event.block_size
        known = self._others.get(group)
        if known and size == known.block_size and not event.kv_cache_spec_kind:
            return known
        window = None
        if kind in _WINDOWS:
            window = event.kv_cache_spec_sliding_window or None
            if window is None and known:
                window = known.window
        if not (kind in _MAIN or kind == "mamba" or (window or 0) >= 2):
            return None  # a kind that says nothing of hits, or whose rule is not known
        is_partial = size == 0 or (known is not None and size < known.block_size)
        if is_partial or (size % self._size and self._size % size):
            self._report("partial", f"group {group} has an entry of {size} tokens")
            return None
        return HitRule(size, window, is_state=kind == "mamba")

    def _with_contents(self, event: BlockStored, change: Stored, packed: bytes, bigram: bool) -> Stored:
        lora = event.lora_name
        if not lora and event.lora_id:
            lora = f"\0{event.lora_id}"  # a name that no query gives
        named_salt, media = _extras_of(event)
        parts = event.block_size // self._size
        if parts > 1:
            media = [hashes for hashes in media for _ in range(parts)]
        salt = tokens.salt_hash(named_salt)
        if not salt and change.parent is not None:
            salt = self._salt_of(change.parent)
        if not salt and change.tier != DEVICE and change.hashes:
            salt = self._salt_of(change.hashes[-1])  # offloading names none
        seed = (tokens.seed_of(lora) + salt) & tokens.UINT64_MASK
        contents = list(tokens.content_hashes(packed, self._size, seed, bigram=bigram, media=media))
        return change._replace(contents=contents[: len(change.hashes)], bigram=bigram, salt=salt)


def _tier_of(event: BlockStored | BlockRemoved) -> int:
    """A medium that is not known is never taken for the device, whose blocks it could then remove."""
    if isinstance(event, StoredMap | RemovedMap) and event.locality == "REMOTE":
        return EXTERNAL
    return _MEDIA.get((event.medium or "").upper(), EXTERNAL)


def _tokens_of(event: BlockStored) -> tuple[bytes, bool]:
    try:
        return tokens.from_msgpack(event.token_ids)
    except DECODING_ERRORS as error:
        raise MalformedError(f"token_ids: {error}") from None


def _is_filled(event: BlockStored, packed: bytes, bigram: bool) -> bool:
    count = len(packed) // tokens.TOKEN_BYTES
    if bigram:
        count -= 1
    return count // event.block_size == len(event.block_hashes)


def _check_filled(event: BlockStored, packed: bytes, bigram: bool) -> None:
    if not _is_filled(event, packed, bigram):
        raise MalformedError(f"the tokens of a stored event do not fill its {len(event.block_hashes)} blocks")


def _extras_of(event: BlockStored) -> tuple[str | None, list[list[int]]]:
    """The salt that it names, and each block's media hashes.

    A block's extra keys are its adapter's name, an [identifier, offset] pair for each image or the like, the salt if it
    is a prompt's first block, and a digest of its prompt embeddings.
    """
    salt = None
    media = []
    for number, extra_keys in enumerate(event.extra_keys or ()):
        keys = list(extra_keys or ())
        if keys and keys[0] == event.lora_name:
            del keys[0]
        texts = [key for key in keys if isinstance(key, str)]
        if texts and number == 0 and event.parent_block_hash is None:
            salt = texts[-1]
            keys.remove(salt)
        media.append([tokens.media_hash(identifier) for identifier in _identifiers(keys, event.block_size)])
    if isinstance(event, StoredMap) and (event.cache_salt or event.request_cache_salt):
        salt = str(event.cache_salt or event.request_cache_salt)
    return salt, media


def _identifiers(keys: list[Any], block_size: int) -> Iterator[Any]:
    """With a draft model a block's keys cover some later tokens too. The index takes no account of those."""
    for key in keys:
        match key:
            case [identifier, int(offset)]:
                if offset < block_size:
                    yield identifier
            case _:
                yield key
