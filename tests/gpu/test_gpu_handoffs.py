"""Handoffs between processes whose pools are on GPUs. The first case runs on the host, to test the test."""

import os
import signal

import pytest
import torch
from support.gpus import needs_gpus
from support.pools import UNTOUCHED, Worker, attention, layout, recurrent
from support.processes import CONTEXT
from support.waiting import eventually

from disagg import Agent, HandoffCancelledError, PeerLostError, Ticket, TransferConfig

CUT = 192


def make_worker(device, order):
    return Worker(layout(attention(dim=512), recurrent()), order, device)


def serve(pipe, device, path, order):
    """Computes each handoff's cache on a busy stream, so that a send which did not wait for it would be wrong."""
    source, truth = make_worker(device, order), make_worker("cpu", order)
    truth.write(tables := source.tables(CUT), range(CUT))
    values = [tensor.to(device) for tensor in truth.all_tensors()]
    with Agent(source.pools[0], TransferConfig(path=path, message_size="64KiB", staging="always")) as agent:
        pipe.send(agent.address)
        while True:
            name, computed = pipe.recv()
            for tensor in source.all_tensors():
                tensor.zero_()
            if device != "cpu":
                torch.cuda._sleep(10**8)
            for tensor, right in zip(source.all_tensors(), values, strict=True):
                tensor.copy_(right)
            agent.send(Ticket(name, CUT), source.slice(tables, CUT), computed=computed)._result.wait()


def on_gpus(count, *values):
    return pytest.param(*values, marks=[pytest.mark.gpu, needs_gpus(count)])


@pytest.mark.parametrize(
    ("source", "destination", "path", "order"),
    [
        ("cpu", "cpu", "shm", "layer-major"),
        on_gpus(1, "cuda:0", "cuda:0", "cuda_ipc", "layer-major"),
        on_gpus(1, "cuda:0", "cuda:0", "cuda_ipc", "transposed"),
        on_gpus(1, "cuda:0", "cuda:0", "tcp", "block-major"),
        on_gpus(1, "cuda:0", "cpu", "shm", "layer-major"),
        on_gpus(1, "cpu", "cuda:0", "shm", "layer-major"),
        on_gpus(2, "cuda:1", "cuda:0", "cuda_ipc", "layer-major"),
        on_gpus(2, "cuda:0", "cuda:1", "cuda_ipc", "block-major"),
    ],
)
def test_a_handoff_is_exact_and_survives_a_cancel_and_a_kill(agent, source, destination, path, order):
    here, there = CONTEXT.Pipe()
    process = CONTEXT.Process(target=serve, args=(there, source, path, order), daemon=True)
    process.start()
    there.close()
    try:
        worker, address = make_worker(destination, order), here.recv()
        receiver, tables = agent(worker.pools[0], path=path, message_size="64KiB"), worker.tables(CUT, seed=1)

        def start(name, computed):
            for tensor in worker.all_tensors():
                tensor.fill_(UNTOUCHED)
            here.send((name, computed))
            return receiver.receive(Ticket(name, CUT), worker.slice(tables, CUT), address)

        def start_half(name):
            receive = start(name, CUT // 2)
            eventually(lambda: not worker.is_untouched(), 240)
            return receive

        half = start_half("cancelled")
        assert half.cancel()
        with pytest.raises(HandoffCancelledError):
            half.wait(60)
        assert start("whole", CUT).wait(240).transport == path
        assert worker.holds_only(tables, range(CUT))

        half = start_half("killed")
        os.kill(process.pid, signal.SIGKILL)
        with pytest.raises(PeerLostError):
            half.wait(60)
    finally:
        process.kill()
        process.join()
