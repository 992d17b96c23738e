"""check and verify."""

import json
import os
import textwrap

import pytest
from support.commands import ROOT, run, write_config
from typer.testing import CliRunner

from disagg.cli.commands import app
from disagg.engines.reference.model.random_model import ARCHITECTURES
from disagg.verify.cases import prompt_lengths


def test_check_prints_the_resolved_config(config):
    resolved = json.loads(CliRunner().invoke(app, ["check", str(config), "--json"]).stdout)
    assert (resolved["transfer"]["message_size"], resolved["transfer"]["stall_timeout"]) == (2 * 2**20, 10.0)


def test_verify_puts_the_cut_and_the_prompts_end_on_and_around_each_edge():
    assert prompt_lengths([16, 24], longest=25) == [1, 2, 15, 16, 17, 18, 23, 24, 25]


@pytest.fixture
def config(kimi, tmp_path):
    pools = {"prefill": {"chunk_tokens": 40, "cache_size": "8MiB"}, "decode": {"block_size": 24, "cache_size": "8MiB"}}
    return write_config(tmp_path, model={"name": kimi}, transfer={"path": "tcp"}, **pools)


@pytest.mark.soak
def test_verify_passes_the_shipped_config_that_has_everything_on(tmp_path):
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    result = run("verify", ROOT / "configs" / "everything.yaml", "--json", env=environment)
    report = json.loads(result.stdout)
    assert (result.returncode, report["passed"]) == (0, True)
    assert "RANDOM WEIGHTS" in next(tmp_path.rglob("kimi_linear/config.json")).read_text()
    handoffs = [row for row in report["prompts"] if row["prompt_tokens"] > 1]
    assert {16, 17, 24, 25, 32, 33, 48, 49} <= {row["prompt_tokens"] for row in handoffs}
    assert {(row["transport"], row["bytes_equal"], row["tokens_equal"]) for row in handoffs} == {("shm", True, True)}
    assert any(row["prefill_cached_tokens"] and row["decode_cached_tokens"] for row in handoffs)


@pytest.mark.soak
@pytest.mark.parametrize("ranks", [(1, 1), (2, 1), (1, 4)], ids=str)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_verify_passes_every_architecture(random_model, tmp_path, architecture, ranks):
    prefill = {"tensor_parallel": ranks[0], "chunk_tokens": 40, "cache_size": "8MiB"}
    decode = {"tensor_parallel": ranks[1], "block_size": 24, "cache_size": "8MiB"}
    result = run(
        "verify", write_config(tmp_path, model={"name": random_model(architecture)}, prefill=prefill, decode=decode)
    )
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.soak
def test_verify_exits_1_for_one_bit_that_no_token_would_show(config, tmp_path):
    """The bit is flipped in the decode worker's pool just after the commit."""
    sabotage = """
        import sys
        if "decode" in sys.orig_argv:
            import torch
            from disagg.engines.reference.cache.storage import Storage
            read, flipped = Storage.read, []
            def flip(self, blocks, start, stop):
                if stop == 16 and not flipped:
                    self.tensors["mla"]["keys"].view(torch.int32)[0, blocks["mla"][0], 0, 0, 0] ^= 1
                    flipped.append(True)
                return read(self, blocks, start, stop)
            Storage.read = flip
    """
    (tmp_path / "sitecustomize.py").write_text(textwrap.dedent(sabotage))
    result = run("verify", config, env=os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT / "src")])})
    assert result.returncode == 1
    (failed,) = (line.split() for line in result.stdout.splitlines() if line.rstrip().endswith("FAILED"))
    assert (failed[0], failed[-5], failed[-2]) == ("17", "DIFFER", "equal")
