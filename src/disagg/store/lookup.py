"""Finds the longest stored prefix while asking for as few keys as can be.

First come the full-attention groups, which bound the hit. Then only the tails at that boundary. If one is missing, the
next few boundaries are asked for together, and four times as many each time after. All are within the lookup masks.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from disagg.contract.reachable import HitRule, alignment, last_boundary, longest_within
from disagg.store.keys import GroupKeys


class StoreHit(NamedTuple):
    """In tokens."""

    length: int = 0
    full: int = 0  # how far the full-attention groups alone go


def look_up(
    groups: Sequence[tuple[HitRule, Sequence[GroupKeys]]],
    hashes: Sequence[bytes],
    limit: int,
    exists: Callable[[list[str]], list[bool]],
    floor: int = 0,
) -> StoreHit:
    """Each group comes with its names on every rank, all of which must have a block. No hit up to `floor` is wanted."""
    reaches = [reach for reach, _ in groups]
    step, hash_block = alignment(reaches), math.gcd(*(reach.block_size for reach in reaches))

    def ask(wanted: dict[int, Sequence[int]]) -> dict[int, list[bool]]:
        lists = [
            (g, names.keys(hashes, blocks, reaches[g].block_size // hash_block))
            for g, blocks in wanted.items()
            for names in groups[g][1]
        ]
        answers = iter(exists(keys) if (keys := [key for _, part in lists for key in part]) else ())
        found: dict[int, list[bool]] = {}
        for g, part in lists:
            present = list(itertools.islice(answers, len(part)))
            found[g] = list(map(min, found[g], present)) if g in found else present
        return found

    full = last_boundary(reaches, limit)
    for g, present in ask(
        {g: reach.needed(full) for g, reach in enumerate(reaches) if reach.tail_blocks is None}
    ).items():
        if False in present:
            full = min(
                full, max(0, present.index(False) - reaches[g].lookahead_blocks) * reaches[g].block_size // step * step
            )

    tails = [g for g, reach in enumerate(reaches) if reach.tail_blocks is not None]
    known: dict[int, dict[int, bool]] = {g: {} for g in tails}
    length, span = full, 1
    while length > floor:
        if all(known[g].get(block) for g in tails for block in reaches[g].needed(length)):
            return StoreHit(length, full)
        ends = range(length, max(floor, length - span * step), -step)
        wanted = {g: sorted({b for end in ends for b in reaches[g].needed(end)} - known[g].keys()) for g in tails}
        for g, present in ask(dict(wanted)).items():
            known[g].update(zip(wanted[g], present, strict=True))
        length = longest_within([reaches[g] for g in tails], length, step, lambda i, b: known[tails[i]].get(b, True))
        span *= 4
    return StoreHit(0, full)
