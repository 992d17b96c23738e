"""What both kinds of worker are built on: a model, its cache, and the transfer agent over that cache."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

from disagg.cache.paged import PagedCache, Table
from disagg.checkpoint import Checkpoint
from disagg.config.schema import Config, Role
from disagg.config.values import join_address, split_address
from disagg.engine.model import Model
from disagg.engine.probe import plan_cache
from disagg.engine.reference import check_paging
from disagg.engine.runner import Runner
from disagg.errors import ConfigError, DisaggError, HandoffError, RequestError, SettingError
from disagg.transfer.agent import Agent
from disagg.transfer.control import CoordinatorControl
from disagg.transfer.handoff import Handoff
from disagg.transfer.pool import Pool, allocate
from disagg.v1 import coordinator_pb2 as pb

log = logging.getLogger(__name__)
T = TypeVar("T")


class Engine:
    """The cache belongs to the event loop's thread. The model runs on one other, a step at a time."""

    def __init__(self, config: Config, role: Role) -> None:
        pool = config.pool(role)
        self.config = config
        self.checkpoint = Checkpoint(config.model, weights=True)
        plan = plan_cache(self.checkpoint, pool, role, self.checkpoint.weights_digest())
        if notice := plan.notice(role):
            log.warning("%s", notice)
        self.layout, self.max_tokens = plan.layout, plan.max_tokens
        try:
            self.cache = PagedCache(self.layout, pool.block_size, poison=config.debug.audit, allocate=allocate)
        except ConfigError as error:
            raise SettingError(f"{role}.cache_size", str(error)) from None
        self.agent = Agent(
            Pool(self.layout, self.cache.tensors),
            config.transfer,
            address=join_address(split_address(pool.address)[0], 0),
            control=CoordinatorControl(config.coordinator.address, timeout=config.transfer.stall_timeout),
        )
        workers = config.prefill.workers + config.decode.workers
        torch.set_num_threads(pool.threads or max(1, len(os.sched_getaffinity(0)) // workers))
        self.model = Model.load(self.checkpoint)
        check_paging(self.checkpoint, self.model, self.layout, pool.block_size)
        self.runner = Runner(self.model, self.cache)
        self._thread = ThreadPoolExecutor(1, "disagg-model")

    async def compute(self, work: Callable[[], T]) -> T:
        """Run `work` on the model's thread. A cancel takes effect only after it, since it writes blocks."""
        return await uninterrupted(asyncio.get_running_loop().run_in_executor(self._thread, work))

    async def step(self, tables: Sequence[Table], tokens: Sequence[Sequence[int]]) -> torch.Tensor:
        """`Runner.step`, raising DisaggError for whatever the model raises."""
        try:
            return await self.compute(lambda: self.runner.step(tables, tokens))
        except Exception as error:
            log.exception("a step failed")
            raise DisaggError(f"the model failed: {type(error).__name__}: {error}") from error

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
            else:
                load.blocks_total += blocks.count
                load.blocks_in_use += blocks.in_use
        return load

    def close(self) -> None:
        self.agent.close()
        self._thread.shutdown()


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


async def fence(handoff: Handoff) -> None:
    """Cancel `handoff` if it is still going, and return only when its blocks may be freed."""
    handoff.cancel()
    with contextlib.suppress(HandoffError):
        await uninterrupted(handoff)
