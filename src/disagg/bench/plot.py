"""Draws benchmark reports."""

import math
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from disagg.bench.messages import Json

_OUR_COLOUR = "#1f6fb2"
_OTHERS_COLOUR = "#a6adb4"


def plot(reports: Sequence[Json], path: Path, columns: int = 4) -> None:
    """A panel for each report, with a bar for each contender: its median rate, and a line over its range."""
    columns = min(columns, len(reports))
    rows = math.ceil(len(reports) / columns)
    figure = Figure(figsize=(max(5.0, 3.3 * columns), 2.3 * rows), layout="constrained")
    for index, report in enumerate(reports):
        _draw_panel(figure.add_subplot(rows, columns, index + 1), report)
    figure.savefig(path, dpi=110)


def _draw_panel(axes: Axes, report: Json) -> None:
    names = list(report["contenders"])
    medians = _rates(report, "median_ms")
    fastest = _rates(report, "min_ms")
    axes.barh(names, medians, color=[_OUR_COLOUR if name.startswith("disagg") else _OTHERS_COLOUR for name in names])
    axes.hlines(names, _rates(report, "max_ms"), fastest, color="black", linewidth=0.6)
    for row, (median, end) in enumerate(zip(medians, fastest, strict=True)):
        axes.annotate(f" {median:.1f}", (end, row), va="center", fontsize=8)
    axes.set_title(f"{report['shape']}, {report['transport']}, {report['device']}", fontsize=10)
    axes.set(xlabel="GB/s", xlim=(0, 1.2 * max(fastest)))
    axes.spines[["top", "right"]].set_visible(False)
    axes.invert_yaxis()


def _rates(report: Json, time: str) -> list[float]:
    """In GB/s, for each contender."""
    return [report["bytes"] / result[time] / 1e6 for result in report["contenders"].values()]
