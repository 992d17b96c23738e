"""Measures what one gateway process costs: .venv/bin/python scripts/measure_gateway.py [--proxy FILE]

The gateway has a core to itself. The coordinator, the stand-in workers and the client share another. FILE is vLLM's
tests/v1/kv_connector/nixl_integration/toy_proxy_server.py, which is then measured in the gateway's place too.

Latency: one client sends streamed requests of 4,096 tokens, one at a time, in turns through each front and straight to
a decode worker. What a front adds is the difference of the median times to the first chunk.

Streams: the decode workers write a chunk to each open stream 50 times a second, each with a write of its own. A
chunk's delay runs from that write until the client has read it.
"""

import argparse
import asyncio
import contextlib
import json
import multiprocessing
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import httpx
import numpy as np
import psutil
import transformers
import uvloop

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.commands import started, write_config
from support.local import free_address, is_healthy
from support.oracle import SMOL
from support.stand_ins import StandIn
from support.waiting import eventually

from disagg.config.loading import load_config
from disagg.config.schema import ROLES
from disagg.config.values import split_address

TOKENS = 4096
REQUESTS = 300
WARM_UP = 50
STEPS_PER_SECOND = 50
STREAM_SECONDS = 10
WRITTEN_AT = re.compile(rb'"@(\d+)"')
END_OF_REPLY = b"\r\n0\r\n\r\n"
FRONT_CORE = 0
OTHER_CORE = 1


@dataclass
class Front:
    address: str
    process: psutil.Process | None


def pin(process, core):
    for thread in process.threads():
        os.sched_setaffinity(thread.id, {core})


def serve_stand_ins(path, urls):
    async def serve():
        config = load_config(path).config
        workers = {}
        for role in ROLES:
            for index in range(config.pool(role).workers):
                workers[f"{role}-{index}"] = StandIn(config, role, f"{role}-{index}", 1 / STEPS_PER_SECOND)
        urls.send({name: worker.url.removeprefix("http://") for name, worker in workers.items()})
        await asyncio.gather(*(worker.serve() for worker in workers.values()))

    uvloop.run(serve())


@contextlib.contextmanager
def stand_ins(config):
    """Gives each one's address."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=serve_stand_ins, args=(config, theirs))
    process.start()
    theirs.close()  # so that its exit is noticed
    try:
        yield ours.recv()
    finally:
        process.kill()


@contextlib.contextmanager
def proxy(script, workers):
    address = free_address()
    command = [sys.executable, script, "--host", "127.0.0.1", "--port", str(split_address(address)[1])]
    for role, flag in (("prefill", "--prefiller"), ("decode", "--decoder")):
        ports = [str(split_address(where)[1]) for name, where in workers.items() if name.startswith(role)]
        command += [f"{flag}-hosts", *["127.0.0.1"] * len(ports), f"{flag}-ports", *ports]
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        eventually(process.net_connections)
        yield Front(address, process)
    finally:
        process.kill()


@contextlib.contextmanager
def cluster(pool_size, proxy_script):
    """Gives its fronts, by name."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        address = free_address()
        config = write_config(
            folder,
            model={"name": SMOL},
            coordinator={"address": free_address()},
            gateway={"address": address},
            prefill={"workers": pool_size},
            decode={"workers": pool_size},
        )
        workers = stack.enter_context(stand_ins(config))
        stack.enter_context(started("coordinator", config))
        fronts = {
            "direct": Front(workers["decode-0"], None),
            "gateway": Front(address, stack.enter_context(started("gateway", config))),
        }
        with httpx.Client(base_url=f"http://{address}", trust_env=False) as http:
            eventually(lambda: is_healthy(http), 120)
        if proxy_script:
            fronts["vLLM's proxy"] = stack.enter_context(proxy(proxy_script, workers))
        for front in fronts.values():
            if front.process:
                pin(front.process, FRONT_CORE)
        yield fronts


def request_for(prompt, max_tokens):
    body = json.dumps({"model": SMOL, "prompt": prompt, "max_tokens": max_tokens, "stream": True}).encode()
    head = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
    return head % len(body) + body


class Client(asyncio.Protocol):
    """It only notes when each chunk came, so as to leave its core to the workers."""

    def __init__(self):
        self.reads = []
        self.ended = None

    def connection_made(self, transport):
        self.transport = transport

    def send(self, request):
        self.reads = []
        self.ended = asyncio.get_running_loop().create_future()
        self.transport.write(request)

    def data_received(self, data):
        self.reads.append((time.monotonic_ns(), data))
        if b"".join(data for _, data in self.reads[-2:]).endswith(END_OF_REPLY):
            self.ended.set_result(None)

    def chunk_times(self):
        """When each was written, and when it was read."""
        return [(int(written), read) for read, data in self.reads for written in WRITTEN_AT.findall(data)]

    @classmethod
    async def connect(cls, front):
        _, client = await asyncio.get_running_loop().create_connection(cls, *split_address(front.address))
        return client


async def measure_latency(label, fronts, prompts):
    clients = {name: await Client.connect(front) for name, front in fronts.items()}
    times = {name: [] for name in fronts}
    for prompt in prompts:
        request = request_for(prompt, 2)
        for name, client in clients.items():
            sent = time.monotonic_ns()
            client.send(request)
            await client.ended
            times[name].append((client.chunk_times()[0][1] - sent) / 1e6)
    direct = np.median(times.pop("direct")[WARM_UP:])
    for name, taken in times.items():
        median, tail = np.percentile(taken[WARM_UP:], [50, 99]) - direct
        print(f"{label}: {name} adds {median:.2f} ms at the median and {tail:.2f} at p99, to {direct:.2f}", flush=True)


async def measure_streams(name, front, rate):
    clients = [await Client.connect(front) for _ in range(rate // STEPS_PER_SECOND)]
    length = (STREAM_SECONDS + 4) * STEPS_PER_SECOND
    for client in clients:
        client.send(request_for([1, 2, 3], length))
    await asyncio.sleep(3)
    began = time.monotonic_ns()
    used = sum(front.process.cpu_times()[:2]) if front.process else 0
    await asyncio.sleep(STREAM_SECONDS)
    ended = time.monotonic_ns()
    used = sum(front.process.cpu_times()[:2]) - used if front.process else 0
    await asyncio.gather(*(client.ended for client in clients))
    delays = []
    for client in clients:
        client.transport.close()
        delays += [(read - written) / 1e6 for written, read in client.chunk_times() if began <= read < ended]
    seconds = (ended - began) / 1e9
    if not delays:
        print(f"{rate} chunks/s asked of {name}: none came", flush=True)
        return
    median, tail = np.percentile(delays, [50, 99])
    print(
        f"{rate} chunks/s asked of {name}: {len(delays) / seconds:.0f} came, with {used / seconds:.2f} of a core; "
        f"delay {median:.1f} ms at the median and {tail:.1f} at p99",
        flush=True,
    )


def prompts_by_kind(count):
    """No two share a prefix."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    words = sorted(token for token, _ in tokenizer.get_vocab().items() if re.fullmatch("Ġ[a-z]+", token))
    word_ids = tokenizer.convert_tokens_to_ids(words)
    ids = [random.Random(seed).choices(word_ids, k=TOKENS) for seed in range(count)]
    return {"token ids": ids, "text": tokenizer.batch_decode(ids)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--proxy")
    parser.add_argument("--requests", type=int, default=REQUESTS)
    parser.add_argument("--rates", type=int, nargs="*", default=[20_000])
    arguments = parser.parse_args()
    os.sched_setaffinity(0, {OTHER_CORE})
    prompts = prompts_by_kind(WARM_UP + arguments.requests)
    for pool_size in (1, 2):
        with cluster(pool_size, arguments.proxy) as fronts:
            for kind, some in prompts.items():
                uvloop.run(measure_latency(f"pools of {pool_size}, {kind}", fronts, some))
            for rate in arguments.rates if pool_size == 1 else ():
                for name, front in fronts.items():
                    uvloop.run(measure_streams(name, front, rate))


if __name__ == "__main__":
    main()
