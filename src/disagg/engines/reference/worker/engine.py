"""What both kinds of worker are built on: the ranks that run the model, and the one record of their cache."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

import torch

from disagg.config.schema import Config, Role
from disagg.engines.checkpoint import Checkpoint
from disagg.engines.reference.cache.block_table import BlockTable
from disagg.engines.reference.cache.paged import PagedCache
from disagg.engines.reference.cache.storage import join_ranks
from disagg.engines.reference.model.probe import plan_cache
from disagg.engines.reference.model.runner import Row
from disagg.engines.reference.worker import commands
from disagg.engines.reference.worker.ranks import MultiRankHandoff, Ranks
from disagg.errors import DisaggError, HandoffError, PeerLostError, RequestError
from disagg.v1 import coordinator_pb2 as pb

log = logging.getLogger(__name__)
T = TypeVar("T")


class ReferenceEngine:
    """The cache belongs to the event loop's thread. The model runs on one other, a step at a time."""

    def __init__(self, config: Config, role: Role) -> None:
        pool = config.pool(role)
        self.config = config
        self.checkpoint = Checkpoint(config.model, weights=True, load_format="transformers")
        plan = plan_cache(self.checkpoint, pool, role, config.model.weights or self.checkpoint.weights_digest())
        if notice := plan.notice(role):
            log.warning("%s", notice)
        self.layout, self.max_tokens = plan.layout, plan.max_tokens
        self.ranks = Ranks(config, role, self.checkpoint, plan)
        self.model, self.agent = self.ranks.own.model, self.ranks.own.agent
        self.cache = PagedCache(self.layout, pool.block_size, self.ranks, prefixes=pool.prefix_cache)

    async def compute(self, work: Callable[[], T]) -> T:
        """Run `work` on the model's thread."""
        return await uninterrupted(asyncio.wrap_future(self.ranks.own.thread.submit(work)))

    async def step(
        self, tables: Sequence[BlockTable], tokens: Sequence[list[int]], drafted: bool = False
    ) -> torch.Tensor:
        """`Runner.step` on every rank. A cancel takes effect only after it, since it writes blocks."""
        rows = [Row(table.blocks, table.computed, ids) for table, ids in zip(tables, tokens, strict=True)]
        results = await self._outcomes(commands.RunStep(rows, drafted))
        if errors := [result for result in results if isinstance(result, BaseException)]:
            log.error("a step failed", exc_info=(error := errors[0]))
            if lost := next((other for other in errors if isinstance(other, PeerLostError)), None):
                raise PeerLostError(f"the worker is stopping, because {lost}")
            raise DisaggError(f"the model failed: {type(error).__name__}: {error}") from error
        return torch.as_tensor(results[0])

    async def read(self, table: BlockTable, start: int, stop: int) -> dict[str, torch.Tensor]:
        """`Storage.read`, with every rank's heads."""
        return join_ranks(self.layout, await self.call(commands.ReadValues(table.blocks, start, stop)))

    async def call(self, call: commands.Call) -> list[Any]:
        """Every rank's answer. Neither an error nor a cancel is raised until all have finished."""
        results = await self._outcomes(call)
        for error in (result for result in results if isinstance(result, BaseException)):
            raise error
        return results

    async def _outcomes(self, call: commands.Call) -> list[Any]:
        """Each rank's answer or error."""
        answers = map(asyncio.wrap_future, self.ranks.call(call)[1])
        return list(await uninterrupted(asyncio.gather(*answers, return_exceptions=True)))

    def check_request(self, tokens: Sequence[int], to_generate: int, audit: bool) -> None:
        if not tokens:
            raise RequestError("The prompt is empty.", "prompt")
        if len(tokens) + to_generate > self.max_tokens:
            problem = f"{len(tokens)} prompt tokens and {to_generate} more are over the limit of {self.max_tokens}."
            raise RequestError(problem, "prompt")
        if (bad := next((t for t in tokens if not 0 <= t < self.model.vocab_size), None)) is not None:
            raise RequestError(f"Token id {bad} is not in the vocabulary, 0 to {self.model.vocab_size - 1}.", "prompt")
        if audit and not self.config.debug.audit:
            raise RequestError("This worker was not started with debug.audit.", "audit")

    def load(self) -> pb.Load:
        load = pb.Load(transports=self.agent.transports, stale_messages=self.agent.stale_messages)
        for group in self.layout.groups:
            blocks = self.cache.blocks[group.name]
            if group.is_state:
                load.slots_total, load.slots_in_use = blocks.count, max(load.slots_in_use, blocks.in_use)
                load.slots_cached = blocks.cached
            else:
                load.blocks_total += blocks.count
                load.blocks_in_use += blocks.in_use
                load.blocks_cached += blocks.cached
        return load

    def close(self) -> None:
        self.ranks.close()


async def uninterrupted(work: Awaitable[T]) -> T:
    """Await `work` to its end. A cancel that comes meanwhile is raised after that."""
    future, cancelled = asyncio.ensure_future(work), False
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError:
            cancelled = True
    if cancelled:
        future.exception()  # superseded, so not to be logged as lost
        raise asyncio.CancelledError
    return future.result()


async def fence(handoff: MultiRankHandoff) -> None:
    """Cancel `handoff` if it is still going, and return only when its blocks may be freed."""
    handoff.cancel()
    with contextlib.suppress(HandoffError):
        await uninterrupted(handoff)
