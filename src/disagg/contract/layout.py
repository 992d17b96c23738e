"""What a worker's cache holds, in coordinates that are the same on every worker."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from disagg.errors import ConfigError

ITEM_SIZES = {
    **dict.fromkeys(("uint8", "int8", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2"), 1),
    **dict.fromkeys(("float16", "bfloat16", "int16"), 2),
    **dict.fromkeys(("float32", "int32"), 4),
    **dict.fromkeys(("float64", "int64"), 8),
}
KINDS = ("attention", "mla", "state")
_IMPLIED_AXES = {"block", "token", "head"}


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise ConfigError(problem)


def name_group(kind: str, earlier: Sequence[str]) -> str:
    """`full`, `window`, `window2` and so on. Two engines pair only if they name their groups alike."""
    same_kind = [name for name in earlier if name.startswith(kind)]
    return f"{kind}{len(same_kind) + 1}" if same_kind else kind


def _require_distinct(what: str, values: Sequence[object]) -> None:
    _require(values and len(set(values)) == len(values), f"{what} must be distinct and not empty, but are {values}")


@dataclass(frozen=True)
class TensorSpec:
    """One of the tensors that each layer of a group keeps, such as the keys.

    `axes` names and sizes what one head holds: for one token, or in all if the group is recurrent state. The two
    sides pair axes by name, so a state kept as [k, v] arrives correctly in a pool that keeps it as [v, k].
    `heads` counts all ranks' heads. They are divided among tensor-parallel ranks unless `replicated`.
    A `block_format` marks bytes that only a pool with the same format can read.
    """

    name: str
    dtype: str
    axes: Mapping[str, int]
    heads: int = 1
    replicated: bool = False
    block_format: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "axes", dict(self.axes))
        where = f"tensor {self.name!r}"
        _require(self.dtype in ITEM_SIZES, f"{where}: dtype is {self.dtype!r}; use one of {', '.join(ITEM_SIZES)}")
        implied = _IMPLIED_AXES & set(self.axes)
        _require(not implied, f"{where}: block, token and head are implied; leave them out of axes")
        sizes = [self.heads, *self.axes.values()]
        _require(min(sizes) >= 1, f"{where}: heads and axes must be at least 1")

    @property
    def head_bytes(self) -> int:
        return math.prod(self.axes.values()) * ITEM_SIZES[self.dtype]


@dataclass(frozen=True)
class Group:
    """Layers that share a block table.

    A "state" group holds recurrent state. Its blocks are slots, one to a request, and it has no `block_size`.
    A sliding window is handed off from a multiple of `window_alignment` tokens. An engine that keeps several of these
    blocks as one in its prefix cache gives that size, so that the oldest arrives whole.
    """

    name: str
    layers: Sequence[int]  # numbered through the whole model
    tensors: Sequence[TensorSpec]
    blocks: int  # how many the pool has
    block_size: int = 0  # tokens
    window: int | None = None
    kind: Literal["attention", "mla", "state"] = "attention"
    window_alignment: int = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "layers", tuple(sorted(self.layers)))
        object.__setattr__(self, "tensors", tuple(self.tensors))
        where = f"group {self.name!r}"
        _require(self.kind in KINDS, f"{where}: kind is {self.kind!r}; use one of {', '.join(KINDS)}")
        _require_distinct(f"{where}: layers", self.layers)
        _require_distinct(f"{where}: tensor names", [tensor.name for tensor in self.tensors])
        _require(self.layers[0] >= 0, f"{where}: layers are numbered from 0")
        _require(self.blocks >= 1, f"{where}: blocks is {self.blocks} but must be at least 1")
        if self.is_state:
            _require(not self.block_size and self.window is None, f"{where}: state has no block_size or window")
        else:
            _require(self.block_size >= 1, f"{where}: block_size is {self.block_size} but must be at least 1")
            _require(self.window is None or self.window >= 2, f"{where}: window is {self.window}; the least is 2")
        _require(self.window_alignment >= 1, f"{where}: window_alignment is {self.window_alignment}; the least is 1")

    @property
    def is_state(self) -> bool:
        return self.kind == "state"

    def tensor(self, name: str) -> TensorSpec:
        return next(tensor for tensor in self.tensors if tensor.name == name)

    def blocks_for(self, tokens: int) -> int:
        """How many blocks the first `tokens` tokens take."""
        return -(-tokens // self.block_size)

    def window_start(self, position: int) -> int:
        """The oldest token that the token at `position` attends to."""
        return 0 if self.window is None else max(0, position + 1 - self.window)

    def first_token(self, cut: int) -> int:
        """The oldest token that a handoff of tokens [0, cut) must cover."""
        return self.window_start(cut) // self.window_alignment * self.window_alignment

    def first_ordinal(self, cut: int, skip: int = 0) -> int:
        """The index, in a block table, of the first block that a side lists.

        That block is inside the window at `cut`, and not wholly within `skip`.
        """
        return max(self.first_token(cut), skip) // self.block_size


@dataclass(frozen=True)
class Layout:
    """The cache of a whole worker, the same on each of its ranks.

    `weights` and `settings` name all else that makes cached values differ, such as the revision, RoPE and
    quantisation scales; two workers pair only if they are equal. `stages` gives the layers of each pipeline stage,
    and rank `stage * tensor_parallel + t` is the stage's t-th. `replica` is the data-parallel rank, which spreads
    reads of replicated heads over the source's ranks.
    """

    weights: str
    groups: Sequence[Group]
    settings: Mapping[str, str] = field(default_factory=dict)
    tensor_parallel: int = 1
    stages: Sequence[int] = ()
    replica: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "groups", tuple(self.groups))
        object.__setattr__(self, "settings", dict(self.settings))
        _require_distinct("group names", [group.name for group in self.groups])
        layers = 1 + max(group.layers[-1] for group in self.groups)
        object.__setattr__(self, "stages", tuple(self.stages) or (layers,))
        _require(self.tensor_parallel >= 1, f"tensor_parallel is {self.tensor_parallel} but must be at least 1")
        _require(self.replica >= 0, f"replica is {self.replica} but must be at least 0")
        _require(
            min(self.stages) >= 1 and sum(self.stages) >= layers,
            f"stages are {self.stages}, but each needs a layer and together they must hold all {layers}",
        )

    @property
    def ranks(self) -> int:
        return self.tensor_parallel * len(self.stages)

    def group(self, name: str) -> Group:
        return next(group for group in self.groups if group.name == name)

    def stage_of(self, rank: int) -> range:
        """The layers of a rank's pipeline stage, whether or not they cache anything."""
        stage = rank // self.tensor_parallel
        first = sum(self.stages[:stage])
        return range(first, first + self.stages[stage])

    def layers_of(self, group: Group, rank: int) -> tuple[int, ...]:
        """The layers of `group` that lie in a rank's pipeline stage."""
        stage = self.stage_of(rank)
        return tuple(layer for layer in group.layers if layer in stage)

    def heads_of(self, tensor: TensorSpec, rank: int) -> range:
        """The heads that a rank holds. With more ranks than heads, neighbouring ranks hold the same one."""
        if tensor.replicated:
            return range(tensor.heads)
        first = rank % self.tensor_parallel * tensor.heads // self.tensor_parallel
        return range(first, first + max(1, tensor.heads // self.tensor_parallel))

    def block_bytes(self, group: Group, rank: int = 0) -> int:
        """The size of one block, or slot, on one rank."""
        per_token = sum(len(self.heads_of(tensor, rank)) * tensor.head_bytes for tensor in group.tensors)
        return len(self.layers_of(group, rank)) * per_token * (group.block_size or 1)
