"""Prefill and decode workers, around the product's handoffs, cache and scheduler."""

from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass

from disagg import HandoffCancelledError, HandoffError, LateSlice, PeerLostError, Receipt, Slice, Ticket
from disagg.config.schema import DecodeConfig
from disagg.engines.reference.cache.block_table import BlockTable
from disagg.engines.reference.cache.paged import PagedCache
from disagg.engines.reference.cache.pin import BlockPin
from disagg.engines.reference.worker.scheduler import Phase, Request, Scheduler
from disagg.net import wire
from disagg.transfer.handoff import blame
from disagg.transfer.link import Link
from disagg.transfer.rank_loop import RankLoop
from disagg.transfer.runtime import Runtime
from disagg.v1 import coordinator_pb2, transfer_pb2
from simulation.channel import Channel
from simulation.model import LAYERS, LONGEST, Model, block_outside, is_in_pool, layout_for, next_token
from simulation.world import STALL, Process, Wire

QUEUE_TIMEOUT = 60.0
DECODE = DecodeConfig(chunk_tokens=5, max_awaiting=2)


class Rank:
    """An agent. Its control loop takes each action at once, or now and then after other things have happened."""

    def __init__(self, process, memory, layout):
        self.process = process
        self.memory = memory
        self.cells = {}
        self.actions = deque()
        self._links = {}
        runtime = Runtime(self._call_soon, self._call_aside, process.clock, lambda: None)
        self.loop = RankLoop(memory, runtime, process, self.dial)
        orders = [transfer_pb2.AxisOrder(group=g, tensor=t, axes=axes) for (g, t), axes in memory.orders.items()]
        framing = {"checksum": True, "stall_timeout": STALL, "message_size": 1024, "in_flight": 4}
        self.hello = transfer_pb2.Hello(layout=layout, rank=memory.rank, orders=orders, **framing)

    owns = staticmethod(is_in_pool)

    def _call_soon(self, action, *arguments):
        world = self.process.world
        if not self.actions:
            self.process.after(world.latency() if world.happens("busy loop", 0.3) else 0, self._run_actions)
        self.actions.append((action, arguments))

    def _run_actions(self):
        while self.actions:
            action, arguments = self.actions[0]
            action(*arguments)
            self.actions.popleft()

    def _call_aside(self, job):
        self.process.after(self.process.world.latency(), job)

    def dial(self, address):
        known = self._links.get(address)
        if known and not (known.done() and (known.exception() or known.result().error)):
            return known
        self._links[address] = future = Future()
        source = self.process.cluster.ranks[address]
        wire = Wire(self.process, source.process)
        ends = Channel(wire, 0, self), Channel(wire, 1, source)
        for end, other in (ends, ends[::-1]):
            end.peer = other

        def greet():
            Link(source.memory, ends[1], (source.hello, self.hello), source.loop.offers.accept)
            wire.send(1, answered)

        def answered():
            future.set_result(Link(self.memory, ends[0], (self.hello, source.hello), None))

        wire.on_closed[0] = lambda: future.set_exception(PeerLostError("the source did not answer"))
        wire.send(0, greet)
        return future


class Joint:
    """One handoff on all ranks. `then` gets its error, or None, once every part is done."""

    def __init__(self, worker, parts, then):
        self.parts, self.error, self._worker, self._then, self._ended = parts, None, worker, then, []
        self._cancelled = []
        worker.handoffs += parts
        for part in parts:
            part.add_done_callback(self._on_end)

    def cancel(self, error=None):
        self.error = self.error or error or HandoffCancelledError("cancelled")
        self._cancelled += [part for part in self.parts if part.cancel()]

    def _on_end(self, part):
        require = self._worker.world.require
        error = None if isinstance(part._result.value, Receipt) else part._result.value
        require(part not in self._ended, "a handoff ended twice")
        is_cancelled = isinstance(error, HandoffCancelledError)
        require(is_cancelled or part not in self._cancelled, "an accepted cancel did not end in a cancel")
        require(type(error) is not HandoffError, f"a handoff ended in an untyped error: {error}")
        self._ended.append(part)
        if error:
            self.error = min(filter(None, (self.error, error)), key=blame)
            self.cancel()
        if len(self._ended) == len(self.parts):
            self._then(self.error)


class Worker(Process):
    def __init__(self, cluster, name, shape):
        super().__init__(cluster.world)
        self.cluster, self.handoffs, (self.layout, memories) = cluster, [], layout_for(*shape)
        declared = wire.encode_layout(self.layout)
        self.ranks = [Rank(self, memory, declared) for memory in memories]
        self.model = Model(self.world, self.layout, self.ranks)
        self.cache = PagedCache(self.layout, shape[1], self.model)
        addresses = {f"{name}/{rank}": state for rank, state in enumerate(self.ranks)}  # the same after a restart
        cluster.ranks |= addresses
        self.peer = coordinator_pb2.Peer(
            id=name, incarnation=str(next(self.world.numbers)), transfer_addresses=addresses
        )
        role = coordinator_pb2.ROLE_PREFILL if isinstance(self, Prefill) else coordinator_pb2.ROLE_DECODE
        self.description = coordinator_pb2.Worker(peer=self.peer, role=role, layout=declared, max_tokens=LONGEST)
        self._register()

    def clock(self):
        return self.world.now

    def audit(self, tables):
        try:
            self.cache.audit(tables)
        except RuntimeError as error:
            self.world.require(False, str(error))

    def _register(self):
        call = Wire(self, coordinator := self.cluster.processes["coordinator"])
        call.on_closed[0] = lambda: self.after(1.0, self._register)
        call.send(0, lambda: coordinator.join(self.description, call))


@dataclass(frozen=True)
class Body:
    """What the gateway sends to both workers."""

    pairing: coordinator_pb2.Pairing
    tokens: list[int]
    length: int  # with the answer

    @property
    def ticket(self):
        return Ticket(self.pairing.handoff_id, len(self.tokens) - 1)


@dataclass(eq=False)
class Job:
    body: Body
    table: BlockTable
    send: Joint | None = None
    is_requested: bool = False
    is_offered: bool = False
    is_late: bool = False
    is_computed: bool = False


class Prefill(Worker):
    def __init__(self, *arguments):
        self.jobs, self._computing, self._timer_is_set = [], False, False
        super().__init__(*arguments)

    def validate(self, ticket, source, destination):
        """As the ranks' `Control`."""
        coordinator = self.cluster.processes["coordinator"]
        if not coordinator.alive or coordinator.backlog is not None:
            raise PeerLostError("the coordinator did not validate")
        coordinator.validate(ticket, source, destination)
        self.cluster.validated.add(ticket)

    def prefill(self, body, call, answer):
        def reply(error):
            self.cache.release(job.table)
            self.jobs.remove(job)
            call.send(1, lambda: answer(error))

        def requested():
            job.is_requested = True

        if body.pairing.prefill.incarnation != self.peer.incarnation:
            call.send(1, lambda: answer(PeerLostError("it has restarted")))
            return
        job = Job(body, BlockTable())
        self.jobs.append(job)
        job.send = Joint(self, [rank.loop.expect(body.ticket) for rank in self.ranks], reply)
        job.send.parts[0].requested.add_done_callback(lambda _: self.after(0, requested))
        call.on_closed[1] = job.send.cancel

    def settle(self):
        waiting = [job for job in self.jobs if job.is_requested and not job.is_computed]
        if waiting and not self._computing:
            self._take_turn(waiting[0])
        if not self._timer_is_set and any(rank.loop.offers.live for rank in self.ranks):
            self._timer_is_set = True
            self.after(QUEUE_TIMEOUT, self._expire)
        self.audit(job.table for job in self.jobs)

    def _expire(self):
        self._timer_is_set = False
        for rank in self.ranks:
            rank.loop.expire(QUEUE_TIMEOUT)

    def _take_turn(self, job):
        ticket, tokens, table = job.body.ticket, job.body.tokens, job.table
        has_failed = job.send.error or any(send.done() for send in job.send.parts)
        if not job.is_offered and not has_failed:
            if not self.cache.admit(table, tokens, ticket.cut, ticket.cut):
                return
            skip = ticket.cut if self.world.happens("short slice", 0.03) else 0
            kv_slice = Slice.of(self.layout, tokens, table.blocks, cut=ticket.cut, skip=skip)
            pin = BlockPin(self.cache, kv_slice, table.root, tokens)
            job.is_late = self.world.happens("late blocks", 0.5)
            offered = LateSlice(kv_slice.cut, kv_slice.skip, kv_slice.content) if job.is_late else kv_slice
            sends = [rank.loop.send(ticket, offered, 0, pin) for rank in self.ranks]
            if table.computed:
                self._declare(job, table.computed)
            self.cluster.sends.setdefault(ticket, []).append(sends)
            job.is_offered = True
        stop = self.cache.chunk_end(table, ticket.cut, 5) if not has_failed and table.computed < ticket.cut else 0
        if not stop:
            job.is_computed = True
            if self.world.happens("revoked source", 0.1):
                self.after(self.world.latency(), lambda: self.cache.release(table))
            self.after(0, lambda: None)  # the next job's turn
        elif self.cache.claim(table, table.computed, stop):
            self._computing = True
            self._compute_later(job, stop, 0)

    def _compute_later(self, job, stop, first):
        """Some or all of the layers from `first` on."""
        end = self.world.rng.randint(first + 1, LAYERS) if self.world.happens("some layers", 0.6) else LAYERS
        self.after(self.world.latency(), lambda: self._compute(job, stop, range(first, end)))

    def _compute(self, job, stop, layers):
        if job not in self.jobs:
            self._computing = False
            return
        self.model.compute(job.table.blocks, job.body.tokens, job.table.computed, stop, layers)
        if layers.stop < LAYERS:
            self._declare(job, stop, layers.stop)
            self._compute_later(job, stop, layers.stop)
            return
        self._computing = False
        self.cache.advance(job.table, job.body.tokens, stop)
        self._declare(job, stop)

    def _declare(self, job, computed, layers=None):
        tables = None
        if job.is_late:  # it names only the blocks that have been computed into
            count = self.layout.group("full").blocks_for(computed)
            tables = {name: blocks[:count] for name, blocks in job.table.blocks.items()}
            if self.world.happens("bad late id", 0.04):
                tables["full"][-1] = block_outside(self.layout)
        for send in job.send.parts:
            send.advance(computed, layers=layers, tables=tables)


@dataclass(eq=False, kw_only=True)
class Generation(Request):
    body: Body
    call: Wire
    answer: object
    receive: Joint | None = None


class Decode(Worker):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.scheduler, self._step = Scheduler(self.cache, DECODE), None

    def probe(self, prefill, answer):
        links = [rank.dial(address) for rank in self.ranks for address in prefill.transfer_addresses[:1]]
        links[-1].add_done_callback(lambda link: answer(link.exception()))

    def generate(self, body, call, answer):
        remote = body.pairing.HasField("prefill")
        request = Generation(list(body.tokens), BlockTable(), remote, body.length, body=body, call=call, answer=answer)
        if body.pairing.decode.incarnation != self.peer.incarnation:
            self._reply(request, "stale", PeerLostError("it has restarted"))
        else:
            self.scheduler.add(request)
            call.on_closed[1] = lambda: request.receive.cancel() if request.receive else self.scheduler.remove(request)

    def settle(self):
        for request in self.scheduler.admit():
            if request.remote:
                self._fetch(request)
        if not self._step and (step := self.scheduler.begin_step()):
            self._step = step
            self.after(self.world.latency(), self._compute)
        self.audit(
            {request.table: 1 for request in (*self.scheduler.requests, *(self._step.requests if self._step else ()))}
        )

    def _reply(self, request, kind, value=None):
        request.call.send(1, lambda: request.answer(kind, value))

    def _fetch(self, request):
        pairing, ticket, table = request.body.pairing, request.body.ticket, request.table
        kv_slice = Slice.of(self.layout, request.tokens, table.blocks, cut=ticket.cut, skip=table.reused)
        receives = [rank.loop.receive(ticket, kv_slice, pairing.prefill.transfer_addresses) for rank in self.ranks]
        request.receive = Joint(self, receives, lambda error: self._land(request, ticket, error))

    def _land(self, request, ticket, error):
        request.receive = None
        self.world.counts[getattr(error, "violation", type(error).__name__) if error else "commit"] += 1
        if not error:
            attempts = self.cluster.sends.get(ticket, ())
            sealed = (all(isinstance(send._result.value, Receipt) for send in sends) for sends in attempts)
            self.world.require(any(sealed), "a handoff was committed unsealed")
            self.world.require(ticket in self.cluster.validated, "a handoff was committed without the coordinator")
            self.model.check(request.table.blocks, request.tokens, ticket.cut)
        if request.call.open[1] and not error:
            self.scheduler.start(request)
            self._reply(request, "committed")
            return
        self.scheduler.remove(request)
        if error:
            self._reply(request, "failed", error)

    def _compute(self):
        step, self._step, outputs = self._step, None, []
        for request, row in zip(step.requests, step.tokens, strict=True):
            start = request.table.computed
            self.model.compute(request.table.blocks, request.tokens, start, start + len(row))
            outputs.append([next_token(request.tokens)] * (request.pending == len(row)))
        self.scheduler.end_step(step, outputs)
        for request, new in zip(step.requests, outputs, strict=True):
            if new and request.phase is Phase.RUNNING:
                if is_last := len(request.tokens) >= request.max_length:
                    self.scheduler.remove(request)
                self._reply(request, "last token" if is_last else "token", new[0])
