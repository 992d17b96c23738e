"""A source that takes no blocks until its destination has asked."""

import pytest
from support.waiting import eventually

from disagg import ContractError, HandoffCancelledError, HandoffTimeoutError, Ticket


@pytest.mark.parametrize("first", ["source", "destination"])
def test_an_expected_send_is_requested_once_the_destination_has_reserved(make_rig, first):
    rig = make_rig()
    wanted = rig.destination.slice(rig.tables, 32, skip=16)
    if first == "source":
        send = rig.sender.expect(rig.ticket)
        assert not send.requested.done()
        receive = rig.receive(wanted)
    else:
        receive = rig.receive(wanted)
        send = rig.sender.expect(rig.ticket)
    assert send.requested.result(60) == 16
    assert rig.send() is send
    assert receive.wait(60).kv_bytes == send.wait(60).kv_bytes
    assert rig.destination.holds_only(rig.tables, range(16, 32))


def test_a_declined_send_is_never_requested_and_keeps_the_reason(make_rig):
    rig = make_rig()
    send = rig.sender.expect(rig.ticket)
    rig.receiver.decline(rig.ticket, rig.sender.address, "all is cached")
    assert send.requested.result(60) is None
    with pytest.raises(HandoffCancelledError) as raised:
        send.wait(60)
    assert raised.value.reason == "all is cached"


def test_an_expected_send_has_no_timeout_until_it_is_requested(make_rig):
    now = [0.0]
    rig = make_rig(source={"clock": lambda: now[0], "queue_timeout": 0.2})
    expected = rig.sender.expect(rig.ticket)
    offered = rig.send(ticket=Ticket("offered", 32))
    now[0] += 1
    eventually(offered.done)
    assert not expected.done()

    receive = rig.receive()
    expected.requested.result(60)
    now[0] += 1
    with pytest.raises(HandoffTimeoutError, match="did not take up"):
        receive.wait(60)


def test_a_ticket_is_expected_only_once(make_rig):
    rig = make_rig()
    first = rig.sender.expect(rig.ticket)
    with pytest.raises(ContractError, match="STALE_TICKET"):
        rig.sender.expect(rig.ticket).wait(60)
    assert not first.done()
