"""Chooses the prompts of `disagg verify`, and the pair of workers for each."""

import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass

from disagg.config.schema import Config
from disagg.contract.layout import Layout
from disagg.v1 import coordinator_pb2 as pb

NEW_TOKENS = 6
NEW_TOKENS_WITH_DRAFTS = 24  # so that some are accepted, and later steps build on that
MAX_AUDIT_BYTES = 96 * 2**20  # of one prompt's cache; as float32 it must fit in a gRPC message

WorkerPair = tuple[pb.Worker, pb.Worker]  # prefill and decode


@dataclass(frozen=True)
class Case:
    prompt: list[int]
    pairing: pb.Pairing


def choose_cases(config: Config, workers: Sequence[pb.Worker], layout: Layout, vocab_size: int) -> list[Case]:
    """Every length around an edge once, every pair of workers at least once, and then prompts that hit the caches."""
    rng = random.Random(0)
    block_sizes = {worker.events.block_size for worker in workers}  # which vLLM may have chosen
    longest = _longest_prompt(workers, layout)
    pairs = _worker_pairs(workers)
    lengths = prompt_lengths(_edges(layout, block_sizes, config.prefill.chunk_tokens), longest)
    missing = len(pairs) + 1 - len(lengths)  # the one-token prompt tests no pair
    if missing > 0:
        median = lengths[len(lengths) // 2]
        lengths = sorted(lengths + [median] * missing)

    def random_tokens(count: int) -> list[int]:
        return rng.choices(range(vocab_size), k=count)

    requests = [(random_tokens(length), pair) for length, pair in zip(lengths, itertools.cycle(pairs))]

    # For the prefix caches: one pair gets a prompt twice, and then two prompts that share only its start.
    repeated = random_tokens(min(longest, 3 * max(block_sizes) + 3))
    tail_length = len(repeated) // 3
    shared_start = repeated[: len(repeated) - tail_length]
    branches = [shared_start + random_tokens(tail_length) for _ in range(2)]
    requests += [(prompt, pairs[0]) for prompt in (repeated, repeated, *branches)]
    if config.store.backend != "none":  # another prefill worker, if there is one, can then load it
        requests.append((repeated, pairs[-1]))

    return [_case(number, prompt, pair) for number, (prompt, pair) in enumerate(requests)]


def prompt_lengths(edges: Sequence[int], longest: int) -> list[int]:
    """Lengths that put the prompt's end, or the cut one token before it, on each edge and on either side of it."""
    lengths: set[int] = set()
    for edge in (0, *edges):
        lengths.update(range(edge - 1, edge + 3))
    return sorted(length for length in lengths if 1 <= length <= longest)


def _edges(layout: Layout, block_sizes: set[int], chunk_tokens: int) -> list[int]:
    """The token positions at which a block, a prefill chunk or a sliding window ends."""
    edges = [chunk_tokens]
    for size in block_sizes:
        edges += [size, 2 * size]
    for group in layout.groups:
        if group.window and not group.is_state:
            edges += [group.window, group.window + group.block_size]
    return edges


def _longest_prompt(workers: Sequence[pb.Worker], layout: Layout) -> int:
    paged = [group for group in layout.groups if not group.is_state]
    token_bytes = sum(layout.block_bytes(group) // group.block_size for group in paged)
    auditable = MAX_AUDIT_BYTES // max(1, token_bytes)
    servable = min(worker.max_tokens for worker in workers) - NEW_TOKENS
    return min(auditable, max(1, servable))


def _worker_pairs(workers: Sequence[pb.Worker]) -> list[WorkerPair]:
    prefill = [worker for worker in workers if worker.role == pb.ROLE_PREFILL]
    decode = [worker for worker in workers if worker.role == pb.ROLE_DECODE]
    return list(itertools.product(prefill, decode))


def _case(number: int, prompt: list[int], pair: WorkerPair) -> Case:
    prefill, decode = pair
    pairing = pb.Pairing(handoff_id=f"verify-{number}", decode=decode.peer)
    if len(prompt) > 1:
        pairing.prefill.CopyFrom(prefill.peer)
    return Case(prompt, pairing)
