"""Real vLLM servers. These skip unless the installed vLLM can serve on this machine."""

import itertools
import json
import time

import httpx
import pytest
import torch
import transformers
from support.commands import ROOT, run, up, write_config
from support.local import greedy
from support.oracle import SMOL, assert_as_generate, prompt_of
from support.vllm_servers import ON_GPU, POOL, REAL_SERVERS, SMALL, Server
from support.waiting import eventually

pytestmark = REAL_SERVERS
DEVICES = {"devices": "cuda:0" if ON_GPU else "cpu", "cache_size": "256MiB", "threads": 1}
SHARING = SMALL if ON_GPU else ["--enforce-eager"]
FLOAT32 = {"dtype": "float32"}  # for exact tokens


@pytest.fixture(scope="module")
def text():
    return transformers.AutoTokenizer.from_pretrained(SMOL).encode(" ".join((ROOT / "LICENSE").read_text().split()))


def kill_worker(launcher, name):
    worker = next(child for child in launcher.children() if name in child.cmdline())
    for process in (*worker.children(recursive=True), worker):
        process.kill()


def save_with_random_weights(config, tokenizer, folder):
    transformers.AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def assert_pair_equals_one_server(model, prompts, *arguments, on_decode=()):
    """The one server is the prefill server, asked in the ordinary way under another salt."""
    with (
        Server(model, "disagg", "kv_producer", *arguments) as prefill,
        Server(model, "disagg", "kv_consumer", *arguments, *on_decode) as decode,
    ):
        prefill.wait_until_ready()
        decode.wait_until_ready()
        for prompt in prompts:
            alone = prefill.complete(prompt, 12, cache_salt="alone", logprobs=0)["choices"][0]
            paired = decode.complete(prompt, 12, kv_transfer_params=prefill.prefill(prompt), logprobs=0)["choices"][0]
            assert paired["token_ids"] == alone["token_ids"]
            assert paired["logprobs"]["token_logprobs"] == pytest.approx(alone["logprobs"]["token_logprobs"], abs=1e-3)
        eventually(lambda: decode.metric("prompt_tokens_total") == sum(map(len, prompts)))
        assert decode.metric("prompt_tokens_by_source_total", "local_compute") == len(prompts)
        for server in (prefill, decode):
            server.complete([1], 1)  # its gauges move only with a request
            eventually(lambda server=server: server.metric("kv_cache_usage_perc") == 0)


def test_a_pair_behind_a_proxy_equals_one_vllm(text):
    lengths = (2, 32, 33, 34, 65, 300)
    assert_pair_equals_one_server(SMOL, [text[40 * i :][:n] for i, n in enumerate(lengths)] + [text[200:560]])


def test_choices_and_batches_behind_a_proxy_equal_one_vllm(text):
    def answers(reply):
        return [choice["token_ids"] for choice in reply["choices"]]

    first, second = text[:70], text[200:245]
    calls = [
        {"prompt": first, "n": 2, "temperature": 1, "seed": 7},
        {"prompt": [text[400:440], second]},
        {"prompt": [text[500:600], text[700:750]], "n": 3, "temperature": 1, "seed": 8},
    ]
    lease = {"kv_lease_duration": 600}
    with Server(SMOL, "disagg", "kv_producer", extra=lease) as prefill, Server(SMOL, "disagg", "kv_consumer") as decode:
        prefill.wait_until_ready()
        decode.wait_until_ready()
        for call in calls:
            alone = prefill.complete(max_tokens=8, cache_salt="alone", **call)
            offer = prefill.complete(max_tokens=1, kv_transfer_params={"do_remote_decode": True}, **call)
            paired = decode.complete(max_tokens=8, kv_transfer_params=offer["kv_transfer_params"], **call)
            assert answers(paired) == answers(alone)
        eventually(lambda: decode.metric("prompt_tokens_by_source_total", "local_compute") == 2 + 2 + 6)

        offer = prefill.complete([text[800:840], text[900:940]], 1, kv_transfer_params={"do_remote_decode": True})
        refused = {"prompt": [1, 2], "max_tokens": 10**6, "kv_transfer_params": offer["kv_transfer_params"]}
        assert decode.http.post("/v1/completions", json=refused).status_code == 400
        eventually(lambda: prefill.complete([1], 1) and prefill.metric("kv_cache_usage_perc") == 0)


def test_a_violation_fails_its_request_although_a_lapsed_lease_is_recomputed(text):
    with (
        Server(SMOL, "disagg", "kv_producer", extra={"kv_lease_duration": 5}) as prefill,
        Server(SMOL, "disagg", "kv_consumer", policy="recompute") as decode,
    ):
        prefill.wait_until_ready()
        decode.wait_until_ready()
        with pytest.raises(httpx.HTTPStatusError, match="500"):
            decode.complete(text[100:170], 8, kv_transfer_params=prefill.prefill(text[:70]))
        assert "CONTENT_MISMATCH" in decode.output()

        prompt = text[300:370]
        lapsed = prefill.prefill(prompt)
        eventually(lambda: "no destination asked" in prefill.output())
        recomputed = decode.complete(prompt, 8, kv_transfer_params=lapsed)["choices"][0]
        assert recomputed["token_ids"] == prefill.complete(prompt, 8)["choices"][0]["token_ids"]


def test_a_sliding_window_pair_equals_one_vllm(tmp_path, random_model):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    kinds = ["sliding_attention", "sliding_attention", "full_attention", "sliding_attention"]
    config = transformers.AutoConfig.for_model(
        "gemma3_text",
        vocab_size=257,
        head_dim=32,
        num_hidden_layers=4,
        sliding_window=40,
        layer_types=kinds,
        initializer_range=0.1,
        **sizes,
    )
    save_with_random_weights(config, random_model("llama"), tmp_path)
    assert_pair_equals_one_server(tmp_path, [prompt_of(n) for n in (2, 33, 71, 72, 73, 200)])


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="two ranks need two GPUs")
def test_a_mamba2_hybrid_pairs_with_other_ranks_and_another_block_size(tmp_path, random_model):
    config = transformers.AutoConfig.for_model(
        "granitemoehybrid",
        vocab_size=257,
        hidden_size=128,
        intermediate_size=64,
        shared_intermediate_size=128,
        num_local_experts=0,
        num_experts_per_tok=0,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_hidden_layers=3,
        layer_types=["mamba", "attention", "mamba"],
        max_position_embeddings=4096,
        mamba_n_heads=8,
        mamba_d_head=32,
        mamba_d_state=16,
        mamba_n_groups=1,
        initializer_range=0.1,
    )
    save_with_random_weights(config, random_model("llama"), tmp_path)
    prompts = [prompt_of(length) for length in (3, 33, 97, 200)]
    on_decode = ["--tensor-parallel-size=2", "--block-size=96"]
    caching = [] if ON_GPU else ["--no-enable-prefix-caching"]  # with it, the CPU build fails even with no handoff
    assert_pair_equals_one_server(tmp_path, prompts, *caching, on_decode=on_decode)


@pytest.mark.parametrize("engines", [("reference", "vllm"), ("vllm", "reference"), ("vllm", "vllm")], ids=" to ".join)
def test_up_serves_as_generate_does_whichever_engine_is_on_each_side(tmp_path, text, engines):
    prefill, decode = (POOL if engine == "vllm" else DEVICES for engine in engines)
    with up(write_config(tmp_path, model=FLOAT32, prefill=prefill, decode=decode)) as (launcher, url):
        http = httpx.Client(base_url=url, timeout=240, trust_env=False)
        reports = [
            assert_as_generate(SMOL, prompt, http.post("/v1/completions", json=greedy(prompt, 8)))
            for prompt in (text[:2], text[100:133], text[300:400], text[300:450])
        ]
        chat = {"messages": [{"role": "user", "content": "Hi"}], "stream": True, "ignore_eos": True}
        with http.stream("POST", "/v1/chat/completions", json=chat) as abandoned:
            assert len(list(itertools.islice(filter(None, abandoned.iter_lines()), 24))) == 24, "vLLM's own limit is 16"

        def in_use():
            time.sleep(0.2)
            return [worker["blocks_in_use"] for worker in http.get("/status").json()["workers"]]

        eventually(lambda: in_use() == [0, 0])
        status, family = http.get("/status").json(), launcher.children(recursive=True)
    assert {(report["recomputed_tokens"], report["fallback"]) for report in reports} == {(1, None)}
    assert (reports[-1]["prefill_cached_tokens"], reports[-1]["decode_cached_tokens"]) == (96, 96)
    assert ([worker["engine"] for worker in status["workers"]], status["handoffs"]["validated"]) == (list(engines), 5)
    assert not [member for member in family if member.is_running() and member.status() != "zombie"]


@pytest.mark.parametrize(
    "sections",
    [
        {"model": FLOAT32, "prefill": POOL | {"chunk_tokens": 96}, "decode": POOL},
        {
            role: {"engine": "vllm", "devices": DEVICES["devices"], "vllm_args": SHARING}
            for role in ("prefill", "decode")
        },
    ],
    ids=["as set", "with vLLM's own defaults"],
)
def test_verify_passes_vllm_pools(tmp_path, sections):
    result = run("verify", write_config(tmp_path, **sections), "--json")
    assert json.loads(result.stdout)["passed"], result.stdout


def test_a_seeded_answer_is_the_same_when_its_decode_server_dies(tmp_path, text):
    sections = {"model": FLOAT32, "prefill": POOL, "decode": POOL | {"workers": 2}}
    body = greedy(text[:40], 60) | {"temperature": 1, "seed": 5}
    with up(write_config(tmp_path, **sections)) as (launcher, url):
        http = httpx.Client(base_url=url, timeout=240, trust_env=False)
        unbroken = http.post("/v1/completions", json=body).json()["choices"][0]["text"]
        eventually(lambda: not any(worker["requests"] for worker in http.get("/status").json()["workers"]))
        chunks = []
        with http.stream("POST", "/v1/completions", json=body | {"stream": True}) as stream:
            for line in stream.iter_lines():
                if not line.startswith("data: {"):
                    continue
                chunks.append(json.loads(line.removeprefix("data: ")))
                if len(chunks) == 5:
                    workers = http.get("/status").json()["workers"]
                    busy = next(w["id"] for w in workers if w["id"].startswith("decode") and w["requests"])
                    kill_worker(launcher, busy)
    assert "".join(choice["text"] for chunk in chunks for choice in chunk["choices"]) == unbroken
    assert chunks[-1]["disagg"]["resumes"] == 1


def test_a_guarded_cluster_routes_by_vllms_events_and_outlives_a_server(tmp_path, text):
    sections = {"model": FLOAT32, "prefill": POOL | {"workers": 2}, "decode": POOL, "security": {"token": "sesame"}}
    with up(write_config(tmp_path, **sections)) as (launcher, url):
        http = httpx.Client(base_url=url, timeout=240, trust_env=False)

        def ask(prompt):
            return assert_as_generate(SMOL, prompt, http.post("/v1/completions", json=greedy(prompt, 8)))

        eventually(lambda: {worker["index"] for worker in http.get("/status").json()["workers"]} == {"active"})
        first, *later = (ask(text[:96] + text[start : start + 40]) for start in (200, 300, 400))
        assert {(r["prefill_worker"], r["prefill_cached_tokens"]) for r in later} == {(first["prefill_worker"], 96)}

        kill_worker(launcher, first["prefill_worker"])
        after = ask(text[:96] + text[500:540])
    assert (after["prefill_worker"] != first["prefill_worker"], after["fallback"]) == (True, None)
