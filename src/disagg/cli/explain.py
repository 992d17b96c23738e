"""`disagg explain`: draws one prompt's handoff, from the slices and the manifest that the workers would derive."""

import itertools
from typing import Any

from disagg.cli.output import console, print_json, print_table
from disagg.config.schema import ROLES, Config
from disagg.config.values import format_size
from disagg.contract.layout import Group
from disagg.contract.manifest import Manifest, needed_tokens
from disagg.contract.route import Lane, Route
from disagg.contract.slices import Slice
from disagg.engines.checkpoint import Checkpoint
from disagg.engines.reference.model.probe import plan_pair
from disagg.errors import ConfigError

Json = dict[str, Any]
_MARKS = {"out_of_window": ".", "cached": "c", "sent": "#", "trimmed": "x"}
_WIDTH = 48  # characters in a strip of blocks


def run_explain(config: Config, tokens: int, cached: int, as_json: bool) -> None:
    if any(config.pool(role).engine == "vllm" for role in ROLES):
        notice = "Note: explain draws the built-in engine's cache. vLLM chooses its own blocks when it starts."
        console(progress=True).print(notice)
    plans = plan_pair(Checkpoint(config.model, weights=False), config)
    for role, plan in plans.items():
        if tokens + (1 if role == "decode" else -1) > plan.max_tokens:
            limit = f"{role}.cache_size" if plan.max_tokens < plan.context else "the model"
            raise ConfigError(f"--tokens: {tokens} is too many, as {limit} allows {plan.max_tokens} in all.")
    if cached >= tokens:
        raise ConfigError(f"--cached: {cached} is too many, as decode always runs the last of the {tokens} tokens.")
    route = Route(*(plans[role].layout for role in ROLES))
    size, cut = config.decode.block_size, tokens - 1
    is_local = cut == 0 or tokens <= config.routing.local_prefill_tokens
    report = {"model": config.model.name, "tokens": tokens, "cut": None, "groups": [], "lanes": []}
    if not is_local:
        skip = cached // size * size * config.decode.prefix_cache
        report |= describe(route, cut, skip, tokens + config.decode.drafts, config.transfer.message_size)
    if as_json:
        print_json(report)
    elif is_local:
        print(f"A {tokens}-token prompt is computed by its decode worker, with no handoff.")
    else:
        _draw(report)


def describe(route: Route, cut: int, skip: int, reserved: int, message_size: int) -> Json:
    """The destination has the first `skip` tokens, and has blocks for `reserved`."""
    layout = route.destination
    tables = {group.name: range(1 if group.is_state else group.blocks_for(cut)) for group in layout.groups}
    wanted = Slice.of(layout, range(cut), tables, cut=cut, skip=skip)
    manifest = Manifest(route, wanted)
    lanes = [_describe_lane(manifest, lane, message_size) for lane in route.lanes]
    groups = []
    for group in layout.groups:
        described: Json = {"name": group.name, "kind": group.kind, "layers": len(group.layers), "window": group.window}
        described["bytes"] = sum(
            part["bytes"] for lane in lanes for part in lane["groups"] if part["name"] == group.name
        )
        if not group.is_state:
            needed, source = needed_tokens(route, group, wanted), route.source.group(group.name)
            described["prefill"] = _blocks(source, needed, cut, cut)
            described["decode"] = _blocks(group, needed, cut, reserved)
        groups.append(described)
    totals = {key: sum(lane[key] for lane in lanes) for key in ("bytes", "messages")}
    return {"cut": cut, "decode_cached_tokens": skip, **totals, "groups": groups, "lanes": lanes}


def _blocks(group: Group, needed: range, cut: int, reserved: int) -> Json:
    """Half-open ranges of ordinals, in order."""
    end = group.blocks_for(cut)
    first = needed.start // group.block_size if needed else end
    stale = min(first, group.first_ordinal(cut))
    edges = itertools.pairwise([0, stale, first, end, group.blocks_for(reserved)])
    return {"block_size": group.block_size, **dict(zip(_MARKS, map(list, edges), strict=True))}


def _describe_lane(manifest: Manifest, lane: Lane, message_size: int) -> Json:
    layout, sizes = manifest.route.destination, manifest.group_bytes(lane)
    return {
        "prefill_rank": lane.source_rank,
        "decode_rank": lane.destination_rank,
        "bytes": sum(sizes),
        "messages": -(-sum(sizes) // message_size),
        "groups": [
            {"name": group.name, "bytes": size, "heads": _heads(group, lane)}
            for group, size in zip(layout.groups, sizes, strict=True)
            if size
        ],
    }


def _heads(group: Group, lane: Lane) -> list[int]:
    heads = max((box.heads for box in lane.boxes if box.group == group.name), key=len)
    return [heads.start, heads.stop]


def _span(start: int, stop: int) -> str:
    return f"{start}" if stop == start + 1 else f"{start}-{stop - 1}"


def _strip(side: Json) -> tuple[str, str]:
    """A mark for each block, or for several if there are many, and the same in words."""
    spans = {name: side[name] for name in _MARKS if side[name][1] > side[name][0]}
    scale = min(1.0, _WIDTH / max(stop for _, stop in spans.values()))
    marks = "".join(_MARKS[name] * max(1, round((stop - start) * scale)) for name, (start, stop) in spans.items())
    return marks, ", ".join(f"{_span(*span)} {name.replace('_', ' ')}" for name, span in spans.items())


def _draw(report: Json) -> None:
    out = console()
    out.print(f"{report['model']}: the handoff covers tokens [0, {report['cut']}), and decode runs the last one.")
    for group in report["groups"]:
        window = f", window {group['window']}" if group["window"] else ""
        out.print(f"\n{group['name']}: {group['layers']} layer(s){window}, {format_size(group['bytes'])}")
        strips = {role: _strip(group[role]) for role in ROLES if role in group}
        for role, (marks, words) in strips.items():
            width = max(len(marks) for marks, _ in strips.values())
            out.print(f"  {role:8}{marks:{width}}  blocks of {group[role]['block_size']}: {words}")
        if not strips:
            out.print(f"  one slot, sent whole and last: the state after {report['cut']} tokens")
    out.print()
    print_table(
        ("prefill rank", "decode rank", "carries", "bytes", "messages"),
        (
            (
                lane["prefill_rank"],
                lane["decode_rank"],
                ", ".join(f"{g['name']} heads {_span(*g['heads'])}" for g in lane["groups"]) or "only its seal",
                format_size(lane["bytes"]),
                lane["messages"],
            )
            for lane in report["lanes"]
        ),
    )
    out.print(f"\nIn all: {format_size(report['bytes'])} in {report['messages']} message(s).")
    out.print("# sent   c cached on decode   . out of window   x trimmed: reserved for the last token and drafts")
