"""`disagg status`."""

import contextlib
import json
import time
from typing import Any

from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from disagg.cli.output import console, make_table, print_json
from disagg.config.schema import Config
from disagg.errors import UnavailableError
from disagg.gateway.status import describe_status
from disagg.net.status import fetch_status

_WATCH_SECONDS = 0.5


def run_status(config: Config, as_json: bool) -> bool:
    """Whether a request can be served."""
    status = describe_status(fetch_status(config))
    if as_json:
        print_json(status)
    else:
        console().print(_view(status), soft_wrap=False)
    return bool(status["can_serve"])


def watch_status(config: Config, as_json: bool) -> None:
    """Until Ctrl-C, and through restarts of the coordinator. Unless on a terminal it prints each change."""
    out, shown = console(), None
    live = Live(console=out, auto_refresh=False) if out.is_terminal and not as_json else None
    with contextlib.suppress(KeyboardInterrupt), live or contextlib.nullcontext():
        while True:
            try:
                status = describe_status(fetch_status(config))
            except UnavailableError as error:
                status = {"can_serve": False, "error": str(error)}
            if live:
                live.update(_view(status), refresh=True)
            elif status != shown and as_json:
                print(json.dumps(status), flush=True)
            elif status != shown:
                out.print(_view(status), "", soft_wrap=False)
            shown = status
            time.sleep(_WATCH_SECONDS)


def _view(status: dict[str, Any]) -> RenderableType:
    if "error" in status:
        return Text(status["error"])
    workers = make_table(
        ("worker", "state", "pid", "requests", "blocks", "pinned", "slots", "cached", "path", "fallbacks"),
        (
            (
                *(worker[key] for key in ("id", "state", "pid", "requests")),
                f"{worker['blocks_in_use']}/{worker['blocks_total']}",
                worker["blocks_pinned"],
                f"{worker['slots_in_use']}/{worker['slots_total']}",
                worker["blocks_cached"] + worker["slots_cached"],
                "+".join(worker["transports"]) or "-",
                worker["fallbacks"],
            )
            for worker in status["workers"]
        ),
    )
    handoffs = status["handoffs"]
    rows = [
        (h["id"], h["prefill"] or "-", h["decode"] or "-", h["stage"], f"{h['computed']}/{h['cut']}")
        for h in status["moving"]
    ]
    moving: list[RenderableType] = (
        ["", make_table(("handoff", "from", "to", "stage", "tokens computed"), rows)] if rows else []
    )
    refused = ", ".join(f"{count} {violation}" for violation, count in handoffs["refused"].items())
    lines = ["", f"Handoffs validated: {handoffs['validated']}. Refused: {refused or 'none'}."]
    lines += [
        f"{pair['prefill']} and {pair['decode']} cannot pair: {pair['reason']}." for pair in status["incompatible"]
    ]
    lines += [f"{pair['decode']} cannot reach {pair['prefill']}: {pair['reason']}" for pair in status["unreachable"]]
    doubted = (worker for worker in status["workers"] if worker["index"] in ("degraded", "misconfigured"))
    lines += [f"{worker['id']} is routed by load, as its index is {worker['index']}." for worker in doubted]
    for worker in status["workers"]:
        if worker["state"] == "lost" or not worker["store"]:
            continue
        if not worker["store"]["is_up"]:
            lines.append(f"{worker['id']} cannot reach the store.")
        elif not worker["store"]["is_writable"]:
            lines.append(f"{worker['id']} loads from the store but cannot write to it. Its log says why.")
    if not status["can_serve"]:
        lines.append("No request can be served.")
    return Group(workers, *moving, Text("\n".join(lines)))
