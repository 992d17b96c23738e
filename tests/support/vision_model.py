"""A tiny Idefics3 with seeded random weights, a chat template with tools and thinking, and a LoRA adapter for it."""

import base64
import io
import json

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file
from support.oracle import SMOL

CONTEXT = 1024
_WIDTH = 128
_LAYERS = 2
_IMAGE_SIDE = 64  # in pixels; an image takes 64 tokens, and so spans blocks
_RANK = 8
_TEMPLATE = """
{%- for message in messages -%}
    {{- '<|im_start|>' + message.role + '\\n' -}}
    {%- for part in message.content -%}
        {{- '<image>' if part.type == 'image' else part.text -}}
    {%- endfor -%}
    {%- for call in message.tool_calls or [] -%}
        {{- '<tool_call>' + call.function | tojson + '</tool_call>' -}}
    {%- endfor -%}
    {%- if loop.first -%}
        {{- '\\nTools: ' + tools | tojson if tools -}}
        {{- '\\nDocuments: ' + documents | tojson if documents -}}
        {{- '\\nAnswer in ' + language + '.' if language -}}
    {%- endif -%}
    {{- '<|im_end|>\\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}
    {{- '<|im_start|>assistant\\n<think>' -}}
    {{- '</think>' if not enable_thinking -}}
{%- endif -%}
"""


def write_model(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.add_tokens(["<global-img>"], special_tokens=True)
    tokenizer.chat_template = _TEMPLATE
    side = {"longest_edge": _IMAGE_SIDE}
    images = transformers.Idefics3ImageProcessorPil(size=side, max_image_size=side)
    processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=64, chat_template=_TEMPLATE)
    processor.save_pretrained(folder)

    sizes = {"hidden_size": _WIDTH, "intermediate_size": _WIDTH, "num_hidden_layers": _LAYERS, "num_attention_heads": 4}
    text = transformers.LlamaConfig(
        **sizes,
        architectures=["LlamaForCausalLM"],
        num_key_value_heads=2,
        vocab_size=len(tokenizer),
        max_position_embeddings=CONTEXT,
        initializer_range=0.1,  # large enough that every token of the prompt bears on the answer
        eos_token_id=tokenizer.eos_token_id,
    )
    config = transformers.Idefics3Config(
        text_config=text,
        vision_config=sizes | {"image_size": _IMAGE_SIDE, "patch_size": 4},
        image_token_id=processor.image_token_id,
        scale_factor=2,
        pad_token_id=tokenizer.pad_token_id,
    )
    torch.manual_seed(0)
    model = transformers.Idefics3ForConditionalGeneration(config)
    _discourage_blanks(model, tokenizer)
    model.save_pretrained(folder)


@torch.no_grad()
def _discourage_blanks(model, tokenizer):
    """JSON allows white space without end, which random weights would write. Channel 0 becomes a bias against it."""
    text = model.model.text_model
    text.embed_tokens.weight[:, 0] = 0.1
    for layer in text.layers:
        layer.self_attn.o_proj.weight[0] = 0
        layer.mlp.down_proj.weight[0] = 0
    blanks = [token for token in range(len(tokenizer)) if tokenizer.decode([token]).isspace()]
    model.lm_head.weight[blanks, 0] = -200


def write_adapter(folder):
    """It changes keys and values, so a handoff from the base model would give another answer."""
    outputs = {"q_proj": _WIDTH, "k_proj": _WIDTH // 2, "v_proj": _WIDTH // 2}
    generator = torch.Generator().manual_seed(0)
    weights = {}
    for layer in range(_LAYERS):
        for module, width in outputs.items():
            name = f"base_model.model.model.text_model.layers.{layer}.self_attn.{module}"
            weights[f"{name}.lora_A.weight"] = 0.2 * torch.randn(_RANK, _WIDTH, generator=generator)
            weights[f"{name}.lora_B.weight"] = 0.2 * torch.randn(width, _RANK, generator=generator)
    settings = {"peft_type": "LORA", "r": _RANK, "lora_alpha": _RANK, "target_modules": list(outputs)}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(settings))


def serving_arguments(adapter):
    """For `vllm serve`."""
    return [
        *("--served-model-name", "tiny", "acme/tiny-alias"),
        f"--max-model-len={CONTEXT}",
        "--enable-lora",
        f"--lora-modules=pirate={adapter}",
        "--enable-auto-tool-choice",
        "--tool-call-parser=hermes",
        "--reasoning-parser=qwen3",
        '--default-chat-template-kwargs={"enable_thinking": false}',
        '--limit-mm-per-prompt={"image": 2}',
    ]


def png(seed):
    """Noise, in base 64."""
    pixels = np.random.default_rng(seed).integers(0, 256, (_IMAGE_SIDE, _IMAGE_SIDE, 3), dtype=np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()
