"""The coordinator, the gateway and its clients, and one whole schedule of faults."""

import logging

from disagg import ContractError, DisaggError, HandoffCancelledError, PeerLostError
from disagg.config.schema import Config, RoutingConfig
from disagg.contract.route import Route
from disagg.contract.validation import validate
from disagg.coordinator.registry import Registry
from disagg.coordinator.router import Router
from disagg.gateway.attempts import Attempts
from disagg.v1 import coordinator_pb2
from simulation.model import LONGEST, next_token
from simulation.workers import Body, Decode, Prefill
from simulation.world import STALL, Process, Wire, World

CONFIG = Config(recovery={"retries": 3})
KINDS = (("full",), ("full", "window"), ("full", "state"))
STORM_SECONDS, RESUME_SECONDS = 0.4, 30.0
BROKEN_CONTRACTS = (
    "short send",
    "short slice",
    "flipped bit",
    "revoked source",
    "repeated message",
    "repeated segment",
    "bad late id",
)


class Coordinator(Process):
    def __init__(self, cluster):
        super().__init__(cluster.world)
        self._cluster, self.registry = cluster, Registry()
        self.router = Router(self.registry, RoutingConfig(), lambda: str(next(self.world.numbers)))

    def join(self, worker, call):
        if rival := self.registry.rival(worker.peer):
            if self._cluster.processes[rival.id].peer != worker.peer:  # this is the late message of a dead one
                return call.hang_up(1)
            self.registry.lose(rival)
        self.registry.beat(member := self.registry.register(worker), coordinator_pb2.Load())
        call.on_closed[1] = lambda: self.registry.lose(member)
        return None

    def pair(self, request):
        if request.HasField("failed"):
            self.registry.doubt(request.failed)
        try:
            return self.router.pair(request)
        except DisaggError:
            return None

    def validate(self, ticket, source, destination):
        validate(Route(source[0], destination[0]), ticket.cut, source[1], destination[1])

    def settle(self):
        for pair in self.registry.begin_probes(self.world.now, 8):
            self._probe(pair)

    def _probe(self, pair):
        def end(failure):
            call.hang_up(0)
            self.registry.end_probe(pair, failure, self.world.now)
            if failure and pair in self.registry.unproven:
                self.world.at(pair.probe_at, self, lambda: None)

        call = Wire(self, decode := self._cluster.processes[pair.decode.id])
        call.on_closed[0] = lambda: end(PeerLostError("decode was lost"))
        call.send(0, lambda: decode.probe(pair.prefill.worker.peer, lambda failure: call.send(1, lambda: end(failure))))


class Client:
    """One request in the gateway. `outcome` is "answered", "cancelled" or its error."""

    def __init__(self, cluster, prompt, count):
        self.tokens = prompt
        self.attempts = Attempts(CONFIG, coordinator_pb2.PairRequest(prompt_tokens=len(prompt)))
        self.outcome = None
        self._cluster = cluster
        self._world = cluster.world
        self._length = len(prompt) + count
        self._calls = []
        self._is_committed = False

    def pair(self, since=None):
        def paired(offered):
            self._hang_up()
            offered = offered or self.attempts.without_coordinator()
            if offered:
                self._exchange(self.attempts.begin(offered))
            elif self._world.now - since > RESUME_SECONDS:
                self.end(PeerLostError("no other worker took over"))
            else:
                self._cluster.gateway.after(1.0, lambda: self.pair(since))

        def answer():
            offered = coordinator.pair(wanted)
            call.send(1, lambda: paired(offered))

        if not self.outcome:
            coordinator, wanted = self._cluster.processes["coordinator"], self.attempts.wanted()
            since, call = since or self._world.now, self._dial(coordinator, lambda: paired(None))
            call.send(0, answer)

    def end(self, outcome):
        self._world.require(not self.outcome, "a request ended twice")
        self.outcome = outcome
        self._world.counts[f"request {outcome if isinstance(outcome, str) else 'failed'}"] += 1
        self._hang_up()

    def _dial(self, process, on_closed):
        call = Wire(self._cluster.gateway, process)
        call.on_closed[0] = on_closed
        self._calls.append(call)
        return call

    def _hang_up(self):
        while self._calls:
            self._calls.pop().hang_up(0)

    def _exchange(self, pairing):
        """Both workers get the request at once."""
        self._is_committed = False
        body = Body(pairing, self.tokens, self._length)
        decode = self._cluster.processes[pairing.decode.id]
        decode_call = self._dial(decode, lambda: self._resume(PeerLostError("decode was lost")))
        decode_call.send(0, lambda: decode.generate(body, decode_call, self._hear_decode))
        if not pairing.HasField("prefill"):
            return
        prefill = self._cluster.processes[pairing.prefill.id]
        prefill_call = self._dial(prefill, lambda: self._hear_prefill(PeerLostError("prefill was lost")))
        prefill_call.send(0, lambda: prefill.prefill(body, prefill_call, self._hear_prefill))
        if self._world.happens("repeated message", 0.02):
            copy = self._dial(prefill, None)
            copy.send(0, lambda: prefill.prefill(body, copy, lambda _: None))

    def _resume(self, error):
        self._hang_up()
        self._world.counts["resume"] += 1
        self.pair() if self.attempts.decode_lost() else self.end(error)

    def _handoff_failed(self, error):
        if isinstance(error, ContractError):
            self.end(error)
            return
        self._hang_up()
        self.attempts.handoff_failed(error)
        self.pair()

    def _hear_prefill(self, error):
        if error and not self._is_committed and not isinstance(error, HandoffCancelledError):
            self._handoff_failed(error)

    def _hear_decode(self, kind, value):
        if kind == "committed":
            self._is_committed = True
        elif kind == "failed":
            self._handoff_failed(value)
        elif kind == "stale":
            self._resume(value)
        else:
            self._world.require(value == next_token(self.tokens), "a client got a wrong token")
            self.tokens = [*self.tokens, value]
            self.attempts.progressed()
            self.attempts.description.prompt_tokens = len(self.tokens)
            self._world.require((kind == "last token") == (len(self.tokens) == self._length), "a wrong length")
            if kind == "last token":
                self.end("answered")


class Cluster:
    def __init__(self, world):
        self.world, self.gateway, self.clients, rng = world, Process(world), [], world.rng
        self.processes, self.ranks, self.sends, self._makers = {}, {}, {}, {"coordinator": lambda: Coordinator(self)}
        self.validated = set()  # tickets
        kinds = rng.choice(KINDS)
        for kind in (Prefill, Decode):
            shape = kinds, rng.choice((2, 4)), rng.choice((1, 1, 1, 1, 2))
            for name in (f"{kind.__name__}-{index}" for index in range(rng.choice((1, 1, 2)))):
                self._makers[name] = lambda kind=kind, name=name, shape=shape: kind(self, name, shape)
        for name in self._makers:
            self._start(name)

    def request(self, delay, stem):
        rng = self.world.rng
        prompt = stem[: rng.randrange(len(stem))] + rng.choices(range(3), k=rng.randint(2, 5))
        self.clients.append(client := Client(self, prompt, rng.randint(1, min(4, LONGEST - len(prompt)))))
        self.gateway.after(delay, client.pair)
        return client

    def storm(self, stem):
        world, rng = self.world, self.world.rng
        world.stormy = True
        for _ in range(rng.randint(1, 3)):
            client = self.request(start := rng.random() * STORM_SECONDS / 4, stem)
            if world.happens("cancel", 0.3):
                self.gateway.after(start + rng.random() * 0.2, lambda c=client: c.outcome or c.end("cancelled"))
        for _ in range(rng.randint(0, 2)):
            world.at(world.now + rng.random() * STORM_SECONDS * 0.6, None, self._strike)
        world.at(world.now + rng.choice((STORM_SECONDS, 3 * STALL)), None, lambda: setattr(world, "stormy", False))

    def check_rest(self):
        require, excused = self.world.require, any(self.world.counts[fault] for fault in BROKEN_CONTRACTS)
        for client in self.clients:
            require(client.outcome, "a request hung")
            require(excused or not isinstance(client.outcome, ContractError), f"for no reason, {client.outcome}")
        for worker in (process for process in self.processes.values() if isinstance(process, Prefill | Decode)):
            require(all(handoff.done() for handoff in worker.handoffs), "a handoff never ended")
            require(not any(rank.loop.offers.live for rank in worker.ranks), "an offer leaked")
            require(not any(rank.loop.claims.by_receive for rank in worker.ranks), "a claim leaked")
            require(not any(blocks.in_use for blocks in worker.cache.blocks.values()), "a block leaked")

    def _start(self, name):
        self.processes[name] = self._makers[name]()

    def _strike(self):
        world, name = self.world, self.world.rng.choice(list(self.processes))
        if not (process := self.processes[name]).alive:
            return
        if world.happens("crash", 0.6):
            process.crash()
            world.at(world.now + world.rng.choice((0.02, 0.2, 5.0)), None, lambda: self._start(name))
        elif world.happens("pause", 1):
            process.pause(world.rng.choice((0.1, 2.0, 3 * STALL)))


class _Swallowed(logging.Handler):
    """Futures and handoffs log the exceptions that they catch."""

    def __init__(self, world):
        super().__init__(logging.ERROR)
        self._world = world

    def emit(self, record):
        self._world.require(False, f"an error was logged: {self.format(record)}")


def simulate(seed):
    """What happened, by kind. Raises AssertionError, with the seed, if an invariant broke."""
    world = World(seed)
    logging.root.addHandler(handler := _Swallowed(world))
    try:
        cluster, stem = Cluster(world), world.rng.choices(range(3), k=12)
        world.run()
        cluster.storm(stem)
        world.run()
        cluster.check_rest()
        last = cluster.request(0, stem)
        world.run()
        cluster.check_rest()
        is_well = last.outcome == "answered" and last.attempts.pairing.HasField("prefill")
        world.require(is_well, f"after the faults a request got {last.outcome}, {last.attempts.pairing.fallback}")
    except Exception as error:
        raise AssertionError(f"seed {seed}: {world.violation or repr(error)}") from error
    finally:
        logging.root.removeHandler(handler)
    assert not world.violation, f"seed {seed}: {world.violation}"
    return world.counts
