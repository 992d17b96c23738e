"""`disagg verify` on GPUs."""

import json

import pytest
from support.commands import run, write_config
from support.gpus import needs_gpus

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900)]


@pytest.mark.parametrize("architecture", ["kimi_linear", "gemma3_text"])
@pytest.mark.parametrize(
    ("prefill", "decode"),
    [
        pytest.param(prefill, decode, marks=needs_gpus(1 + max(prefill + decode)), id=f"{prefill} to {decode}")
        for prefill, decode in (
            ([0], [0]),
            ([0], [1]),
            ([0, 1], [0]),
            ([0], [0, 1]),
            ([0, 1], [2, 3]),
            ([0, 1, 2, 3], [4, 5]),
        )
    ],
)
def test_pools_on_gpus_agree_with_one_process(random_model, tmp_path, architecture, prefill, decode):
    pools = [{"devices": [f"cuda:{i}" for i in gpus], "tensor_parallel": len(gpus)} for gpus in (prefill, decode)]
    config = write_config(
        tmp_path,
        model={"name": random_model(architecture)},
        prefill=pools[0] | {"chunk_tokens": 40},
        decode=pools[1] | {"block_size": 24, "speculative": {"tokens": 3}},
        transfer={"path": "cuda_ipc", "stall_timeout": "60s"},
    )
    result = run("verify", config, "--json")
    assert result.returncode == 0, result.stdout + result.stderr
    assert {row["transport"] for row in json.loads(result.stdout)["prompts"]} == {None, "cuda_ipc"}
