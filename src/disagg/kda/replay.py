"""Lets KDA layers verify draft tokens with no snapshot of their state and no second pass.

Theory of operation. A round runs a golden token, which is certainly right, and some drafts. Only the golden token is
committed to the state. Of each draft, the few vectors that would apply it are kept, and the next round begins by
applying those that were accepted. So a slot's true state is its committed state plus its accepted drafts, and a
rejection undoes nothing.

How many were accepted is never stored, since a stale count would silently corrupt the state. It is the position at
which the next round starts, less the position that was committed, and is refused unless that many drafts are kept.

Only running requests need history, so it has a pool of its own, of replay slots. A round's rows are moved to the front
of it, in order, which lets the kernel work in place.
"""

import threading
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from disagg.errors import ConfigError, DisaggError
from disagg.kda import recurrence as kda
from disagg.kda.recurrence import History, Tokens

PADDING = -1  # the slot of a row that only fills out a batch


class ReplayError(DisaggError):
    """A round that would have read or written the wrong history. Nothing was changed."""


@dataclass
class _Entry:
    slot: int
    committed: int  # tokens in the slot's state
    drafts: int = 0  # kept in its history


@dataclass(frozen=True)
class Round:
    """Checked indices, for every layer. The last two have an entry for each of `rows`, those that are not padding."""

    rows: torch.Tensor
    slots: torch.Tensor
    accepted: torch.Tensor


class ReplayCaches:
    """Over a pool's `state`, [layer, slot, head, k, v], and conv `window`, [layer, slot, 3 * head * k, column].

    `reset` may be called during a round, from another thread, for a slot that is not in it.
    """

    def __init__(self, state: torch.Tensor, window: torch.Tensor, requests: int, drafts: int) -> None:
        _check_settings(state, window, requests, drafts)
        self._state, self._window, self._drafts = state, window, drafts
        layers, slots, heads, dim, _ = state.shape
        self._entries: list[_Entry | None] = [None] * min(requests, slots)  # by replay slot
        self._lock, self._kernel = threading.Lock(), kda.verify
        if state.is_cuda:
            from disagg.kda import triton_kernel as kda_triton

            self._kernel = kda_triton.verify
        both = layers, len(self._entries)
        self.history = History(
            window.new_empty(*both, window.shape[3] + drafts, window.shape[2]),
            *(state.new_empty(*both, drafts, heads, *rest) for rest in ([dim], [dim], [dim], [])),
        )

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.history)

    def __contains__(self, slot: int) -> bool:
        with self._lock:
            return any(entry and entry.slot == slot for entry in self._entries)

    def seed(self, slot: int, position: int) -> None:
        """Start from what the pool has in `slot`, the state and the window after `position` tokens."""
        self._check_slots([slot])
        self.reset(slot)
        with self._lock:
            if None not in self._entries:
                raise ReplayError(f"slot {slot} cannot be seeded: all {len(self._entries)} replay slots are taken")
            self._entries[place := self._entries.index(None)] = _Entry(slot, position)
        self.history.window[:, place, : self._window.shape[3]] = self._window[:, slot].transpose(1, 2)

    def reset(self, slot: int) -> None:
        """Forget the history of a slot that is changing hands."""
        with self._lock:
            self._entries = [None if entry and entry.slot == slot else entry for entry in self._entries]

    def begin(self, slots: Sequence[int], positions: Sequence[int], drafts: Sequence[int]) -> Round:
        """Each row has its golden token at its position, and then that many drafts. `verify` every layer after this."""
        if not len(slots) == len(positions) == len(drafts):
            raise ReplayError(f"there are {len(slots)} slots, {len(positions)} positions and {len(drafts)} counts")
        rows = [row for row, slot in enumerate(slots) if slot != PADDING]
        self._check_slots([slots[row] for row in rows])
        for row in (row for row in rows if not 0 <= drafts[row] <= self._drafts):
            raise ReplayError(f"row {row} has {drafts[row]} drafts, but there is room for 0 to {self._drafts}")
        with self._lock:
            found = [self._find(slots[row]) for row in rows]
            accepted = [self._accepted(entry, positions[row]) for row, (_, entry) in zip(rows, found, strict=True)]
            for row, (_, entry) in zip(rows, found, strict=True):
                entry.committed, entry.drafts = positions[row] + 1, drafts[row]
            self._bring_forward([place for place, _ in found])
        return Round(*map(self._indices, (rows, [slots[row] for row in rows], accepted)))

    def verify(self, layer: int, batch: Round, tokens: Tokens, conv: torch.Tensor) -> torch.Tensor:
        """`kda.verify` on the group's `layer`-th layer. Short rows may end in anything; padding rows give zeros."""
        if not 1 <= (count := tokens.inputs.shape[1]) <= 1 + self._drafts:
            raise ReplayError(f"the rows have {count} tokens, but must have 1 to {1 + self._drafts}")
        if conv.shape[1] - 1 > self._window.shape[3]:
            raise ReplayError(f"a convolution {conv.shape[1]} wide needs more than {self._window.shape[3]} columns")
        outputs = self._state.new_zeros(tokens.decays.shape)
        if len(batch.rows):
            real, history = Tokens(*(t[batch.rows] for t in tokens)), self.history.select(layer, slice(len(batch.rows)))
            outputs[batch.rows] = self._kernel(real, conv, self._state[layer], history, batch.slots, batch.accepted)
        return outputs

    def flush(self, slot: int, position: int, target: int) -> None:
        """Write the state and window after `position` tokens to the pool's slot `target`. Both lag there otherwise.

        `target` loses any history, so flushing a slot into itself ends its replay.
        """
        self._check_slots([target])
        with self._lock:
            place, entry = self._find(slot)
        accepted = self._indices([self._accepted(entry, position)] * len(self._state))
        state, window = kda.replay(self._state[:, slot], self.history.select(slice(None), place), accepted)
        self._state[:, target], self._window[:, target] = state, window.transpose(1, 2)
        self.reset(target)

    def release(self) -> None:
        """Free the buffers. Nothing can be seeded afterwards."""
        with self._lock:
            self._entries, self.history = [], History(*(tensor.new_empty(0) for tensor in self.history))

    def _indices(self, values: Sequence[int]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.long, device=self._state.device)

    def _find(self, slot: int) -> tuple[int, _Entry]:
        for place, entry in enumerate(self._entries):
            if entry and entry.slot == slot:
                return place, entry
        raise ReplayError(f"slot {slot} has not been seeded")

    def _accepted(self, entry: _Entry, position: int) -> int:
        if not 0 <= (count := position - entry.committed) <= entry.drafts:
            known = f"its state has {entry.committed} tokens and its history {entry.drafts} drafts"
            raise ReplayError(f"slot {entry.slot} cannot go on from position {position}: {known}")
        return count

    def _check_slots(self, slots: Sequence[int]) -> None:
        for slot in slots:
            if not (isinstance(slot, int) and 0 <= slot < self._state.shape[1]):
                raise ReplayError(f"a slot index is {slot!r} but must be from 0 to {self._state.shape[1] - 1}")
        if len(set(slots)) < len(slots):
            raise ReplayError(f"a slot is in the batch twice: {list(slots)}")

    def _bring_forward(self, places: list[int]) -> None:
        """Move these replay slots to the front. Those in the way take the places left behind."""
        front = range(len(places))
        displaced, vacated = sorted(set(front) - set(places)), sorted(set(places) - set(front))
        moves = {to: origin for to, origin in zip([*front, *vacated], places + displaced, strict=True) if to != origin}
        self._entries = [self._entries[moves.get(place, place)] for place in range(len(self._entries))]
        for tensor in self.history if moves else ():
            tensor[:, list(moves)] = tensor[:, list(moves.values())]  # all are read before any is written


def _check_settings(state: torch.Tensor, window: torch.Tensor, requests: int, drafts: int) -> None:
    def require(field: str, found: object, holds: bool, expected: object) -> None:
        if not holds:
            raise ConfigError(f"KDA replay: {field} is {found} but must be {expected}.")

    require("the number of draft tokens", drafts, drafts >= 1, "at least 1")
    require("the number of requests", requests, requests >= 1, "at least 1")
    require("the state's dtype", state.dtype, state.dtype == torch.float32, torch.float32)
    square = state.ndim == 5 and state.shape[3] == state.shape[4]
    require("the state's shape", list(state.shape), square, "[layer, slot, head, k, v] with k equal to v")
    wanted = [*state.shape[:2], 3 * state.shape[2] * state.shape[3]]
    sections = window.ndim == 4 and list(window.shape[:3]) == wanted
    require("the conv window's shape", list(window.shape), sections, f"{wanted} and columns: equal q, k and v sections")
