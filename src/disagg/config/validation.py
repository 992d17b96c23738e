"""Checks data against the schema, and turns pydantic's errors into ones that name the line, the key and the remedy."""

import difflib
import re
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from disagg.config.keys import all_keys, holds_a_value, names_in
from disagg.config.schema import Config
from disagg.errors import ConfigError

_SECRET_WITHOUT_A_SPACE = re.compile(r"(token|api[_-]key)[:=]", re.IGNORECASE)  # as in `token:sesame`


def validate_config(
    data: Any, file: str | None, origins: Mapping[str, str], written: Mapping[tuple[str, str], str] | None = None
) -> Config:
    """Raises ConfigError, with a line for each bad key.

    `origins` says where each dotted key was set. `written` has the file's own text for each key and expanded value.
    Errors quote that, and never what came from the environment.
    """
    try:
        return Config.model_validate(data)
    except ValidationError as error:
        failures = error.errors()  # it may hold a secret, so it must not become the context of ours
    lines: dict[str, str] = {}
    for details in failures:
        key = _dotted_key(details)
        if _would_show_a_secret(key, details["input"]):
            raise ConfigError(f"{origins.get(key, file)}: a space is missing after the colon of a secret's key.")
        problem = _quote_as_written(_explain(key, details), key, written or {})
        section, _, _ = key.rpartition(".")
        origin = origins.get(key) or origins.get(section, file)
        lines.setdefault(key, f"{origin}: {key or 'the top level'}: {problem}")
    raise ConfigError("\n".join(lines.values()))


def _dotted_key(details: ErrorDetails) -> str:
    if details["type"] == "invalid_key":  # a key that is not text
        return ".".join(map(str, details["loc"]))
    return ".".join(part for part in details["loc"] if isinstance(part, str))  # the others are positions in lists


def _would_show_a_secret(key: str, value: object) -> bool:
    if _SECRET_WITHOUT_A_SPACE.search(key):
        return True
    return isinstance(value, str) and bool(_SECRET_WITHOUT_A_SPACE.search(value))


def _quote_as_written(problem: str, key: str, written: Mapping[tuple[str, str], str]) -> str:
    for (written_key, expanded), original in written.items():
        if written_key == key:
            problem = problem.replace(f'"{expanded}"', f'"{original}"')
    return problem


def _explain(key: str, details: ErrorDetails) -> str:
    shown = _show(key, details["input"])
    match details["type"]:
        case "extra_forbidden" | "invalid_key":
            return f"no such key. {_suggest(key)}"
        case "value_error" if details["input"] is None and holds_a_value(key):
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
    if key in ("", "security"):  # it may be a secret: `security: sesame`, or the file that holds the token
        return "one value"
    return f'"{value}"'


def _suggest(key: str) -> str:
    """The best guess is a near spelling in the same section, then the same name in another, then a far spelling."""
    section, _, name = key.rpartition(".")
    name = name.lower()
    siblings = names_in(section)
    guesses = (
        difflib.get_close_matches(name, siblings, n=1, cutoff=0.8)
        or [other for other in all_keys() if other != key and other.rpartition(".")[2] == name]
        or difflib.get_close_matches(name, siblings, n=1, cutoff=0.55)
    )
    if guesses:
        return f"Did you mean {' or '.join(guesses)}?"
    return _list_keys(section)


def _list_keys(section: str) -> str:
    return f"The keys here are {', '.join(names_in(section))}."
