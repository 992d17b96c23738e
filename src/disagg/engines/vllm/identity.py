"""Names what a vLLM server's cached values depend on, so that it pairs only with workers whose values are the same."""

import json
from typing import Any

from disagg.config.schema import ModelConfig
from disagg.engines.checkpoint import Checkpoint
from disagg.errors import ConfigError, SettingError

_AS_IN_TRANSFORMERS = ("llama",)  # model types whose cached values have been compared with the reference engine's
_MEDIA_SETTINGS = ("mm_processor_kwargs", "media_io_kwargs", "video_pruning_rate")


def find_checkpoint(vllm_config: Any, *, weights: bool) -> Checkpoint:
    model = vllm_config.model_config
    dtype: Any = str(model.dtype).removeprefix("torch.")
    commit = getattr(model.revision, "resolved", None)  # that vLLM loaded; its branch may have moved since
    config = ModelConfig(name=model.model, revision=commit or model.revision, dtype=dtype)
    try:
        return Checkpoint(config, weights=weights, load_format=vllm_config.load_config.load_format)
    except SettingError as error:
        message = f"disagg's connector cannot identify the model: {error.problem}"
        if weights:
            message += " To name them instead, set `weights` in kv_connector_extra_config."
        raise ConfigError(message) from None


def identify_model(vllm_config: Any, weights: str | None) -> tuple[str, dict[str, str]]:
    """A layout's `weights` and `settings`. `weights` is the user's name for them, if there is one."""
    if vllm_config.load_config.load_format == "dummy":
        weights = "dummy"
    checkpoint = find_checkpoint(vllm_config, weights=not weights)
    settings = {**checkpoint.settings, "dtype": checkpoint.dtype, **_engine_settings(vllm_config)}
    return weights or checkpoint.weights_digest(), settings


def _engine_settings(vllm_config: Any) -> dict[str, str]:
    """What makes vLLM's cached values differ from another engine's on the same checkpoint."""
    model = vllm_config.model_config
    settings = {}
    if model.hf_text_config.model_type not in _AS_IN_TRANSFORMERS:
        settings["engine"] = "vllm"
    if model.quantization:
        settings["quantization"] = model.quantization
    if model.hf_overrides:
        settings["hf_overrides"] = json.dumps(model.hf_overrides, sort_keys=True, default=repr)
    if vllm_config.cache_config.cache_dtype != "auto":
        settings["kv_cache_dtype"] = vllm_config.cache_config.cache_dtype
    return settings | _media_settings(vllm_config)


def _media_settings(vllm_config: Any) -> dict[str, str]:
    """A server's own ways with images and the like, which vLLM's hash of an item may leave out."""
    media = vllm_config.model_config.multimodal_config
    values = {name: getattr(media, name, None) for name in _MEDIA_SETTINGS}
    values["enable_tower_connector_lora"] = getattr(vllm_config.lora_config, "enable_tower_connector_lora", None)
    return {name: json.dumps(value, sort_keys=True, default=repr) for name, value in values.items() if value}
