"""The index of all ranks that have one block size, and the lookup of a prompt in it. main_group.py has the theory.

A set of ranks is an int with a bit for each.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from disagg.index import tokens
from disagg.index.changes import TIERS, Change, Cleared, Stored
from disagg.index.main_group import KEY_MASK, KEY_MULTIPLIER, ROOT_KEY
from disagg.index.rank_blocks import RankBlocks


class Match(NamedTuple):
    tokens: int
    ranks: int  # a bit for each


def bits_of(ranks: int) -> Iterator[int]:
    while ranks:
        lowest = ranks & -ranks
        yield lowest
        ranks ^= lowest


class PrefixIndex:
    def __init__(self, block_size: int) -> None:
        self.block_size = block_size
        self.holders: list[dict[int, int]] = [{} for _ in TIERS]  # for each tier, the ranks that hold each key
        self.ranks: dict[int, RankBlocks] = {}  # by bit
        self.hybrid_ranks = 0  # those that have a group other than the main one
        self.ranks_without_main = 0  # those that have only such groups
        self._taken_bits = 0
        self._has_bigrams = False

    def add(self, bit: int | None = None) -> RankBlocks:
        """A rank that holds nothing yet. By default it takes the lowest bit that is free."""
        if bit is None:
            bit = ~self._taken_bits & (self._taken_bits + 1)
        self._taken_bits |= bit
        self.ranks[bit] = RankBlocks(self.block_size, self.holders, bit)
        return self.ranks[bit]

    def remove(self, rank: RankBlocks) -> None:
        self.ranks.pop(rank.bit).apply(Cleared())
        self._taken_bits &= ~rank.bit
        self.hybrid_ranks &= ~rank.bit
        self.ranks_without_main &= ~rank.bit

    def apply(self, rank: RankBlocks, change: Change) -> bool:
        """False if its blocks follow one that is not known."""
        is_placed = rank.apply(change)
        if rank.groups:
            self.hybrid_ranks |= rank.bit
            if rank.has_main:
                self.ranks_without_main &= ~rank.bit
            else:
                self.ranks_without_main |= rank.bit
        if isinstance(change, Stored) and change.bigram:
            self._has_bigrams = True
        return is_placed

    def look_up(
        self, packed: bytes, lora: str | None = None, salt: str | None = None, media: Sequence[Sequence[int]] = ()
    ) -> list["PrefixLookup"]:
        """One lookup, and a second if some rank hashes bigrams. No rank matches in both."""
        seed = tokens.seed_of(lora, salt)
        lookups = [PrefixLookup(self, tokens.content_hashes(packed, self.block_size, seed, media=media))]
        if self._has_bigrams:
            contents = tokens.content_hashes(packed, self.block_size, seed, bigram=True, media=media)
            lookups.append(PrefixLookup(self, contents))
        return lookups


class PrefixLookup:
    """One prompt, given as its blocks' content hashes. Those are read only as far as some rank has the blocks."""

    def __init__(self, index: PrefixIndex, contents: Iterable[int]) -> None:
        self._index = index
        self._keys: list[int] = []  # as far as they have been worked out
        self._further_keys = self._chain(contents)

    def main(self, tiers: int = 1) -> list[Match]:
        """How far the main group matches, in the first `tiers`. The longest comes last."""
        block_size = self._index.block_size
        device = self._index.holders[0]
        lower_tiers = [tier for tier in self._index.holders[1:tiers] if tier]
        matches = []
        matching = 0  # the ranks that hold every block so far
        blocks = 0
        for key in itertools.chain(self._keys.copy(), self._further_keys):
            holders = device.get(key, 0)
            for tier in lower_tiers:
                holders |= tier.get(key, 0)
            if holders != matching:
                if blocks:
                    holders &= matching
                    if holders != matching:
                        matches.append(Match(blocks * block_size, matching ^ holders))
                matching = holders
            if not matching:
                return matches
            blocks += 1
        if matching:
            matches.append(Match(blocks * block_size, matching))
        return matches

    def usable(self, tiers: int = 1, max_hybrid_ranks: int | None = None) -> list[Match]:
        """How far an engine could really skip. Of the hybrid ranks, those whose main group matches best are counted."""
        index = self._index
        main = self.main(tiers)
        if index.ranks_without_main:
            main.insert(0, Match(self._count_blocks() * index.block_size, index.ranks_without_main))
        matches = [Match(length, ranks & ~index.hybrid_ranks) for length, ranks in main]
        for length, bit in itertools.islice(self._hybrid_matches(main), max_hybrid_ranks):
            usable_length = index.ranks[bit].usable(self._keys, length // index.block_size, tiers)
            matches.append(Match(usable_length, bit))
        return [match for match in matches if match.tokens and match.ranks]

    def _hybrid_matches(self, main: list[Match]) -> Iterator[Match]:
        """One for each hybrid rank, the longest first."""
        for length, ranks in reversed(main):
            for bit in bits_of(ranks & self._index.hybrid_ranks):
                yield Match(length, bit)

    def _count_blocks(self) -> int:
        """This works out every key that is left."""
        for _ in self._further_keys:
            pass
        return len(self._keys)

    def _chain(self, contents: Iterable[int]) -> Iterator[int]:
        key = ROOT_KEY
        for content in contents:
            key = (key * KEY_MULTIPLIER + content) & KEY_MASK
            self._keys.append(key)
            yield key
