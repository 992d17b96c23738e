"""How commands print: results to stdout, progress to stderr, and never with names read as markup."""

import importlib.util
import json
from collections.abc import Iterable, Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from disagg.errors import ConfigError

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def console(*, progress: bool = False) -> Console:
    plain = Console(stderr=progress, markup=False, highlight=False, emoji=False, soft_wrap=True)
    if not plain.is_terminal:
        plain.width = 200
    return plain


def make_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for column in columns:
        table.add_column(column, overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    return table


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    console().print(make_table(columns, rows), soft_wrap=False)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def yes_or_no(passed: bool) -> str:
    """A failed check stands out."""
    return "yes" if passed else "NO"


def check_plot(path: Path | None) -> None:
    """Refuse a plot that cannot be written, before the work rather than after it."""
    if path is None:
        return
    if path.suffix.lower() not in _PLOT_SUFFIXES or not path.parent.is_dir():
        raise ConfigError(f"--plot: {path} must be in a folder that exists, and end in {' or '.join(_PLOT_SUFFIXES)}.")
    if not importlib.util.find_spec("matplotlib"):
        raise ConfigError("--plot needs matplotlib, which disagg's `bench` extra has.")
