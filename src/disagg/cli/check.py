"""`disagg check`."""

from disagg.cli.output import console, print_json, print_table
from disagg.config.loading import Loaded
from disagg.config.values import format_size
from disagg.verify.config_check import check_config

_COLUMNS = ("pool", "workers", "ranks", "group", "layers", "blocks or slots", "each", "longest request")


def run_check(loaded: Loaded, as_json: bool) -> None:
    notices = console(progress=True)
    plans = check_config(loaded, note=lambda notice: notices.print(f"Note: {notice}"))
    if as_json:
        print_json(loaded.without_secrets())
        return
    rows = []
    for role, plan in plans.items():
        workers = loaded.config.pool(role).workers
        layout = plan.layout
        longest = f"{plan.max_tokens} tokens"
        for group in layout.groups:
            size = format_size(layout.block_bytes(group))
            rows.append((role, workers, layout.ranks, group.name, len(group.layers), group.blocks, size, longest))
    print_table(_COLUMNS, rows)
    print(f"\n{loaded.file or 'The default config'} is good.")
