"""Moves one rank's share of blocks between its pool and the prefix store. It runs on the model's thread."""

from disagg.config.schema import StoreConfig
from disagg.engines.reference.cache.storage import Storage
from disagg.engines.reference.worker.commands import LoadFromStore, SaveToStore
from disagg.store.backend import MissError
from disagg.store.client import StoreClient
from disagg.store.keys import group_keys_of, sharers


class RankStore:
    def __init__(self, config: StoreConfig, storage: Storage, block_size: int, rank: int) -> None:
        layout = storage.layout
        names = [group.name for group in layout.groups]
        self.client = StoreClient(config)
        self._storage = storage
        self._rank = rank
        self._group_keys = dict(zip(names, group_keys_of(layout, block_size, rank), strict=True))
        self._block_bytes = {group.name: layout.block_bytes(group, rank) for group in layout.groups}
        self._sharers = {group.name: sharers(layout, group, rank) for group in layout.groups}

    def load(self, call: LoadFromStore) -> str | None:
        """Returns why it missed, if it did. The blocks may then hold anything."""
        by_key = self._blocks_by_key(call.blocks, call.hashes)
        try:
            payloads = self.client.load(self._sizes(by_key))
            for (group, block), payload in zip(by_key.values(), payloads, strict=True):
                self._storage.write_block(group, block, payload)
        except MissError as miss:
            return str(miss)
        return None

    def save(self, call: SaveToStore) -> None:
        """It copies the blocks, so they may change as soon as it returns."""
        ours = {group: self._ours_to_save(group, blocks) for group, blocks in call.blocks.items()}
        by_key = self._blocks_by_key(ours, call.hashes)
        touched = []
        for group, count in call.touched.items():
            touched += self._group_keys[group].keys(call.hashes, range(count))

        def read(key: str) -> bytes:
            group, block = by_key[key]
            return self._storage.read_block(group, block)

        self.client.save(self._sizes(by_key), read, touched)

    def _ours_to_save(self, group: str, blocks: dict[int, int]) -> dict[int, int]:
        """Ranks that hold the same bytes take turns, by ordinal."""
        ranks = self._sharers[group]
        return {ordinal: block for ordinal, block in blocks.items() if ranks[ordinal % len(ranks)] == self._rank}

    def _blocks_by_key(self, blocks: dict[str, dict[int, int]], hashes: list[bytes]) -> dict[str, tuple[str, int]]:
        """The group and the block that each key stands for."""
        by_key = {}
        for group, by_ordinal in blocks.items():
            keys = self._group_keys[group].keys(hashes, list(by_ordinal))
            for key, block in zip(keys, by_ordinal.values(), strict=True):
                by_key[key] = (group, block)
        return by_key

    def _sizes(self, by_key: dict[str, tuple[str, int]]) -> dict[str, int]:
        return {key: self._block_bytes[group] for key, (group, _) in by_key.items()}
