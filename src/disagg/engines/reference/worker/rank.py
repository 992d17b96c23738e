"""One rank of a worker: its share of the model and of the cache, and the transfer agent over that share."""

import os
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, cast

import numpy as np
import torch

from disagg.config.schema import ROLES, Config, Role
from disagg.config.values import any_port, host_of
from disagg.contract.slices import Slice
from disagg.engines.checkpoint import Checkpoint
from disagg.engines.reference.cache.storage import Storage, on_device
from disagg.engines.reference.model.baseline import check_paging
from disagg.engines.reference.model.loading import Model
from disagg.engines.reference.model.parallel import join_group, leave_group, use_device
from disagg.engines.reference.model.probe import CachePlan
from disagg.engines.reference.model.runner import Runner
from disagg.engines.reference.worker import commands
from disagg.engines.reference.worker.rank_store import RankStore
from disagg.errors import ConfigError, ContractError, SettingError, Violation
from disagg.transfer.agent import Agent
from disagg.transfer.control import CoordinatorControl
from disagg.transfer.handoff import Handoff
from disagg.transfer.pool import Pool, allocate
from disagg.transfer.send import Pin, Send


class _RankPin:
    """A follower does not know what its blocks hold. But it hears of each recycled one before that can be rewritten."""

    def __init__(self, kv_slice: Slice, leader: Pin | None) -> None:
        self._kv_slice, self._leader = kv_slice, leader
        self._lost: str | None = None

    def notice(self, recycled: commands.RecycleBlocks) -> None:
        if len(common := np.intersect1d(self._kv_slice.blocks[recycled.group], recycled.blocks)):
            self._lost = f"{recycled.group} block {common[0]}"

    def verify(self) -> None:
        if self._leader is not None:
            self._leader.verify()
        if self._lost:
            raise ContractError(Violation.PIN_REVOKED, self._lost, "recycled", "held until the seal")


class Rank:
    """One thread gives it commands. The model runs on another, a step at a time."""

    def __init__(
        self, config: Config, role: Role, checkpoint: Checkpoint, plan: CachePlan, rank: int, meeting_file: str
    ) -> None:
        pool, layout, patience = config.pool(role), plan.layout, config.transfer.stall_timeout
        device, nic = pool.placement(rank)
        use_device(device)
        try:
            memory = allocate if device == "cpu" else on_device(device)
            self.storage = Storage(layout, rank, poison=config.debug.audit, allocate=memory)
        except (ConfigError, torch.OutOfMemoryError) as error:
            raise SettingError(f"{role}.cache_size", str(error)) from None
        if plan.replay_group:
            self.storage.enable_replay(plan.replay_group, pool.max_requests, plan.drafts)
        self.agent = Agent(
            Pool(layout, self.storage.tensors, rank=rank),
            config.transfer,
            address=any_port(pool.address),
            advertise=pool.advertise and host_of(pool.advertise),
            nic=nic,
            control=CoordinatorControl(config.coordinator.address, timeout=patience, security=config.security),
            security=config.security,
        )
        processes = sum(config.pool(role).workers * config.pool(role).tensor_parallel for role in ROLES)
        torch.set_num_threads(pool.threads or max(1, len(os.sched_getaffinity(0)) // processes))
        if layout.ranks > 1:
            join_group(meeting_file, rank, layout.ranks, device)
        self.model = Model.load(checkpoint, plan.sharding, rank, device)
        check_paging(checkpoint, self.model, plan, rank)
        self.runner = Runner(self.model, self.storage)
        self.thread = ThreadPoolExecutor(1, "disagg-model", use_device, (device,))
        has_store = role == "prefill" and config.store.backend != "none"
        self.store = RankStore(config.store, self.storage, pool.block_size, rank) if has_store else None
        self._handoffs: dict[int, Handoff] = {}  # by the number of its call
        self._pins: dict[Send, _RankPin] = {}

    def apply(self, order: commands.OneWayCommand) -> None:
        match order:
            case commands.RecycleBlocks(group, blocks):
                for pin in list(self._pins.values()):
                    pin.notice(order)
                self.storage.recycle(group, blocks)
            case commands.CopyState(group, source, target, position):
                self.storage.copy_state(group, source, target, position)
            case commands.AdvanceSend(number, computed) if isinstance(send := self._handoffs.get(number), Send):
                send.advance(computed, last=computed == send.ticket.cut)
            case commands.CancelHandoff(number, reason) if handoff := self._handoffs.get(number):
                handoff.cancel(reason)

    def call(self, number: int, call: commands.Call, pin: Pin | None = None) -> Future[Any]:
        """Its logits, its Receipt or its values. A `pin` adds the leader's check of what a send's blocks hold."""
        match call:
            case commands.RunStep(rows, drafted):
                return self.thread.submit(self.runner.step, rows, drafted)
            case commands.StartSend(ticket, kv_slice, computed):
                own = _RankPin(kv_slice, pin)
                self._pins[send := self.agent.send(ticket, kv_slice, computed=computed, pin=own)] = own
                send.add_done_callback(self._pins.pop)
                return self._track(number, send)
            case commands.StartReceive(ticket, kv_slice, sources):
                return self._track(number, self.agent.receive(ticket, kv_slice, sources))
            case commands.LoadFromStore() | commands.SaveToStore():
                shelf = cast(RankStore, self.store)
                return self.thread.submit(
                    lambda: shelf.load(call) if isinstance(call, commands.LoadFromStore) else shelf.save(call)
                )
            case commands.ReadValues(blocks, start, stop):
                (values := Future[Any]()).set_result(self.storage.read(blocks, start, stop))
                return values

    def close(self) -> None:
        self.agent.close()
        self.thread.shutdown()
        self.storage.close()
        if self.store:
            self.store.client.close()
        if self.storage.layout.ranks > 1:
            leave_group()

    def _track(self, number: int, handoff: Handoff) -> Future[Any]:
        self._handoffs[number] = handoff
        handoff.add_done_callback(lambda _: self._handoffs.pop(number))
        return handoff._result
