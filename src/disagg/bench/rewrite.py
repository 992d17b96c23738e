"""Sets numbers in a config's `transfer` section, and leaves every other byte of the file as it is.

The text is edited at the places that the parser names. Nothing that was loaded is written back, so neither is a secret.
"""

import contextlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from ruamel.yaml import YAML
from ruamel.yaml.nodes import MappingNode, Node
from ruamel.yaml.tokens import AliasToken, FlowMappingStartToken, ScalarToken, Token

from disagg.config.loading import load_config
from disagg.config.values import format_size
from disagg.config.yaml import BYTE_ORDER_MARK, decode_yaml, fold, read_file, read_yaml
from disagg.errors import ConfigError

_SECTION = "transfer"
_LINE_END = re.compile(r"\r\n|\r|\n")


def as_written(key: str, value: int | str) -> int | str:
    if key == "message_size" and isinstance(value, int) and value % 2**18 == 0:
        return format_size(value).replace(" ", "")
    return value


def why_fixed(path: Path, key: str) -> str | None:
    """Why the file does not leave this key's value free to change, if it does not."""
    if not path.is_file():  # a pipe cannot be read twice
        return None
    text, _ = _read(path)
    return _Document(text.removeprefix(BYTE_ORDER_MARK), path).why_fixed(key)


def rewrite(path: Path, changes: Mapping[str, int]) -> None:
    """The file is replaced in one step, and only by one that differs from it in just these settings."""
    try:
        if not (path.is_file() and os.access(path, os.W_OK)):
            raise ConfigError("it is read-only, or not a regular file")
        original, encoding = _read(path)
        mark = BYTE_ORDER_MARK if original.startswith(BYTE_ORDER_MARK) else ""
        text = original.removeprefix(mark)
        for key, value in changes.items():
            text = _Document(text, path).with_value(key, value)
        _replace(path.resolve(), (mark + text).encode(encoding), changes)
    except (OSError, ConfigError) as error:
        cause = error.strerror if isinstance(error, OSError) else str(error).rstrip(".")
        settings = ", ".join(f"{key}: {as_written(key, value)}" for key, value in changes.items())
        raise ConfigError(
            f"{path}: cannot write it: {cause}. It is unchanged. Under transfer, set {settings}."
        ) from None


def _read(path: Path) -> tuple[str, str]:
    """The file's text and its encoding."""
    raw = read_file(path, str(path), "a config file")
    read_yaml(raw, str(path))  # it may have been edited since it was loaded
    return decode_yaml(raw, str(path))


def _replace(path: Path, content: bytes, changes: Mapping[str, int]) -> None:
    config = load_config(path).config
    expected = config.model_copy(update={_SECTION: config.transfer.model_copy(update=changes)})
    with tempfile.TemporaryDirectory(prefix=".disagg-tune-", dir=path.parent) as folder:
        draft = Path(folder, path.name)
        with draft.open("wb") as file:
            status = path.stat()
            with contextlib.suppress(PermissionError):  # any member may keep the group, and only root the owner
                os.chown(draft, -1, status.st_gid)
                os.chown(draft, status.st_uid, -1)
            shutil.copystat(path, draft)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        try:
            is_right = load_config(draft).config == expected
        except ConfigError:
            is_right = False
        if not is_right:
            raise ConfigError("the edit would not give just these settings")
        os.replace(draft, path)


class _Document:
    def __init__(self, text: str, path: Path) -> None:
        self._text = text
        _, self._root = read_yaml(text.encode(), str(path))
        tokens = YAML(typ="safe", pure=True).scan(text.replace("\xa0", " "))  # as pasted from a web page
        self._tokens: list[Token] = [token for token in tokens if token.end_mark.index > token.start_mark.index]
        self._section = _find(self._root, _SECTION)
        line_end = _LINE_END.search(text)
        self._line_end = line_end[0] if line_end else "\n"
        self._is_json = text.lstrip().startswith("{")

    def why_fixed(self, key: str) -> str | None:
        node = _find(self._section, key)
        if node is None:
            return None
        if "$" in node.value:
            return "the file takes it from the environment"
        if any(isinstance(token, AliasToken) and token.value == node.anchor for token in self._tokens):
            return f"the file shares it through the anchor &{node.anchor}"
        return None

    def with_value(self, key: str, value: int) -> str:
        reason = self.why_fixed(key)
        if reason:
            raise ConfigError(f"{key} is fixed, as {reason}")
        node = _find(self._section, key, merged=False)
        if node is not None:
            return self._with_scalar(node, key, value)

        written = as_written(key, value)
        entry = f'"{key}": {json.dumps(written)}' if self._is_json else f"{key}: {written}"
        if isinstance(self._section, MappingNode):
            return self._with_entry(self._section, entry)
        if self._section is not None:
            return self._with_first_entry(self._section, entry)
        section = f'"{_SECTION}": {{{entry}}}' if self._is_json else f"{_SECTION}:\n  {entry}"
        if isinstance(self._root, MappingNode):
            return self._with_entry(self._root, section)
        return self._with_lines(len(self._text), 0, section)  # it has only comments

    def _with_scalar(self, node: Node, key: str, value: int) -> str:
        """A number stays a number, and quotes stay."""
        token = self._last_token(node)  # the node starts at its anchor or tag
        written = value if node.tag == "tag:yaml.org,2002:int" else as_written(key, value)
        first = self._text[token.start_mark.index]
        quote = first if first in "'\"" else ""
        return self._splice(token.start_mark.index, token.end_mark.index, f"{quote}{written}{quote}")

    def _with_entry(self, mapping: MappingNode, entry: str) -> str:
        if not mapping.flow_style:
            column = mapping.value[0][0].start_mark.column
            return self._with_lines(self._last_token(mapping).end_mark.index, column, entry)
        braces = (token for token in self._tokens if isinstance(token, FlowMappingStartToken))
        start = next(token.end_mark.index for token in braces if token.start_mark.index >= mapping.start_mark.index)
        return self._splice(start, start, f"{entry}, " if mapping.value else entry)

    def _with_first_entry(self, empty: Node, entry: str) -> str:
        token = self._last_token(empty)
        if isinstance(token, ScalarToken):  # null or ~
            return self._splice(token.start_mark.index, token.end_mark.index, f"{{{entry}}}")
        line = _LINE_END.split(self._text[: token.end_mark.index])[-1]  # that of the section's name
        return self._with_lines(token.end_mark.index, len(line) - len(line.lstrip()) + 2, entry)

    def _with_lines(self, end: int, column: int, lines: str) -> str:
        """They go below the line that has the last character before `end`."""
        added = "".join(" " * column + line + self._line_end for line in lines.split("\n"))
        line_end = _LINE_END.search(self._text, max(0, end - 1))
        if line_end:
            return self._splice(line_end.end(), line_end.end(), added)
        return self._text + self._line_end + added if self._text else added

    def _last_token(self, node: Node) -> Token:
        return [token for token in self._tokens if token.end_mark.index <= node.end_mark.index][-1]

    def _splice(self, start: int, end: int, new: str) -> str:
        return self._text[:start] + new + self._text[end:]


def _find(mapping: Node | None, name: str, merged: bool = True) -> Node | None:
    """The key's value: the mapping's own, or else the first that `<<` brings in."""
    if not isinstance(mapping, MappingNode):
        return None
    values: dict[str, Node] = {fold(str(key.value)): value for key, value in mapping.value}
    if name in values or not merged or "<<" not in values:
        return values.get(name)
    sources = [values["<<"]] if isinstance(values["<<"], MappingNode) else values["<<"].value
    for source in sources:
        found = _find(source, name)
        if found is not None:
            return found
    return None
