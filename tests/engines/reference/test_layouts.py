"""Prefix caches, drafts, ranks and unequal blocks, alone and together, against generate()."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support.local import LocalCluster
from support.oracle import assert_as_generate, prompt_of
from support.waiting import eventually

from disagg import ConfigError, PeerLostError
from disagg.config.schema import Config
from disagg.engines.checkpoint import Checkpoint
from disagg.engines.reference.model.plan import plan_pair
from disagg.engines.reference.model.random_model import ARCHITECTURES
from disagg.errors import UnavailableError
from disagg.net import wire
from disagg.transfer.link import Link
from disagg.v1.transfer_pb2 import End

DRAFTS = {"speculative": {"method": "ngram", "tokens": 3}}
CANNOT_SPECULATE = ["qwen3_5_text", "qwen3_next", "lfm2", "granitemoehybrid", "nemotron_h"]


def serve(cluster, model, prompt, count=8, **options):
    report = assert_as_generate(model, prompt, cluster.complete(prompt, count, **options), count)
    assert (report["fallback"], report["recomputed_tokens"]) == (None, 1)
    return report


def the_rank():
    (rank,) = (child for child in psutil.Process().children() if child.cmdline()[-1:] == ["rank"])
    return rank


def cached(report):
    return report["prefill_cached_tokens"], report["decode_cached_tokens"]


def total(reports, name):
    return sum(report[name] for report in reports)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_architecture_reuses_prefixes_across_unequal_blocks(random_model, architecture):
    model, drafts = random_model(architecture), {} if architecture in CANNOT_SPECULATE else DRAFTS
    with LocalCluster(model, prefill={"chunk_tokens": 32}, decode={"block_size": 24} | drafts) as cluster:
        first = prompt_of(36)
        reports = [serve(cluster, model, prompt, 10) for prompt in (first, first + prompt_of(40), first + prompt_of(9))]
        behind_the_only_window = architecture == "mistral"
        assert list(map(cached, reports)) == [(0, 0), (32, 0 if behind_the_only_window else 24), (32, 24)]
        assert bool(total(reports, "draft_tokens")) <= bool(drafts)
        assert cluster.is_idle()


@pytest.fixture(scope="module")
def together(kimi):
    prefill = {"tensor_parallel": 2, "block_size": 16, "chunk_tokens": 32}
    with LocalCluster(kimi, prefill=prefill, decode={"block_size": 24} | DRAFTS) as cluster:
        yield cluster


def test_ranks_unequal_blocks_chunks_hits_and_drafts_all_at_once(together, kimi, monkeypatch):
    runner, widths = together.engines["decode-0"].ranks.own.runner, []
    step = runner.step
    monkeypatch.setattr(runner, "step", lambda rows, *a: widths.append({len(r.tokens) for r in rows}) or step(rows, *a))
    shared = prompt_of(100)
    reports = [serve(together, kimi, shared, 8)]
    prompts = [shared[:length] + prompt_of(45, seed) for seed, length in enumerate((100, 97, 96, 70, 64, 50))]
    reports += ThreadPoolExecutor(6).map(lambda prompt: serve(together, kimi, prompt, 96), prompts)

    assert list(map(cached, reports[:4])) == [(0, 0), (96, 96), (96, 96), (96, 96)]
    assert all(min(cached(report)) >= 32 for report in reports[1:])
    assert 0 < total(reports, "accepted_draft_tokens") < total(reports, "draft_tokens")
    assert {1, 4} in widths, "a batch must have mixed drafted and undrafted rows"
    assert together.is_idle()
    assert together.worker("prefill-0")["ranks"] == 2


@pytest.mark.parametrize("length", [2, 15, 16, 17, 23, 24, 25, 48, 49])
def test_the_draft_lookahead_never_travels(together, kimi, length):
    report = serve(together, kimi, prompt_of(length), 6)
    assert report["kv_bytes"] == -(-(length - 1) // 8) * 8 * 128  # whole units of 8 tokens, 128 bytes each


def test_a_one_token_prompt_is_drafted_from_a_clean_slot(together, kimi):
    assert serve(together, kimi, [7], 30)["handoff_id"] is None


def test_drafts_do_not_change_a_seeded_sample(together, kimi):
    options = {"temperature": 0.3, "seed": 5}
    with LocalCluster(kimi) as plain:
        replies = [cluster.complete(prompt_of(200), 120, **options).json() for cluster in (plain, together)]
    assert replies[1]["disagg"]["accepted_draft_tokens"]
    assert replies[0]["choices"][0]["token_ids"] == replies[1]["choices"][0]["token_ids"]


def test_salts_separate_tenants_on_both_sides(together, kimi):
    reports = [serve(together, kimi, prompt_of(50, "salted"), cache_salt=salt) for salt in ("a", "b", "a")]
    assert list(map(cached, reports)) == [(0, 0), (0, 0), (48, 48)]
    assert [report["kv_bytes"] for report in reports] == [56 * 128, 56 * 128, 8 * 128]


def test_a_worker_that_loses_a_rank_stops_and_its_requests_fall_back(together, kimi):
    os.kill(the_rank().pid, signal.SIGKILL)
    error = together.await_exit("prefill-0")
    assert isinstance(error, UnavailableError)
    assert "rank 1 exited with status -9" in str(error)
    assert assert_as_generate(kimi, prompt_of(30), together.complete(prompt_of(30)))["fallback"]
    assert together.is_idle()


@pytest.mark.soak
def test_decode_ranks_with_sharded_heads_commit_as_one(random_model, monkeypatch):
    model = random_model("gemma3_text")
    quick = {"transfer": {"stall_timeout": "4s"}, "recovery": {"resume_timeout": "1s"}}
    with LocalCluster(model, decode={"tensor_parallel": 2, "block_size": 8} | DRAFTS, **quick) as cluster:
        assert cached(serve(cluster, model, prompt_of(30), 20)) == (0, 0)

        with monkeypatch.context() as patch:  # rank 0 gets all its bytes and its seal; rank 1 gets an error
            end, lost = Link.end, End(failure=wire.encode_failure(PeerLostError("injected")))
            patch.setattr(Link, "end", lambda link, stream, note: end(link, stream, lost if link.peer_rank else note))
            report = assert_as_generate(model, prompt_of(33), cluster.complete(prompt_of(33)))
        assert (report["recomputed_tokens"], report["transport"]) == (33, None)
        assert "injected" in report["fallback"]
        assert serve(cluster, model, prompt_of(33))["decode_cached_tokens"] == 32
        eventually(cluster.is_idle)

        os.kill(the_rank().pid, signal.SIGSTOP)
        assert cluster.complete(prompt_of(9)).status_code >= 500
        assert "rank 1 fell silent" in str(cluster.await_exit("decode-0"))


def test_drafts_leave_a_bfloat16_kda_models_logits_alone(kimi):
    half, answers = {"model": {"dtype": "bfloat16"}, "prefill": {"prefix_cache": False}}, []
    for drafts in ({}, DRAFTS):
        with LocalCluster(kimi, decode=drafts, **half) as cluster:
            answers.append(cluster.complete(prompt_of(40), 12).json()["choices"][0])
    assert answers[0]["token_ids"] == answers[1]["token_ids"]
    assert answers[0]["logprobs"]["token_logprobs"] == pytest.approx(answers[1]["logprobs"]["token_logprobs"], abs=1e-3)


def test_three_shared_blocks_of_five_leave_two_and_the_whole_state_to_move(kimi):
    with LocalCluster(kimi) as cluster:
        first = prompt_of(81)
        whole, partial = (serve(cluster, kimi, prompt) for prompt in (first, first[:48] + prompt_of(33)))
    assert (partial["kv_bytes"], partial["state_bytes"]) == (whole["kv_bytes"] * 2 // 5, whole["state_bytes"])


def test_a_window_of_two_blocks_is_all_that_moves_at_every_edge(random_model):
    model, pools = random_model("mistral"), {"block_size": 20}
    with LocalCluster(model, prefill=pools, decode=pools) as cluster:
        moved = {n: serve(cluster, model, prompt_of(n), 3)["kv_bytes"] // (20 * 1024) for n in (41, 42, 59, 60, 61, 62)}
    assert moved == {41: 2, 42: 3, 59: 3, 60: 2, 61: 2, 62: 3}


def test_a_next_turn_goes_on_from_a_checkpoint_of_replayed_state(kimi):
    with LocalCluster(kimi, decode=DRAFTS, routing={"local_prefill_tokens": 4096}) as cluster:
        prompt = prompt_of(150)
        answer = cluster.complete(prompt, 70).json()["choices"][0]["token_ids"]
        report = assert_as_generate(kimi, prompt + answer, cluster.complete(prompt + answer))
    assert (report["decode_cached_tokens"], report["recomputed_tokens"]) == (208, 12)


def test_a_pair_with_no_plan_shows_in_status_while_the_others_serve(kimi, random_model):
    with LocalCluster(kimi) as cluster:
        others = {
            "half": {"name": str(kimi), "dtype": "bfloat16"},
            "retrained": {"name": str(random_model("kimi_linear", 1))},
        }
        for name, model in others.items():
            cluster.add_worker("prefill", name, Config(**cluster.config.model_dump() | {"model": model}))
        pairs = eventually(lambda: len(found := cluster.status()["incompatible"]) == 2 and found)
        assert {serve(cluster, kimi, prompt_of(9, seed))["prefill_worker"] for seed in range(4)} == {"prefill-0"}
    by_name = {pair["prefill"]: pair for pair in pairs}
    assert by_name["retrained"]["field"] == "weights"
    assert [by_name["half"][key] for key in ("field", "found", "expected")] == [
        "state.conv_0.dtype",
        "bfloat16 on the source",
        "float32 as on the destination",
    ]


@pytest.mark.parametrize(
    ("architecture", "sections", "says"),
    [
        *((name, {"decode": DRAFTS}, f"decode.speculative: {name} cannot speculate") for name in CANNOT_SPECULATE),
        ("llama", {"decode": {"tensor_parallel": 3}}, "decode.tensor_parallel: 3 ranks .* Choose from 1, 2, 4"),
        (
            "kimi_linear",
            {"prefill": {"tensor_parallel": 2}, "decode": {"tensor_parallel": 3}},
            "is 2 .* destination's 3",
        ),
    ],
)
def test_what_cannot_work_is_refused_at_start_by_name(random_model, architecture, sections, says):
    config = Config(model={"name": str(random_model(architecture))}, **sections)
    with pytest.raises(ConfigError, match=says):
        plan_pair(Checkpoint(config.model, weights=False), config)
