"""The schema as a tree of dotted keys, such as `decode.speculative.tokens`."""

import functools
import typing
from collections.abc import Iterator

from disagg.config.schema import Config, Section


def subsection(section: type[Section], name: str) -> type[Section] | None:
    """The section that this key holds. None if it holds a value, or does not exist."""
    if name not in section.model_fields:
        return None
    annotation = section.model_fields[name].annotation
    for option in (annotation, *typing.get_args(annotation)):  # it may be `TlsConfig | None`
        if isinstance(option, type) and issubclass(option, Section):
            return option
    return None


def all_keys(section: type[Section] = Config, prefix: str = "") -> Iterator[str]:
    for name in section.model_fields:
        yield prefix + name
        inner = subsection(section, name)
        if inner:
            yield from all_keys(inner, f"{prefix}{name}.")


def names_in(section: str) -> list[str]:
    """The keys directly within a dotted section, without its prefix. The top level is the empty string."""
    names = []
    for key in all_keys():
        parent, _, name = key.rpartition(".")
        if parent == section:
            names.append(name)
    return names


@functools.cache
def holds_a_value(key: str) -> bool:
    """Whether the key exists, and is not a section."""
    return key in all_keys() and not names_in(key)
