"""YAML as editors and browsers leave it, within limits that keep a bad file from taking long."""

import re
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode
from ruamel.yaml.reader import Reader, ReaderError

from disagg.config.environment import not_expanded
from disagg.errors import ConfigError

MAX_FILE_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 20_000  # with each alias counted as all that it stands for
BYTE_ORDER_MARK = "\ufeff"
_PASTED_SPACES = re.compile("^[ \xa0]+|(?<=:)\xa0", re.MULTILINE)  # a web page's indents, and its space after a key


def fold(key: Any) -> Any:
    """A key as it is compared: letter case and outer spaces do not count."""
    return key.strip().lower() if isinstance(key, str) else key


def read_file(path: Path, source: str, kind: str) -> bytes:
    """Errors call it `source`, and say what `kind` of file it is."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{source}: cannot read it: {error.strerror}.") from None
    if len(raw) > MAX_FILE_BYTES:
        raise ConfigError(f"{source}: it is over 1 MiB, the limit for {kind}.")
    return raw


def decode_yaml(raw: bytes, source: str) -> tuple[str, str]:
    """The text, with its byte order mark if it has one, and the encoding that the YAML library read it in."""
    try:
        reader = Reader(raw)
    except ReaderError as error:
        is_control_character = error.encoding == "unicode" and error.character != 0
        if is_control_character:
            problem = f"it holds the control character U+{error.character:04X}."
            raise ConfigError(f"{source}: this is not valid YAML: {problem}") from None
        line = 1 + raw[: error.position].count(b"\n")
        problem = "it is neither UTF-8 nor UTF-16 with a byte order mark. Save it as UTF-8."
        raise ConfigError(f"{source}:{line}: this is not valid YAML: {problem}") from None
    return reader.buffer.removesuffix("\0"), str(reader.encoding)


def read_yaml(raw: bytes, source: str) -> tuple[Any, Node | None]:
    """The data, and the tree that has its lines."""
    text, _ = decode_yaml(raw, source)
    text = text.removeprefix(BYTE_ORDER_MARK)
    text = _PASTED_SPACES.sub(lambda spaces: " " * len(spaces[0]), text)
    try:
        with warnings.catch_warnings(action="ignore"):
            _check_size(text, source)
            tree = _parser().compose(text)
            _check_references(tree, source)
            _check_keys(tree, source)
            return _parser().load(text), tree
    except MarkedYAMLError as error:
        raise ConfigError(f"{source}:{error.problem_mark.line + 1}: {_explain(error, text)}") from None
    except ConfigError:
        raise
    except (ValueError, LookupError):  # their messages quote the value, which may be a secret
        problem = "a value is not the number, date or boolean that it looks like. Put it in quotes."
        raise ConfigError(f"{source}: this is not valid YAML: {problem}") from None
    except (YAMLError, TypeError, AssertionError, RecursionError) as error:
        first_line, _, _ = str(error).partition("\n")
        raise ConfigError(f"{source}: this is not valid YAML: {first_line}.") from None


def _explain(error: MarkedYAMLError, text: str) -> str:
    place = error.problem_mark.index
    if text.endswith("$", 0, place) and text.startswith("{", place):
        return 'this is not valid YAML: between braces or brackets, ${NAME} needs quotes. Write "${NAME}".'
    line_start = place - error.problem_mark.column
    if "{{" in text[line_start : place + 2]:
        return not_expanded("{{ ... }}")
    if text.startswith("```", place):
        return "this is not valid YAML: remove the ``` lines, which are Markdown's."
    if re.match(r"%\w+%", text[place:]):
        return not_expanded("%NAME%")
    problem = str(error.problem).replace("character '\\t' that cannot start any token", "a tab; indent with spaces")
    # What these quote may be a secret.
    problem = re.sub(r"(tag|tag handle|alias) ['\"].*", r"\1 here; put the value in quotes", problem)
    problem = re.sub(r" with value .*", "", problem, flags=re.DOTALL)
    return f"this is not valid YAML: {problem}."


def _check_references(tree: Node | None, source: str) -> None:
    """Refuse other programs' ways to name a variable, which YAML reads as a tag or as a mapping."""
    for node in _walk(tree):
        place = f"{source}:{node.start_mark.line + 1}"
        if re.fullmatch(r"!env(_?var|iron(ment)?)?", str(node.tag), re.IGNORECASE):
            raise ConfigError(f"{place}: {not_expanded('!ENV')}")
        if isinstance(node, MappingNode) and any(isinstance(key, MappingNode) for key, _ in node.value):
            raise ConfigError(f"{place}: {not_expanded('{{ ... }}')}")


def anchor_holders(tree: Node | None) -> set[str]:
    """The top-level keys whose own value has an anchor that something refers to."""
    if not isinstance(tree, MappingNode):
        return set()
    uses = Counter(id(node) for node in _walk(tree))
    holders = set()
    for key, value in tree.value:
        is_alias = value.start_mark.index <= key.start_mark.index  # an alias gives the earlier node itself
        if uses[id(value)] > 1 and not is_alias:
            holders.add(fold(str(key.value)))
    return holders


def _walk(tree: Node | None) -> Iterator[Node]:
    """Every node but the keys, once for each use."""
    waiting = [tree] if tree else []
    while waiting:
        node = waiting.pop()
        yield node
        if isinstance(node, MappingNode):
            waiting.extend(value for _, value in node.value)
        elif isinstance(node, SequenceNode):
            waiting.extend(node.value)


def _check_keys(tree: Node | None, source: str) -> None:
    """The parser itself misses a duplicate beside a merge key, or in another letter case."""
    for node in _walk(tree):
        if not isinstance(node, MappingNode):
            continue
        seen = set()
        for key, _ in node.value:
            name = fold(str(key.value))
            if name in seen:
                problem = f'this is not valid YAML: found duplicate key "{key.value}".'
                raise ConfigError(f"{source}:{key.start_mark.line + 1}: {problem}")
            seen.add(name)


def _parser() -> YAML:
    return YAML(typ="safe", pure=True)


def _check_size(text: str, source: str) -> None:
    """Count values and nesting from the parser's events, before anything is built from them."""
    total = 0
    open_collections: list[tuple[str | None, int]] = []  # each one's anchor, and the total before it
    anchor_sizes: dict[str | None, int] = {}
    for event in _parser().parse(text):
        if isinstance(event, events.AliasEvent):
            total += anchor_sizes.get(event.anchor, 1)
        elif isinstance(event, events.ScalarEvent):
            total += 1
            anchor_sizes[event.anchor] = 1
        elif isinstance(event, events.CollectionStartEvent):
            open_collections.append((event.anchor, total))
            total += 1
            anchor_sizes[event.anchor] = MAX_VALUES  # a collection that holds an alias of itself has no end
        elif isinstance(event, events.CollectionEndEvent):
            anchor, before = open_collections.pop()
            anchor_sizes[anchor] = total - before
        if total > MAX_VALUES or len(open_collections) > MAX_DEPTH:
            limit = f"{MAX_VALUES} values" if total > MAX_VALUES else f"{MAX_DEPTH} levels of nesting"
            raise ConfigError(f"{source}:{event.start_mark.line + 1}: this is past the limit of {limit}.")
