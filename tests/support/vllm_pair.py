"""Two of vLLM's schedulers with the connector, and real UCX between them."""

import json
import multiprocessing

from support.vllm_core import Server, serve
from support.waiting import eventually

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["vllm.v1.engine.core", "vllm.v1.worker.utils", "disagg.connectors.vllm"])
HYBRID = ("full", "state", "window", "state")


class Pair:
    """Prefill in a child, decode here, and the test as the proxy between them."""

    def __init__(self, model, prefill, decode):
        self._pipe, there = CONTEXT.Pipe()
        self.process = CONTEXT.Process(target=serve, args=(there, model, "kv_producer"), kwargs=prefill, daemon=True)
        self.process.start()
        there.close()
        self.decode, self._count = Server(model, "kv_consumer", **decode), 0

    def ask(self, *call):
        self._pipe.send(call)
        return self._pipe.recv()

    def prefill(self, prompt, salt=None, name=None):
        self._count += 1
        name = name or f"request-{self._count}"
        self.ask("add", name, prompt, 1, {"do_remote_decode": True}, salt)
        return name, json.loads(json.dumps(eventually(lambda: self.ask("result", name))[1]))

    def until(self, condition):
        return eventually(lambda: self.decode.step() or condition())

    def finish(self, name):
        """Why it ended, and how many tokens decode ran in its first pass."""
        reason = self.until(lambda: self.decode.result(name))[0]
        return reason, next((count for request, count in self.decode.executor.computed if request == name), 0)

    def serve(self, prompt, salt=None, max_tokens=3):
        name, params = self.prefill(prompt, salt)
        self.decode.add(name, prompt, max_tokens, params, salt)
        return self.finish(name)

    def outcomes(self):
        return list(self.decode.scheduler.connector._scheduler.reports.loads.values())

    def last_outcome(self):
        return self.outcomes()[-1]

    def assert_nothing_is_held(self):
        self.until(lambda: self.decode.is_idle() and (not self.process.is_alive() or self.ask("is_idle")))
