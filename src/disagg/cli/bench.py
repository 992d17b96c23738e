"""`disagg bench`: whole handoffs between two processes, through the public API.

Each process has a pool from `allocate`, as workers do, and a core of its own if there are two. For every repeat both
start at an agreed instant, and the time runs from there, through slicing, planning and validation, to the commit. A
memcpy of the same pieces within one process is timed between repeats. All bytes are checked, outside the time.
"""

import multiprocessing
import os
import statistics
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection

import numpy as np
import torch

from disagg.cli.output import print_json
from disagg.config.schema import TransferConfig
from disagg.config.values import format_size
from disagg.contract.layout import Group, Layout, TensorSpec
from disagg.contract.slices import Slice, Ticket
from disagg.errors import DisaggError, PeerLostError
from disagg.transfer.agent import Agent
from disagg.transfer.handoff import Receipt
from disagg.transfer.pool import Pool, allocate
from disagg.transport.library import native

BLOCK_SIZE = 16
_LEAD_SECONDS = 0.003  # from agreeing on a start to the start


@dataclass(frozen=True)
class Shape:
    layers: int
    blocks: int  # moved, from each layer
    piece: int  # bytes in one block of one layer

    @property
    def pool_blocks(self) -> int:
        return max(320, self.blocks * 5 // 4)


SHAPES = {
    "scattered": Shape(64, 256, 32 * 2**10),
    "block-major": Shape(1, 256, 2 * 2**20),
    "small": Shape(64, 512, 4 * 2**10),
    "tiny": Shape(64, 1, 32 * 2**10),
}


class _Side:
    """A pool of [layer, block, 8-byte word], and the blocks of it that take part."""

    def __init__(self, shape: Shape, *, source: bool) -> None:
        spec = TensorSpec("kv", "int64", {"dim": shape.piece // 8 // BLOCK_SIZE})
        self.layout = Layout("bench", [Group("full", range(shape.layers), [spec], shape.pool_blocks, BLOCK_SIZE)])
        sizes = shape.layers, shape.pool_blocks, shape.piece // 8
        self.words = allocate(sizes, torch.int64)
        if source:  # no two words are alike, and none is zero
            torch.arange(1, self.words.numel() + 1, out=self.words.view(-1)).mul_(0x2545F4914F6CDD1D)
        self.table = np.random.default_rng(int(source)).permutation(shape.pool_blocks)[: shape.blocks].tolist()
        self.tokens = list(range(shape.blocks * BLOCK_SIZE))

    def agent(self, config: TransferConfig) -> Agent:
        return Agent(Pool(self.layout, {"full": {"kv": self.words.unflatten(2, (BLOCK_SIZE, 1, -1))}}), config)

    def declare(self, repeat: int) -> tuple[Ticket, Slice]:
        ticket = Ticket(f"bench-{repeat}", len(self.tokens))
        return ticket, Slice.of(self.layout, self.tokens, {"full": self.table}, cut=ticket.cut)

    def addresses(self) -> np.ndarray:
        layers, blocks, words = self.words.shape
        pieces = np.add.outer(np.arange(layers) * blocks, self.table).ravel()
        return np.asarray(self.words.data_ptr() + 8 * words * pieces)

    def take(self, source: "_Side") -> bool:
        """Whether this pool holds exactly the source's pieces and nothing else. It is left empty."""
        mine, theirs = self.words.numpy(), source.words.numpy()
        for block, origin in zip(self.table, source.table, strict=True):
            mine[:, block] ^= theirs[:, origin]
        if differs := mine.view(np.uint64).max():
            mine.fill(0)
        return not differs


def run_bench(config: TransferConfig, shape_name: str, repeats: int, as_json: bool) -> bool:
    shape, cores = SHAPES[shape_name], sorted(os.sched_getaffinity(0))
    spawn = multiprocessing.get_context("spawn")
    here, there = spawn.Pipe()
    sender = spawn.Process(target=_send, args=(there, shape, config, cores[0]), daemon=True)
    sender.start()
    there.close()
    try:
        _settle_on(cores[-1])
        receipt, exact, handoffs, copies = _receive(here, shape, config, repeats)
    except (EOFError, BrokenPipeError):
        raise PeerLostError("the benchmark's sender exited early") from None
    finally:
        here.close()
        sender.join()

    size, median, memcpy = (
        shape.layers * shape.blocks * shape.piece,
        statistics.median(handoffs),
        statistics.median(copies),
    )
    if as_json:
        print_json(
            {
                "shape": shape_name,
                "transport": receipt.transport,
                "mapped": receipt.mapped,
                "checksum": config.checksum,
                "pieces": shape.layers * shape.blocks,
                "bytes": size,
                "exact": exact,
                "median_ms": round(median, 3),
                "min_ms": round(min(handoffs), 3),
                "max_ms": round(max(handoffs), 3),
                "memcpy_ms": round(memcpy, 3),
                "times_memcpy": round(median / memcpy, 3),
                "repeats": repeats,
            }
        )
    else:
        pieces = f"{shape.layers * shape.blocks} pieces of {format_size(shape.piece)}"
        path = receipt.transport + " (mapped pool)" * receipt.mapped
        print(f"{shape_name}: {pieces} over {path}, checksum {'on' if config.checksum else 'off'}")
        for name, ms in (("handoff", median), ("memcpy", memcpy)):
            print(f"{name:8}{ms:8.2f} ms  {size / ms / 1e6:5.2f} GB/s")
        print(f"The handoff takes {median / memcpy:.2f}x the time of the memcpy (medians of {repeats}).")
        print("Every byte arrived exactly." if exact else "THE BYTES DIFFER.")
    return exact


def _settle_on(core: int) -> None:
    os.sched_setaffinity(0, {core})  # threads started from here on inherit it
    torch.set_num_threads(1)


def _wait_for(start: float) -> None:
    while time.monotonic() < start:
        os.sched_yield()


def _ms_since(start: float) -> float:
    return (time.monotonic() - start) * 1e3


def _receive(
    pipe: Connection, shape: Shape, config: TransferConfig, repeats: int
) -> tuple[Receipt, bool, list[float], list[float]]:
    side = _Side(shape, source=False)
    with side.agent(config) as agent:
        original = _Side(shape, source=True)
        pairs = np.column_stack([side.addresses(), original.addresses()]).astype(np.uint64)
        source, exact, handoffs, copies = pipe.recv(), True, [], []
        for repeat in range(1 + repeats):
            pipe.send((repeat, start := time.monotonic() + _LEAD_SECONDS))
            _wait_for(start)
            receipt = agent.receive(*side.declare(repeat), source).wait()
            handoffs.append(_ms_since(start))
            exact &= side.take(original)

            start = time.monotonic()
            native.copy_pieces(pairs, shape.piece)
            copies.append(_ms_since(start))
            exact &= side.take(original)
        return receipt, exact, handoffs[1:], copies[1:]


def _send(pipe: Connection, shape: Shape, config: TransferConfig, core: int) -> None:
    _settle_on(core)
    side = _Side(shape, source=True)
    try:
        with side.agent(config) as agent:
            pipe.send(agent.address)
            while True:
                repeat, start = pipe.recv()
                _wait_for(start)
                agent.send(*side.declare(repeat)).wait()
    except (EOFError, BrokenPipeError, KeyboardInterrupt, DisaggError):
        pass  # the receiver has finished, or has met the same error and reports it
