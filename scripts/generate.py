"""Writes the files that are derived from others: .venv/bin/python scripts/generate.py [ROOT]

They are the protobuf stubs, from proto/, and the table in docs/configuration.md, from the schema.
"""

import sys
import typing
from pathlib import Path

from grpc_tools import protoc
from pydantic_core import PydanticUndefined

from disagg.config.schema import Config, Section
from disagg.config.values import format_size

HERE = Path(__file__).resolve().parents[1]
MARK = "<!-- The rest is written by scripts/generate.py. -->\n"


def write_stubs(root):
    outputs = [f"--{kind}_out={root / 'src'}" for kind in ("python", "pyi", "grpc_python")]
    if protoc.main(["protoc", f"-I{HERE / 'proto'}", *outputs, *map(str, sorted(HERE.glob("proto/**/*.proto")))]):
        sys.exit(1)
    (root / "src/disagg/v1/contract_pb2_grpc.py").unlink()  # it declares no service


def show(name, value):
    if value is PydanticUndefined:
        return "required"
    if name in ("cache_size", "message_size", "staging_size", "size"):
        return f"`{format_size(value).replace(' ', '')}`"
    if name.endswith(("timeout", "_interval", "_wait")):
        return f"`{value:g}s`"
    text = f"[{', '.join(value)}]" if isinstance(value, tuple) else str(value)
    return "unset" if value in (None, (), {}) else f"`{text.lower() if isinstance(value, bool) else text}`"


def rows(section, prefix=""):
    for name, field in section.model_fields.items():
        options = (field.annotation, *typing.get_args(field.annotation))
        inner = next((kind for kind in options if isinstance(kind, type) and issubclass(kind, Section)), None)
        if field.description:
            is_choice = typing.get_origin(field.annotation) is typing.Literal and len(options) > 2
            choices = f" One of {', '.join(f'`{choice}`' for choice in options[1:])}." if is_choice else ""
            yield prefix + name, show(name, field.default), field.description + choices
        if inner:
            yield from rows(inner, f"{prefix}{name}.")


def write_key_table(root):
    table = {key: rest for key, *rest in rows(Config)}
    lines = ["", "| Key | Default | Meaning |", "|---|---|---|"]
    for key, (default, meaning) in table.items():
        section, _, name = key.partition(".")
        if section != "decode" or f"prefill.{name}" not in table:
            lines.append(
                f"| `{f'prefill.{name}`, `decode.{name}' if section == 'prefill' else key}` | {default} | {meaning} |"
            )
    introduction = (HERE / "docs/configuration.md").read_text().partition(MARK)[0]
    (root / "docs/configuration.md").write_text(introduction + MARK + "\n".join(lines) + "\n")


if __name__ == "__main__":
    root = Path(sys.argv[1]) if sys.argv[1:] else HERE
    write_stubs(root)
    write_key_table(root)
