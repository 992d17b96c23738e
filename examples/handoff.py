"""Hands a prompt's KV cache from one process's torch tensors to another's: python examples/handoff.py"""

import multiprocessing

import torch

from disagg import Agent, Group, Layout, Pool, Slice, TensorSpec, Ticket

LAYERS = 4
BLOCKS = 32
BLOCK_SIZE = 16
HEADS = 2
DIM = 64
SPECS = [TensorSpec(name, "float32", {"dim": DIM}, heads=HEADS) for name in ("k", "v")]
LAYOUT = Layout("my-model@v1", [Group("attention", range(LAYERS), SPECS, BLOCKS, BLOCK_SIZE)])

PROMPT = list(range(100, 148))  # 48 tokens: three blocks
TICKET = Ticket("request-1", cut=len(PROMPT))
SOURCE_TABLE = [7, 3, 19, 4]  # the fourth block is for draft tokens; it lies past the cut and is not sent
DESTINATION_TABLE = [20, 21, 5]


def make_cache(seed):
    """An engine's own memory: [layer, K or V, block, token, head, dim]."""
    return torch.randn(LAYERS, 2, BLOCKS, BLOCK_SIZE, HEADS, DIM, generator=torch.Generator().manual_seed(seed))


def register(cache):
    return Agent(Pool(LAYOUT, {"attention": {"k": cache[:, 0], "v": cache[:, 1]}}))


def prefill(addresses):
    with register(make_cache(seed=1)) as agent:
        addresses.put(agent.address)
        kv_slice = Slice.of(LAYOUT, PROMPT, {"attention": SOURCE_TABLE}, cut=TICKET.cut)
        agent.send(TICKET, kv_slice).wait()  # sealed: the blocks may be freed


def decode(source):
    cache = make_cache(seed=2)
    with register(cache) as agent:
        kv_slice = Slice.of(LAYOUT, PROMPT, {"attention": DESTINATION_TABLE}, cut=TICKET.cut)
        receipt = agent.receive(TICKET, kv_slice, source).wait()  # committed: the blocks may be read
    exact = torch.equal(cache[:, :, DESTINATION_TABLE], make_cache(seed=1)[:, :, SOURCE_TABLE[:3]])
    print(f"received {receipt.kv_bytes} bytes over {receipt.transport}; exact: {exact}")


if __name__ == "__main__":
    spawn = multiprocessing.get_context("spawn")
    addresses = spawn.Queue()
    process = spawn.Process(target=prefill, args=(addresses,))
    process.start()
    decode(addresses.get(timeout=60))
    process.join()
