"""KDA replay against the plain recurrence, one token at a time."""

import math
import random

import pytest
import torch
from torch.nn.functional import normalize, silu

from disagg import ConfigError
from disagg.kda.recurrence import Tokens
from disagg.kda.replay import PADDING, ReplayCaches, ReplayError

LAYERS, SLOTS, HEADS, DIM, WIDTH = 2, 7, 2, 8, 4
CHANNELS = 3 * HEADS * DIM
CONV = torch.randn(LAYERS, CHANNELS, WIDTH, generator=torch.Generator().manual_seed(0))


def random_tokens(*shape):
    return Tokens(torch.randn(*shape, CHANNELS), -torch.rand(*shape, HEADS, DIM), torch.rand(*shape, HEADS))


def sequential(layer, state, window, inputs, decay, beta):
    """One token. The state is [head, v, k] here, the other way round from the pool's, so that a mix-up shows."""
    columns = torch.cat([window, inputs[:, None]], 1)
    q, k, v = silu((columns[:, -WIDTH:] * CONV[layer]).sum(1)).view(3, HEADS, DIM, 1)
    q, k = (x / (x.square().sum(1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    state = state * decay.exp()[:, None, :]
    state = state + beta[:, None, None] * (v - state @ k) @ k.mT
    return (state @ q / math.sqrt(DIM)).squeeze(-1), state, columns[:, 1:]


class Bench:
    """Requests that come, run rounds in changing company, are handed over and go. Free slots hold rubbish."""

    def __init__(self, drafts, columns=WIDTH - 1, kind=ReplayCaches, seed=0):
        torch.manual_seed(seed)
        self.rng, self.drafts = random.Random(seed), drafts
        self.state, self.window = (
            torch.randn(LAYERS, SLOTS, HEADS, DIM, DIM),
            torch.randn(LAYERS, SLOTS, CHANNELS, columns),
        )
        self.replay = kind(self.state, self.window, SLOTS - 2, drafts)
        for tensor in self.replay.history:
            tensor.normal_()
        self.truth, self.positions, self.error, self.accepted = {}, {}, 0.0, set()

    def free_slot(self):
        return self.rng.choice(sorted(set(range(SLOTS)) - set(self.truth)))

    def arrive(self):
        self.state[:, slot := self.free_slot()] = normalize(torch.randn(LAYERS, HEADS, DIM, DIM), dim=-1)
        self.window[:, slot].normal_()
        self.truth[slot] = [(self.state[i, slot].mT.clone(), self.window[i, slot].clone()) for i in range(LAYERS)]
        self.positions[slot] = self.rng.randrange(100)
        self.replay.seed(slot, self.positions[slot])

    def leave(self, slot):
        self.replay.reset(slot)
        del self.truth[slot], self.positions[slot]

    def hand_over(self, slot):
        target = self.free_slot()
        self.replay.flush(slot, self.positions[slot], target)
        self.truth[target], self.positions[target] = self.truth[slot], self.positions[slot]
        self.leave(slot)
        self.replay.seed(target, self.positions[target])

    def round(self):
        slots = self.rng.sample([*self.truth, PADDING, PADDING], self.rng.randint(1, len(self.truth) + 2))
        counts = [self.rng.randint(0, self.drafts) for _ in slots]
        kept = [self.rng.randint(0, count) for count in counts]
        batch = self.replay.begin(slots, [self.positions.get(slot, 0) for slot in slots], counts)
        for layer in range(LAYERS):
            tokens = random_tokens(len(slots), 1 + max(counts))
            outputs = self.replay.verify(layer, batch, tokens, CONV[layer])
            for row, slot in enumerate(slots):
                if slot == PADDING:
                    assert not outputs[row].any()
                    continue
                carried = self.truth[slot][layer]
                for token in range(1 + counts[row]):
                    expected, *carried = sequential(layer, *carried, *(tensor[row, token] for tensor in tokens))
                    self.error = max(self.error, float((outputs[row, token] - expected).abs().max()))
                    if token == kept[row]:
                        self.truth[slot][layer] = carried
        for slot, count in zip(slots, kept, strict=True):
            if slot != PADDING:
                self.positions[slot] += 1 + count
                self.accepted.add(count)

    def run(self, rounds=120):
        for _ in range(rounds):
            if len(self.truth) < SLOTS - 2 and self.rng.random() < 0.4:
                self.arrive()
            for action in (self.leave, self.hand_over):
                if self.truth and self.rng.random() < 0.15:
                    action(self.rng.choice(sorted(self.truth)))
            self.round()
        return self.error


@pytest.mark.parametrize(("drafts", "columns"), [(1, 3), (2, 4), (3, 3), (7, 4)])
def test_verify_equals_the_recurrence_over_random_acceptance_dirty_slots_and_relocations(drafts, columns):
    bench = Bench(drafts, columns, seed=drafts)
    assert bench.replay.history.window.stride(-1) == 1 < bench.replay.history.window.stride(-2) == CHANNELS
    assert bench.run() < 1e-5
    assert bench.accepted == set(range(drafts + 1))


class WindowNotSeeded(ReplayCaches):
    def seed(self, slot, position):
        window = self.history.window.clone()
        super().seed(slot, position)
        self.history.window.copy_(window)


class CountNotReset(ReplayCaches):
    def _accepted(self, entry, position):
        last, self.last = getattr(self, "last", 0), super()._accepted(entry, position)
        is_new, entry.used = not hasattr(entry, "used"), True
        return last if is_new else self.last


class CountStaleWhenUndrafted(ReplayCaches):
    def _accepted(self, entry, position):
        entry.count = super()._accepted(entry, position) if entry.drafts else getattr(entry, "count", 0)
        return entry.count


class ExportWithoutFlush(ReplayCaches):
    def flush(self, slot, position, target):
        self._state[:, target], self._window[:, target] = self._state[:, slot], self._window[:, slot]


class HistoryLeftBehind(ReplayCaches):
    def _bring_forward(self, places):
        history = [tensor.clone() for tensor in self.history]
        super()._bring_forward(places)
        for tensor, unmoved in zip(self.history, history, strict=True):
            tensor.copy_(unmoved)


@pytest.mark.parametrize(
    "fault", [WindowNotSeeded, CountNotReset, CountStaleWhenUndrafted, ExportWithoutFlush, HistoryLeftBehind]
)
def test_each_fault_fails_that_comparison(fault):
    assert Bench(3, kind=fault).run(60) > 1e-2


def test_two_rows_that_swap_places_swap_their_history():
    replay = Bench(2).replay
    for slot in (4, 1):
        replay.seed(slot, 0)
    before = [tensor.clone() for tensor in replay.history]
    replay.begin([1, 4], [0, 0], [0, 0])
    assert all(torch.equal(now[:, [1, 0, 2]], was[:, :3]) for now, was in zip(replay.history, before, strict=True))


@pytest.mark.parametrize(
    ("slots", "positions", "drafts", "says"),
    [
        ([3], [11], [0], "slot 3 has not been seeded"),
        ([0], [13], [0], "cannot go on from position 13: its state has 11 tokens and its history 1 drafts"),
        ([0], [10], [0], "cannot go on from position 10"),
        ([SLOTS], [11], [0], f"a slot index is {SLOTS} but must be from 0 to {SLOTS - 1}"),
        ([-2], [11], [0], "a slot index is -2"),
        ([0.0], [11], [0], "a slot index is 0.0"),
        ([0, 0], [11, 11], [0, 0], "in the batch twice"),
        ([0], [11], [3], "3 drafts, but there is room for 0 to 2"),
        ([0], [11, 11], [0], "1 slots, 2 positions"),
    ],
)
def test_a_bad_round_is_refused_and_changes_nothing(slots, positions, drafts, says):
    replay = Bench(2).replay
    replay.seed(0, 10)
    replay.begin([0], [10], [1])
    with pytest.raises(ReplayError, match=says):
        replay.begin(slots, positions, drafts)
    assert replay.begin([0], [12], [0]).accepted.tolist() == [1]


@pytest.mark.parametrize(
    ("state", "window", "drafts", "says"),
    [
        (torch.zeros(1, 1, 2, 8, 8), torch.zeros(1, 1, 48, 3), 0, "draft tokens is 0 but must be at least 1"),
        (torch.zeros(1, 1, 2, 8, 8).bfloat16(), torch.zeros(1, 1, 48, 3), 1, "bfloat16 but must be torch.float32"),
        (torch.zeros(1, 1, 2, 8, 4), torch.zeros(1, 1, 48, 3), 1, "k equal to v"),
        (torch.zeros(1, 1, 2, 8, 8), torch.zeros(1, 1, 40, 3), 1, "equal q, k and v sections"),
        (torch.zeros(1, 2, 2, 8, 8), torch.zeros(1, 1, 48, 3), 1, r"\[1, 1, 48, 3\] but must be \[1, 2, 48\]"),
    ],
)
def test_bad_settings_are_refused(state, window, drafts, says):
    with pytest.raises(ConfigError, match=says):
        ReplayCaches(state, window, 1, drafts)


def test_released_buffers_are_gone():
    replay = Bench(2).replay
    replay.seed(0, 5)
    replay.release()
    assert (replay.nbytes, 0 in replay) == (0, False)
    with pytest.raises(ReplayError, match="cannot be seeded"):
        replay.seed(0, 5)


@pytest.mark.parametrize(("heads", "drafts", "kept"), [(96, 2, 738_048), (12, 3, 119_952), (12, 7, 230_736)])
def test_at_kimis_sizes_replay_takes_the_documented_memory_and_over_17_times_less_than_snapshots(heads, drafts, kept):
    state, window = torch.empty(1, 1, heads, 128, 128), torch.empty(1, 1, 3 * heads * 128, 4, dtype=torch.bfloat16)
    assert ReplayCaches(state, window, 1, drafts).nbytes == kept
    assert (1 + drafts) * (state.nbytes + window.nbytes) > 17 * kept
