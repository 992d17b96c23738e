"""The block-contract vectors, against the product's own code."""

import dataclasses

import numpy as np
import pytest
import torch
from support.pools import attention, layout
from support.vectors import cases

from disagg import ContractError, Group, Pool, Slice, TensorSpec
from disagg.contract.manifest import Manifest, locate
from disagg.contract.route import Route
from disagg.contract.segments import Frontier
from disagg.contract.slices import Span
from disagg.contract.validation import validate

CASES = cases("block-contract")
UNORDERED = ("copies", "state_runs", "conv_runs")


def paged(tokens_per_block, window, pool_blocks=2**20):
    return layout(attention(blocks=pool_blocks, block_size=tokens_per_block, window=window))


def declared(blocks, cut, skip, write_from=0):
    """A slice as a peer might put it on the wire, right or wrong."""
    return Slice(cut, skip, b"", {"full": np.array(blocks, np.int64)}, cut, write_from)


def paired(manifest, source, destination, tokens=None):
    sides = (manifest.route.source, source), (manifest.route.destination, destination)
    (units,) = manifest.units_in(tokens or range(manifest.cut))
    return np.column_stack([locate(side.groups[0], kv_slice, units)[0] for side, kv_slice in sides]).tolist()


def select(tokens_per_block, prompt_len, window, skip_tokens, table):
    side = paged(tokens_per_block, window)
    piece = Slice.of(side, range(prompt_len), {"full": table}, cut=prompt_len, skip=skip_tokens)
    first = piece.token_range(side.groups[0]).start // tokens_per_block
    return {"first_ordinal": first, "blocks": piece.blocks["full"].tolist()}


def align(tokens_per_block, src, dst, src_start, dst_start):
    spans = Span(np.array(src), tokens_per_block, src_start), Span(np.array(dst), tokens_per_block, dst_start)
    shared = spans[0].overlap(spans[1])[::tokens_per_block]
    return {"pairs": np.column_stack([span.locate(shared)[0] for span in spans]).tolist()}


def handoff(prompt_len, end, dst_start_token, src, dst):
    route = Route(*(paged(side["tokens_per_block"], side["window"], side["pool_blocks"]) for side in (src, dst)))
    source = declared(src["blocks"], end, src["skip_tokens"])
    destination = declared(dst["blocks"], end, dst["skip_tokens"], dst_start_token or 0)
    validate(route, prompt_len, source, destination)
    pairs = paired(Manifest(route, destination), source, destination)
    return {"first_ordinal": route.destination.groups[0].blocks_for(prompt_len) - len(pairs), "pairs": pairs}


def chunks(tokens_per_block, prompt_len, window, dst_skip_tokens, src_table, dst_blocks, chunk_ends):
    side = paged(tokens_per_block, window)
    source = Slice.of(side, range(prompt_len), {"full": src_table}, cut=prompt_len)
    destination = dataclasses.replace(declared(dst_blocks, prompt_len, dst_skip_tokens), content=source.content)
    validate(route := Route(side, side), prompt_len, source, destination)
    frontier = Frontier(side.stage_of(0), prompt_len)
    per_chunk = []
    for number, end in enumerate(chunk_ends, 1):
        before = frontier
        frontier = before.advanced(end, last=number == len(chunk_ends))
        (segment,) = frontier.segments_since(before)
        per_chunk.append(paired(Manifest(route, destination), source, destination, segment.tokens))
    return {"pairs_per_chunk": per_chunk}


def boxes(route, tensor):
    for lane in route.lanes:
        for box in lane.boxes:
            if box.tensor == tensor:
                yield (lane.source_rank, lane.destination_rank), box


def heads(kv_heads, src_tp, dst_tp, dst_dp_rank):
    group = attention(heads=kv_heads)
    sides = layout(group, tensor_parallel=src_tp), layout(group, tensor_parallel=dst_tp, replica=dst_dp_rank)
    copies = []
    for ranks, box in boxes(Route(*sides), "k"):
        local = [side.heads_of(group.tensor("k"), r).index(box.heads[0]) for side, r in zip(sides, ranks, strict=True)]
        copies.append([*ranks, *local, len(box.heads)])
    return {"copies": copies}


def layers(src_layers_per_stage, dst_layers_per_stage):
    sides = [layout(attention(layers=range(sum(s))), stages=s) for s in (src_layers_per_stage, dst_layers_per_stage)]
    copies = []
    for ranks, box in boxes(Route(*sides), "k"):
        local = [side.layers_of(side.groups[0], r).index(box.layers[0]) for side, r in zip(sides, ranks, strict=True)]
        copies.append([*ranks, *local, len(box.layers)])
    return {"copies": copies}


def state(src_heads_per_rank, src_tp, dst_heads_per_rank, dst_tp, head_dim, conv_width):
    def side(local, ranks):
        specs = [TensorSpec("state", "float32", {"v": head_dim, "k": head_dim}, local * ranks)]
        specs += [
            TensorSpec(s, "bfloat16", {"channel": head_dim, "column": conv_width - 1}, local * ranks) for s in "qkv"
        ]
        return layout(Group("kda", [0], specs, 1, kind="state"), tensor_parallel=ranks)

    def runs(side, rank, box):
        """Each run's offset within the rank's state or window, and its length."""
        local = len(side.heads_of(side.groups[0].tensor("state"), rank))
        matrix = torch.empty(1, 1, local, head_dim, head_dim)
        window = torch.empty(3, 1, 1, local, head_dim, conv_width - 1, dtype=torch.bfloat16)
        memory = Pool(side, {"kda": {"state": matrix, **dict(zip("qkv", window, strict=True))}}, rank=rank)._memory
        base = (matrix if box.tensor == "state" else window).data_ptr()
        return [(row[0] - base, row[3]) for row in memory.runs(side.groups[0], [box], 0, memory.orders).tolist()]

    route, found = Route(side(src_heads_per_rank, src_tp), side(dst_heads_per_rank, dst_tp)), {}
    for tensor in ("state", *"qkv"):
        for ranks, box in boxes(route, tensor):
            ((read, size),), ((write, _),) = runs(route.source, ranks[0], box), runs(route.destination, ranks[1], box)
            found.setdefault("state_runs" if tensor == "state" else "conv_runs", []).append([*ranks, read, write, size])
    return found


KINDS = {kind.__name__: kind for kind in (select, align, handoff, chunks, heads, layers, state)}


def normalised(result):
    return {key: sorted(value) if key in UNORDERED else value for key, value in result.items()}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_vector(case):
    try:
        result = KINDS[case["kind"]](**case["input"])
    except ContractError as error:
        result = {"violation": error.violation}
    assert normalised(result) == normalised(case["expect"])
