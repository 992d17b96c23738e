"""Time, processes and the wires between them."""

import heapq
import itertools
import random
from collections import Counter

STALL = 10.0  # seconds


class Process:
    def __init__(self, world):
        self.world, self.alive, self.backlog, self.wires = world, True, None, []

    def after(self, delay, action):
        self.world.at(self.world.now + delay, self, action)

    def crash(self):
        self.alive = False
        for wire in self.wires:
            wire.sever(self.world.rng.choice((0.01, STALL)))  # a reset, or silence

    def pause(self, seconds):
        def resume():
            backlog, self.backlog = self.backlog, None
            for action in backlog:
                self.world.step(self, action)

        if self.backlog is None:
            self.backlog = []
            self.world.at(self.world.now + seconds, None, resume)
            for wire in self.wires if seconds > STALL else ():
                wire.sever(STALL)

    def settle(self):
        """Runs after each of its steps, and checks its invariants."""


class World:
    def __init__(self, seed):
        self.rng, self.now, self.stormy = random.Random(seed), 0.0, False
        self.loss = self.rng.choice((0, 0, 0.003, 0.02))
        self.counts, self.violation = Counter(), None
        self._events, self.numbers = [], itertools.count()

    def require(self, condition, violation):
        """It cannot raise, since the product turns any exception into a failed handoff."""
        if not condition and not self.violation:
            self.violation = f"at {self.now:.3f} s, {violation}"

    def happens(self, fault, chance):
        if happens := self.stormy and self.rng.random() < chance:
            self.counts[fault] += 1
        return happens

    def latency(self):
        return self.rng.random() * (3.0 if self.happens("late message", 0.03) else 0.02)

    def at(self, time, process, action):
        heapq.heappush(self._events, (time, next(self.numbers), process, action))

    def step(self, process, action):
        if process is None:
            action()
        elif process.backlog is not None:
            process.backlog.append(action)
        elif process.alive:
            action()
            process.settle()

    def run(self):
        """Until nothing is left to happen."""
        for steps in itertools.count():
            self.require(steps < 50_000, "it never came to rest")
            if self.violation or not self._events:
                self.counts["step"] += steps
                return
            self.now, _, process, action = heapq.heappop(self._events)
            self.step(process, action)


class Wire:
    """A gRPC call or a UCX endpoint. After a loss nothing more passes, and each side finds out in its own time."""

    def __init__(self, caller, callee):
        self._world, self._ends, self._severed = caller.world, (caller, callee), False
        self._latest, self.open, self.on_closed = [0.0, 0.0], [True, True], [None, None]
        caller.wires.append(self)
        callee.wires.append(self)
        if not callee.alive:
            self.sever(0.01)

    def send(self, side, action, ordered=True):
        """`action` runs on the other side."""
        world = self._world
        if not self._severed and world.happens("lost message", world.loss):
            self.sever(STALL)
        if not self._severed and self.open[side]:
            time = world.now + world.latency()
            if ordered:
                time = self._latest[side] = max(time, self._latest[side])
            world.at(time, self._ends[1 - side], lambda: self.open[1 - side] and action())

    def hang_up(self, side):
        self.send(side, lambda: self._close(1 - side))
        self.open[side] = False

    def sever(self, delay):
        if not self._severed and any(self.open):
            self._severed = True
            for side, end in enumerate(self._ends):
                end.after(delay * (1 + self._world.rng.random()), lambda side=side: self._close(side))

    def _close(self, side):
        was_open, self.open[side] = self.open[side], False
        if was_open and self.on_closed[side]:
            self.on_closed[side]()
