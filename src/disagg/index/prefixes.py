"""The index of all ranks that have one block size. main_group.py has the theory."""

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
        yield (lowest := ranks & -ranks)
        ranks ^= lowest


class PrefixIndex:
    def __init__(self, block_size: int) -> None:
        self.block_size = block_size
        self.holders: list[dict[int, int]] = [{} for _ in TIERS]
        self.ranks: dict[int, RankBlocks] = {}  # by bit
        self.hybrid_ranks = self.ranks_without_main = (
            0  # the ranks that have other groups, and those that have only such
        )
        self._taken, self._has_bigrams = 0, False

    def add(self, bit: int | None = None) -> RankBlocks:
        bit = bit or ~self._taken & (self._taken + 1)
        self._taken, self.ranks[bit] = self._taken | bit, RankBlocks(self.block_size, self.holders, bit)
        return self.ranks[bit]

    def remove(self, rank: RankBlocks) -> None:
        self.ranks.pop(rank.bit).apply(Cleared())
        self._taken, self.hybrid_ranks, self.ranks_without_main = (
            mask & ~rank.bit for mask in (self._taken, self.hybrid_ranks, self.ranks_without_main)
        )

    def apply(self, rank: RankBlocks, change: Change) -> bool:
        is_placed = rank.apply(change)
        if rank.groups:
            self.hybrid_ranks |= rank.bit
            self.ranks_without_main = self.ranks_without_main & ~rank.bit | rank.bit * (not rank.has_main)
        self._has_bigrams |= isinstance(change, Stored) and change.bigram
        return is_placed

    def look_up(
        self, packed: bytes, lora: str | None = None, salt: str | None = None, media: Sequence[Sequence[int]] = ()
    ) -> list["PrefixLookup"]:
        """No rank matches in more than one."""
        seed = tokens.seed_of(lora, salt)
        kinds = (False, True) if self._has_bigrams else (False,)
        return [
            PrefixLookup(self, tokens.content_hashes(packed, self.block_size, seed, bigram=bigram, media=media))
            for bigram in kinds
        ]


class PrefixLookup:
    """One prompt. Its blocks are hashed only as far as some rank has them."""

    def __init__(self, index: PrefixIndex, contents: Iterable[int]) -> None:
        self._index, self._keys = index, list[int]()
        self._rest = self._chain(contents)

    def main(self, tiers: int = 1) -> list[Match]:
        """How far the main group matches, in the first `tiers`. The longest comes last."""
        (first, *lower), size = self._index.holders[:tiers], self._index.block_size
        lower, matches, alive, blocks = list(filter(None, lower)), [], 0, 0
        for key in itertools.chain(self._keys[:], self._rest):
            holders = first.get(key, 0)
            for tier in lower:
                holders |= tier.get(key, 0)
            if holders != alive:
                if blocks and (holders := holders & alive) != alive:
                    matches.append(Match(blocks * size, alive ^ holders))
                alive = holders
            if not alive:
                return matches
            blocks += 1
        return [*matches, Match(blocks * size, alive)] if alive else matches

    def usable(self, tiers: int = 1, most: int | None = None) -> list[Match]:
        """How far an engine could really skip. Of the ranks with several groups, only the best `most` count."""
        index, main = self._index, self.main(tiers)
        if index.ranks_without_main:
            blocks = len(self._keys) + sum(1 for _ in self._rest)
            main.insert(0, Match(blocks * index.block_size, index.ranks_without_main))
        hybrids = ((length, bit) for length, ranks in reversed(main) for bit in bits_of(ranks & index.hybrid_ranks))
        found = [Match(length, ranks & ~index.hybrid_ranks) for length, ranks in main]
        for length, bit in itertools.islice(hybrids, most):
            found.append(Match(index.ranks[bit].usable(self._keys, length // index.block_size, tiers), bit))
        return [match for match in found if match.tokens and match.ranks]

    def _chain(self, contents: Iterable[int]) -> Iterator[int]:
        key = ROOT_KEY
        for content in contents:
            key = (key * KEY_MULTIPLIER + content) & KEY_MASK
            self._keys.append(key)
            yield key
