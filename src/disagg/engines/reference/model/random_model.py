"""Tiny checkpoints of real architectures, with seeded random weights. They test a cache layout; their text is noise."""

import os
import tempfile
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

from disagg.errors import ConfigError

_END = "<|end|>"
_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
_LABEL = "RANDOM WEIGHTS: a seeded, untrained {} model, made by `disagg random-model` for testing. Its output is noise."

_BASE = {
    "vocab_size": 257,  # the bytes, and the end of text
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "initializer_range": 0.1,  # large enough for the context to decide the next token
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": 256,
}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 24,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
}
_WINDOW = {"sliding_window": 40, "head_dim": 16}
_DELTA_NET = {
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}


def _mixed(kind: str) -> dict[str, list[str]]:
    """Three layers of this kind, and one of full attention."""
    return {"layer_types": [kind, kind, "full_attention", kind]}


# What each architecture's config has on top of `_BASE`.
ARCHITECTURES: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": _WINDOW,
    "gemma3_text": {**_WINDOW, **_mixed("sliding_attention")},
    "gpt_oss": {**_WINDOW, **_mixed("sliding_attention"), "num_local_experts": 4, "num_experts_per_tok": 2},
    "deepseek_v3": {
        **_LATENT,
        **_EXPERTS,
        "q_lora_rank": 32,
        "n_routed_experts": 4,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 1,
    },
    "kimi_linear": {
        **_LATENT,
        **_EXPERTS,
        **_mixed("linear_attention"),
        "linear_num_heads": 4,
        "linear_head_dim": 16,
        "num_local_experts": 4,
    },
    "qwen3_5_text": {**_DELTA_NET, **_mixed("linear_attention")},
    "qwen3_next": {
        **_DELTA_NET,
        **_EXPERTS,
        **_mixed("linear_attention"),
        "num_experts": 4,
        "shared_expert_intermediate_size": 32,
    },
    "lfm2": _mixed("conv"),
    "granitemoehybrid": {
        **_mixed("linear_attention"),
        "mamba_n_heads": 8,
        "mamba_d_head": 16,
        "mamba_d_state": 16,
        "mamba_chunk_size": 16,
        "num_local_experts": 4,
        "shared_intermediate_size": 64,
    },
    "nemotron_h": {
        **_EXPERTS,
        "hybrid_override_pattern": "ME*-ME",
        "num_hidden_layers": 6,
        "head_dim": 16,
        "mamba_num_heads": 8,
        "mamba_head_dim": 16,
        "ssm_state_size": 16,
        "n_groups": 2,
        "chunk_size": 16,
        "n_routed_experts": 4,
        "moe_shared_expert_intermediate_size": 32,
    },
}


def write_random_model(architecture: str, folder: Path, seed: int = 0) -> None:
    """The folder appears whole or not at all."""
    if architecture not in ARCHITECTURES:
        raise ConfigError(f'there is no random model of "{architecture}". Choose from {", ".join(ARCHITECTURES)}.')
    transformers.logging.disable_progress_bar()
    label = _LABEL.format(architecture)
    settings = _BASE | ARCHITECTURES[architecture]
    config = transformers.AutoConfig.for_model(architecture, **settings, description=label)
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            draft = Path(scratch, "model")
            model.save_pretrained(draft)
            _byte_tokenizer().save_pretrained(draft)
            (draft / "README.md").write_text(label + "\n")
            os.rename(draft, folder)
    except OSError as error:
        raise ConfigError(f"cannot make the folder {folder}: {error.strerror}.") from None


def _byte_tokenizer() -> Any:
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {symbol: token for token, symbol in enumerate(alphabet)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=_END, chat_template=_TEMPLATE)
