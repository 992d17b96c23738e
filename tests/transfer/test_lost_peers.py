"""A source in a process of its own, which is killed or frozen in mid-handoff."""

import os
import re
import signal
from pathlib import Path

import pytest
from support.pools import UNTOUCHED, Worker, layout
from support.processes import CONTEXT
from support.waiting import eventually

from disagg import Agent, PeerLostError, Ticket, TransferConfig

TICKET = Ticket("half", 64)


def foreign_pools():
    return re.findall(r" r--s .*memfd:disagg-pool", Path("/proc/self/maps").read_text())


def send_half(pipe, way):
    source = Worker(layout())
    tables = source.tables(64)
    with Agent(source.write(tables, range(64)).pools[0], TransferConfig(stall_timeout="2s", **way)) as agent:
        send = agent.send(TICKET, source.slice(tables, 64), computed=32)
        pipe.send(agent.address)
        pipe.recv()
        send.advance(64)
        pipe.send(type(send._result.wait()).__name__)


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_lost_source_is_fenced_and_other_peers_go_on(agent, way, fate):
    here, there = CONTEXT.Pipe()
    process = CONTEXT.Process(target=send_half, args=(there, way), daemon=True)
    process.start()
    there.close()
    try:
        destination, healthy, address = Worker(layout()), Worker(layout()), here.recv()
        receiver, tables = agent(destination.pools[0], stall_timeout="2s", **way), destination.tables(64)
        receive = receiver.receive(TICKET, destination.slice(tables, 64), address)
        eventually(lambda: destination.holds_only(tables, range(32)))
        assert bool(foreign_pools()) == way["map_pools"]
        os.kill(process.pid, fate)
        with pytest.raises(PeerLostError, match="the source was lost"):
            receive.wait(60)
        assert not foreign_pools(), "a lost source's memory must be let go"

        if fate == signal.SIGSTOP:  # it wakes and tries to send the rest into blocks that have been freed
            for tensor in destination.all_tensors():
                tensor.fill_(UNTOUCHED)
            here.send("go on")
            os.kill(process.pid, signal.SIGCONT)
            assert here.recv() == "PeerLostError"
            assert destination.is_untouched()

        sender = agent(healthy.write(tables, range(64)).pools[0], **way)
        sender.send(TICKET, healthy.slice(tables, 64))
        receiver.receive(TICKET, destination.slice(tables, 64), sender.address).wait(60)
        assert destination.holds_only(tables, range(64))
    finally:
        process.kill()
        process.join()
