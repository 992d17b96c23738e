"""Lets KDA layers verify draft tokens with no snapshot of their state and no second pass.

Theory of operation. A round runs a golden token, which is certainly right, and some drafts. Only the golden token is
committed to the state. Of each draft, the few vectors that would apply it are kept, and the next round begins by
applying those that were accepted. So a slot's true state is its committed state plus its accepted drafts, and a
rejection undoes nothing.

How many were accepted is never stored, since a stale count would silently corrupt the state. It is the position at
which the next round starts, less the position that was committed, and is refused unless that many drafts are kept.

Only running requests need history, so it is indexed by rows of its own rather than by the engine's slots. A round's
requests are moved to the first rows, in order, which lets the kernel work in place.
"""

import operator
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch

from disagg.errors import ConfigError, ReplayError
from disagg.kda import recurrence
from disagg.kda.recurrence import History, Projections
from disagg.kda.state_pool import StatePool

PADDING_SLOT = -1
"""The slot of a row that only fills out a batch."""


@dataclass(eq=False)
class _Entry:
    """One seeded slot."""

    slot: int
    committed: int  # tokens in the slot's state
    drafts: int = 0  # kept in its history
    layers_left: set[int] = field(default_factory=set)  # of its latest round, which shares this set


@dataclass(frozen=True)
class _Round:
    """What `begin` checked. The list and the tensors leave out padding rows."""

    batch_size: int
    most_drafts: int
    layers_left: set[int]
    entries: list[_Entry]
    rows: torch.Tensor  # in the batch
    slots: torch.Tensor
    accepted: torch.Tensor


class ReplayCaches:
    """Runs speculative decoding over an engine's own KDA state, on the host or on one GPU.

    `states` and `conv_windows` have a tensor for each KDA layer: a list, or one tensor with a leading layer axis.
    They are used in place, and strides are free, so pass views. A channel is one of `3 * head * dim`: q's, k's, v's.

    - `states[layer]` is float32. It is `[slot, head, k, v]` if `state_order` is "kv", and `[slot, head, v, k]` if it
      is "vk". Both have the same shape, so a wrong order cannot be detected.
    - `conv_windows[layer]` is `[slot, channel, column]`: the latest inputs to the convolution, with the newest in the
      last column. It needs at least the convolution's width less one.

    Memory is allocated for `max_requests` seeded slots, with `max_drafts` draft tokens each. Bad settings raise
    ConfigError. A method that raises ReplayError has changed nothing.

    While a slot is seeded its tensors lag behind, so `flush` it before anything else reads or writes them. Call all
    methods from one thread and stream, except that any thread may `reset` a slot that is not in the current round.
    """

    def __init__(
        self,
        states: Iterable[torch.Tensor],
        conv_windows: Iterable[torch.Tensor],
        *,
        state_order: Literal["kv", "vk"],
        max_requests: int,
        max_drafts: int,
    ) -> None:
        for name, count in (("max_requests", max_requests), ("max_drafts", max_drafts)):
            if not isinstance(count, int) or count < 1:
                raise ConfigError(f"KDA replay: {name} is {count!r} but must be an integer of at least 1.")
        self._pool = StatePool(states, conv_windows, state_order)
        self._max_drafts = max_drafts
        self._entries: list[_Entry | None] = [None] * min(max_requests, self._pool.slots)  # by row of the history
        self._history = _allocate_history(self._pool, len(self._entries), max_drafts)
        self._round: _Round | None = None
        self._lock = threading.Lock()  # for `_entries`
        self._kernel = recurrence.verify
        if self._pool.device.type == "cuda":
            from disagg.kda import triton_kernel

            self._kernel = triton_kernel.verify

    @property
    def nbytes(self) -> int:
        """The memory that these caches allocated, beyond the engine's own tensors."""
        return sum(tensor.nbytes for tensor in self._history)

    def __contains__(self, slot: int) -> bool:
        """Whether `slot` is seeded."""
        with self._lock:
            return slot in self._history_rows()

    def seed(self, slot: int, position: int) -> None:
        """Start from what `slot` holds: the state and the conv window after `position` tokens.

        Call it once a prefill or a handoff has filled the slot. Any history that the slot had is forgotten.
        """
        slot = self._check_slot(slot)
        position = _integer("the position", position)
        if position < 0:
            raise ReplayError(f"the position is {position} but must be at least 0")
        if not self._entries:
            raise ReplayError(f"slot {slot} cannot be seeded: the replay caches are closed")
        self.reset(slot)
        with self._lock:
            if None not in self._entries:
                raise ReplayError(
                    f"slot {slot} cannot be seeded: {len(self._entries)} slots are, which is max_requests. "
                    "Reset the slots of finished requests."
                )
            row = self._entries.index(None)
            self._entries[row] = _Entry(slot, position)
        self._history.window[:, row, : self._pool.columns] = self._pool.read_window(slot)

    def begin(self, slots: Sequence[int], positions: Sequence[int], drafts: Sequence[int]) -> None:
        """Start a round, with one row for each of `slots`. Then call `verify` once for every layer.

        A row's first token is its golden token: the last one sampled, which has `positions[row]` tokens before it.
        `drafts[row]` draft tokens follow, which may be none. The position also says how many of the slot's previous
        drafts were accepted: it is the previous position, plus one, plus that number.

        A row whose slot is PADDING_SLOT is ignored.
        """
        if not len(slots) == len(positions) == len(drafts):
            raise ReplayError(f"there are {len(slots)} slots, {len(positions)} positions and {len(drafts)} counts")
        rows = [row for row, slot in enumerate(slots) if slot != PADDING_SLOT]
        real_slots = self._check_distinct_slots("the batch", [slots[row] for row in rows])
        real_positions = [_integer("a position", positions[row]) for row in rows]
        real_drafts = [self._check_drafts(row, drafts[row]) for row in rows]
        layers_left = set(range(self._pool.layers))
        with self._lock:
            history_rows, entries = self._find(real_slots)
            accepted = list(map(self._accepted, entries, real_positions))
            for entry, position, count in zip(entries, real_positions, real_drafts, strict=True):
                entry.committed = position + 1
                entry.drafts = count
                entry.layers_left = layers_left
            self._bring_forward(history_rows)
        self._round = _Round(
            batch_size=len(slots),
            most_drafts=max(real_drafts, default=0),
            layers_left=layers_left,
            entries=entries,
            rows=self._indices(rows),
            slots=self._indices(real_slots),
            accepted=self._indices(accepted),
        )

    @torch.no_grad()
    def verify(
        self, layer: int, *, qkv: torch.Tensor, log_decay: torch.Tensor, beta: torch.Tensor, conv_weight: torch.Tensor
    ) -> torch.Tensor:
        """Run the round's tokens through the convolution and the recurrence of `states[layer]`.

        - `qkv` is `[row, token, channel]`: the projections, before the convolution.
        - `log_decay` is `[row, token, head, dim]`: the finished forget gate, which is at most 0.
        - `beta` is `[row, token, head]`, after the sigmoid.
        - `conv_weight` is `[channel, width]`. There is no bias.

        Returns `[row, token, head, dim]` in float32, before the output norm and gate. A row with fewer drafts than
        others may end in anything, and so does its output. Padding rows give zeros.
        """
        current = self._round_at(layer)
        tokens = Projections(qkv, log_decay, beta)
        self._check_inputs(current, tokens, conv_weight)
        outputs = torch.zeros(log_decay.shape, dtype=torch.float32, device=self._pool.device)
        if current.entries:
            real = Projections._make(tensor[current.rows] for tensor in tokens)
            history = self._history.select(layer, slice(len(current.entries)))
            state = self._pool.states[layer]
            outputs[current.rows] = self._kernel(real, conv_weight, state, history, current.slots, current.accepted)
        current.layers_left.remove(layer)
        return outputs

    def flush(self, slot: int, position: int, target: int | None = None) -> None:
        """Write the true state and conv window after `position` tokens, where the slot's next round would start.

        They go to `slot` itself, which is then no longer seeded, and may be handed off or run by another kernel.
        Or they go to `target`, a slot that is not seeded, as a checkpoint, and `slot` goes on as it was.
        """
        slot = self._check_slot(slot)
        target = slot if target is None else self._check_slot(target)
        with self._lock:
            (row,), (entry,) = self._find([slot])
            self._check_free({target} - {slot})
        accepted = self._accepted(entry, _integer("the position", position))
        # The layers take the place of a batch's rows.
        state, window = recurrence.replay(
            self._pool.read_state(slot),
            self._history.select(slice(None), row),
            self._indices([accepted] * self._pool.layers),
        )
        self._pool.write(target, state, window)
        self.reset(target)

    def relocate(self, moves: Mapping[int, int]) -> None:
        """Move requests to other slots, `{old: new}`, with their state, conv windows and drafts.

        All move at once, so slots may swap. Each old slot must be seeded. A new one must not be, unless it moves too.
        """
        sources = self._check_distinct_slots("the old slots", list(moves))
        targets = self._check_distinct_slots("the new slots", list(moves.values()))
        with self._lock:
            _, entries = self._find(sources)
            self._check_free(set(targets) - set(sources))
            for entry in entries:
                _check_finished(entry)
            self._pool.copy(self._indices(sources), self._indices(targets))
            for entry, target in zip(entries, targets, strict=True):
                entry.slot = target

    def reset(self, slot: int) -> None:
        """Forget a slot's history, if it has any, and make room for another. Call it when the engine frees the slot."""
        slot = self._check_slot(slot)
        with self._lock:
            row = self._history_rows().get(slot)
            if row is not None:
                self._entries[row] = None

    def close(self) -> None:
        """Free the memory that `nbytes` counts. Nothing can be seeded afterwards."""
        with self._lock:
            self._entries = []
            self._round = None
            self._history = History._make(tensor.new_empty(0) for tensor in self._history)

    def _indices(self, values: Sequence[int]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.long, device=self._pool.device)

    def _history_rows(self) -> dict[int, int]:
        """Each seeded slot's row of the history."""
        return {entry.slot: row for row, entry in enumerate(self._entries) if entry}

    def _find(self, slots: list[int]) -> tuple[list[int], list[_Entry]]:
        """The slots' rows of the history, and their entries."""
        rows = self._history_rows()
        for slot in slots:
            if slot not in rows:
                raise ReplayError(f"slot {slot} has not been seeded")
        entries = {entry.slot: entry for entry in self._entries if entry}
        return [rows[slot] for slot in slots], [entries[slot] for slot in slots]

    def _accepted(self, entry: _Entry, position: int) -> int:
        """How many of the entry's drafts lie before `position`."""
        _check_finished(entry)
        count = position - entry.committed
        if not 0 <= count <= entry.drafts:
            known = f"its state has {entry.committed} tokens and its history {entry.drafts} drafts"
            raise ReplayError(f"slot {entry.slot} cannot go on from position {position}: {known}")
        return count

    def _bring_forward(self, rows: list[int]) -> None:
        """Move these rows of the history to the front, in order. Those in the way take the rows left behind."""
        front = list(range(len(rows)))
        displaced = sorted(set(front) - set(rows))
        vacated = sorted(set(rows) - set(front))
        pairs = zip(front + vacated, rows + displaced, strict=True)
        origins = {row: origin for row, origin in pairs if row != origin}
        if not origins:
            return
        self._entries = [self._entries[origins.get(row, row)] for row in range(len(self._entries))]
        for tensor in self._history:
            tensor[:, list(origins)] = tensor[:, list(origins.values())]  # all are read before any is written

    def _round_at(self, layer: int) -> _Round:
        """The current round, if it has yet to run this layer."""
        current = self._round
        if not isinstance(layer, int) or not 0 <= layer < self._pool.layers:
            raise ReplayError(f"the layer is {layer!r} but must be from 0 to {self._pool.layers - 1}")
        if current is None or layer not in current.layers_left:
            raise ReplayError(f"no round awaits layer {layer}. Call begin, and then verify once for each layer.")
        with self._lock:
            if self._entries[: len(current.entries)] != current.entries:
                raise ReplayError("a slot of this round was reset or seeded after the round began")
        return current

    def _check_inputs(self, current: _Round, tokens: Projections, conv_weight: torch.Tensor) -> None:
        """The GPU kernel would read out of bounds where torch would raise."""
        pool = self._pool
        rows = current.batch_size
        counts = range(1 + current.most_drafts, 2 + self._max_drafts)
        _check_tensor("qkv", tokens.inputs, pool.device, row=rows, token=counts, channel=pool.channels)
        count = tokens.inputs.shape[1]
        _check_tensor("log_decay", tokens.decays, pool.device, row=rows, token=count, head=pool.heads, dim=pool.dim)
        _check_tensor("beta", tokens.betas, pool.device, row=rows, token=count, head=pool.heads)
        _check_tensor("conv_weight", conv_weight, pool.device, channel=pool.channels, width=range(1, pool.columns + 2))

    def _check_slot(self, slot: int) -> int:
        index = _integer("a slot index", slot)
        if not 0 <= index < self._pool.slots:
            raise ReplayError(f"a slot index is {index} but must be from 0 to {self._pool.slots - 1}")
        return index

    def _check_distinct_slots(self, where: str, slots: list[int]) -> list[int]:
        indices = [self._check_slot(slot) for slot in slots]
        if len(set(indices)) < len(indices):
            raise ReplayError(f"a slot is in {where} twice: {indices}")
        return indices

    def _check_free(self, slots: set[int]) -> None:
        taken = slots & self._history_rows().keys()
        if taken:
            raise ReplayError(f"slot {min(taken)} is seeded for another request. Reset it before overwriting it.")

    def _check_drafts(self, row: int, drafts: int) -> int:
        count = _integer("a count of drafts", drafts)
        if not 0 <= count <= self._max_drafts:
            raise ReplayError(f"row {row} has {count} drafts, but there is room for 0 to {self._max_drafts}")
        return count


def _allocate_history(pool: StatePool, rows: int, drafts: int) -> History:
    state = pool.states[0]
    return History(
        window=pool.windows[0].new_empty(pool.layers, rows, pool.columns + drafts, pool.channels),
        keys=state.new_empty(pool.layers, rows, drafts, pool.heads, pool.dim),
        values=state.new_empty(pool.layers, rows, drafts, pool.heads, pool.dim),
        decays=state.new_empty(pool.layers, rows, drafts, pool.heads, pool.dim),
        betas=state.new_empty(pool.layers, rows, drafts, pool.heads),
    )


def _integer(name: str, value: int) -> int:
    """Engines often keep these in numpy arrays."""
    try:
        return operator.index(value)
    except TypeError:
        raise ReplayError(f"{name} is {value!r} but must be an integer") from None


def _check_finished(entry: _Entry) -> None:
    if entry.layers_left:
        raise ReplayError(
            f"slot {entry.slot} is in a round that has not verified layers {sorted(entry.layers_left)}. "
            "If that round was given up, the slot's state is lost: compute it again, and seed it."
        )


def _check_tensor(name: str, tensor: torch.Tensor, device: torch.device, **axes: int | range) -> None:
    """Each axis has one size, or a range of them."""
    if not isinstance(tensor, torch.Tensor) or not tensor.is_floating_point() or tensor.device != device:
        raise ReplayError(f"{name} must be a floating-point tensor on {device}")
    if tensor.ndim != len(axes):
        raise ReplayError(f"{name} is {list(tensor.shape)} but must be [{', '.join(axes)}]")
    for (axis, allowed), size in zip(axes.items(), tensor.shape, strict=True):
        if isinstance(allowed, range):
            fits = size in allowed
            expected = f"from {allowed[0]} to {allowed[-1]}"
        else:
            fits = size == allowed
            expected = str(allowed)
        if not fits:
            raise ReplayError(f"{name} is {list(tensor.shape)}, but its {axis} axis must be {expected}")
