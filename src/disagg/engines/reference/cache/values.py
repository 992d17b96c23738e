"""Values that were read out of a cache: joining the ranks' shares of them, and their bytes and digest."""

from collections.abc import Mapping, Sequence

import torch
import xxhash

from disagg.contract.layout import Layout, TensorSpec


def join_ranks(layout: Layout, shares: Sequence[Mapping[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    """Each rank's `Storage.read`, as one with all the heads. Where two replicas of a head differ it has NaN."""
    whole = {}
    for group in layout.groups:
        for spec in group.tensors:
            name = f"{group.name}.{spec.name}"
            whole[name] = _join_heads(layout, spec, [share[name] for share in shares])
    return whole


def _join_heads(layout: Layout, spec: TensorSpec, by_rank: Sequence[torch.Tensor]) -> torch.Tensor:
    heads: dict[int, torch.Tensor] = {}
    for rank, tensor in enumerate(by_rank):
        for head, values in zip(layout.heads_of(spec, rank), tensor.unbind(2), strict=True):
            replica = heads.get(head, values)
            heads[head] = values.where(replica == values, torch.nan)
    return torch.stack([heads[head] for head in range(spec.heads)], 2)


def as_bytes(tensor: torch.Tensor) -> bytes:
    if not tensor.numel():
        return b""
    return tensor.flatten().contiguous().view(torch.uint8).numpy().tobytes()


def digest(values: Mapping[str, torch.Tensor]) -> bytes:
    hasher = xxhash.xxh3_128()
    for name in sorted(values):
        hasher.update(as_bytes(values[name]))
    return hasher.digest()
