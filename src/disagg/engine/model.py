"""Loads a transformers model, and calls it the same way whatever its architecture and version."""

import inspect
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

import torch
import transformers
from transformers.distributed import DistributedConfig

from disagg.checkpoint import Checkpoint
from disagg.engine.parallel import WHOLE, Sharding
from disagg.errors import ConfigError, SettingError

DEFAULT_CONTEXT = 2**17  # for a config that states none, as is usual for recurrent models


@contextmanager
def refusing(checkpoint: Checkpoint, problem: str) -> Iterator[None]:
    """Model code can raise anything. Report it as a fault of the `model.name` setting."""
    try:
        yield
    except SettingError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        raise SettingError("model.name", f"{checkpoint.name} {problem} ({cause}).") from error


class Model:
    def __init__(self, module: Any) -> None:
        self.module = module.eval().requires_grad_(False)
        self.config = module.config.get_text_config()
        self.dtype: torch.dtype = module.dtype
        self.device: torch.device = module.device
        self.vocab_size: int = self.config.vocab_size
        self.layer_types: list[str] = list(getattr(self.config, "layer_types", None) or ())
        eos = module.generation_config.eos_token_id
        self.eos = frozenset([eos] if isinstance(eos, int) else eos or ())
        # A version that knows only the older name takes the newer one and ignores it.
        self._cache_name = "cache" if "cache" in inspect.signature(module.forward).parameters else "past_key_values"

    @classmethod
    def load(cls, checkpoint: Checkpoint, sharding: Sharding = WHOLE, rank: int = 0, device: str = "cpu") -> Self:
        """With several ranks, all must have joined their group and call this together."""
        _hush()
        _check_architecture(checkpoint)
        options: dict[str, Any] = {"device_map": device}
        if sharding.ranks > 1:  # `join_group` has chosen the device
            options = {"distributed_config": DistributedConfig(tp_size=sharding.ranks, tp_plan=sharding.plan)}
        with refusing(checkpoint, "could not be loaded as a causal language model"):
            module, report = transformers.AutoModelForCausalLM.from_pretrained(
                checkpoint.folder,
                dtype=getattr(torch, checkpoint.dtype),
                trust_remote_code=False,
                use_safetensors=True,  # never a pickle
                output_loading_info=True,
                **options,
            )
            sharding.pick_heads(module, rank)
        if missing := sorted(report["missing_keys"]):  # transformers would make them up, differently in each worker
            raise SettingError(
                "model.name", f"{checkpoint.name} lacks {len(missing)} weights, {missing[0]} among them."
            )
        if sharding.ranks > 1 and module.device != torch.device(device):
            problem = f"transformers put rank {rank} on {module.device}, not {device}"
            raise ConfigError(f"{problem}. To use several ranks on the CPU, hide the GPUs with CUDA_VISIBLE_DEVICES=.")
        return cls(module)

    @classmethod
    def outline(cls, checkpoint: Checkpoint) -> Self:
        """The model on the meta device: it has every shape and no weights."""
        _hush()
        _check_architecture(checkpoint)
        with refusing(checkpoint, "could not be built as a causal language model"), torch.device("meta"):
            config = transformers.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
            module = transformers.AutoModelForCausalLM.from_config(
                config,
                dtype=getattr(torch, checkpoint.dtype),
                trust_remote_code=False,
                experts_implementation="batched_mm",  # the others branch on values
            )
        return cls(module)

    @property
    def context(self) -> int:
        """The most tokens in a sequence."""
        rope = getattr(self.config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":  # past this it changes frequencies, which spoils what is cached
            return int(rope["original_max_position_embeddings"])
        return int(getattr(self.config, "max_position_embeddings", None) or DEFAULT_CONTEXT)

    @torch.inference_mode()
    def forward(
        self,
        ids: torch.Tensor,
        cache: Any,
        positions: torch.Tensor | None = None,
        masks: Mapping[int, torch.Tensor] | None = None,
        keep: int = 1,
    ) -> tuple[torch.Tensor, Any]:
        """The logits of each row's last `keep` tokens, on the host, and the cache. `masks` is by attention layer."""
        mask: Any = next(iter(masks.values())) if masks else None
        if masks is not None and len(set(self.layer_types)) > 1:
            mask = {kind: masks.get(layer) for layer, kind in enumerate(self.layer_types)}
        ids, positions = ids.to(self.device), None if positions is None else positions.to(self.device)
        arguments = {"position_ids": positions, "attention_mask": mask, self._cache_name: cache}
        output = self.module(ids, use_cache=True, logits_to_keep=keep, **arguments)
        logits = output.logits[:, -keep:].float()
        return logits if logits.is_meta else logits.cpu(), getattr(output, self._cache_name, None)


def _check_architecture(checkpoint: Checkpoint) -> None:
    """transformers' own errors would advise options that this engine does not have."""
    remedy = "Set engine: vllm in both pools"
    if not (checkpoint.folder / "config.json").exists():
        problem = "is in Mistral's own format, which the built-in engine does not read"
        raise SettingError("model.name", f"{checkpoint.name} {problem}. {remedy}.")
    model_type = json.loads(checkpoint.settings.get("config.model_type", "null"))
    if "config.auto_map" in checkpoint.settings and str(model_type) not in transformers.CONFIG_MAPPING:
        problem = "is built by its own Python code, which the built-in engine never runs"
        raise SettingError("model.name", f"{checkpoint.name} {problem}. {remedy}, and model.trust_remote_code.")


def _hush() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
