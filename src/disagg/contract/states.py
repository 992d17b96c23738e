"""Every transition of a handoff, on both sides.

Two things are meant to be read off the table. COMMITTED is reached only through LANDED, where the seals are checked.
And a failure never ends a handoff by itself: it leads to DRAINING, which only a fence leaves. So in a final state
nothing can touch the blocks, and their owner may free them.
"""

from enum import Enum, auto


class State(Enum):
    WAITING = auto()  # for the other side
    VALIDATING = auto()  # source: the destination has asked, and the contract is being checked
    SENDING = auto()
    VERIFYING = auto()  # source: every byte has been read, and the pin is being asked
    SEALED = auto()
    RECEIVING = auto()
    LANDED = auto()  # destination: every writer has ended
    COMMITTED = auto()
    DRAINING = auto()  # it has failed, but messages may still be in flight
    ABORTED = auto()


class Event(Enum):
    MATCH = auto()  # the source has made its offer, and every destination rank has asked
    APPROVE = auto()
    READ = auto()  # every byte, of a slice that has been validated whole
    SEAL = auto()  # the pin still holds
    POST = auto()
    LAND = auto()
    COMMIT = auto()  # every byte of the manifest is here, and every seal is right
    FAIL = auto()  # a violation, a cancel, a timer or a lost peer
    FENCE = auto()  # nothing can touch the blocks any more


FINAL = frozenset({State.SEALED, State.COMMITTED, State.ABORTED})

TRANSITIONS: dict[tuple[State, Event], State] = {
    # The source.
    (State.WAITING, Event.MATCH): State.VALIDATING,
    (State.VALIDATING, Event.APPROVE): State.SENDING,
    (State.SENDING, Event.READ): State.VERIFYING,
    (State.VERIFYING, Event.SEAL): State.SEALED,
    # The destination.
    (State.WAITING, Event.POST): State.RECEIVING,
    (State.RECEIVING, Event.LAND): State.LANDED,
    (State.LANDED, Event.COMMIT): State.COMMITTED,
    # Both.
    (State.WAITING, Event.FAIL): State.DRAINING,
    (State.VALIDATING, Event.FAIL): State.DRAINING,
    (State.SENDING, Event.FAIL): State.DRAINING,
    (State.VERIFYING, Event.FAIL): State.DRAINING,
    (State.RECEIVING, Event.FAIL): State.DRAINING,
    (State.LANDED, Event.FAIL): State.DRAINING,
    (State.DRAINING, Event.FENCE): State.ABORTED,
}
