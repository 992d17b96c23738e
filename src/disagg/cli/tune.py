"""Prints the result of `disagg tune`."""

from pathlib import Path

from disagg.bench.rewrite import as_written
from disagg.bench.tune import CHOICES, NEVER_TUNED, TuneResult
from disagg.cli.output import print_json, print_table
from disagg.config.schema import TransferConfig


def print_tuning_json(result: TuneResult) -> None:
    print_json(
        {
            "best": result.best,
            "changed": result.changes,
            "written": result.is_written,
            "kept": result.kept,
            "gains": result.changed,
            "trials": result.trials,
        }
    )


def print_tuning(result: TuneResult, transfer: TransferConfig, path: Path) -> None:
    rows = []
    for trial in result.trials:
        settings = [as_written(key, trial[key]) for key in CHOICES]
        rows.append([*settings, trial["transport"], f"{trial['median_ms']:.2f}"])
    print_table((*CHOICES, "took", "median ms"), rows)
    print()
    for key in CHOICES:
        present = as_written(key, getattr(transfer, key))
        if key in result.changed:
            print(f"{key} goes from {present} to {as_written(key, result.best[key])}: {result.changed[key]}.")
        else:
            print(f"{key} stays {present}: {result.kept[key]}.")
    print(f"{', '.join(NEVER_TUNED)} and the rest stay as they are: they decide more than speed.")
    print(f"\nWrote {path}." if result.is_written else f"\n{path} is unchanged.")
