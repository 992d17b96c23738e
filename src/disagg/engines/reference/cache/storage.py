"""The tensors behind one rank's blocks."""

import math
from collections.abc import Callable, Mapping, Sequence

import torch
import xxhash

from disagg.contract.layout import Group, Layout
from disagg.kda.replay import ReplayCaches

Allocate = Callable[[Sequence[int], torch.dtype], torch.Tensor]


def on_device(device: torch.device | str) -> Allocate:
    return lambda shape, dtype: torch.empty(shape, dtype=dtype, device=device)


_ON_HOST = on_device("cpu")


class Storage:
    """With `poison`, blocks are filled with NaN as they change hands, so that a stale read shows in the logits."""

    def __init__(self, layout: Layout, rank: int = 0, *, poison: bool = False, allocate: Allocate = _ON_HOST) -> None:
        def tensors(group: Group) -> dict[str, torch.Tensor]:
            within = [] if group.is_state else [group.block_size]
            shapes = {s.name: (*within, len(layout.heads_of(s, rank)), *s.axes.values()) for s in group.tensors}
            layers, dtypes = len(group.layers), {spec.name: getattr(torch, spec.dtype) for spec in group.tensors}
            if group.is_state:
                return {name: allocate((layers, group.blocks, *shapes[name]), dtypes[name]) for name in shapes}
            # Block-major, so that a block is one piece to a handoff, and adjacent blocks are too.
            sizes = [math.prod(shape) for shape in shapes.values()]
            parts = allocate((group.blocks, layers, sum(sizes)), *set(dtypes.values())).transpose(0, 1).split(sizes, 2)
            return {name: part.unflatten(2, shapes[name]) for name, part in zip(shapes, parts, strict=True)}

        self.layout, self._poison = layout, poison
        # [layer, block, token, head, ...], or [layer, slot, head, ...]
        self.tensors = {group.name: tensors(group) for group in layout.groups}
        self.replay: dict[str, ReplayCaches] = {}  # by group

    def enable_replay(self, group: str, requests: int, drafts: int) -> None:
        """`group` must be KDA state."""
        tensors = self.tensors[group]
        self.replay[group] = ReplayCaches(tensors["recurrent_0"], tensors["conv_0"].squeeze(2), requests, drafts)

    def recycle(self, group: str, blocks: list[int]) -> None:
        for slot in blocks if group in self.replay else ():
            self.replay[group].reset(slot)
        for tensor in self.tensors[group].values() if self._poison else ():
            tensor[:, blocks] = torch.nan

    def copy_state(self, group: str, source: int, target: int, position: int) -> None:
        if source in self.replay.get(group, ()):
            self.replay[group].flush(source, position, target)
            return
        for tensor in self.tensors[group].values():
            tensor[:, target] = tensor[:, source]

    def settle(self, group: str, slot: int, position: int) -> None:
        """Bring a slot that may have been replaying up to date, for whatever reads the pool itself."""
        if slot in self.replay.get(group, ()):
            self.replay[group].flush(slot, position, slot)

    def read(self, blocks: Mapping[str, Sequence[int]], start: int, stop: int) -> dict[str, torch.Tensor]:
        """A copy of what the token at `stop` uses, from token `start` on.

        By "group.tensor": [layer, token, head, ...], where state counts as one token.
        """
        values: dict[str, torch.Tensor] = {}
        for group in self.layout.groups:
            ids = torch.tensor(blocks[group.name])
            index: tuple[slice | torch.Tensor, ...] = slice(None), ids
            if group.is_state:
                self.settle(group.name, int(ids), stop)
            else:
                positions = torch.arange(max(start, group.window_start(stop)), stop)
                index = slice(None), ids[positions // group.block_size], positions % group.block_size
            values |= {f"{group.name}.{name}": t[index].cpu() for name, t in self.tensors[group.name].items()}
        return values

    def read_block(self, group: str, block: int) -> bytes:
        """Each tensor in turn, as [layer, token, head, ...]. The prefix store keeps these bytes."""
        return b"".join(as_bytes(tensor[:, block].cpu()) for tensor in self.tensors[group].values())

    def write_block(self, group: str, block: int, data: memoryview) -> None:
        for tensor in self.tensors[group].values():
            part, data = bytearray(data[: (target := tensor[:, block]).nbytes]), data[target.nbytes :]
            target.copy_(torch.frombuffer(part, dtype=target.dtype).view(target.shape))

    def close(self) -> None:
        while self.replay:
            self.replay.popitem()[1].release()


def join_ranks(layout: Layout, shares: Sequence[Mapping[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    """Each rank's `Storage.read`, as one with all the heads. Where two replicas of a head differ it has NaN."""
    whole = {}
    for group in layout.groups:
        for spec in group.tensors:
            heads: dict[int, torch.Tensor] = {}
            for rank, share in enumerate(shares):
                held = share[name := f"{group.name}.{spec.name}"].unbind(2)
                for head, values in zip(layout.heads_of(spec, rank), held, strict=True):
                    heads[head] = values.where(heads.get(head, values) == values, torch.nan)
            whole[name] = torch.stack([heads[head] for head in range(spec.heads)], 2)
    return whole


def as_bytes(tensor: torch.Tensor) -> bytes:
    return tensor.flatten().contiguous().view(torch.uint8).numpy().tobytes() if tensor.numel() else b""


def digest(values: Mapping[str, torch.Tensor]) -> bytes:
    hasher = xxhash.xxh3_128()
    for name in sorted(values):
        hasher.update(as_bytes(values[name]))
    return hasher.digest()
