"""What the gateway sends to workers, and makes of their replies. Stand-ins give replies that real ones seldom do."""

import asyncio
import json
import math
import threading

import httpx
import openai
import pytest
from httpx_sse import connect_sse
from support import stand_ins
from support.stand_ins import COMMITTED, DONE, EVENT_STREAM, StandInCluster
from support.waiting import eventually

from disagg import ContractError, PeerLostError, Violation
from disagg.gateway import exchange
from disagg.gateway.failures import HttpReply
from disagg.v1.worker_pb2 import Report

CHAT = {"messages": [{"role": "user", "content": "Hi"}]}


@pytest.fixture(scope="module")
def running(llama):
    with StandInCluster(llama, gateway={"api_key": "key"}, recovery={"resume_timeout": "200ms"}) as made:
        yield made


@pytest.fixture
def prefill(running):
    return running.engines["prefill-0"]


@pytest.fixture
def decode(running):
    return running.engines["decode-0"]


@pytest.fixture
def cluster(running, prefill, decode):
    eventually(lambda: not running.status()["unreachable"])
    prefill.calls.clear()
    decode.calls.clear()
    yield running
    eventually(lambda: prefill.requests == decode.requests == 0)
    prefill.answer = stand_ins.prefill
    decode.answer = stand_ins.decode


def replying(value, status=200, report=COMMITTED):
    async def answer(call):
        if report is not None:
            call.report(report)
        await call.client.reply(HttpReply.of(value, status))

    return answer


def streaming(*pieces):
    async def answer(call):
        call.report(COMMITTED)
        await call.client.begin_stream(EVENT_STREAM)
        for piece in pieces:
            await call.client.write(piece)
            await call.worker.stepped.wait()
        await call.client.end(b"")

    return answer


async def never(call):
    await asyncio.Event().wait()


def chunks_of(response):
    return [json.loads(line[6:]) for line in response.text.split("\n") if line.startswith("data: {")]


def test_both_workers_get_the_clients_own_bytes_and_headers_but_not_its_key(cluster, prefill, decode):
    unknown = b'"next_years_field":{"big": 123456789012345678901234567890, "exact": 0.10, "text": "\\u00e9"}'
    body = b'{"prompt": "Hi", "max_tokens": 9, "min_tokens": 5, %b}' % unknown
    response = cluster.http.post("/v1/completions?api-version=1", content=body, headers={"traceparent": "00-ab"})
    assert response.json()["disagg"]["transport"] == "shm"
    for worker in (prefill, decode):
        (call,) = worker.calls
        assert unknown in call.body
        assert call.client.target == "/v1/completions?api-version=1"
        assert ("traceparent", "00-ab") in call.client.headers
        assert "Bearer key" not in str(call.client._scope["headers"])
    assert [json.loads(worker.calls[0].body).get("min_tokens") for worker in (prefill, decode)] == [None, 5]
    assert [worker.calls[0].fields.max_tokens for worker in (prefill, decode)] == [1, 9]
    assert prefill.calls[0].assignment.handoff_id == decode.calls[0].assignment.handoff_id


@pytest.mark.parametrize("first", ["prefill", "decode"])
def test_neither_worker_waits_for_the_other_to_get_the_request(cluster, prefill, decode, first):
    waiting, other = (prefill, decode) if first == "prefill" else (decode, prefill)
    answer = waiting.answer

    async def after_the_other(call):
        while not other.calls:
            await call.worker.stepped.wait()
        await answer(call)

    waiting.answer = after_the_other
    assert cluster.complete("Hi").json()["disagg"]["transport"] == "shm"


def test_an_answer_does_not_wait_for_prefills_figures(cluster, prefill):
    prefill.answer = never
    *_, last = chunks_of(cluster.complete("Hi", 3, stream=True))
    assert (last["disagg"]["transport"], last["disagg"]["prefill_ms"]) == ("shm", None)


def test_a_stream_that_overtakes_its_outcome_waits_only_for_that(cluster, decode, monkeypatch):
    async def answer(call):
        await call.client.begin_stream(EVENT_STREAM)
        asyncio.get_running_loop().call_later(0.05, call.report, COMMITTED)
        await call.client.end(call.chunk(is_last=True) + DONE)

    monkeypatch.setattr(exchange, "_CAUSE_SECONDS", 3600.0)
    decode.answer = answer
    assert chunks_of(cluster.complete("Hi", stream=True))[-1]["disagg"]["transport"] == "shm"


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ({"prompt_logprobs": 0}, "log-probabilities"),
        ({"echo": True, "logprobs": 0}, "log-probabilities"),
        ({"use_beam_search": True}, "beam search"),
        ({"truncate_prompt_tokens": -1}, "different lengths"),
    ],
)
def test_a_request_that_gains_nothing_from_a_handoff_goes_to_one_worker_and_says_so(cluster, prefill, fields, why):
    report = cluster.http.post("/v1/completions", json={"prompt": "Hi"} | fields).json()["disagg"]
    assert why in report["local"]
    assert (report["fallback"], report["prefill_worker"], list(prefill.calls)) == (None, None, [])


@pytest.mark.parametrize("status", [400, 404, 422, 429, 500])
@pytest.mark.parametrize("stream", [False, True])
def test_an_engines_error_comes_as_it_is(cluster, prefill, decode, status, stream):
    error = {"error": {"message": "no", "type": "ItsOwnError", "code": status}}
    prefill.answer = never
    decode.answer = replying(error, status, report=None)
    response = cluster.complete("Hi", stream=stream)
    assert (response.status_code, response.json()) == (status, error)


@pytest.mark.parametrize("name", ["kv_transfer_params", "kv_transfer_param\\u0073"])
@pytest.mark.parametrize("rest", ["", ', "temperature": NaN'])
def test_a_client_cannot_name_a_source(cluster, decode, name, rest):
    body = f'{{"prompt": "Hi", "{name}": {{"remote_host": "127.0.0.1"}}{rest}}}'
    response = cluster.http.post("/v1/completions", content=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, "kv_transfer_params")
    assert not decode.calls


@pytest.mark.parametrize("path", ["/sleep", "/collective_rpc", "/v1/load_lora_adapter", "/v1/responses/..%2Fsleep"])
def test_routes_that_control_a_server_are_out_of_reach(cluster, decode, path):
    assert cluster.http.post(path).status_code == 404
    assert not decode.calls


def test_a_violation_fails_the_request_and_the_openai_client_does_not_try_again(cluster, decode):
    async def refuse(call):
        call.publish(call.assignment.failed(0, ContractError(Violation.END_MISMATCH, "cut", 1, 2)))
        await never(call)

    decode.answer = refuse
    with (
        openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="key") as client,
        pytest.raises(openai.InternalServerError) as caught,
    ):
        client.completions.create(model="m", prompt="Hi")
    assert (caught.value.code, len(decode.calls)) == ("END_MISMATCH", 1)


@pytest.mark.parametrize("stream", [False, True])
def test_a_failed_handoff_falls_back_unseen_even_if_decode_has_begun_its_reply(cluster, decode, stream):
    async def fail_a_handoff(call):
        if not call.assignment.sources:
            return await stand_ins.decode(call)
        await call.client.begin_stream(EVENT_STREAM)
        await call.client.end(b'data: {"error": {"message": "Internal server error", "code": 500}}\n\n' + DONE)
        return call.publish(call.assignment.failed(0, PeerLostError("its source went away")))

    decode.answer = fail_a_handoff
    response = cluster.complete("Hi", 2, stream=stream)
    reply = chunks_of(response)[-1] if stream else response.json()
    assert "error" not in response.text
    assert reply["disagg"]["fallback"] == "its source went away"
    assert [call.assignment.is_fallback for call in decode.calls] == [False, True]


def test_events_may_be_cut_anywhere_and_keep_unicodes_line_breaks(cluster, decode):
    text = "a\u2028b\x85c\n\nd"
    chunk = {"choices": [{"index": 0, "text": text, "finish_reason": "stop", "token_ids": [1]}]}
    data = b"data: %b\n\n%b" % (json.dumps(chunk, ensure_ascii=False).encode(), DONE)
    decode.answer = streaming(*(bytes([byte]) for byte in data))
    response = cluster.complete("Hi", stream=True)
    assert [chunk["choices"][0]["text"] for chunk in chunks_of(response)] == [text]
    assert response.content.endswith(DONE)


@pytest.mark.parametrize(
    ("path", "begun"),
    [
        ("/v1/chat/completions", b'data: {"choices":[{"index":0,"delta":{"reasoning":"Hm"},"token_ids":[1]}]}\n\n'),
        ("/v1/messages", b'event: content_block_delta\ndata: {"type":"content_block_delta"}\n\n'),
        ("/v1/responses", b'event: response.output_text.delta\ndata: {"delta":"Hm"}\n\n'),
    ],
)
def test_a_stream_that_cannot_be_resumed_exactly_ends_with_an_error(cluster, decode, path, begun):
    decode.answer = streaming(begun)
    _, last = chunks_of(cluster.http.post(path, json=CHAT | {"stream": True}))
    assert "resumed" in last["error"]["message"]
    assert len(decode.calls) == 1


@pytest.mark.parametrize(
    ("part", "pieces"),
    [
        ({"type": "image_url", "image_url": {"url": "data:,"}, "text": None}, ["One", " two", " three"]),
        ({"type": "text", "text": "Hi"}, ["One", " two"]),  # and then an error
    ],
    ids=["replayed", "refused"],
)
def test_a_chat_is_not_repeated_by_a_worker_that_ignores_its_token_ids(cluster, decode, part, pieces):
    def chunk(token, text, **more):
        choice = {"index": 0, "delta": {"content": text}, "token_ids": [token], **more}
        return b"data: %b\n\n" % json.dumps({"choices": [choice], "prompt_token_ids": [9] * (token == 1)}).encode()

    begun = [chunk(1, "One"), chunk(2, " two")]
    answers = [streaming(*begun), streaming(*begun, chunk(3, " three", finish_reason="stop"), DONE)]

    async def answer(call):
        if call.client.path == "/detokenize":
            return await call.client.reply(HttpReply.of({"prompt": "text"}))
        return await answers.pop(0)(call)

    decode.answer = answer
    body = {"messages": [{"role": "user", "content": [part]}], "stream": True}
    chunks = chunks_of(cluster.http.post("/v1/chat/completions", json=body))
    assert [each["choices"][0]["delta"]["content"] for each in chunks if "choices" in each] == pieces
    assert ("error" in chunks[-1]) == (len(pieces) == 2)


def test_a_stream_begins_while_a_later_choice_waits_and_goes_on_if_its_handoff_fails(cluster, decode):
    first_chunk_came = threading.Event()

    async def answer(call):
        if call.assignment.choices == 1:
            return await stand_ins.decode(call)
        call.report(COMMITTED)
        await call.client.begin_stream(EVENT_STREAM)
        await call.client.write(call.chunk(is_last=True))
        await asyncio.to_thread(first_chunk_came.wait, 60)
        call.publish(call.assignment.failed(1, PeerLostError("its source went away")))
        return await never(call)

    decode.answer = answer
    body = {"prompt": "Hi", "n": 2, "max_tokens": 1, "stream": True}
    choices = []
    with connect_sse(cluster.http, "POST", "/v1/completions", json=body, timeout=30) as source:
        for event in source.iter_sse():
            first_chunk_came.set()
            choices += event.json()["choices"] if event.data != "[DONE]" else []
    assert [(choice["index"], choice["finish_reason"]) for choice in choices] == [(0, "length"), (1, "length")]


def test_a_clients_own_data_is_not_taken_for_an_abort(cluster, decode):
    decode.answer = replying({"metadata": {"finish_reason": "abort"}})
    assert cluster.http.post("/v1/responses", json={"input": "Hi"}).status_code == 200


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        (json.dumps(dict.fromkeys(range(1025), 0)), "at most 1024 fields"),
        (json.dumps({"top_p": math.nan} | dict.fromkeys(range(1024), 0)), "at most 1024 fields"),
        (json.dumps({"prompt": [""] * 4097}), "at most 4096 prompts"),
    ],
    ids=["fields", "fields and a NaN", "prompts"],
)
def test_a_body_with_too_many_parts_is_refused(cluster, decode, body, problem):
    response = cluster.http.post("/v1/completions", content=body)
    assert (response.status_code, list(decode.calls)) == (400, [])
    assert problem in response.json()["error"]["message"]


@pytest.mark.parametrize("field", [b'"echo": "\xff"', b'"prompt": ["\xff", "a"]', b'"cache_salt": "\xff"'])
def test_invalid_utf8_is_left_to_the_engine(cluster, decode, field):
    decode.answer = replying({}, 400, report=None)
    assert cluster.http.post("/v1/completions", content=b"{%b}" % field).status_code == 400
    assert len(decode.calls) == 1


def test_cached_tokens_are_those_that_prefill_did_not_compute(cluster, prefill, decode):
    prefill.answer = replying({}, report=Report(prefill_cached_tokens=32))
    decode.answer = replying({"usage": {"prompt_tokens": 100, "prompt_tokens_details": {"cached_tokens": 99}}})
    assert cluster.complete("Hi").json()["usage"]["prompt_tokens_details"] == {"cached_tokens": 32}


def test_every_chunk_has_a_usage_field_if_the_client_asks_for_usage(cluster, decode):
    chunk = b'data: {"choices":[{"index":0,"text":"a","finish_reason":"stop","token_ids":[1]}]}\n\n'
    decode.answer = streaming(chunk, b'data: {"choices":[],"usage":{"total_tokens":3}}\n\n', DONE)
    response = cluster.complete("Hi", stream=True, stream_options={"include_usage": True})
    assert [chunk["usage"] for chunk in chunks_of(response)] == [None, {"total_tokens": 3}]


def test_one_model_can_be_asked_for_by_name(cluster, decode):
    decode.answer = replying({"data": [{"id": "org/base"}, {"id": "adapter"}]})
    assert cluster.http.get("/v1/models/org/base").json() == {"id": "org/base"}
    assert cluster.http.get("/v1/models/other").status_code == 404


def test_a_client_that_hangs_up_ends_the_calls_to_both_workers(cluster, prefill, decode):
    prefill.answer = decode.answer = never
    with pytest.raises(httpx.ReadTimeout):
        cluster.http.post("/v1/completions", json={"prompt": "Hi"}, timeout=0.2)
    eventually(lambda: prefill.calls and decode.calls and prefill.requests == decode.requests == 0)


def test_a_gateway_needs_none_of_the_models_files(llama, tmp_path, caplog):
    with StandInCluster(llama, prefill={"workers": 2}) as cluster:
        cluster.restart_gateway(model={"name": str(tmp_path)})
        assert cluster.complete("Hi").json()["disagg"]["transport"] == "shm"
    assert "text is routed by load" in caplog.text
