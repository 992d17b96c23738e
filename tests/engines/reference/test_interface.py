"""The workers' side of engines/interface.py. The tests post to them as a gateway would."""

import contextlib
import itertools
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import msgspec
import pytest
import transformers
from support.local import LocalCluster, greedy
from support.oracle import generate, prompt_of
from support.steps import after_step, held_at_step
from support.waiting import eventually

from disagg.config.values import split_address
from disagg.engines.interface import Assignment, api_key
from disagg.net import bearer, rpc
from disagg.v1 import worker_pb2 as pb
from disagg.v1.contract_pb2 import Failure
from disagg.v1.worker_pb2_grpc import MonitorStub

CHAT = [{"role": "user", "content": "Hello there"}]
IDS = (f"handoff{number}" for number in itertools.count())


class WatchedWorker:
    def __init__(self, cluster, name, stack):
        self.role = name.partition("-")[0]
        self.peer = cluster.peer(name)
        self._security = cluster.config.security
        self._outcomes = []
        self._clients = stack.enter_context(ThreadPoolExecutor(8))
        headers = bearer.headers(api_key(self._security))
        self.http = stack.enter_context(
            httpx.Client(base_url=self.peer.url, headers=headers, timeout=120, trust_env=False)
        )
        self._monitor = MonitorStub(stack.enter_context(rpc.Network.of(cluster.config).channel(self.peer.address)))
        watch = self._monitor.Watch(pb.WatchRequest(gateway="test", incarnation=self.peer.incarnation))
        next(watch)
        threading.Thread(target=self._watch, args=(watch,), daemon=True).start()

    def _watch(self, watch):
        with contextlib.suppress(grpc.RpcError):
            for message in watch:
                self._outcomes.extend(message.outcomes)

    def body(self, body, assignment):
        body = body | {"kv_transfer_params": msgspec.to_builtins(assignment.params(self.role, self._security))}
        return body | {"max_tokens": 1} if self.role == "prefill" else body

    def post(self, body, assignment):
        return self._clients.submit(self.http.post, "/v1/completions", json=self.body(body, assignment))

    def hanging_up(self, body, assignment):
        body = json.dumps(self.body(body, assignment))
        connection = socket.create_connection(split_address(self.peer.url.removeprefix("http://")))
        head = f"Host: x\r\nAuthorization: {self.http.headers['authorization']}\r\nContent-Length: {len(body)}"
        connection.sendall(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
        return connection

    def outcomes(self, assignment, index=0):
        return [o for o in self._outcomes if (o.handoff_id, o.index) == (assignment.handoff_id, index)]

    def final(self, assignment, index=0):
        eventually(lambda: any(outcome.is_final for outcome in self.outcomes(assignment, index)))
        return self.outcomes(assignment, index)[-1]

    def load(self):
        return self._monitor.GetLoad(pb.LoadRequest())


class WatchedPair:
    def __init__(self, cluster, stack):
        self.prefill = WatchedWorker(cluster, "prefill-0", stack)
        self.decode = WatchedWorker(cluster, "decode-0", stack)

    def assignment(self, **fields):
        return Assignment(next(IDS), "test", **{"sources": list(self.prefill.peer.transfer_addresses)} | fields)

    def post(self, body, assignment):
        replies = self.prefill.post(body, assignment), self.decode.post(body, assignment)
        return [reply.result() for reply in replies]

    def is_idle(self):
        return not any(load.requests or load.blocks_in_use for load in (self.prefill.load(), self.decode.load()))


@pytest.fixture(scope="module")
def cluster(llama):
    prefill = {"max_requests": 1, "max_queued": 5, "cache_size": "256KiB"}
    decode = {"max_requests": 4, "max_queued": 4}
    with LocalCluster(llama, prefill=prefill, decode=decode, security={"token": "a-secret-of-the-cluster"}) as running:
        yield running


@pytest.fixture
def pair(cluster):
    with contextlib.ExitStack() as stack:
        watched = WatchedPair(cluster, stack)
        yield watched
        eventually(watched.is_idle)


def token_ids(response):
    assert response.status_code == 200, response.text
    return [choice["token_ids"] for choice in response.json()["choices"]]


def test_each_choice_has_its_own_handoff_and_outcomes(pair, llama):
    prompts = [prompt_of(40, "choices"), prompt_of(1)]
    assignment = pair.assignment(prompts=2, choices=2)
    from_prefill, from_decode = pair.post(greedy(prompts, 4) | {"n": 2}, assignment)
    assert from_prefill.status_code == 200
    assert token_ids(from_decode) == [generate(llama, prompt, 4)[0] for prompt in prompts for _ in range(2)]
    assert "disagg" not in from_decode.text

    reports = [pair.decode.final(assignment, index).report for index in range(4)]
    assert [report.handoff_id for report in reports] == [assignment.handoff_id, f"{assignment.handoff_id}-1", "", ""]
    assert [report.HasField("local") for report in reports] == [False, False, True, True]
    for index, report in enumerate(reports):
        assert [outcome.is_final for outcome in pair.decode.outcomes(assignment, index)] == [False, True]
        assert report.recomputed_tokens == 1
        assert all(map(report.HasField, ("draft_tokens", "accepted_draft_tokens", "preemptions", "queue_ms")))
    computed = [pair.prefill.final(assignment, index).report for index in range(4)]
    assert [report.HasField("prefill_ms") for report in computed] == [True, True, False, False]
    assert sorted(report.prefill_cached_tokens for report in computed[:2]) == [0, 32]


def test_prefill_holds_nothing_for_a_job_that_decode_has_not_asked_for(pair, llama):
    early, late = pair.assignment(), pair.assignment()
    body = greedy(prompt_of(40, "waiting"), 4)
    waiting = pair.prefill.post(body, early)
    eventually(lambda: pair.prefill.load().requests)
    assert pair.prefill.load().blocks_in_use == 0

    _, overtaking = pair.post(greedy(prompt_of(30), 4), late)  # although prefill runs one job at a time
    assert token_ids(overtaking) == [generate(llama, prompt_of(30), 4)[0]]
    assert not waiting.done()
    assert token_ids(pair.decode.post(body, early).result()) == [generate(llama, body["prompt"], 4)[0]]
    assert waiting.result().status_code == 200


def test_a_declined_handoff_is_not_computed(pair, cluster, monkeypatch):
    after_step(monkeypatch, cluster.engines["prefill-0"], 1, lambda: 1 / 0)
    assignment = pair.assignment()
    declined = pair.prefill.post(greedy(prompt_of(40), 1), assignment)
    pair.decode.post(greedy(prompt_of(1), 1), assignment).result()
    assert declined.result().status_code == 200
    assert not pair.prefill.final(assignment).HasField("failure")


def test_the_first_token_waits_for_neither_prefills_report_nor_its_reply(pair, cluster, llama, monkeypatch):
    engine, release = cluster.engines["prefill-0"], threading.Event()
    read = engine.read

    async def held_read(*arguments):
        await engine.on_model_thread(release.wait)
        return await read(*arguments)

    monkeypatch.setattr(engine, "read", held_read)  # an audit's report waits for it
    assignment = pair.assignment(audit=True)
    body = greedy(prompt_of(40, "audited"), 4)
    try:
        from_prefill = pair.prefill.post(body, assignment)
        assert token_ids(pair.decode.post(body, assignment).result()) == [generate(llama, body["prompt"], 4)[0]]
        assert not pair.prefill.outcomes(assignment)
        assert not from_prefill.done()
    finally:
        release.set()
    audit = pair.decode.final(assignment).audit
    assert audit.digest == pair.prefill.final(assignment).audit.digest != b""
    assert len(audit.logits) == 4


def test_a_failed_handoff_is_published_and_decode_computes_nothing(pair, cluster, monkeypatch):
    steps = []
    after_step(monkeypatch, cluster.engines["prefill-0"], 1, lambda: 1 / 0)
    after_step(monkeypatch, cluster.engines["decode-0"], 1, lambda: steps.append(1))
    assignment = pair.assignment()
    replies = pair.post(greedy(prompt_of(40, "failing"), 4), assignment)
    assert [reply.status_code for reply in replies] == [500, 500], "503 would mean that a worker is lost"
    assert "ZeroDivisionError" in pair.prefill.final(assignment).failure.message
    assert "ZeroDivisionError" in pair.decode.final(assignment).failure.message
    assert not steps


def test_a_handoff_between_different_salts_is_refused(pair):
    assignment = pair.assignment()
    body = greedy(prompt_of(40), 4)
    pair.prefill.post(body | {"cache_salt": "other"}, assignment)
    assert pair.decode.post(body, assignment).result().json()["error"]["code"] == "CONTENT_MISMATCH"
    assert pair.decode.final(assignment).failure.kind == Failure.KIND_CONTRACT


def test_a_fallback_is_counted_for_each_choice(pair):
    before = pair.decode.load().fallbacks
    assignment = pair.assignment(sources=[], is_fallback=True, choices=3)
    pair.decode.post(greedy(prompt_of(9), 2) | {"n": 3}, assignment).result()
    assert pair.decode.load().fallbacks == before + 3
    report = pair.decode.final(assignment, 2).report
    assert (report.recomputed_tokens, report.HasField("handoff_id"), report.HasField("local")) == (9, False, False)


@pytest.mark.parametrize(
    ("role", "body", "status", "says"),
    [
        ("decode", greedy([[1, 2], [1] * 4090], 8), 400, "is 4096 tokens, but the request needs 4098: 4090 in the"),
        ("prefill", greedy([[1, 2], [1] * 4000], 8), 400, "has 4000 tokens, but prefill.cache_size allows at most"),
        ("decode", greedy([[1, 2], [1, 257]], 8), 400, "257 is not in the vocabulary"),
        ("decode", greedy([1, 2], 8) | {"n": 9}, 429, "decode.max_queued"),
        ("prefill", greedy([1, 2], 8) | {"n": 7}, 429, "prefill.max_queued"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_request_is_refused_whole_before_any_choice_reserves(pair, cluster, role, body, status, says):
    (blocks,) = cluster.engines[f"{role}-0"].cache.blocks.values()
    before = list(blocks.generations)
    response = getattr(pair, role).post(body, pair.assignment()).result()
    assert response.status_code == status
    assert says in response.json()["error"]["message"]
    assert blocks.generations == before


@pytest.mark.parametrize(("role", "stream"), [("prefill", False), ("decode", False), ("decode", True)])
def test_closing_the_connection_ends_the_request(pair, role, stream):
    worker, assignment = getattr(pair, role), pair.assignment(sources=[])
    with worker.hanging_up(greedy(prompt_of(9), 4000) | {"stream": stream}, assignment):
        eventually(lambda: worker.load().requests and (role == "prefill" or worker.load().blocks_in_use > 2))
    eventually(pair.is_idle)
    assert not any(outcome.is_final for outcome in worker.outcomes(assignment))


def test_decode_serves_by_itself_and_counts_its_cached_tokens(pair, llama):
    body = greedy(prompt_of(40, "alone"), 4)
    replies = [pair.decode.http.post("/v1/completions", json=body | {"n": n}) for n in (1, 2)]
    assert token_ids(replies[0]) == [generate(llama, body["prompt"], 4)[0]]
    assert [reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies] == [0, 32]
    assert pair.prefill.http.post("/v1/completions", json=body).status_code == 400


def test_token_ids_take_the_place_of_a_chats_messages(pair, llama):
    body = {"messages": CHAT, "max_tokens": 4, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    body["kv_transfer_params"] = {"prompt_token_ids": prompt_of(20)}
    assert token_ids(pair.decode.http.post("/v1/chat/completions", json=body)) == [generate(llama, prompt_of(20), 4)[0]]


def test_tokenize_and_detokenize_agree_with_the_tokenizer(pair, llama):
    own, post = transformers.AutoTokenizer.from_pretrained(llama), pair.decode.http.post
    text = f"漢字{own.eos_token} and more"
    tokens = own.encode(text)
    expected = {"count": len(tokens), "max_model_len": 4096, "tokens": tokens, "token_strs": None}
    assert post("/tokenize", json={"prompt": text}).json() == expected
    assert post("/detokenize", json={"tokens": tokens}).json() == {"prompt": text}
    chat = post("/tokenize", json={"messages": CHAT, "return_token_strs": True}).json()
    assert chat["tokens"] == own.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    assert chat["token_strs"] == own.convert_ids_to_tokens(chat["tokens"])
    assert "Invalid JSON" in post("/tokenize", content=b"{").json()["error"]["message"]
    assert post("/detokenize", json={"tokens": [-1]}).json()["error"]["param"] == "tokens"


def test_every_route_but_health_needs_the_key_and_others_are_not_found(pair):
    assert pair.decode.http.post("/v1/responses", json={}).json()["error"]["message"] == "Not Found"
    with httpx.Client(base_url=pair.decode.peer.url, trust_env=False) as keyless:
        assert [keyless.get(path).status_code for path in ("/health", "/v1/models")] == [200, 401]
        assert keyless.post("/v1/completions", json=greedy([1], 1)).status_code == 401


def test_a_worker_that_stops_answers_503_even_in_mid_step(llama):
    with LocalCluster(llama) as cluster, contextlib.ExitStack() as stack, ThreadPoolExecutor() as threads:
        decode = WatchedWorker(cluster, "decode-0", stack)
        body = greedy(prompt_of(9), 100)
        with (
            held_at_step(cluster.pool("decode"), 3) as held,
            decode.http.stream("POST", "/v1/completions", json=body | {"stream": True}) as stream,
        ):
            whole = threads.submit(decode.http.post, "/v1/completions", json=body)
            eventually(lambda: held and decode.load().requests == 2)
            stopping = threads.submit(cluster.stop, "decode-0")
            *_, error, done = filter(None, stream.iter_lines())
            assert whole.result().status_code == 503
        stopping.result()
    assert (json.loads(error.removeprefix("data: "))["error"]["code"], done) == (503, "data: [DONE]")
