"""Divides a worker's cache memory among its groups."""

import dataclasses

from disagg.config.schema import PoolConfig, Role
from disagg.config.values import format_size
from disagg.contract.layout import Group, Layout
from disagg.errors import SettingError

_UNLIMITED = 2**31 - 1  # blocks


def size_layout(shape: Layout, pool: PoolConfig, role: Role) -> Layout:
    """Give each group of `shape` as many blocks as `cache_size` allows.

    State gets a slot for each request, within half of the memory, and a quarter of the rest for checkpoints. The paged
    groups get equally many blocks, except that beside full attention a window stops at twice what requests can use.
    """
    block_bytes = {group.name: shape.block_bytes(group) for group in shape.groups}
    states = [group for group in shape.groups if group.is_state]
    paged = [group for group in shape.groups if not group.is_state]

    least_bytes = sum(block_bytes.values())
    if pool.cache_size < least_bytes:
        needs = f"one block of {pool.block_size} tokens"
        if states:
            needs += " and one state slot"
        problem = f"{format_size(pool.cache_size)} is too small for {needs}"
        raise SettingError(f"{role}.cache_size", f"{problem}; this model needs at least {least_bytes} bytes.")
    counts = dict.fromkeys(block_bytes, 1)
    spare_bytes = pool.cache_size - least_bytes

    if states:
        slot_bytes = sum(block_bytes[group.name] for group in states)
        more = _more_slots(spare_bytes, slot_bytes, pool, has_paged_groups=bool(paged))
        for group in states:
            counts[group.name] += more
        spare_bytes -= more * slot_bytes

    paged.sort(key=lambda group: _most_usable_blocks(group, pool))  # so that what one cannot use goes to the rest
    has_full_attention = any(group.window is None for group in paged)
    for index, group in enumerate(paged):
        more = spare_bytes // sum(block_bytes[other.name] for other in paged[index:])
        if has_full_attention:
            more = min(more, _most_usable_blocks(group, pool) - 1)
        counts[group.name] += more
        spare_bytes -= more * block_bytes[group.name]

    groups = [dataclasses.replace(group, blocks=counts[group.name]) for group in shape.groups]
    return dataclasses.replace(shape, groups=groups)


def length_limit(layout: Layout, pool: PoolConfig, context: int) -> int:
    """The longest sequence that the pool can hold when it holds no other."""
    limit = context
    for group in layout.groups:
        if group.is_state:
            continue
        if group.window is None or group.blocks < _peak_blocks(group, pool):
            limit = min(limit, group.blocks * group.block_size)
    return limit


def _more_slots(spare_bytes: int, slot_bytes: int, pool: PoolConfig, *, has_paged_groups: bool) -> int:
    """How many state slots to add to the first."""
    request_bytes = spare_bytes // 2 if has_paged_groups else spare_bytes
    for_requests = min(pool.max_requests - 1, request_bytes // slot_bytes)
    if not pool.prefix_cache:
        return for_requests
    left_bytes = spare_bytes - for_requests * slot_bytes
    checkpoint_bytes = left_bytes // 4 if has_paged_groups else left_bytes
    return for_requests + checkpoint_bytes // slot_bytes


def _window_blocks(group: Group) -> int:
    """The most blocks that a window can straddle."""
    return group.blocks_for(group.window or 0) + 1


def _peak_blocks(group: Group, pool: PoolConfig) -> int:
    """A prompt in progress holds the window at its end, the window behind its chunk, and the chunk."""
    step_tokens = max(pool.chunk_tokens, 1 + pool.drafts)
    return 2 * _window_blocks(group) + group.blocks_for(step_tokens)


def _most_usable_blocks(group: Group, pool: PoolConfig) -> int:
    if group.window is None:
        return _UNLIMITED
    for_requests = pool.max_requests * _window_blocks(group) + _peak_blocks(group, pool)
    return 2 * for_requests if pool.prefix_cache else for_requests
