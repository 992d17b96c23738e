"""Paged, chunked and ragged steps against transformers' own cache."""

import json
import shutil

import pytest
import torch
import transformers
from support.oracle import generate, prompt_of

from disagg import ConfigError
from disagg.config.schema import ModelConfig, PoolConfig
from disagg.engines.checkpoint import Checkpoint
from disagg.engines.reference.cache.block_table import BlockTable
from disagg.engines.reference.cache.paged import PagedCache
from disagg.engines.reference.cache.storage import Storage
from disagg.engines.reference.model.baseline import check_paging
from disagg.engines.reference.model.loading import Model
from disagg.engines.reference.model.plan import plan_cache
from disagg.engines.reference.model.random_model import ARCHITECTURES
from disagg.engines.reference.model.runner import Row, Runner

POOL = PoolConfig(block_size=8, cache_size="2MiB")


def checkpoint(folder):
    return Checkpoint(ModelConfig(name=str(folder)), weights=True)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_ragged_batch_on_a_poisoned_pool_equals_generate(random_model, architecture):
    assert_paged_as_generate(random_model(architecture))


def test_layers_that_read_the_cache_of_others_take_no_room_and_equal_generate(tmp_path):
    sizes = {"vocab_size": 257, "hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "global_head_dim": 32}
    config = transformers.AutoConfig.for_model(
        "gemma4_text",
        **sizes,
        num_hidden_layers=4,
        layer_types=["sliding_attention", "full_attention"] * 2,
        num_kv_shared_layers=2,
        sliding_window=40,
        num_attention_heads=4,
        num_key_value_heads=2,
        hidden_size_per_layer_input=0,
        initializer_range=0.1,
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    groups = plan_cache(checkpoint(tmp_path), POOL, "decode").layout.groups
    assert {group.name: group.layers for group in groups} == {"window": (0,), "full": (1,)}
    assert_paged_as_generate(tmp_path)


def test_kimi_k2_runs_as_the_deepseek_v3_that_it_is(random_model, tmp_path):
    original = random_model("deepseek_v3")
    config = shutil.copytree(original, tmp_path / "model") / "config.json"
    own_code = {"model_type": "kimi_k2", "auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}}
    config.write_text(json.dumps(json.loads(config.read_text()) | own_code))
    assert_paged_as_generate(config.parent, original)


def assert_paged_as_generate(folder, original=None):
    source = checkpoint(folder)
    storage = Storage(plan_cache(source, POOL, "decode").layout, poison=True)
    cache = PagedCache(storage.layout, 8, storage)
    runner, prompts = Runner(Model.load(source), storage), [prompt_of(length) for length in (1, 16, 39, 70)]
    expected = [generate(original or folder, prompt, 12) for prompt in prompts]
    sequences = [(BlockTable(), list(prompt)) for prompt in prompts]

    def step(rows, length):
        assert all(cache.claim(table, table.computed, table.computed + length) for table, _ in rows)
        logits = runner.step([Row(t.blocks, t.computed, ids[t.computed :][:length]) for t, ids in rows])[:, 0]
        for table, ids in rows:
            cache.advance(table, ids, table.computed + length)
        return logits.log_softmax(-1)

    for table, ids in sequences:
        while (left := len(ids) - 1 - table.computed) > 0:
            step([(table, ids)], min(left, 27))
    for index in range(12):
        for (_, ids), row, (tokens, logprobs) in zip(sequences, step(sequences, 1), expected, strict=True):
            torch.testing.assert_close(row, logprobs[index], atol=1e-3, rtol=0)
            ids.append(int(row.argmax()))
            assert ids[-1] == tokens[index]

    cache.audit(table for table, _ in sequences)
    for group in cache.layout.groups:
        if group.window:  # 81 tokens are computed, and the next sees from token 42 on
            assert len(sequences[-1][0].held(group.name)) == 6


def test_kimi_linear_caches_mla_latents_and_a_kda_seed(kimi):
    groups = plan_cache(checkpoint(kimi), POOL, "prefill").layout.groups
    assert {g.kind: {t.name: (t.heads, t.axes) for t in g.tensors} for g in groups} == {
        "mla": {"keys": (1, {"dim": 24}), "values": (1, {"dim": 8})},
        "state": {"conv_0": (1, {"channel": 192, "column": 4}), "recurrent_0": (4, {"k": 16, "v": 16})},
    }


def test_a_random_checkpoint_says_so_and_depends_on_its_seed_alone(kimi, random_model):
    assert "RANDOM WEIGHTS" in (kimi / "README.md").read_text()
    again, other = random_model("kimi_linear", seed=0), random_model("kimi_linear", seed=1)
    assert again != kimi
    assert checkpoint(kimi).weights_digest() == checkpoint(again).weights_digest() != checkpoint(other).weights_digest()


def test_a_model_that_ignores_our_positions_is_refused(random_model):
    source = checkpoint(random_model("llama"))
    model = Model.load(source)
    model.module.model.register_forward_pre_hook(lambda _, a, k: (a, k | {"position_ids": None}), with_kwargs=True)
    with pytest.raises(ConfigError, match="cannot run on a paged pool"):
        check_paging(source, model, plan_cache(source, POOL, "prefill"))


def test_a_checkpoint_that_lacks_weights_is_refused(random_model, tmp_path):
    config = shutil.copytree(random_model("llama"), tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_hidden_layers": 5}))
    with pytest.raises(ConfigError, match="lacks 9 weights"):
        Model.load(checkpoint(config.parent))
