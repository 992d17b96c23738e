"""One model's index in a standalone indexer, with the subscriptions that feed it, scored and dumped as Dynamo's is."""

from collections.abc import Iterator
from typing import Any

import msgspec

from disagg.index import dumps
from disagg.index.mirror import CacheMirror
from disagg.index.prefixes import PrefixIndex, PrefixLookup, bits_of
from disagg.index.subscription import Subscription

_GPU_TIERS = 1  # how many tiers each score counts
_CPU_TIERS = 2
_DISK_TIERS = 4


class _InstanceScore(msgspec.Struct):
    """In tokens. Each tier's score is that of the best rank, and includes the faster tiers."""

    longest_matched: int = 0
    gpu: int = 0
    dp: dict[str, int] = {}  # each rank's on the GPU
    cpu: int = 0
    disk: int = 0


class ModelIndex:
    def __init__(self, block_size: int) -> None:
        self.index = PrefixIndex(block_size)
        self.subscriptions: dict[tuple[int, int], Subscription] = {}  # by instance and rank
        self._labels: dict[int, tuple[str, str]] = {}  # each bit's instance and rank, as a reply names them

    def unsubscribe(self, instance: int, rank: int) -> None:
        self.subscriptions.pop((instance, rank)).close()
        self._labels = {}  # another rank may take its bit

    def dump(self) -> Iterator[dumps.RankChanges]:
        """Each rank is given as it is when its turn comes, and one that has gone by then holds nothing."""
        for instance, rank, mirror in list(self._mirrors()):
            for changes in mirror.blocks.dump():
                yield dumps.RankChanges(instance, rank, changes)

    def score(self, lookups: list[PrefixLookup]) -> dict[str, Any]:
        """The reply to a query, for msgspec to encode."""
        gpu_scores: dict[str, dict[str, int]] = {}
        instances: dict[str, _InstanceScore] = {}
        has_lower_tiers = any(self.index.holders[1:])
        for lookup in lookups:
            on_gpu = self._hits(lookup, _GPU_TIERS)
            on_cpu = self._hits(lookup, _CPU_TIERS) if has_lower_tiers else on_gpu
            on_disk = self._hits(lookup, _DISK_TIERS) if has_lower_tiers else on_gpu
            for tokens, instance, rank in (*on_gpu, *on_cpu, *on_disk):
                if instance not in instances:
                    instances[instance] = _InstanceScore()
                score = instances[instance]
                score.longest_matched = max(score.longest_matched, tokens)
                score.dp.setdefault(rank, 0)
            for tokens, instance, rank in on_gpu:
                score = instances[instance]
                score.gpu = max(score.gpu, tokens)
                score.dp[rank] = max(score.dp[rank], tokens)
                gpu_scores.setdefault(instance, {})[rank] = score.dp[rank]
            for tokens, instance, _ in on_cpu:
                instances[instance].cpu = max(instances[instance].cpu, tokens)
            for tokens, instance, _ in on_disk:
                instances[instance].disk = max(instances[instance].disk, tokens)
        return {"scores": gpu_scores, "frequencies": [], "instances": instances}

    def _hits(self, lookup: PrefixLookup, tiers: int) -> list[tuple[int, str, str]]:
        """The tokens, the instance and the rank of each hit."""
        hits = []
        for tokens, ranks in lookup.usable(tiers):
            for bit in bits_of(ranks):
                instance, rank = self._label(bit)
                hits.append((tokens, instance, rank))
        return hits

    def _label(self, bit: int) -> tuple[str, str]:
        if bit not in self._labels:
            self._labels = {mirror.blocks.bit: (str(instance), str(rank)) for instance, rank, mirror in self._mirrors()}
        return self._labels[bit]

    def _mirrors(self) -> Iterator[tuple[int, int, CacheMirror]]:
        """Each with its instance and rank."""
        for (instance, _), subscription in self.subscriptions.items():
            for rank, mirror in subscription.mirrors.items():
                yield instance, rank, mirror
