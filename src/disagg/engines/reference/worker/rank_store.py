"""One rank's share of blocks, between its pool and the shared store. It runs on the model's thread."""

from disagg.config.schema import StoreConfig
from disagg.engines.reference.cache.storage import Storage
from disagg.engines.reference.worker.commands import LoadFromStore, SaveToStore
from disagg.store.backend import MissError
from disagg.store.client import StoreClient
from disagg.store.keys import group_keys_of, sharers


class RankStore:
    def __init__(self, config: StoreConfig, storage: Storage, block_size: int, rank: int) -> None:
        self.client, self._storage, self._rank, layout = StoreClient(config), storage, rank, storage.layout
        self._names = dict(
            zip((group.name for group in layout.groups), group_keys_of(layout, block_size, rank), strict=True)
        )
        self._sizes = {group.name: layout.block_bytes(group, rank) for group in layout.groups}
        self._sharers = {group.name: sharers(layout, group, rank) for group in layout.groups}

    def load(self, call: LoadFromStore) -> str:
        """Why it missed, if it did. The blocks may then hold anything."""
        places = self._places(call.blocks, call.hashes)
        try:
            payloads = self.client.load({key: self._sizes[group] for key, (group, _) in places.items()})
            for (group, block), payload in zip(places.values(), payloads, strict=True):
                self._storage.write_block(group, block, payload)
        except MissError as miss:
            return str(miss)
        return ""

    def save(self, call: SaveToStore) -> None:
        """It copies the blocks, so they may change as soon as it returns."""
        ours = {
            group: {
                i: block for i, block in blocks.items() if (turns := self._sharers[group])[i % len(turns)] == self._rank
            }
            for group, blocks in call.blocks.items()
        }
        places = self._places(ours, call.hashes)
        touched = [
            key for group, count in call.touched.items() for key in self._names[group].keys(call.hashes, range(count))
        ]
        sizes = {key: self._sizes[group] for key, (group, _) in places.items()}
        self.client.save(sizes, lambda key: self._storage.read_block(*places[key]), touched)

    def _places(self, blocks: dict[str, dict[int, int]], hashes: list[bytes]) -> dict[str, tuple[str, int]]:
        return {
            key: (group, block)
            for group, by_ordinal in blocks.items()
            for key, block in zip(self._names[group].keys(hashes, list(by_ordinal)), by_ordinal.values(), strict=True)
        }
