"""KDA replay against the plain recurrence, one token at a time."""

import math
import random
import runpy

import numpy as np
import pytest
import torch
from support.commands import ROOT
from torch.nn.functional import normalize, silu

from disagg import ConfigError
from disagg.kda import PADDING_SLOT, ReplayCaches, ReplayError

LAYERS, SLOTS, HEADS, DIM, WIDTH = 2, 7, 2, 8, 4
CHANNELS = 3 * HEADS * DIM
CONV = torch.randn(LAYERS, CHANNELS, WIDTH, generator=torch.Generator().manual_seed(0))


def random_tokens(*shape):
    return {
        "qkv": torch.randn(*shape, CHANNELS),
        "log_decay": -torch.rand(*shape, HEADS, DIM),
        "beta": torch.rand(*shape, HEADS),
    }


def run_round(replay, slots, positions, drafts, layers=range(LAYERS)):
    replay.begin(slots, positions, drafts)
    for layer in layers:
        replay.verify(layer, **random_tokens(len(slots), 1 + max(drafts)), conv_weight=CONV[layer])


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

    def __init__(self, drafts, columns=WIDTH - 1, kind=ReplayCaches, seed=0, paged=False):
        torch.manual_seed(seed)
        self.rng, self.drafts = random.Random(seed), drafts
        self.state, self.window = (
            torch.randn(LAYERS, SLOTS, HEADS, DIM, DIM),
            torch.randn(LAYERS, SLOTS, CHANNELS, columns),
        )
        given = {"states": self.state, "conv_windows": self.window, "state_order": "kv"}
        if paged:  # as in vLLM: a slot's page has its window as [column, channel], columns for drafts, and [v, k] state
            sizes = [(columns + drafts) * CHANNELS, HEADS * DIM * DIM, 5]
            conv, state, _ = torch.randn(LAYERS, SLOTS, sum(sizes)).split(sizes, 2)
            self.window = conv.unflatten(2, (-1, CHANNELS)).mT[..., :columns]
            self.state = state.unflatten(2, (HEADS, DIM, DIM)).mT
            given = {"states": list(self.state.mT), "conv_windows": list(self.window), "state_order": "vk"}
        self.replay = kind(**given, max_requests=SLOTS - 2, max_drafts=drafts)
        for tensor in self.replay._history:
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

    def relocate(self, slot):
        """This request and up to two others go to free slots, or to each other's."""
        old = sorted({slot, *self.rng.choices(sorted(self.truth), k=2)})
        moves = dict(zip(old, self.rng.sample([*old, self.free_slot()], len(old)), strict=True))
        self.replay.relocate(moves)
        self.truth = {moves.get(slot, slot): value for slot, value in self.truth.items()}
        self.positions = {moves.get(slot, slot): value for slot, value in self.positions.items()}

    def round(self):
        slots = self.rng.sample([*self.truth, PADDING_SLOT, PADDING_SLOT], self.rng.randint(1, len(self.truth) + 2))
        counts = [self.rng.randint(0, self.drafts) for _ in slots]
        kept = [self.rng.randint(0, count) for count in counts]
        self.replay.begin(slots, [self.positions.get(slot, 0) for slot in slots], counts)
        for layer in range(LAYERS):
            tokens = random_tokens(len(slots), 1 + max(counts))
            outputs = self.replay.verify(layer, **tokens, conv_weight=CONV[layer])
            for row, slot in enumerate(slots):
                if slot == PADDING_SLOT:
                    assert not outputs[row].any()
                    continue
                carried = self.truth[slot][layer]
                for token in range(1 + counts[row]):
                    expected, *carried = sequential(layer, *carried, *(t[row, token] for t in tokens.values()))
                    self.error = max(self.error, float((outputs[row, token] - expected).abs().max()))
                    if token == kept[row]:
                        self.truth[slot][layer] = carried
        for slot, count in zip(slots, kept, strict=True):
            if slot != PADDING_SLOT:
                self.positions[slot] += 1 + count
                self.accepted.add(count)

    def run(self, rounds=120):
        for _ in range(rounds):
            if len(self.truth) < SLOTS - 2 and self.rng.random() < 0.4:
                self.arrive()
            for action in (self.leave, self.hand_over, self.relocate):
                if self.truth and self.rng.random() < 0.15:
                    action(self.rng.choice(sorted(self.truth)))
            self.round()
        return self.error


@pytest.mark.parametrize(
    ("drafts", "columns", "paged"), [(1, 3, False), (2, 4, False), (3, 3, False), (7, 4, False), (3, 3, True)]
)
def test_verify_equals_the_recurrence_over_random_acceptance_dirty_slots_and_relocations(drafts, columns, paged):
    bench = Bench(drafts, columns, seed=drafts, paged=paged)
    assert bench.replay._history.window.stride(-1) == 1 < bench.replay._history.window.stride(-2) == CHANNELS
    assert bench.run() < 1e-5
    assert bench.accepted == set(range(drafts + 1))


class WindowNotSeeded(ReplayCaches):
    def seed(self, slot, position):
        window = self._history.window.clone()
        super().seed(slot, position)
        self._history.window.copy_(window)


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
        self._pool.write(target, self._pool.read_state(slot), self._pool.read_window(slot))


class HistoryLeftBehind(ReplayCaches):
    def _bring_forward(self, places):
        history = [tensor.clone() for tensor in self._history]
        super()._bring_forward(places)
        for tensor, unmoved in zip(self._history, history, strict=True):
            tensor.copy_(unmoved)


class StateLeftBehind(ReplayCaches):
    def relocate(self, moves):
        self._pool.copy = lambda sources, targets: None
        super().relocate(moves)


@pytest.mark.parametrize(
    "fault",
    [WindowNotSeeded, CountNotReset, CountStaleWhenUndrafted, ExportWithoutFlush, HistoryLeftBehind, StateLeftBehind],
)
def test_each_fault_fails_that_comparison(fault):
    assert Bench(3, kind=fault).run(60) > 1e-2


def test_two_rows_that_swap_places_swap_their_history():
    replay = Bench(2).replay
    for slot in (4, 1):
        replay.seed(slot, 0)
    before = [tensor.clone() for tensor in replay._history]
    replay.begin([1, 4], [0, 0], [0, 0])
    assert all(torch.equal(now[:, [1, 0, 2]], was[:, :3]) for now, was in zip(replay._history, before, strict=True))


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
    run_round(replay, [0], [10], [1])
    with pytest.raises(ReplayError, match=says):
        replay.begin(slots, positions, drafts)
    replay.begin([0], [12], [0])
    assert replay._round.accepted.tolist() == [1]


@pytest.mark.parametrize(
    ("call", "says"),
    [
        (lambda replay: replay.relocate({0: 1}), "slot 1 is seeded for another request"),
        (lambda replay: replay.relocate({0: 2, 1: 2}), "in the new slots twice"),
        (lambda replay: replay.relocate({0: 2, 3: 4}), "slot 3 has not been seeded"),
        (lambda replay: replay.relocate({0: SLOTS}), f"a slot index is {SLOTS}"),
        (lambda replay: replay.flush(0, 11, 1), "slot 1 is seeded for another request"),
        (lambda replay: replay.flush(0, 14), "cannot go on from position 14"),
        (lambda replay: replay.seed(0, -1), "the position is -1"),
        (lambda replay: replay.seed(0, 1.5), "the position is 1.5 but must be an integer"),
        (lambda replay: replay.reset(-1), "a slot index is -1"),
        (lambda replay: replay.verify(0, **random_tokens(2, 3), conv_weight=CONV[0]), "no round awaits layer 0"),
        (lambda replay: replay.verify(-1, **random_tokens(2, 3), conv_weight=CONV[0]), "the layer is -1"),
    ],
)
def test_a_bad_call_between_rounds_is_refused_and_changes_nothing(call, says):
    bench = Bench(2)
    for slot in np.arange(2):
        bench.replay.seed(slot, np.int32(10))
    run_round(bench.replay, np.arange(2), np.array([10, 10]), np.array([2, 2]))
    before = bench.state.clone(), bench.window.clone()
    with pytest.raises(ReplayError, match=says):
        call(bench.replay)
    assert all(map(torch.equal, before, (bench.state, bench.window)))
    run_round(bench.replay, [0, 1], [13, 13], [0, 0])


@pytest.mark.parametrize(
    ("wrong", "says"),
    [
        (random_tokens(1, 2), "its token axis must be from 3 to 4"),  # a draft that was declared would not be kept
        (random_tokens(1, 5), "its token axis must be from 3 to 4"),
        (random_tokens(2, 3), "its row axis must be 1"),
        ({"qkv": torch.zeros(3, CHANNELS)}, r"qkv is \[3, 48\] but must be \[row, token, channel\]"),
        ({"log_decay": torch.zeros(1, 3, HEADS, 1)}, "log_decay .* dim axis must be 8"),
        ({"beta": torch.zeros(1, 3, HEADS, dtype=torch.long)}, "beta must be a floating-point tensor on cpu"),
        ({"beta": torch.zeros(1, 3, HEADS, device="meta")}, "beta must be a floating-point tensor on cpu"),
        ({"conv_weight": torch.zeros(CHANNELS, 5)}, "its width axis must be from 1 to 4"),
    ],
)
def test_inputs_of_the_wrong_shape_are_refused(wrong, says):
    replay = Bench(3).replay
    replay.seed(0, 10)
    replay.begin([0], [10], [2])
    right = random_tokens(1, 3) | {"conv_weight": CONV[0]}
    with pytest.raises(ReplayError, match=says):
        replay.verify(0, **right | wrong)
    assert replay.verify(0, **right).shape == (1, 3, HEADS, DIM)


def test_a_slot_whose_round_skipped_a_layer_cannot_go_on_but_others_can():
    replay = Bench(2).replay
    for slot in (0, 1):
        replay.seed(slot, 10)
    run_round(replay, [0], [10], [1], layers=[0])
    for call in (lambda: replay.begin([0], [11], [0]), lambda: replay.flush(0, 11), lambda: replay.relocate({0: 2})):
        with pytest.raises(ReplayError, match=r"slot 0 is in a round that has not verified layers \[1\]"):
            call()
    replay.seed(0, 4)
    with pytest.raises(ReplayError, match="reset or seeded after the round began"):
        replay.verify(1, **random_tokens(1, 2), conv_weight=CONV[1])
    run_round(replay, [1, 0], [10, 4], [1, 1])


def test_no_more_than_max_requests_are_seeded():
    replay = Bench(2).replay
    for slot in range(SLOTS - 2):
        replay.seed(slot, 0)
    with pytest.raises(ReplayError, match="5 slots are, which is max_requests"):
        replay.seed(SLOTS - 1, 0)
    replay.flush(0, 0)
    replay.seed(SLOTS - 1, 0)
    assert (0 in replay, SLOTS - 1 in replay) == (False, True)


def test_the_example_equals_the_plain_recurrence_from_a_real_handoff(capsys):
    runpy.run_path(str(ROOT / "examples" / "kda_replay.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "third: seeded slot 1 from a handoff of 6400 bytes" in printed
    assert "second: accepted 1 of 2 drafts in slot 3" in printed
    assert printed.endswith("equals the plain recurrence\n")


@pytest.mark.parametrize(
    ("state", "window", "drafts", "says"),
    [
        (
            torch.zeros(1, 1, 2, 8, 8),
            torch.zeros(1, 1, 48, 3),
            0,
            "max_drafts is 0 but must be an integer of at least 1",
        ),
        (torch.zeros(1, 1, 2, 8, 8).bfloat16(), torch.zeros(1, 1, 48, 3), 1, "bfloat16 but must be torch.float32"),
        (torch.zeros(1, 1, 2, 8, 4), torch.zeros(1, 1, 48, 3), 1, "k equal to v"),
        (torch.zeros(1, 1, 2, 8, 8), torch.zeros(1, 1, 40, 3), 1, "equal q, k and v sections"),
        (torch.zeros(1, 2, 2, 8, 8), torch.zeros(1, 1, 48, 3), 1, r"\[1, 48, 3\] but must be \[2, 48, column\]"),
        (torch.zeros(2, 1, 2, 8, 8), torch.zeros(1, 1, 48, 3), 1, "conv windows is 1 but must be 2"),
        ([torch.zeros(1, 2, 8, 8), torch.zeros(2, 2, 8, 8)], torch.zeros(2, 1, 48, 3), 1, "as layer 0 is"),
        ([], [], 1, "states is empty"),
        ([np.zeros(1)], [], 1, r"states\[0\] is a ndarray but must be a tensor"),
    ],
)
def test_bad_settings_are_refused(state, window, drafts, says):
    with pytest.raises(ConfigError, match=says):
        ReplayCaches(state, window, state_order="kv", max_requests=1, max_drafts=drafts)


def test_an_unknown_state_order_is_refused():
    with pytest.raises(ConfigError, match="state_order is 'VK' but must be"):
        ReplayCaches(
            torch.zeros(1, 1, 1, 8, 8), torch.zeros(1, 1, 24, 3), state_order="VK", max_requests=1, max_drafts=1
        )


def test_closed_buffers_are_gone():
    replay = Bench(2).replay
    replay.seed(0, 5)
    replay.close()
    assert (replay.nbytes, 0 in replay) == (0, False)
    with pytest.raises(ReplayError, match="cannot be seeded"):
        replay.seed(0, 5)


@pytest.mark.parametrize(("heads", "drafts", "kept"), [(96, 2, 738_048), (12, 3, 119_952), (12, 7, 230_736)])
def test_at_kimis_sizes_replay_takes_the_documented_memory_and_over_17_times_less_than_snapshots(heads, drafts, kept):
    state, window = torch.empty(1, 1, heads, 128, 128), torch.empty(1, 1, 3 * heads * 128, 4, dtype=torch.bfloat16)
    assert ReplayCaches(state, window, state_order="kv", max_requests=1, max_drafts=drafts).nbytes == kept
    assert (1 + drafts) * (state.nbytes + window.nbytes) > 17 * kept
