"""A real model's cache, sharded over real rank processes and pipeline stages on both sides."""

import pytest
import torch
from support.processes import CONTEXT

from disagg import Agent, Group, Layout, Pool, Slice, TensorSpec, Ticket

PROMPT = list(range(40, 90))
TICKET = Ticket("sharded", len(PROMPT) - 1)
SECTIONS = ("conv_q", "conv_k", "conv_v")


def make_layout(tensor_parallel, stages, block_size, channels_last):
    """kimi_linear as a serving engine would shard it: KDA by head, each conv section apart, and MLA replicated."""
    window = {"column": 4, "channel": 16} if channels_last else {"channel": 16, "column": 4}
    state = [
        TensorSpec("state", "float32", {"k": 16, "v": 16}, 4),
        *(TensorSpec(n, "float32", window, 4) for n in SECTIONS),
    ]
    latents = [TensorSpec("keys", "float32", {"dim": 24}), TensorSpec("values", "float32", {"dim": 8})]
    groups = [Group("kda", [0, 1, 3], state, 2, kind="state"), Group("mla", [2], latents, 9, block_size, kind="mla")]
    return Layout("kimi", groups, tensor_parallel=tensor_parallel, stages=stages)


def run_rank(pipe, layout, rank, shard):
    """`shard` is this rank's part of the cache, by (group, tensor, layer). A destination starts with none."""
    tables, tensors = {"kda": [1], "mla": [7, 2, 5, 0]}, {}
    for group in layout.groups:
        within = () if group.is_state else (group.block_size,)
        for spec in group.tensors:
            for layer in layout.layers_of(group, rank):
                shape = group.blocks, *within, len(layout.heads_of(spec, rank)), *spec.axes.values()
                tensors[group.name, spec.name, layer] = torch.full(shape, torch.nan)
    size, tokens = layout.group("mla").block_size, torch.arange(TICKET.cut)
    places = {"kda": 1, "mla": (torch.tensor(tables["mla"])[tokens // size], tokens % size)}
    for key, values in shard.items():
        tensors[key][places[key[0]]] = torch.from_numpy(values)
    given = {
        g.name: {s.name: [tensors[g.name, s.name, i] for i in layout.layers_of(g, rank)] for s in g.tensors}
        for g in layout.groups
    }
    with Agent(Pool(layout, given, rank=rank)) as agent:
        pipe.send(agent.address)
        kv_slice = Slice.of(layout, PROMPT, tables, cut=TICKET.cut)
        if shard:
            send = agent.send(TICKET, kv_slice, computed=20)
            send.advance(TICKET.cut)
        receipt = (send if shard else agent.receive(TICKET, kv_slice, pipe.recv())).wait(60)
        pipe.send((receipt, {key: tensor[places[key[0]]].numpy() for key, tensor in tensors.items()}))
        pipe.recv()  # a source that is done may yet be dialled by a late rank


def views(cache):
    """A transformers cache under the layout's names: [token (if any), head, ...], channels ahead of columns."""
    held = {("mla", name, 2): getattr(cache.layers[2], name)[0].transpose(0, 1) for name in ("keys", "values")}
    for layer in (0, 1, 3):
        held["kda", "state", layer] = cache.layers[layer].recurrent_states[0][0]
        sections = cache.layers[layer].conv_states[0][0].view(3, 4, 16, 4)
        held |= {("kda", name, layer): section for name, section in zip(SECTIONS, sections, strict=True)}
    return held


def share_of(layout, rank, cache):
    shard = {}
    for (name, tensor, layer), whole in views(cache).items():
        group = layout.group(name)
        if layer in layout.layers_of(group, rank):
            heads, spec = layout.heads_of(group.tensor(tensor), rank), group.tensor(tensor)
            part = whole.narrow(0 if group.is_state else 1, heads.start, len(heads))
            shard[name, tensor, layer] = part.mT if next(iter(spec.axes)) == "column" else part
    return shard


@pytest.mark.parametrize(
    ("source", "destination"),
    [((4, (4,), 16, False), (2, (4,), 16, True)), ((2, (1, 3), 16, True), (1, (3, 1), 24, False))],
    ids=["TP 4 to 2", "TP 2 and 2 stages to 2 other stages"],
)
def test_the_model_decodes_the_same_from_the_shards_that_arrive(kimi, source, destination):
    from disagg.config.schema import ModelConfig
    from disagg.engines.checkpoint import Checkpoint  # here, so that the ranks need not import transformers
    from disagg.engines.reference.model.baseline import BaselineSequence
    from disagg.engines.reference.model.loading import Model

    model = Model.load(Checkpoint(ModelConfig(name=str(kimi)), weights=True))
    prefill, decode = BaselineSequence(model), BaselineSequence(model)
    prefill.feed(PROMPT[:-1])
    decode.feed([0] * TICKET.cut)
    source, destination, pipes, processes = make_layout(*source), make_layout(*destination), [], []
    for layout in (source, destination):
        for rank in range(layout.ranks):
            shard = share_of(layout, rank, prefill._cache) if layout is source else {}
            here, there = CONTEXT.Pipe()
            arguments = there, layout, rank, {key: part.numpy() for key, part in shard.items()}
            processes.append(CONTEXT.Process(target=run_rank, args=arguments, daemon=True))
            processes[-1].start()
            there.close()
            pipes.append(here)
    addresses = [pipe.recv() for pipe in pipes]
    for pipe in pipes[source.ranks :]:
        pipe.send(addresses[: source.ranks])
    results = [pipe.recv() for pipe in pipes]
    for pipe in pipes:
        pipe.send("leave")
    for process in processes:
        process.join()

    assert all(receipt.state_bytes for receipt, _ in results[: source.ranks]), "every source rank has state to give"
    for rank, (receipt, arrived) in enumerate(results[source.ranks :]):
        latents = len(destination.layers_of(destination.group("mla"), rank))
        assert receipt.kv_bytes == latents * (64 if destination.tensor_parallel == 2 else 56) * 128, "MLA comes once"
        with torch.inference_mode():
            for key, part in share_of(destination, rank, decode._cache).items():
                part.copy_(torch.from_numpy(arrived[key]))
    assert torch.equal(decode.feed(PROMPT[-1:]), prefill.feed(PROMPT[-1:]))
