"""A copy of what one rank holds, which is turned into changes a little at a time while the rank moves on."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, TypeVar

from disagg.index.changes import Stored
from disagg.index.main_group import KEY_MASK, KEY_MULTIPLIER, KEYS_ONLY, LOG_WIDTH, MainGroup
from disagg.index.tiers import OtherGroup

BLOCKS_PER_STEP = 256  # blocks that are looked at for one list of changes
_INVERSE_MULTIPLIER = pow(KEY_MULTIPLIER, -1, KEY_MASK + 1)
# One of these replaces a block's key once it has been given. A block is rooted if all that come before it are held.
_ROOTED = -1
_DETACHED = -2
T = TypeVar("T")
_Row = tuple[int, int, int, int]  # of the log


class _SharedFields(NamedTuple):
    """What blocks must have in common to share a change."""

    copies: tuple[tuple[int, int], ...]  # each tier that holds it, and how many times
    salt: int
    is_rooted: bool


class Snapshot:
    def __init__(self, main: MainGroup, groups: Mapping[int, OtherGroup], *, has_main: bool, is_bigram: bool) -> None:
        self._tiers = {number: tier.copy() for number, tier in enumerate(main.tiers) if tier.blocks}
        self._columns = [main.log[column::LOG_WIDTH] for column in range(LOG_WIDTH)]
        self._salts = main.salts.copy()
        self._groups = {number: group.copy() for number, group in groups.items()}
        self._has_main = has_main
        self._is_bigram = is_bigram

    def changes(self) -> Iterator[list[Stored]]:
        """Each parent comes before its children. A list may be empty."""
        for rows in _in_steps(self._parents_first()):
            yield self._main_changes(row for row in rows if row)
        yield from self._keyless_changes()
        if self._groups and self._has_main:
            yield [Stored([], None, [])]  # the device may have none of its blocks just now
        for number, group in self._groups.items():
            yield from _group_changes(number, group)

    def _key_of(self, block: int) -> int | None:
        for tier in self._tiers.values():
            key = tier.blocks.get(block)
            if key is not None:
                return key
        return None

    def _parents_first(self) -> Iterator[tuple[_Row, _SharedFields] | None]:
        """None for each row that gives nothing, so that the caller can pause however many of those there are."""
        waiting: dict[int, list[_Row]] = {}  # for a parent that was removed and stored again
        for first in zip(*self._columns, strict=True):
            rows: list[_Row] = [first]
            while rows:
                row = rows.pop()
                block, parent, _, key = row
                if self._key_of(block) != key:
                    yield None
                    continue
                parent_key = _ROOTED if parent == block else self._key_of(parent)
                if parent_key is not None and parent_key >= 0:
                    waiting.setdefault(parent, []).append(row)
                    yield None
                    continue
                yield row, self._mark_given(block, follows_rooted=parent_key == _ROOTED)
                rows += waiting.pop(block, ())

    def _mark_given(self, block: int, *, follows_rooted: bool) -> _SharedFields:
        copies = [(number, tier.copies_of(block)) for number, tier in self._tiers.items() if block in tier.blocks]
        is_rooted = follows_rooted and copies[0][0] != KEYS_ONLY
        for number, _ in copies:
            self._tiers[number].blocks[block] = _ROOTED if is_rooted else _DETACHED
        return _SharedFields(tuple(copies), self._salts.get(block, 0), is_rooted)

    def _main_changes(self, given: Iterable[tuple[_Row, _SharedFields]]) -> list[Stored]:
        runs: list[tuple[Stored, _SharedFields]] = []
        last = None  # the block that a run ends with, and that run
        for (block, parent, content, key), run in given:
            if last != (parent, run):
                start = Stored([], None if parent == block else parent, [], bigram=self._is_bigram, salt=run.salt)
                if not run.is_rooted:
                    start = start._replace(parent_key=(key - content) * _INVERSE_MULTIPLIER & KEY_MASK)
                runs.append((start, run))
            runs[-1][0].hashes.append(block)
            runs[-1][0].contents.append(content)
            last = (block, run)
        return [self._in_tier(change, tier, copies) for change, run in runs for tier, copies in run.copies]

    def _in_tier(self, change: Stored, tier: int, copies: int) -> Stored:
        if tier != KEYS_ONLY:
            return change._replace(tier=tier, copies=copies)
        number, group = next(iter(self._groups.items()))
        return change._replace(group=number, hit_rule=group.hit_rule, copies=0)

    def _keyless_changes(self) -> Iterator[list[Stored]]:
        for number, tier in self._tiers.items():
            if number == KEYS_ONLY:
                continue
            for step in _in_steps(tier.blocks.items()):
                left = [block for block, key in step if key not in (_ROOTED, _DETACHED)]
                alike = itertools.groupby(left, tier.copies_of)
                yield [Stored(list(blocks), None, [], number, copies=copies) for copies, blocks in alike]


def _group_changes(number: int, group: OtherGroup) -> Iterator[list[Stored]]:
    yield [Stored([], None, [], group=number, hit_rule=group.hit_rule)]  # an empty group rules out hits too
    for tier_number, tier in enumerate(group.tiers):
        for step in _in_steps(tier.blocks.items()):
            changes: list[Stored] = []
            for block, before in step:
                copies = tier.copies_of(block)
                if not changes or changes[-1].hashes[-1] != before or changes[-1].copies != copies:
                    changes.append(Stored([], before, [], tier_number, number, group.hit_rule, copies=copies))
                changes[-1].hashes.append(block)
            yield changes


def _in_steps(items: Iterable[T]) -> Iterator[list[T]]:
    rest = iter(items)
    while True:
        step = list(itertools.islice(rest, BLOCKS_PER_STEP))
        if not step:
            return
        yield step
