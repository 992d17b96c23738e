"""An agent's links share a few threads, and yet wait for no peer but their own."""

import contextlib
import os
import signal
from pathlib import Path

import psutil
import pytest
from support.isolated import in_a_process
from support.pools import Worker, attention, layout
from support.processes import CONTEXT
from support.waiting import eventually

from disagg import Agent, HandoffError, Ticket, TransferConfig

CUT = 8
PEERS = 5  # more than an agent has data threads, so that each has a frozen link
LARGE = layout(attention(blocks=PEERS + 1, dim=2**15))  # 8 MiB in a block, which is more than a link can buffer


def thread_names():
    names = []
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            names.append((task / "comm").read_text().strip())
    return names


def count_threads_as_links_open():
    source = Worker(layout()).write({"full": [0]}, range(CUT))
    destination = Worker(layout())
    config = TransferConfig(path="tcp")
    with Agent(source.pools[0], config) as sender, Agent(destination.pools[0], config) as receiver:

        def hand_off(link):
            ticket = Ticket(str(link), CUT)
            sender.send(ticket, source.slice({"full": [0]}, CUT))
            receiver._peers._dialled.clear()  # so that it makes another link
            receiver.receive(ticket, destination.slice({"full": [0]}, CUT), sender.address).wait(60)

        for link in range(4):
            hand_off(link)
        with_four = len(thread_names())
        for link in range(4, 64):
            hand_off(link)
        assert len(sender._peers.links) == len(receiver._peers.links) == 64
        assert destination.holds_only({"full": [0]}, range(CUT))
        assert thread_names().count("disagg-data") == 2 * 4
        eventually(lambda: len(thread_names()) <= with_four)
    eventually(lambda: "disagg-data" not in thread_names())


def test_64_links_take_no_more_threads_than_4():
    in_a_process(count_threads_as_links_open)


def begin(agent, worker, number, source):
    """Handoff `number`, in the block of that number: a send of its first token, or a receive if it has a `source`."""
    ticket = Ticket(str(number), CUT)
    kv_slice = worker.slice({"full": [number]}, CUT)
    return agent.receive(ticket, kv_slice, source) if source else agent.send(ticket, kv_slice, computed=1)


def has_stopped(pid):
    """Each thread stops in its own time."""
    threads = psutil.Process(pid).threads()
    return all(psutil.Process(thread.id).status() == psutil.STATUS_STOPPED for thread in threads)


def be_peers(pipe, path, source):
    worker = Worker(LARGE)
    agents = [Agent(worker.pools[0], TransferConfig(path=path, stall_timeout="10m")) for _ in range(PEERS)]
    for number, agent in enumerate(agents):
        begin(agent, worker, number, source)
    pipe.send([agent.address for agent in agents])
    pipe.recv()


@pytest.mark.parametrize("frozen", ["sources", "destinations"])
def test_frozen_peers_delay_no_other(agent, path, frozen):
    ours = Worker(LARGE)
    theirs = Worker(LARGE)
    we_send = frozen == "destinations"
    source, destination = (ours, theirs) if we_send else (theirs, ours)
    source.write({"full": [PEERS]}, range(CUT))
    options = {"path": path, "stall_timeout": "10m", "message_size": "2MiB", "map_pools": False}
    sender = agent(source.pools[0], **options)
    receiver = agent(destination.pools[0], **options)
    here, there = CONTEXT.Pipe()
    process = CONTEXT.Process(target=be_peers, args=(there, path, sender.address if we_send else None), daemon=True)
    process.start()
    there.close()
    try:
        addresses = here.recv()
        if we_send:
            stuck = [begin(sender, ours, number, None) for number in range(PEERS)]
            assert all(send.requested.result(60) == 0 for send in stuck)
        else:
            stuck = [begin(receiver, ours, number, address) for number, address in enumerate(addresses)]
            # A receive that has yet to post has nothing to wait for, and a cancel ends it at once.
            eventually(lambda: sum(bool(link._owners) for link in receiver._peers.links) == PEERS)
        os.kill(process.pid, signal.SIGSTOP)
        eventually(lambda: has_stopped(process.pid))
        for handoff in stuck:
            handoff.advance(CUT) if we_send else handoff.cancel()

        begin(sender, source, PEERS, None).advance(CUT)
        begin(receiver, destination, PEERS, sender.address).wait(60)
        assert destination.holds_only({"full": [PEERS]}, range(CUT))
        assert not any(handoff.done() for handoff in stuck)
    finally:
        process.kill()
        process.join()
    for handoff in stuck:
        with pytest.raises(HandoffError):
            handoff.wait(60)
