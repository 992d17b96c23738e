"""The staging ring, on host memory. tests/transfer/conftest.py also runs every other transfer test through it."""

import threading

import pytest
from support.pools import Worker, attention, layout
from support.waiting import eventually

from disagg import HandoffError, PeerLostError, Ticket, TransferConfig
from disagg.transport.kernels import HostKernels

STAGED = {"staging": "always"}


def rings(agent):
    return agent._fabric.stager.rings


class Gate:
    """Stands for an engine's queued GPU work."""

    def __init__(self):
        self.passed, self.asked = False, threading.Event()

    def query(self):
        self.asked.set()
        return self.passed


@pytest.mark.parametrize("staged", ["source", "destination"])
def test_a_staged_pool_pairs_with_one_that_is_not(make_rig, path, staged):
    sides = {"source": {"path": path, "message_size": 2048}, "destination": {"path": path, "message_size": 4096}}
    rig = make_rig(**sides | {staged: sides[staged] | STAGED})
    rig.send()
    assert rig.receive().wait(60).messages == (9 if staged == "source" else 5), "a source's buffers bound its messages"
    assert rig.has_arrived()


def test_a_ring_of_two_messages_drains_handoffs_both_ways_while_others_wait_for_prefill(agent):
    sides, cut = [Worker(layout(attention(dim=8))) for _ in range(2)], 40
    agents = [agent(side.pools[0], staging_size=2048, **STAGED) for side in sides]
    tables = [{"full": list(range(5 * i, 5 * i + 5))} for i in range(6)]
    sends, receives = [], []
    for number in range(3):
        for one, other in ((0, 1), (1, 0)):
            ticket, kv_slice = (
                Ticket(f"{one}-{number}", cut),
                sides[one].write(tables[number], range(cut)).slice(tables[number], cut),
            )
            wanted = sides[other].slice(tables[3 + number], cut)
            receives.append(agents[other].receive(ticket, wanted, agents[one].address))
            sends.append(agents[one].send(ticket, kv_slice, computed=0 if number == 0 else cut))
    assert [receive.wait(60).messages for receive in receives[2:]] == [10] * 4
    for send in sends[:2]:
        send.advance(cut)
    for handoff in sends + receives:
        handoff.wait(60)
    for tensor in (tensor for side in sides for tensor in side.all_tensors()):
        assert tensor[:, 15:30].equal(tensor[:, :15])
    eventually(lambda: [len(ring._free) for side in agents for ring in rings(side).values()] == [1] * 4)


def test_a_message_within_one_run_is_sent_from_the_pool_itself(agent, monkeypatch):
    gathered, copy = [], HostKernels.copy
    monkeypatch.setattr(HostKernels, "copy", lambda *a, gather: gathered.append(gather) or copy(*a, gather=gather))
    source, destination = (Worker(layout(attention(dim=64)), "block-major") for _ in range(2))
    tables, ticket = source.tables(32), Ticket("direct", 32)
    sender = agent(source.write(tables, range(32)).pools[0], **STAGED)
    sender.send(ticket, source.slice(tables, 32))
    agent(destination.pools[0], **STAGED).receive(ticket, destination.slice(tables, 32), sender.address).wait(60)
    assert destination.holds_only(tables, range(32))
    assert gathered == [False] * 64


@pytest.mark.parametrize("side", ["send", "receive"])
def test_nothing_touches_a_pool_until_the_engines_queued_work_is_done(make_rig, monkeypatch, side):
    rig, gate = make_rig(source=STAGED, destination=STAGED), Gate()
    gated = rig.sender if side == "send" else rig.receiver
    monkeypatch.setattr(gated._fabric.stager.kernels, "record_event", lambda: gate)
    rig.send()
    receive = rig.receive()
    for _ in range(20):
        gate.asked.clear()
        assert gate.asked.wait(60)
    assert rig.destination.is_untouched()
    gate.passed = True
    receive.wait(60)
    assert rig.has_arrived()


@pytest.mark.parametrize("cancelled", [False, True])
def test_a_handoff_is_not_done_until_its_scatter_is(make_rig, monkeypatch, cancelled):
    rig, scattering, finish = make_rig(destination=STAGED), threading.Event(), threading.Event()
    monkeypatch.setattr(HostKernels, "copy", lambda *_, gather: scattering.set())
    monkeypatch.setattr(HostKernels, "finish", lambda _: scattering.is_set() and finish.wait(60))
    send, receive = rig.send(), rig.receive()
    assert scattering.wait(60)
    if cancelled:
        receive.cancel()
        eventually(send.done)
    with pytest.raises(TimeoutError):
        receive.wait(0.2)
    finish.set()
    eventually(receive.done)


def test_a_kernel_that_fails_ends_its_handoff_and_no_later_one(make_rig, monkeypatch):
    rig = make_rig(destination=STAGED)
    with monkeypatch.context() as patch:
        patch.setattr(HostKernels, "copy", lambda *_, gather: 1 / 0)
        rig.send()
        with pytest.raises(HandoffError):
            rig.receive().wait(60)
    rig.assert_next_handoff_works()


def test_buffers_that_a_lost_peer_might_still_write_are_not_reused(make_rig, monkeypatch):
    rig = make_rig(source=STAGED, destination=STAGED)
    monkeypatch.setattr(rig.sender._fabric.stager.kernels, "record_event", Gate)
    rig.send()
    receive, ring = rig.receive(), rings(rig.receiver)[False]
    whole = 64 * 2**20 // 1024 // 2
    eventually(lambda: ring.available == whole - 4)
    rig.receiver._peers.links[0].channel.close(force=True)
    with pytest.raises(PeerLostError):
        receive.wait(60)
    assert (len(ring.quarantined), ring._free, ring.available) == (4, [], whole)


def test_a_ring_must_hold_a_message_each_way():
    with pytest.raises(ValueError, match="3 MiB is less than two messages"):
        TransferConfig(staging_size="3MiB")
