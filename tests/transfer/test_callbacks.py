"""Nothing that a callback, a pin or a lack of threads does can hang an agent, or stall its other handoffs."""

import contextlib
import ctypes
import threading

import pytest
from support.isolated import in_a_process
from support.pools import Worker, layout
from support.waiting import eventually

from disagg import (
    Agent,
    ConfigError,
    HandoffCancelledError,
    HandoffError,
    PeerLostError,
    ResourceExhaustedError,
    Ticket,
)

CUT = 16
PATIENCE = 20  # seconds


class Pair:
    """A source and a destination. Handoff number n lands in blocks of its own."""

    def __init__(self, control=None):
        self.source = Worker(layout()).write({"full": [0, 1]}, range(CUT))
        self.destination = Worker(layout())
        self.sender = Agent(self.source.pools[0], control=control)
        self.receiver = Agent(self.destination.pools[0])

    def send(self, number, **options):
        return self.sender.send(Ticket(str(number), CUT), self.source.slice({"full": [0, 1]}, CUT), **options)

    def receive(self, number):
        kv_slice = self.destination.slice({"full": [2 * number, 2 * number + 1]}, CUT)
        return self.receiver.receive(Ticket(str(number), CUT), kv_slice, self.sender.address)

    def assert_works(self, number):
        is_called = threading.Event()
        self.send(number, pin=Hook(lambda: None)).add_done_callback(lambda _: is_called.set())
        self.receive(number).wait(PATIENCE)
        assert is_called.wait(PATIENCE)
        for ours, theirs in zip(self.destination.all_tensors(), self.source.all_tensors(), strict=True):
            assert ours[:, 2 * number : 2 * number + 2].equal(theirs[:, :2])

    def close(self):
        self.sender.close()
        self.receiver.close()


class Hook:
    """A pin, or a control, that does `action`."""

    def __init__(self, action):
        self.verify = action
        self.validate = lambda *_: action()


def cancel_each_other():
    pairs = [Pair(), Pair()]
    waiting = [pair.send(1, computed=0) for pair in pairs]
    both_are_in_callbacks = threading.Barrier(2)

    def cancel(other):
        both_are_in_callbacks.wait(PATIENCE)
        other.cancel()

    for pair, other in zip(pairs, reversed(waiting), strict=True):
        pair.send(0).add_done_callback(lambda _, other=other: cancel(other))
        pair.receive(0)
    for send in waiting:
        with pytest.raises(HandoffCancelledError):
            send.wait(PATIENCE)
    for pair in pairs:
        pair.assert_works(2)


def test_two_agents_callbacks_may_cancel_each_others_handoffs():
    in_a_process(cancel_each_other, seconds=40)


def close_in_callbacks():
    pair = Pair()
    closed = []
    both_are_in_callbacks = threading.Barrier(2)

    def close_both(_):
        both_are_in_callbacks.wait(PATIENCE)
        pair.close()
        closed.append(True)

    left_open = pair.send(1, computed=0)
    send = pair.send(0, computed=0)
    for handoff in (send, pair.receive(0)):
        handoff.add_done_callback(close_both)
    send.advance(CUT)
    eventually(lambda: len(closed) == 2, PATIENCE)
    with pytest.raises(PeerLostError, match="was closed"):
        left_open.wait(0)


def test_callbacks_may_close_their_own_and_each_others_agents():
    in_a_process(close_in_callbacks, seconds=40)


@pytest.mark.parametrize("stuck", ["callback", "pin", "requested"])
def test_user_code_that_blocks_stalls_no_other_handoff_and_no_close(stuck):
    is_stuck = threading.Event()
    go_on = threading.Event()

    def block(*_):
        is_stuck.set()
        go_on.wait(PATIENCE)
        is_stuck.clear()

    with contextlib.closing(Pair()) as pair:
        send = pair.send(0, pin=Hook(block) if stuck == "pin" else None)
        if stuck == "callback":
            send.add_done_callback(block)
        if stuck == "requested":
            send.requested.add_done_callback(block)
        pair.receive(0)
        assert is_stuck.wait(PATIENCE)
        pair.assert_works(1)
    assert send.done()
    assert is_stuck.is_set()
    go_on.set()


def test_a_send_that_is_cancelled_while_its_pin_is_being_verified_is_not_sealed():
    with contextlib.closing(Pair()) as pair:
        send = pair.send(0, pin=Hook(lambda: send.cancel()))
        for handoff in (pair.receive(0), send):
            with pytest.raises(HandoffCancelledError):
                handoff.wait(PATIENCE)


def test_user_code_that_exits_deafens_no_agent():
    def leave(*_):
        raise SystemExit

    with contextlib.closing(Pair()) as pair:
        later_callback = threading.Event()
        send = pair.send(0, pin=Hook(leave))
        send.add_done_callback(leave)
        send.add_done_callback(lambda _: later_callback.set())
        with pytest.raises(HandoffError, match="SystemExit"):
            pair.receive(0).wait(PATIENCE)
        assert later_callback.wait(PATIENCE)
        pair.assert_works(1)


@contextlib.contextmanager
def no_python_threads():
    def refuse(_):
        raise RuntimeError("can't start new thread")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        yield


def hand_off_without_new_python_threads():
    pair = Pair(control=Hook(lambda: None))
    with no_python_threads():
        pair.assert_works(0)
    pair.assert_works(1)


def test_handoffs_go_on_while_no_python_thread_can_start():
    in_a_process(hand_off_without_new_python_threads, seconds=40)


def test_an_agent_that_cannot_start_its_threads_says_so():
    pool = Worker(layout()).pools[0]
    with no_python_threads(), pytest.raises(ConfigError, match="cannot start a thread"):
        Agent(pool)


@contextlib.contextmanager
def no_threads_at_all():
    """No stack of the default size can be had."""
    libc = ctypes.CDLL(None)
    usual = ctypes.create_string_buffer(128)
    huge = ctypes.create_string_buffer(128)
    assert libc.pthread_getattr_default_np(usual) == 0
    libc.pthread_attr_init(huge)
    libc.pthread_attr_setstacksize(huge, ctypes.c_size_t(2**48))
    assert libc.pthread_setattr_default_np(huge) == 0
    try:
        yield
    finally:
        libc.pthread_setattr_default_np(usual)


def open_a_link_without_threads():
    old = Pair()
    old.assert_works(0)
    new = Pair()
    with no_threads_at_all():
        with pytest.raises(ResourceExhaustedError, match="cannot start a thread"):
            new.receive(0).wait(PATIENCE)
        old.assert_works(1)
    new.assert_works(0)


def test_a_link_that_gets_no_thread_fails_its_handoff_and_no_later_one():
    in_a_process(open_a_link_without_threads, seconds=40)
