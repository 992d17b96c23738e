"""Overload and overlong input are refused quickly, by name, and leave the cluster as it was."""

import contextlib
import json
import socket

import httpx
import pytest
from support.local import LocalCluster, greedy
from support.oracle import assert_as_generate, prompt_of
from support.pools import attention, layout
from support.steps import held_at_step
from support.waiting import eventually

from disagg import ContractError
from disagg.config.schema import ModelConfig
from disagg.config.values import split_address
from disagg.engines.checkpoint import Checkpoint
from disagg.engines.reference.api.text import LONG_TEXT, Tokenizer
from disagg.errors import RequestError
from disagg.launch.supervisor import Backoff
from disagg.net import wire
from disagg.v1 import contract_pb2

PROMPT = prompt_of(30)
TWO = {"max_requests": 1, "max_queued": 1}


@pytest.mark.parametrize(
    ("sections", "role", "key"),
    [
        ({"decode": TWO}, "decode", "decode.max_queued"),
        ({"prefill": TWO}, "prefill", "prefill.max_queued"),
        ({"gateway": {"max_requests": 2}}, "decode", "gateway.max_requests"),
        ({"decode": {"max_recomputes": 2}}, "decode", "decode.max_recomputes"),
    ],
)
def test_a_full_queue_gives_429_and_loses_no_request_that_it_took(llama, sections, role, key):
    with LocalCluster(llama, **sections) as cluster:
        if key == "decode.max_recomputes":
            cluster.stop("prefill-0")
            cluster.await_state("prefill-0", "lost")
        with held_at_step(cluster.pool(role), 1):
            taken = [cluster.submit(PROMPT) for _ in range(2)]
            eventually(lambda: cluster.worker(f"{role}-0")["requests"] == 2)
            refused = cluster.complete(PROMPT, stream=True)
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert key in refused.json()["error"]["message"]
        for response in taken:
            assert_as_generate(llama, PROMPT, response.result())
        eventually(cluster.is_idle)
        assert_as_generate(llama, PROMPT, cluster.complete(PROMPT))


def test_no_request_outlives_its_deadline_whatever_it_waits_for(llama):
    with LocalCluster(llama, gateway={"request_timeout": "4s"}) as cluster:
        with (
            held_at_step(cluster.pool("decode"), 2),
            cluster.http.stream("POST", "/v1/completions", json=greedy(PROMPT, 8) | {"stream": True}) as stream,
            socket.create_connection(split_address(cluster.config.gateway.address)) as slow_upload,
        ):
            slow_upload.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n{")
            assert cluster.complete(PROMPT).status_code == 504
            *_, error, done = filter(None, stream.iter_lines())
            assert slow_upload.recv(12) == b"HTTP/1.1 504"
        assert "gateway.request_timeout" in json.loads(error.removeprefix("data: "))["error"]["message"]
        assert done == "data: [DONE]"
        eventually(cluster.is_idle)


def test_what_can_never_fit_is_refused_before_it_is_read_or_reserved(llama, caplog):
    with LocalCluster(llama, prefill={"cache_size": "32KiB"}) as cluster:
        most = cluster.worker("prefill-0")["max_tokens"]
        assert str(most) in caplog.text, "a pool smaller than the context says so at start"
        response = cluster.complete(prompt_of(2 * most))
        assert (response.status_code, cluster.status()["handoffs"]["validated"]) == (400, 0)
        assert "prefill.cache_size allows at most" in response.text

        assert f"first {LONG_TEXT} characters" in cluster.complete("a b " * 2**21).json()["error"]["message"]
        with socket.create_connection(split_address(cluster.config.gateway.address)) as connection:
            connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 99999999\r\n\r\n")
            assert connection.recv(12) == b"HTTP/1.1 400"
        with contextlib.suppress(httpx.TransportError):  # it may hang up on the rest
            assert cluster.http.post("/v1/completions", content=(b" " * 2**20 for _ in range(17))).status_code == 400
        assert cluster.complete(PROMPT).status_code == 200


def test_a_long_text_that_fits_is_tokenized_whole(llama):
    tokenizer, text = Tokenizer(Checkpoint(ModelConfig(name=str(llama)), weights=False)), "ab " * LONG_TEXT
    assert tokenizer.encode(text, len(whole := tokenizer.encode(text))) == whole
    with pytest.raises(RequestError, match="maximum context length is 1000 tokens"):
        tokenizer.encode(text, 1000)


def test_a_peer_cannot_declare_what_would_make_planning_slow():
    with pytest.raises(ContractError, match="the length of the full list is 2097153 but must be at most 2097152"):
        wire.decode_slice(contract_pb2.Slice(blocks={"full": bytes(8 * (2**21 + 1))}))
    with pytest.raises(ContractError, match="count of ranks is 1024 but must be at most 256"):
        wire.decode_layout(wire.encode_layout(layout(attention(), tensor_parallel=1024)))


def test_restarts_back_off_until_a_process_stays_up():
    backoff, pauses = Backoff(started_at=0.0, longest=30.0), []
    for lifetime in (1, 1, 1, 1, 1, 1, 1, 1, 61):
        backoff.note_exit(backoff.started_at + lifetime)
        backoff.started_at = backoff.restart_at
        pauses.append(backoff.pause)
    assert pauses == [0.5, 1, 2, 4, 8, 16, 30, 30, 0.5]
