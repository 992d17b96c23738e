"""The tensors behind one rank's blocks."""

import math
from collections.abc import Callable, Mapping, Sequence

import torch

from disagg.contract.layout import Group, Layout
from disagg.engines.reference.cache.values import as_bytes
from disagg.kda import ReplayCaches

Allocate = Callable[[Sequence[int], torch.dtype], torch.Tensor]


def on_device(device: torch.device | str) -> Allocate:
    return lambda shape, dtype: torch.empty(shape, dtype=dtype, device=device)


_ON_HOST = on_device("cpu")


class Storage:
    """With `poison`, blocks are filled with NaN as they change hands, so that a stale read shows in the logits."""

    def __init__(self, layout: Layout, rank: int = 0, *, poison: bool = False, allocate: Allocate = _ON_HOST) -> None:
        self.layout = layout
        self.tensors: dict[str, dict[str, torch.Tensor]] = {}  # by group and name
        self.replay: dict[str, ReplayCaches] = {}  # by group
        self._poison = poison
        for group in layout.groups:
            if group.is_state:
                self.tensors[group.name] = _allocate_state(layout, group, rank, allocate)
            else:
                self.tensors[group.name] = _allocate_paged(layout, group, rank, allocate)

    def enable_replay(self, group: str, requests: int, drafts: int) -> None:
        """`group` must be KDA state."""
        tensors = self.tensors[group]
        self.replay[group] = ReplayCaches(
            tensors["recurrent_0"],
            tensors["conv_0"].squeeze(2),
            state_order="kv",
            max_requests=requests,
            max_drafts=drafts,
        )

    def recycle(self, group: str, blocks: list[int]) -> None:
        if group in self.replay:
            for slot in blocks:
                self.replay[group].reset(slot)
        if self._poison:
            for tensor in self.tensors[group].values():
                tensor[:, blocks] = torch.nan

    def copy_state(self, group: str, source: int, target: int, position: int) -> None:
        if self._is_replaying(group, source):
            self.replay[group].flush(source, position, target)
            return
        for tensor in self.tensors[group].values():
            tensor[:, target] = tensor[:, source]

    def flush_replay(self, group: str, slot: int, position: int) -> None:
        """Bring a slot that may have been replaying up to date, for whatever reads the pool itself."""
        if self._is_replaying(group, slot):
            self.replay[group].flush(slot, position, slot)

    def read(self, blocks: Mapping[str, Sequence[int]], start: int, stop: int) -> dict[str, torch.Tensor]:
        """A copy of what the token at `stop` uses, from token `start` on.

        By "group.tensor": [layer, token, head, ...], where state counts as one token.
        """
        values = {}
        for group in self.layout.groups:
            block_ids = torch.tensor(blocks[group.name])
            index: tuple[slice | torch.Tensor, ...]
            if group.is_state:
                self.flush_replay(group.name, int(block_ids), stop)
                index = (slice(None), block_ids)
            else:
                positions = torch.arange(max(start, group.window_start(stop)), stop)
                index = (slice(None), block_ids[positions // group.block_size], positions % group.block_size)
            for name, tensor in self.tensors[group.name].items():
                values[f"{group.name}.{name}"] = tensor[index].cpu()
        return values

    def read_block(self, group: str, block: int) -> bytes:
        """Each tensor in turn, as [layer, token, head, ...]. The prefix store keeps these bytes."""
        return b"".join(as_bytes(tensor[:, block].cpu()) for tensor in self.tensors[group].values())

    def write_block(self, group: str, block: int, data: memoryview) -> None:
        """`data` is as `read_block` gives it."""
        offset = 0
        for tensor in self.tensors[group].values():
            target = tensor[:, block]
            part = bytearray(data[offset : offset + target.nbytes])
            target.copy_(torch.frombuffer(part, dtype=target.dtype).view(target.shape))
            offset += target.nbytes

    def close(self) -> None:
        for replay in self.replay.values():
            replay.close()
        self.replay.clear()

    def _is_replaying(self, group: str, slot: int) -> bool:
        return group in self.replay and slot in self.replay[group]


def _allocate_state(layout: Layout, group: Group, rank: int, allocate: Allocate) -> dict[str, torch.Tensor]:
    """Each is [layer, slot, head, ...]."""
    tensors = {}
    for spec in group.tensors:
        heads = len(layout.heads_of(spec, rank))
        shape = (len(group.layers), group.blocks, heads, *spec.axes.values())
        tensors[spec.name] = allocate(shape, getattr(torch, spec.dtype))
    return tensors


def _allocate_paged(layout: Layout, group: Group, rank: int, allocate: Allocate) -> dict[str, torch.Tensor]:
    """Each is [layer, block, token, head, ...].

    They are views of one block-major buffer, so that a block, or a run of blocks, is one range of memory to a handoff.
    """
    shapes = {}
    for spec in group.tensors:
        heads = len(layout.heads_of(spec, rank))
        shapes[spec.name] = (group.block_size, heads, *spec.axes.values())
    sizes = [math.prod(shape) for shape in shapes.values()]
    (dtype,) = {getattr(torch, spec.dtype) for spec in group.tensors}
    buffer = allocate((group.blocks, len(group.layers), sum(sizes)), dtype)
    parts = buffer.transpose(0, 1).split(sizes, 2)
    return {name: part.unflatten(2, shapes[name]) for name, part in zip(shapes, parts, strict=True)}
