"""Works out one prompt's handoff, from the slices and the manifest that the workers would derive."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from disagg.config.schema import Config, Role
from disagg.contract.layout import Group
from disagg.contract.manifest import Manifest, needed_tokens
from disagg.contract.route import Lane, Route
from disagg.contract.slices import Slice
from disagg.engines.checkpoint import Checkpoint
from disagg.engines.reference.model.plan import CachePlan, plan_pair
from disagg.errors import ConfigError


@dataclass(frozen=True)
class BlockRanges:
    """What becomes of one side's blocks in a group. The ranges are places in its block table, and follow each other."""

    block_size: int
    out_of_window: range
    cached: range  # by decode
    sent: range
    trimmed: range  # reserved for the last token and drafts


@dataclass(frozen=True)
class ExplainedGroup:
    name: str
    kind: str
    layers: int
    window: int | None
    bytes: int
    blocks: dict[Role, BlockRanges]  # empty for recurrent state, which is one slot


@dataclass(frozen=True)
class LanePayload:
    """One group's share of what a lane carries."""

    name: str
    bytes: int
    heads: range


@dataclass(frozen=True)
class ExplainedLane:
    prefill_rank: int
    decode_rank: int
    bytes: int
    messages: int
    groups: list[LanePayload]


@dataclass(frozen=True)
class ExplainedHandoff:
    cut: int
    decode_cached_tokens: int
    groups: list[ExplainedGroup]
    lanes: list[ExplainedLane]

    @property
    def bytes(self) -> int:
        return sum(lane.bytes for lane in self.lanes)

    @property
    def messages(self) -> int:
        return sum(lane.messages for lane in self.lanes)


def explain_handoff(config: Config, tokens: int, cached: int) -> ExplainedHandoff | None:
    """For a prompt of `tokens`, of which decode's prefix cache has `cached`. None if decode computes all of it."""
    plans = plan_pair(Checkpoint(config.model, weights=False), config)
    _check_lengths(plans, tokens, cached)
    cut = tokens - 1
    if cut == 0 or tokens <= config.routing.local_prefill_tokens:
        return None
    skip = 0
    if config.decode.prefix_cache:
        skip = cached - cached % config.decode.block_size

    route = Route(plans["prefill"].layout, plans["decode"].layout)
    kv_slice = _destination_slice(route, cut, skip)
    manifest = Manifest(route, kv_slice)
    lanes = [_explain_lane(manifest, lane, config.transfer.message_size) for lane in route.lanes]
    groups = []
    for group in route.destination.groups:
        blocks: dict[Role, BlockRanges] = {}
        if not group.is_state:
            needed = needed_tokens(route, group, kv_slice)
            blocks["prefill"] = _block_ranges(route.source.group(group.name), needed, cut, reserved_tokens=cut)
            blocks["decode"] = _block_ranges(group, needed, cut, reserved_tokens=tokens + config.decode.drafts)
        size = _group_bytes(group, lanes)
        groups.append(ExplainedGroup(group.name, group.kind, len(group.layers), group.window, size, blocks))
    return ExplainedHandoff(cut, skip, groups, lanes)


def _check_lengths(plans: Mapping[Role, CachePlan], tokens: int, cached: int) -> None:
    held_tokens = {"prefill": tokens - 1, "decode": tokens + 1}  # up to the cut; the prompt and one new token
    for role, plan in plans.items():
        if held_tokens[role] > plan.max_tokens:
            limit = f"{role}.cache_size" if plan.max_tokens < plan.context else "the model"
            raise ConfigError(f"--tokens: {tokens} is too many, as {limit} allows {plan.max_tokens} in all.")
    if cached >= tokens:
        raise ConfigError(f"--cached: {cached} is too many, as decode always runs the last of the {tokens} tokens.")


def _destination_slice(route: Route, cut: int, skip: int) -> Slice:
    """With made-up token ids and block ids, on which no size depends."""
    layout = route.destination
    tables = {}
    for group in layout.groups:
        tables[group.name] = range(1 if group.is_state else group.blocks_for(cut))
    return Slice.of(layout, range(cut), tables, cut=cut, skip=skip)


def _block_ranges(group: Group, needed: range, cut: int, reserved_tokens: int) -> BlockRanges:
    sent_end = group.blocks_for(cut)
    sent_start = needed.start // group.block_size if needed else sent_end
    window_start = min(sent_start, group.first_ordinal(cut))
    return BlockRanges(
        block_size=group.block_size,
        out_of_window=range(window_start),
        cached=range(window_start, sent_start),
        sent=range(sent_start, sent_end),
        trimmed=range(sent_end, group.blocks_for(reserved_tokens)),
    )


def _explain_lane(manifest: Manifest, lane: Lane, message_size: int) -> ExplainedLane:
    sizes = manifest.group_bytes(lane)
    payloads = []
    for group, size in zip(manifest.route.destination.groups, sizes, strict=True):
        if size:
            head_ranges = [box.heads for box in lane.boxes if box.group == group.name]
            payloads.append(LanePayload(group.name, size, heads=max(head_ranges, key=len)))
    return ExplainedLane(
        prefill_rank=lane.source_rank,
        decode_rank=lane.destination_rank,
        bytes=sum(sizes),
        messages=math.ceil(sum(sizes) / message_size),
        groups=payloads,
    )


def _group_bytes(group: Group, lanes: list[ExplainedLane]) -> int:
    total = 0
    for lane in lanes:
        total += sum(payload.bytes for payload in lane.groups if payload.name == group.name)
    return total
