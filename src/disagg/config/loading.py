"""Reads a config file, and remembers where each key came from so that any later error can point there."""

import difflib
import re
import typing
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml.nodes import MappingNode, Node

from disagg.config.schema import Config, Section
from disagg.config.yaml import anchor_holders, fold, read_file, read_yaml
from disagg.errors import ConfigError, SettingError


class Loaded(BaseModel):
    """A config with its origins. It survives JSON, so child processes report errors as their launcher would."""

    config: Config = Config()
    file: str | None = None
    origins: dict[str, str] = {}  # dotted key: "file:line", or the flag that set it

    def describe(self, error: SettingError) -> str:
        if error.key.startswith("--"):
            return str(error)
        if error.key in self.origins:
            return f"{self.origins[error.key]}: {error}"
        return f"{self.file + ': ' if self.file else ''}{error.key} (the default): {error.problem}"

    def override(self, values: Mapping[str, object], origin: str | None = None) -> "Loaded":
        """A copy with some dotted keys set. With no `origin`, errors about them still point where they did."""
        data = self.config.model_dump()
        for key, value in values.items():
            section, _, name = key.partition(".")
            data[section][name] = value
        return _validate(data, self.file, self.origins | (dict.fromkeys(values, origin) if origin else {}))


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
    return _validate(_fold_keys(data, Config), str(path), origins)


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


def _validate(data: Any, file: str | None, origins: dict[str, str]) -> Loaded:
    try:
        return Loaded(config=Config.model_validate(data), file=file, origins=origins)
    except ValidationError as error:
        lines: dict[str, str] = {}
        for details in error.errors():
            key = ".".join(
                str(part) for part in details["loc"] if isinstance(part, str) or details["type"] == "invalid_key"
            )
            if re.search(r"token:|api_key:", f"{key} {details['input'] if isinstance(details['input'], str) else ''}"):
                where = origins.get(key, file)  # what follows the colon is a secret, and must not be shown
                raise ConfigError(f"{where}: a space is missing after the colon of a secret's key.") from None
            origin = origins.get(key) or origins.get(key.rpartition(".")[0], file)
            lines.setdefault(key, f"{origin}: {key or 'the top level'}: {_explain(key, details)}")
        raise ConfigError("\n".join(lines.values())) from None


def _explain(key: str, details: ErrorDetails) -> str:
    value = details["input"]
    shown = (
        "nothing" if value is None else f"a {type(value).__name__}" if isinstance(value, list | dict) else f'"{value}"'
    )
    match details["type"]:
        case "extra_forbidden" | "invalid_key":
            return f"no such key. {_suggest(key)}"
        case "value_error":
            return str(details["ctx"]["error"])
        case "missing":
            return "it must be given."
        case "model_type":
            return f"it holds {shown}, but must hold keys. {_list_keys(key)}"
    return f"{shown} is not allowed. {details['msg'].replace('Input should', 'It must')}."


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
