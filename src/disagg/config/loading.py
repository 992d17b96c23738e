"""Reads a config file, and remembers where each key came from so that any later error can point there."""

import difflib
import functools
import re
import typing
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml.nodes import MappingNode, Node

from disagg.config.environment import expand
from disagg.config.schema import SECRET_KEYS, Config, Section
from disagg.config.values import literal_secret
from disagg.config.yaml import anchor_holders, fold, read_file, read_yaml
from disagg.errors import ConfigError, DisaggError, SettingError


class Loaded(BaseModel):
    """A config with its origins. It survives JSON, so child processes report errors as their launcher would."""

    model_config = ConfigDict(hide_input_in_errors=True)

    config: Config = Field(default=Config(), repr=False)
    file: str | None = None
    origins: dict[str, str] = {}  # dotted key: "file:line", or the flag that set it
    secrets: dict[str, str] = Field(default={}, repr=False)  # the expanded variables that nothing may show, by name

    def describe(self, error: DisaggError) -> str:
        if not isinstance(error, SettingError) or error.key.startswith("--"):
            return self._conceal(str(error))
        problem = self._conceal(error.problem)
        if error.key in self.origins:
            return f"{self.origins[error.key]}: {error.key}: {problem}"
        return f"{self.file + ': ' if self.file else ''}{error.key} (the default): {problem}"

    def without_secrets(self) -> dict[str, Any]:
        """The config as JSON's types, to be shown."""
        data: dict[str, Any] = _map_texts(self.config.model_dump(mode="json"), lambda _, text: self._conceal(text))
        for key in SECRET_KEYS:
            section, _, name = key.partition(".")
            if data[section][name]:
                data[section][name] = "(hidden)"
        return data

    def _conceal(self, text: str) -> str:
        for name, value in self.secrets.items():
            text = re.sub(rf"(?<![^\W_]){re.escape(value)}(?![^\W_])", f"${{{name}}}", text)
        return text

    def override(self, values: Mapping[str, object], origin: str | None = None) -> "Loaded":
        """A copy with some dotted keys set. With no `origin`, errors about them still point where they did.

        The values are taken as they are: nothing in them is expanded.
        """
        data = self.config.model_dump()
        for key, value in values.items():
            section, _, name = key.partition(".")
            data[section][name] = _as_literal(key, value)
        origins = self.origins | (dict.fromkeys(values, origin) if origin else {})
        return self.model_copy(update={"config": _validate(data, self.file, origins), "origins": origins})


def load_config(path: Path | None) -> Loaded:
    """With no path, every key has its default."""
    if path is None:
        return Loaded()
    data, tree = read_yaml(read_file(path, str(path), "a config file"), str(path))
    # A misspelt section may have an anchor too, and must not be dropped in silence.
    holders = {key for key in anchor_holders(tree) if not difflib.get_close_matches(key, Config.model_fields, 1, 0.85)}
    origins = {key: f"{path}:{line}" for key, line in _key_lines(tree, Config)}
    if isinstance(data, dict):
        data = {key: value for key, value in data.items() if fold(key) not in holders and not str(key).startswith("x-")}
    expander = _Expander(str(path), origins)
    data = expander.expand(_fold_keys(data, Config))
    config = _validate(data, str(path), origins, expander.written)
    return Loaded(config=config, file=str(path), origins=origins, secrets=expander.secrets)


class _Expander:
    """Expands the references to the environment in one file's values."""

    def __init__(self, file: str, origins: Mapping[str, str]) -> None:
        self._file = file
        self._origins = origins
        self._problems: list[str] = []
        self.written: dict[tuple[str, str], str] = {}  # the file's text, by its key and what it became
        self.secrets: dict[str, str] = {}

    def expand(self, data: Any) -> Any:
        expanded = _map_texts(data, self._expand_text)
        if self._problems:
            raise ConfigError("\n".join(self._problems))
        return expanded

    def _expand_text(self, key: str, text: str) -> object:
        owner = "transfer.ucx" if key.startswith("transfer.ucx.") else key
        if not _holds_a_value(owner):  # it is about to be refused
            return text
        try:
            # vLLM takes chat templates as arguments.
            expansion = expand(text, is_secret=key in SECRET_KEYS, allow_templates=key.endswith(".vllm_args"))
        except ValueError as error:
            self._problems.append(f"{self._origins.get(owner, self._file)}: {key}: {error}")
            return text
        self.written[key, expansion.text] = text
        self.secrets |= expansion.secrets
        return _as_literal(key, expansion.text)


def _map_texts(data: Any, change: Callable[[str, str], object], key: str = "") -> Any:
    """A copy of `data`. `change` is given each string in it, with its dotted key."""
    if isinstance(data, dict):
        prefix = f"{key}." if key else ""
        return {name: _map_texts(value, change, f"{prefix}{name}") for name, value in data.items()}
    if isinstance(data, list):
        return [_map_texts(item, change, key) for item in data]
    return change(key, data) if isinstance(data, str) else data


def _as_literal(key: str, value: object) -> object:
    """The schema expands a secret, which must not happen twice."""
    return literal_secret(value) if key in SECRET_KEYS and isinstance(value, str) else value


def _fold_keys(data: Any, section: type[Section]) -> Any:
    """Merged keys come first in `data`, so a section's own win."""
    if not isinstance(data, dict):
        return data
    inner = {fold(key): _subsection(section, fold(key)) for key in data}
    return {fold(k): _fold_keys(value, kind) if (kind := inner[fold(k)]) else value for k, value in data.items()}


def _subsection(section: type[Section], name: str) -> type[Section] | None:
    annotation = section.model_fields[name].annotation if name in section.model_fields else None
    options = (annotation, *typing.get_args(annotation))
    return next((option for option in options if isinstance(option, type) and issubclass(option, Section)), None)


def _key_lines(node: Node | None, section: type[Section], prefix: str = "") -> Iterator[tuple[str, int]]:
    if not isinstance(node, MappingNode):
        return
    for key, value in sorted(node.value, key=lambda pair: pair[0].value != "<<"):  # a section's own keys win
        if key.value == "<<":
            for merged in [value] if isinstance(value, MappingNode) else value.value:
                yield from _key_lines(merged, section, prefix) if merged is not node else ()
            continue
        yield prefix + (name := fold(str(key.value))), key.start_mark.line + 1
        if inner := _subsection(section, name):
            yield from _key_lines(value, inner, f"{prefix}{name}.")


def _all_keys(section: type[Section], prefix: str = "") -> Iterator[str]:
    for name in section.model_fields:
        yield prefix + name
        if inner := _subsection(section, name):
            yield from _all_keys(inner, f"{prefix}{name}.")


@functools.cache
def _holds_a_value(key: str) -> bool:
    """Rather than other keys."""
    keys = list(_all_keys(Config))
    return key in keys and not any(other.startswith(f"{key}.") for other in keys)


def _validate(
    data: Any, file: str | None, origins: Mapping[str, str], written: Mapping[tuple[str, str], str] | None = None
) -> Config:
    """Errors quote a value as it is `written`, and never what the environment made of it."""
    try:
        return Config.model_validate(data)
    except ValidationError as error:
        failures = error.errors()
    lines: dict[str, str] = {}
    for details in failures:
        parts = [str(part) for part in details["loc"] if isinstance(part, str) or details["type"] == "invalid_key"]
        key = ".".join(parts)
        text = details["input"] if isinstance(details["input"], str) else ""
        if re.search(r"(token|api[_-]key)[:=]", f"{key}\0{text}", re.IGNORECASE):  # a secret follows
            raise ConfigError(f"{origins.get(key, file)}: a space is missing after the colon of a secret's key.")
        problem = _explain(key, details)
        for (written_key, value), as_written in (written or {}).items():
            if written_key == key:
                problem = problem.replace(f'"{value}"', f'"{as_written}"')
        origin = origins.get(key) or origins.get(key.rpartition(".")[0], file)
        lines.setdefault(key, f"{origin}: {key or 'the top level'}: {problem}")
    raise ConfigError("\n".join(lines.values()))


def _explain(key: str, details: ErrorDetails) -> str:
    shown = _show(key, details["input"])
    match details["type"]:
        case "extra_forbidden" | "invalid_key":
            return f"no such key. {_suggest(key)}"
        case "value_error" if details["input"] is None and _holds_a_value(key):
            return "it has no value. Give it one, or remove the key."
        case "value_error":
            return str(details["ctx"]["error"])
        case "missing":
            return "it must be given."
        case "model_type":
            return f"it holds {shown}, but must hold keys. {_list_keys(key)}"
    return f"{shown} is not allowed. {details['msg'].replace('Input should', 'It must')}."


def _show(key: str, value: object) -> str:
    if value is None:
        return "nothing"
    if isinstance(value, list | dict):
        return f"a {type(value).__name__}"
    if key in ("", "security"):  # `security: sesame`, or the file that holds the token
        return "one value"
    return f'"{value}"'


def _suggest(key: str) -> str:
    section, _, name = key.rpartition(".")
    known = list(_all_keys(Config))
    siblings = [other.rpartition(".")[2] for other in known if other.rpartition(".")[0] == section]
    misplaced = [other for other in known if name.lower() in (other, other.rpartition(".")[2]) and other != key]
    near = difflib.get_close_matches(name.lower(), siblings, n=1, cutoff=0.8) or misplaced
    near = near or difflib.get_close_matches(name.lower(), siblings, n=1, cutoff=0.55)
    return f"Did you mean {' or '.join(near)}?" if near else _list_keys(section)


def _list_keys(section: str) -> str:
    names = [key.rpartition(".")[2] for key in _all_keys(Config) if key.rpartition(".")[0] == section]
    return f"The keys here are {', '.join(names)}."
