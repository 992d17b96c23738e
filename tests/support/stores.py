"""The keys of one prompt under any groups, and a real Mooncake store."""

import contextlib
import itertools
import math

import pytest
from support.commands import started
from support.waiting import eventually

from disagg import ConfigError
from disagg.contract.reachable import Reach, alignment
from disagg.contract.tokens import block_hashes, root_hash
from disagg.store.backend import StoreError
from disagg.store.keys import VERSION, Names
from disagg.store.mooncake import MooncakeBackend, find_master

V4 = [Reach(256), Reach(64, 128), Reach(64, 128), Reach(4, 8), Reach(8, 128)]  # like DeepSeek-V4's groups


class StoredKeys:
    def __init__(self, reaches, tokens, ranks=1):
        self._reaches, self._unit = reaches, math.gcd(*(reach.block_size for reach in reaches))
        self.hashes = block_hashes(root_hash(), list(range(tokens)), self._unit)
        self.groups = [
            (r, [Names(VERSION, "model", rank, 0, g) for rank in range(ranks)]) for g, r in enumerate(reaches)
        ]
        self.spans = [range(tokens // reach.block_size) for reach in reaches]

    def masked(self, *rules):
        masks = (
            reach.mask(span, alignment(self._reaches), *rules)
            for reach, span in zip(self._reaches, self.spans, strict=True)
        )
        return [
            span if mask is None else list(itertools.compress(span, mask))
            for mask, span in zip(masks, self.spans, strict=True)
        ]

    def of(self, group, names, blocks):
        return names.keys(self.hashes, blocks, self._reaches[group].block_size // self._unit)

    def keys(self, blocks):
        return [
            key for g, (_, names) in enumerate(self.groups) for each in names for key in self.of(g, each, blocks[g])
        ]


@contextlib.contextmanager
def mooncake(config, address):
    """`disagg store`, once it takes values."""
    try:
        find_master()
    except ConfigError as error:
        pytest.skip(str(error))

    def takes_values():
        with contextlib.suppress(StoreError):
            return backend.put({"ready": b"yes"})

    with started("store", config, "--address", address) as process:
        with contextlib.closing(backend := MooncakeBackend(address, "tcp", 10)):
            eventually(takes_values)
        yield process
