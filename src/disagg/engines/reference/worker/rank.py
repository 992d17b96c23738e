"""One rank of a worker: its share of the model and of the cache, and the transfer agent over that share."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, cast

from disagg.config.schema import Config, Role
from disagg.engines.checkpoint import Checkpoint
from disagg.engines.reference.model.devices import use_device
from disagg.engines.reference.model.parallel import leave_group
from disagg.engines.reference.model.plan import CachePlan
from disagg.engines.reference.model.runner import Runner
from disagg.engines.reference.worker import commands
from disagg.engines.reference.worker.rank_handoffs import RankHandoffs
from disagg.engines.reference.worker.rank_startup import allocate_storage, load_model, start_agent
from disagg.engines.reference.worker.rank_store import RankStore
from disagg.transfer.send import Pin


class Rank:
    """One thread gives it commands. The model runs on another, a step at a time."""

    def __init__(
        self, config: Config, role: Role, checkpoint: Checkpoint, plan: CachePlan, rank: int, rendezvous_file: str
    ) -> None:
        device, _ = config.pool(role).placement(rank)
        use_device(device)
        self.storage = allocate_storage(config, role, plan, rank)
        self.agent = start_agent(config, role, self.storage, rank)
        self.model = load_model(config, role, checkpoint, plan, rank, rendezvous_file)
        self.runner = Runner(self.model, self.storage)
        self.model_thread = ThreadPoolExecutor(1, "disagg-model", initializer=use_device, initargs=(device,))
        self.store: RankStore | None = None
        if role == "prefill" and config.store.backend != "none":
            self.store = RankStore(config.store, self.storage, plan.block_size, rank)
        self.handoffs = RankHandoffs(self.agent)

    def apply(self, command: commands.OneWayCommand, pin: Pin | None = None) -> None:
        """A `pin` adds the leader's check of what an offered slice's blocks hold."""
        match command:
            case commands.RecycleBlocks(group, blocks):
                self.handoffs.note_recycled(group, blocks)
                self.storage.recycle(group, blocks)
            case commands.CopyState(group, source, target, position):
                self.storage.copy_state(group, source, target, position)
            case commands.OfferSlice():
                self.handoffs.offer(command, pin)
            case commands.AdvanceSend(number, computed, tables):
                self.handoffs.advance(number, computed, tables)
            case commands.CancelHandoff(number, reason):
                self.handoffs.cancel(number, reason)

    def call(self, number: int, call: commands.Call) -> Future[Any]:
        match call:
            case commands.RunStep(rows, drafted, send):
                on_layers = None if send is None else self.handoffs.layer_sender(send, rows[0])
                return self.model_thread.submit(self.runner.step, rows, drafted, on_layers)
            case commands.ExpectSend(ticket):
                return self.handoffs.expect(number, ticket)
            case commands.StartReceive():
                return self.handoffs.receive(number, call)
            case commands.LoadFromStore():
                return self.model_thread.submit(cast(RankStore, self.store).load, call)
            case commands.SaveToStore():
                return self.model_thread.submit(cast(RankStore, self.store).save, call)
            case commands.ReadValues(blocks, start, stop):
                values = Future[Any]()
                values.set_result(self.storage.read(blocks, start, stop))
                return values

    def close(self) -> None:
        self.agent.close()
        self.model_thread.shutdown()
        self.storage.close()
        if self.store:
            self.store.client.close()
        if self.storage.layout.ranks > 1:
            leave_group()
