"""A model's files from the Hugging Face hub, all of one commit.

A branch is looked up once, and every file is then asked for by commit. A commit's list of files is kept, so that a
process that is given a commit whose files are here needs no network. The cache's own note of where a branch stands is
what an offline start goes by, so it moves off a snapshot that has weights only to another that has them.
"""

import contextlib
import glob
import json
import logging
import os
import re
import secrets
from pathlib import Path

from disagg.config.schema import ModelConfig, cache_folder
from disagg.engines.checkpoint.formats import CONFIG_FILES, choose_weights, find_weights, small_files
from disagg.errors import SettingError

log = logging.getLogger(__name__)
_COMMIT = re.compile(r"[0-9a-f]{40}")


def fetch(model: ModelConfig, load_format: str | None) -> Path:
    """The snapshot's folder, which is named after its commit. With no `load_format`, no weights are downloaded."""
    repository = _Repository(model.name)
    revision = model.revision or "main"
    try:
        commit, names = repository.look_up(revision)
    except Exception as error:  # the hub's client raises its own errors, its HTTP library's, OSError and ValueError
        return _without_hub(repository, model, load_format, error)

    repository.download(model, commit, small_files(names))
    if load_format:
        try:
            weights = choose_weights(names, repository.snapshot(commit), load_format)
        except ValueError as error:
            raise SettingError("model.name", f"{model.name} {error}") from None
        repository.download(model, commit, weights)
    repository.note_branch(revision, commit)
    return repository.snapshot(commit)


class _Repository:
    """One model, on the hub and in this machine's cache."""

    def __init__(self, name: str) -> None:
        from huggingface_hub import constants

        self._name = name
        self._folder = Path(constants.HF_HUB_CACHE).expanduser() / f"models--{name.replace('/', '--')}"

    def snapshot(self, commit: str) -> Path:
        return self._folder / "snapshots" / commit

    def look_up(self, revision: str) -> tuple[str, list[str]]:
        """Its commit, and the names of that commit's files."""
        from huggingface_hub import constants, model_info

        if _COMMIT.fullmatch(revision):
            with contextlib.suppress(OSError, ValueError, RuntimeError):
                return revision, json.loads(_listing(revision).read_bytes())
        info = model_info(self._name, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        commit = str(info.sha)
        if not _COMMIT.fullmatch(commit):
            raise ValueError("its answer names no commit")
        names = [file.rfilename for file in info.siblings or ()]
        with contextlib.suppress(OSError, RuntimeError):
            _replace(_listing(commit), json.dumps(names))
        return commit, names

    def download(self, model: ModelConfig, commit: str, names: list[str]) -> None:
        from huggingface_hub import snapshot_download

        missing = [name for name in names if not os.path.exists(self.snapshot(commit) / name)]
        if not missing:
            return
        try:
            snapshot_download(self._name, revision=commit, allow_patterns=list(map(glob.escape, missing)))
        except Exception as error:
            raise _explain(model, error) from None
        for name in missing:  # the client may settle for what the cache has
            if not os.path.exists(self.snapshot(commit) / name):
                raise SettingError("model.name", f"the Hugging Face hub did not supply {name} of {model.name}.")

    def cached_commit(self, revision: str) -> str | None:
        if _COMMIT.fullmatch(revision):
            return revision
        try:
            return (self._folder / "refs" / revision).read_text().strip()
        except (OSError, ValueError):
            return None

    def note_branch(self, revision: str, commit: str) -> None:
        noted = self.cached_commit(revision)
        if noted == commit:
            return
        if noted and self.has_weights(noted, "auto") and not self.has_weights(commit, "auto"):
            return
        with contextlib.suppress(OSError):  # a cache may be read-only
            _replace(self._folder / "refs" / revision, commit)

    def has_config(self, commit: str) -> bool:
        return any(os.path.exists(self.snapshot(commit) / name) for name in CONFIG_FILES)

    def has_weights(self, commit: str, load_format: str) -> bool:
        try:
            find_weights(self.snapshot(commit), load_format)
        except ValueError:
            return False
        return True


def _listing(commit: str) -> Path:
    return cache_folder() / "hub-listings-v1" / f"{commit}.json"


def _replace(path: Path, text: str) -> None:
    """In one step, as other processes may be reading it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{secrets.token_hex(8)}")
    try:
        draft.write_text(text)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _without_hub(repository: _Repository, model: ModelConfig, load_format: str | None, error: Exception) -> Path:
    """What the cache has, if that will do."""
    from huggingface_hub.errors import OfflineModeIsEnabled, RevisionNotFoundError

    failure = _explain(model, error)
    commit = repository.cached_commit(model.revision or "main")
    if isinstance(error, RevisionNotFoundError) or not commit or not repository.has_config(commit):
        raise failure from None
    if load_format and not repository.has_weights(commit, load_format):
        raise failure from None
    if not isinstance(error, OfflineModeIsEnabled) and commit != model.revision:
        log.warning("using the cached commit %s of %s, as the hub did not say which is the latest", commit, model.name)
    return repository.snapshot(commit)


def _explain(model: ModelConfig, error: BaseException) -> SettingError:
    from huggingface_hub import constants, errors

    while isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    hub = re.sub(r"//[^/]*@", "//", constants.ENDPOINT)  # without a mirror's password
    login = "set HF_TOKEN or run `hf auth login`"
    if isinstance(error, errors.RevisionNotFoundError):
        return SettingError(
            "model.revision", f'{model.name} has no branch, tag or commit "{model.revision or "main"}".'
        )
    if isinstance(error, errors.GatedRepoError):
        problem = f"{model.name} is gated. Ask for access at {hub}/{model.name}, and {login}."
    elif isinstance(error, errors.RepositoryNotFoundError):
        problem = f"{model.name} is not a folder, nor a model at {hub}. Check its spelling. If it is private, {login}."
    elif isinstance(error, errors.HFValidationError):
        problem = f"{model.name} is not a folder, nor a name on the hub, which is written like Qwen/Qwen3-8B."
    elif isinstance(error, errors.OfflineModeIsEnabled):
        problem = f"{model.name} is not a folder, the hub's cache lacks some or all of it, and HF_HUB_OFFLINE is set."
    elif isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        remedy = f" Check the token: {login}." if status in (401, 403) else ""
        problem = f"{hub} answered {status} {error.response.reason_phrase} for {model.name}.{remedy}"
    elif isinstance(error, OSError) and error.filename:
        problem = f"{model.name} cannot be saved to {error.filename}: {error.strerror}. HF_HOME moves the cache."
    else:
        problem = f"{model.name} is not a folder, and could not be downloaded from {hub}: {_summary(error)}"
    return SettingError("model.name", problem)


def _summary(error: BaseException) -> str:
    """An HTTP library quotes a header that it cannot send, and a URL with its password."""
    text = " ".join(str(error).split())
    text = re.sub(r"Bearer .*", "Bearer (hidden)", text)
    text = re.sub(r"//[^/ ]*@", "//", text)
    return f"{type(error).__name__}: {text}"
