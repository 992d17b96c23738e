"""Finds a model's files, and names what is in them. It loads nothing, so every process can use it."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import xxhash

from disagg.config.schema import ModelConfig, cache_folder
from disagg.errors import SettingError

RANDOM = "random:"
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja"]
_IRRELEVANT = {"transformers_version", "_name_or_path", "dtype", "torch_dtype", "use_cache"}


class Checkpoint:
    """A local folder with a model's config. With `weights`, it has the weights too."""

    def __init__(self, model: ModelConfig, *, weights: bool) -> None:
        self.name, self.dtype = model.name, model.dtype
        self.folder = _locate(model, weights)
        try:
            config: dict[str, Any] = dict(json.loads((self.folder / "config.json").read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise _bad_model(f"{model.name} has no readable config.json: {error}") from None
        # Two workers' caches can differ wherever these do.
        self.settings = {
            f"config.{key}": json.dumps(value, sort_keys=True)
            for key, value in config.items()
            if key not in _IRRELEVANT
        }
        if weights and not self._weight_files():
            raise _bad_model(f"{model.name} has no .safetensors weights.")

    @property
    def config_digest(self) -> str:
        return xxhash.xxh3_64_hexdigest(json.dumps(self.settings, sort_keys=True).encode())

    def weights_digest(self) -> str:
        """Of their bytes, so that two copies of a checkpoint pair and two fine-tunes of one do not."""
        digest = xxhash.xxh3_128()
        for path in self._weight_files():
            with path.open("rb") as file:
                while piece := file.read(2**22):
                    digest.update(piece)
        return digest.hexdigest()

    def _weight_files(self) -> list[Path]:
        return sorted(self.folder.glob("model*.safetensors"))


def _bad_model(problem: str) -> SettingError:
    return SettingError("model.name", problem)


def _locate(model: ModelConfig, weights: bool) -> Path:
    if model.name.startswith(RANDOM):
        return _random_model(model.name.removeprefix(RANDOM))
    if os.path.isdir(folder := os.path.expanduser(model.name)):
        return Path(folder)
    if model.name.startswith(("/", ".", "~")) or model.name.count("/") > 1 or os.path.exists(folder):
        raise _bad_model(f"there is no folder {os.path.abspath(folder)}.")

    import huggingface_hub

    patterns = [*_SMALL_FILES, "model*.safetensors"] if weights else _SMALL_FILES
    try:
        return Path(
            huggingface_hub.snapshot_download(
                model.name, revision=model.revision, allow_patterns=patterns, ignore_patterns=["*/*"]
            )
        )
    except Exception as error:  # the hub's client raises its own errors, its HTTP library's, OSError and ValueError
        cause = str(error).strip().partition("\n")[0]
        raise _bad_model(f"{model.name} is not a folder, and the Hugging Face hub did not supply it: {cause}") from None


def _random_model(architecture: str) -> Path:
    folder = cache_folder() / "random-models-v1" / architecture
    if not architecture.isidentifier():
        raise _bad_model(f'"{architecture}" is not the name of an architecture. Write it like random:kimi_linear.')
    if not folder.is_dir():  # in a child, since making it takes torch
        command = [sys.executable, "-P", "-m", "disagg", "random-model", architecture, str(folder)]
        child = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        if not folder.is_dir():  # another process may have made it first
            raise _bad_model(child.stderr.strip().rpartition("\n")[2])
    return folder
