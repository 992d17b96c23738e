from collections import Counter
from unittest import mock

import pytest

from disagg.contract import late_blocks, validation
from disagg.contract.segments import Frontier
from disagg.contract.states import Event, State
from disagg.engines.reference.cache.pin import BlockPin
from disagg.transfer import lanes
from disagg.transfer.handoff_state import HandoffState
from disagg.transfer.send_state import SendState
from simulation.cluster import simulate

FAULTS = ("lost message", "late message", "repeated message", "crash", "pause", "cancel", "revoked source")
WAYS = ("busy loop", "some layers", "late blocks")
VIOLATIONS = ("PIN_REVOKED", "SHORT_TRANSFER", "COVERAGE_GAP", "CHUNK_ORDER", "BAD_BLOCK_ID")


@pytest.mark.parametrize("count", [250, pytest.param(100_000, marks=[pytest.mark.soak, pytest.mark.timeout(7200)])])
def test_no_schedule_breaks_an_invariant(count):
    seen = sum(map(simulate, range(count)), Counter())
    assert [kind for kind in (*FAULTS, *WAYS, *VIOLATIONS, "resume", "commit") if not seen[kind]] == []


def test_a_seed_repeats_its_schedule():
    assert [simulate(seed) for seed in range(15)] == [simulate(seed) for seed in range(15)]


def abort_at_once(handoff):
    if handoff.state is State.DRAINING:
        handoff._move(Event.FENCE)
        handoff._end(handoff.error)


def seal_without_asking(send):
    if send._late_blocks is not None:
        send._is_validated = True


def nothing(*_, **__):
    pass


@pytest.mark.parametrize(
    ("owner", "name", "stand_in", "symptom"),
    [
        pytest.param(
            HandoffState, "_abort_if_fenced", abort_at_once, "landed in blocks that had been given back", id="fence"
        ),
        pytest.param(HandoffState, "_decide_success", nothing, "an accepted cancel", id="a cancel against a success"),
        pytest.param(BlockPin, "verify", nothing, "holds the wrong bytes", id="the source's part of the seal"),
        pytest.param(lanes, "check_seal", nothing, "holds the wrong bytes", id="the destination's part of the seal"),
        pytest.param(lanes, "check_landed", nothing, "holds the wrong bytes", id="coverage of what landed"),
        pytest.param(validation, "_check_coverage", nothing, "an error was logged", id="coverage of the slices"),
        pytest.param(lanes, "Tiling", mock.MagicMock(), "holds the wrong bytes", id="the tiling"),
        pytest.param(Frontier, "_tokens_in", lambda self, _: self.computed, "wrong bytes", id="undeclared layers"),
        pytest.param(late_blocks, "check_named", nothing, "outside the pool", id="a late block's id"),
        pytest.param(SendState, "_validate_if_named", seal_without_asking, "without the coord", id="a late slice"),
    ],
)
def test_without_a_safeguard_it_fails_and_names_the_seed(monkeypatch, owner, name, stand_in, symptom):
    monkeypatch.setattr(owner, name, stand_in)
    with pytest.raises(AssertionError, match=rf"seed \d+: .*{symptom}"):
        list(map(simulate, range(1000)))
