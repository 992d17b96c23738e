"""What agents, handoffs and errors keep alive, and what a forked child inherits."""

import asyncio
import contextlib
import gc
import os
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
from support.commands import ROOT
from support.isolated import in_a_process
from support.pools import Worker, layout
from support.waiting import eventually

from disagg import Agent, ContractError, HandoffError, PeerLostError, Ticket, TransferConfig, Violation
from disagg.net.addresses import reserve
from disagg.verify.chaos import process_stats


class EnginePin:
    """As in an engine, it refers to the cache."""

    def __init__(self, worker, holds):
        self._worker = worker
        self._holds = holds

    def verify(self):
        if not self._holds:
            raise ContractError(Violation.PIN_REVOKED, "the pin", "revoked", "held")


def mapped_pools():
    return {line.split()[5] for line in Path("/proc/self/maps").read_text().splitlines() if "disagg-pool" in line}


def run_handoffs_and_close(way):
    """Gives closed agents and their handoffs, which ended in every way, and weak references to their tensors."""
    source = Worker(layout())
    destination = Worker(layout())
    tables = source.tables(16)
    kv_slice = source.write(tables, range(16)).slice(tables, 16)
    config = TransferConfig(**way)
    handoffs = []
    with Agent(source.pools[0], config) as sender, Agent(destination.pools[0], config) as receiver:
        for name in ("sealed", "revoked", "cancelled", "left open"):
            pin = EnginePin(source, holds=name != "revoked")
            computed = 16 if name in ("sealed", "revoked") else 8
            send = sender.send(Ticket(name, 16), kv_slice, computed=computed, pin=pin)
            receive = receiver.receive(Ticket(name, 16), kv_slice, sender.address)
            receive.add_done_callback(lambda _: destination)
            handoffs += [send, receive]
            if name == "sealed":
                assert receive.wait(60).mapped == way["map_pools"]
            elif name != "left open":
                if name == "cancelled":
                    receive.cancel()
                for handoff in (send, receive):
                    with contextlib.suppress(HandoffError):
                        handoff.wait(60)
    references = [weakref.ref(tensor) for tensor in source.all_tensors() + destination.all_tensors()]
    return [sender, receiver, *handoffs], references


def test_a_pool_is_freed_once_dropped_although_its_closed_agent_and_handoffs_are_kept(way):
    before = mapped_pools()
    gc.disable()  # a large cache must not wait for a collection
    try:
        kept, tensors = run_handoffs_and_close(way)
        eventually(lambda: mapped_pools() <= before, seconds=20)
    finally:
        gc.enable()
    assert [tensor() for tensor in tensors] == [None] * 4
    assert kept[3].wait().kv_bytes
    with pytest.raises(ContractError, match="PIN_REVOKED"):
        kept[4].wait()


def test_an_open_agent_keeps_its_pool_alive(agent):
    before = mapped_pools()
    agent(Worker(layout()).pools[0])
    gc.collect()
    assert len(mapped_pools() - before) == 2


def held():
    return process_stats.descriptors(os.getpid()), process_stats.segments(os.getpid())


def keep_what_handoffs_leave(backend):
    gc.disable()
    config = TransferConfig(backend=backend)
    destination = Worker(layout())
    source = Worker(layout())
    stranger = Worker(layout(settings={"rope": "other"}))
    kv_slice = destination.slice(destination.tables(16), 16)
    kept = []

    async def await_it(receive):
        await receive

    def one_round(receiver, down):
        receive = receiver.receive(Ticket("h", 16), kv_slice, down)
        for wait in (receive.wait, lambda: asyncio.run(await_it(receive))):
            with pytest.raises(PeerLostError, match="did not answer") as caught:
                wait()
            kept.extend([receive, caught.value])
        with Agent(stranger.pools[0], config) as sender:
            receive = receiver.receive(Ticket("h", 16), kv_slice, sender.address)
            with pytest.raises(ContractError) as caught:
                receive.wait(60)
            kept.extend([sender, receive, caught.value])
        with Agent(source.pools[0], config) as sender:
            send = sender.send(Ticket("h", 16), kv_slice)
            receive = receiver.receive(Ticket("h", 16), kv_slice, sender.address)
            kept.extend([sender, send, receive, receive.wait(60), send.wait(60)])
        eventually(lambda: not receiver.transports)

    with reserve("127.0.0.1:0", "address") as down, Agent(destination.pools[0], config) as receiver:
        one_round(receiver, down)
        descriptors, segments = held()
        for _ in range(3):
            one_round(receiver, down)
        eventually(lambda: held()[0] <= descriptors and held()[1] <= segments, seconds=20)


@pytest.mark.parametrize("backend", ["native", "ucxx"])
def test_kept_errors_receipts_and_handoffs_hold_nothing_of_a_link(backend):
    in_a_process(keep_what_handoffs_leave, backend)


FORKING = """
import gc, os, signal, sys
import pytest
from support.pools import Worker, layout
from disagg import Agent, ConfigError, CoordinatorControl, PeerLostError, Ticket, TransferConfig

def fork(in_child=lambda: None):
    pid = os.fork()
    if not pid:
        signal.alarm(30)
        in_child()
        sys.exit(7)  # through the `with` blocks, atexit and every destructor
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 7

def use_the_parents():
    with pytest.raises(ConfigError, match="belongs to process"):
        sender.send(Ticket("child", 16), kv_slice)
    with pytest.raises(PeerLostError, match="belongs to process"):
        receive.wait()
    with pytest.raises(ConfigError, match="forked while an agent had links"):
        Agent(source.pools[0], TransferConfig(path="tcp"))

control = CoordinatorControl("127.0.0.1:1")  # never called
for settings in ({"path": "shm"}, {"path": "tcp", "backend": "ucxx"}):
    source, destination, config = Worker(layout()), Worker(layout()), TransferConfig(**settings)
    tables = source.tables(16)
    kv_slice = source.write(tables, range(16)).slice(tables, 16)
    with Agent(source.pools[0], config) as sender, Agent(destination.pools[0], config) as receiver:
        fork()
        send = sender.send(Ticket("h", 16), kv_slice, computed=8)
        with receiver.receive(Ticket("h", 16), kv_slice, sender.address) as receive:
            while not receiver.transports:
                os.sched_yield()
            fork(use_the_parents)
            send.advance(16)
            receive.wait(60)
        assert destination.holds_only(tables, range(16))
fork(lambda: Agent(source.pools[0], TransferConfig(path="tcp")))
"""


def test_a_forked_child_exits_and_leaves_its_parents_handoffs_alone():
    result = subprocess.run([sys.executable, "-c", FORKING], cwd=ROOT / "tests", capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
