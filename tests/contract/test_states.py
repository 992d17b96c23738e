from disagg.contract.states import FINAL, TRANSITIONS, Event, State


def ways_into(state):
    return {key for key, target in TRANSITIONS.items() if target is state}


def test_nothing_leaves_a_final_state():
    assert not FINAL & {state for state, _ in TRANSITIONS}


def test_only_a_fence_ends_a_failed_handoff():
    assert ways_into(State.ABORTED) == {(State.DRAINING, Event.FENCE)}
    assert [event for state, event in TRANSITIONS if state is State.DRAINING] == [Event.FENCE]


def test_every_live_state_can_fail():
    assert {state for state, _ in ways_into(State.DRAINING)} == set(State) - FINAL - {State.DRAINING}


def test_nothing_is_sent_unapproved_or_committed_unlanded():
    assert ways_into(State.SENDING) == {(State.VALIDATING, Event.APPROVE)}
    assert ways_into(State.SEALED) == {(State.VERIFYING, Event.SEAL)}
    assert ways_into(State.COMMITTED) == {(State.LANDED, Event.COMMIT)}
