"""A config gets a plan whose sizes follow from it, or a refusal that names what is unsupported."""

import json

import pytest

from disagg import ConfigError
from disagg.config.schema import ModelConfig, PoolConfig
from disagg.engines.checkpoint import Checkpoint
from disagg.engines.reference.model.plan import plan_cache


def plan(folder, **config):
    (folder / "config.json").write_text(json.dumps(config))
    checkpoint = Checkpoint(ModelConfig(name=str(folder), dtype="bfloat16"), weights=False)
    return plan_cache(checkpoint, PoolConfig(block_size=8), "prefill")


def test_layers_that_are_only_an_mlp_or_experts_take_no_room(tmp_path):
    mamba = {"mamba_num_heads": 6, "mamba_head_dim": 10, "ssm_state_size": 12, "n_groups": 2, "conv_kernel": 4}
    attention = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 14}
    layout = plan(tmp_path, model_type="nemotron_h", hybrid_override_pattern="MEM*-M*E", **mamba, **attention).layout
    conv_bytes = (6 * 10 + 2 * 2 * 12) * 4 * 2
    state_bytes = 6 * 10 * 12 * 4  # in float32
    assert {group.name: (group.layers, layout.block_bytes(group)) for group in layout.groups} == {
        "state": ((0, 2, 5), 3 * (conv_bytes + state_bytes)),
        "full": ((3, 6), 2 * 8 * (2 * 2 * 14 * 2)),
    }


@pytest.mark.parametrize(
    ("config", "says"),
    [
        (
            {"model_type": "deepseek_v4", "num_hidden_layers": 4, "compress_ratios": [0, 4, 128, 4]},
            "cache type in its 2 compressed_sparse_attention and 1 heavily_compressed_attention layers",
        ),
        ({"model_type": "deepseek_v32", "num_hidden_layers": 2}, r"cache type in its 2 \w+_attention layers"),
        ({"model_type": "llama4_text", "num_hidden_layers": 4}, "cache type in its 3 chunked_attention layers"),
        ({"model_type": "falcon_h1", "num_hidden_layers": 2}, "cache type in its 2 hybrid layers"),
        ({"model_type": "qwen3_vl"}, 'no causal language model of the type "qwen3_vl"'),
        ({"model_type": "new", "auto_map": {"AutoConfig": "own.Config"}}, 'no causal language model of the type "new"'),
        ({"hidden_size": 8}, "has no model_type"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_is_unsupported_is_named(tmp_path, config, says):
    with pytest.raises(ConfigError, match=f"model.name: .*{says}"):
        plan(tmp_path, **config)
