"""Draws benchmark reports."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

_OURS, _OTHERS = "#1f6fb2", "#a6adb4"


def plot(reports: Sequence[dict[str, Any]], path: Path, columns: int = 4) -> None:
    """A panel for each report, with a bar for each contender: its median rate, and a line over its range."""
    rows, columns = -(-len(reports) // columns), min(columns, len(reports))
    figure = Figure(figsize=(max(5.0, 3.3 * columns), 2.3 * rows), layout="constrained")
    for index, report in enumerate(reports):
        axes, results = figure.add_subplot(rows, columns, index + 1), report["contenders"]
        rate, slowest, fastest = (
            [report["bytes"] / result[key] / 1e6 for result in results.values()]
            for key in ("median_ms", "max_ms", "min_ms")
        )
        axes.barh(list(results), rate, color=[_OURS if name.startswith("disagg") else _OTHERS for name in results])
        axes.hlines(list(results), slowest, fastest, color="black", linewidth=0.6)
        for name, value, end in zip(results, rate, fastest, strict=True):
            axes.annotate(f" {value:.1f}", (end, name), va="center", fontsize=8)
        axes.set_title(f"{report['shape']}, {report['transport']}, {report['device']}", fontsize=10)
        axes.set(xlabel="GB/s", xlim=(0, 1.2 * max(fastest)))
        axes.spines[["top", "right"]].set_visible(False)
        axes.invert_yaxis()
    figure.savefig(path, dpi=110)
