import json

import pytest
from support.commands import write_config
from support.local import LocalCluster
from support.oracle import prompt_of
from typer.testing import CliRunner

from disagg.cli.commands import app

POOLS = {"prefill": {"block_size": 16}, "decode": {"block_size": 24, "speculative": {"tokens": 3}}}


def explain(tmp_path, model, *flags, **sections):
    config = write_config(tmp_path, model={"name": model}, transfer={"message_size": "2KiB"}, **POOLS | sections)
    return CliRunner().invoke(app, ["explain", str(config), *map(str, flags)])


@pytest.mark.parametrize("architecture", ["kimi_linear", "gemma3_text"])
def test_it_gives_the_bytes_that_a_real_handoff_moves(random_model, tmp_path, architecture):
    model, first = random_model(architecture), prompt_of(30)
    with LocalCluster(model, **POOLS) as cluster:
        cluster.complete(first, 1)
        real = cluster.complete(first + prompt_of(66)).json()["disagg"]
    told = json.loads(explain(tmp_path, model, "--tokens", 96, "--cached", 30, "--json").stdout)
    assert told["decode_cached_tokens"] == real["decode_cached_tokens"] == 24
    assert told["bytes"] == real["kv_bytes"] + real["state_bytes"]
    assert told["messages"] == -(-told["bytes"] // 2048)


def test_it_draws_each_group_and_rank_from_a_folder_with_no_weights(random_model, tmp_path):
    (tmp_path / "config.json").write_bytes((random_model("gemma3_text") / "config.json").read_bytes())
    output = explain(tmp_path, tmp_path, "--tokens", 96, "--cached", 72, prefill={"tensor_parallel": 2}).stdout
    lines = [" ".join(line.split()) for line in output.splitlines()]
    assert "decode ..c#x blocks of 24: 0-1 out of window, 2 cached, 3 sent, 4 trimmed" in lines
    assert "decode ccc#x blocks of 24: 0-2 cached, 3 sent, 4 trimmed" in lines
    assert "1 0 window heads 1, full heads 1 12 KiB 6" in lines


def test_it_says_that_a_vllm_pool_is_not_what_it_draws(kimi, tmp_path):
    result = explain(tmp_path, kimi, "--tokens", 96, "--json", prefill={"engine": "vllm"})
    assert "built-in engine's cache" in result.stderr
    assert json.loads(result.stdout)["cut"] == 95


@pytest.mark.parametrize(
    ("flags", "code", "says"),
    [
        (("--tokens", 1), 0, "with no handoff"),
        (("--tokens", 5000), 2, "--tokens: 5000 is too many, as the model allows 4096"),
        (("--tokens", 10, "--cached", 10), 2, "--cached: 10 is too many"),
    ],
)
def test_lengths_at_the_ends(kimi, tmp_path, flags, code, says):
    result = explain(tmp_path, kimi, *flags)
    assert (result.exit_code, says in result.output) == (code, True)
