"""`disagg explain`."""

from typing import Any

from rich.console import Console

from disagg.cli.output import console, print_json, print_table
from disagg.config.schema import ROLES, Config
from disagg.config.values import format_size
from disagg.sizing.explain import BlockRanges, ExplainedGroup, ExplainedHandoff, ExplainedLane, explain_handoff

_SYMBOLS = {"out_of_window": ".", "cached": "c", "sent": "#", "trimmed": "x"}
_STRIP_WIDTH = 48  # characters


def run_explain(config: Config, tokens: int, cached: int, as_json: bool) -> None:
    if any(config.pool(role).engine == "vllm" for role in ROLES):
        notice = "Note: explain draws the built-in engine's cache. vLLM chooses its own blocks when it starts."
        console(progress=True).print(notice)
    handoff = explain_handoff(config, tokens, cached)
    if as_json:
        print_json({"model": config.model.name, "tokens": tokens, **_handoff_json(handoff)})
    elif handoff is None:
        print(f"A {tokens}-token prompt is computed by its decode worker, with no handoff.")
    else:
        _draw(config.model.name, handoff)


def _named_ranges(blocks: BlockRanges) -> dict[str, range]:
    return {
        "out_of_window": blocks.out_of_window,
        "cached": blocks.cached,
        "sent": blocks.sent,
        "trimmed": blocks.trimmed,
    }


def _handoff_json(handoff: ExplainedHandoff | None) -> dict[str, Any]:
    if handoff is None:
        return {"cut": None, "groups": [], "lanes": []}
    return {
        "cut": handoff.cut,
        "groups": [_group_json(group) for group in handoff.groups],
        "lanes": [_lane_json(lane) for lane in handoff.lanes],
        "decode_cached_tokens": handoff.decode_cached_tokens,
        "bytes": handoff.bytes,
        "messages": handoff.messages,
    }


def _group_json(group: ExplainedGroup) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "name": group.name,
        "kind": group.kind,
        "layers": group.layers,
        "window": group.window,
        "bytes": group.bytes,
    }
    for role, blocks in group.blocks.items():
        bounds = {name: [span.start, span.stop] for name, span in _named_ranges(blocks).items()}
        fields[role] = {"block_size": blocks.block_size, **bounds}
    return fields


def _lane_json(lane: ExplainedLane) -> dict[str, Any]:
    return {
        "prefill_rank": lane.prefill_rank,
        "decode_rank": lane.decode_rank,
        "bytes": lane.bytes,
        "messages": lane.messages,
        "groups": [
            {"name": payload.name, "bytes": payload.bytes, "heads": [payload.heads.start, payload.heads.stop]}
            for payload in lane.groups
        ],
    }


def _draw(model: str, handoff: ExplainedHandoff) -> None:
    out = console()
    out.print(f"{model}: the handoff covers tokens [0, {handoff.cut}), and decode runs the last one.")
    for group in handoff.groups:
        _draw_group(out, group, handoff.cut)
    out.print()
    print_table(("prefill rank", "decode rank", "carries", "bytes", "messages"), map(_lane_row, handoff.lanes))
    out.print(f"\nIn all: {format_size(handoff.bytes)} in {handoff.messages} message(s).")
    out.print("# sent   c cached on decode   . out of window   x trimmed: reserved for the last token and drafts")


def _draw_group(out: Console, group: ExplainedGroup, cut: int) -> None:
    window = f", window {group.window}" if group.window else ""
    out.print(f"\n{group.name}: {group.layers} layer(s){window}, {format_size(group.bytes)}")
    if not group.blocks:
        out.print(f"  one slot, sent whole and last: the state after {cut} tokens")
        return
    strips = {role: _strip(blocks) for role, blocks in group.blocks.items()}
    width = max(len(strip) for strip in strips.values())
    for role, blocks in group.blocks.items():
        out.print(f"  {role:8}{strips[role]:{width}}  blocks of {blocks.block_size}: {_in_words(blocks)}")


def _strip(blocks: BlockRanges) -> str:
    """A symbol for each block, or for several if there are many."""
    scale = min(1.0, _STRIP_WIDTH / blocks.trimmed.stop)
    strip = ""
    for name, span in _named_ranges(blocks).items():
        if span:
            strip += _SYMBOLS[name] * max(1, round(len(span) * scale))
    return strip


def _in_words(blocks: BlockRanges) -> str:
    spans = _named_ranges(blocks).items()
    return ", ".join(f"{_format_range(span)} {name.replace('_', ' ')}" for name, span in spans if span)


def _lane_row(lane: ExplainedLane) -> tuple[object, ...]:
    carries = ", ".join(f"{payload.name} heads {_format_range(payload.heads)}" for payload in lane.groups)
    return lane.prefill_rank, lane.decode_rank, carries or "only its seal", format_size(lane.bytes), lane.messages


def _format_range(span: range) -> str:
    if len(span) == 1:
        return str(span.start)
    return f"{span.start}-{span.stop - 1}"
