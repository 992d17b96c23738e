"""Divides a worker's cache memory among its groups."""

import dataclasses

from disagg.config.schema import PoolConfig, Role
from disagg.config.values import format_size
from disagg.contract.layout import Group, Layout
from disagg.errors import SettingError


def size_layout(shape: Layout, pool: PoolConfig, role: Role) -> Layout:
    """Give each group of `shape` as many blocks as `cache_size` allows.

    State gets a slot for each request, within half of the memory, and a quarter of the rest for checkpoints. The paged
    groups get equally many blocks, except that beside full attention a window stops at twice what requests can use.
    """
    cost = {group.name: shape.block_bytes(group) for group in shape.groups}
    if pool.cache_size < (least := sum(cost.values())):
        needs = f"one block of {pool.block_size} tokens" + " and one state slot" * any(g.is_state for g in shape.groups)
        problem = f"{format_size(pool.cache_size)} is too small for {needs}; this model needs at least {least} bytes."
        raise SettingError(f"{role}.cache_size", problem)

    counts = dict.fromkeys(cost, 1)
    spare = pool.cache_size - least
    states = [group for group in shape.groups if group.is_state]
    paged = sorted((group for group in shape.groups if not group.is_state), key=lambda group: _most_usable(group, pool))
    if states:
        slot = sum(cost[group.name] for group in states)
        more = min(pool.max_requests - 1, spare // (2 if paged else 1) // slot)
        more += (spare - more * slot) // (4 if paged else 1) // slot * pool.prefix_cache
        counts |= {group.name: 1 + more for group in states}
        spare -= more * slot
    for index, group in enumerate(paged):
        more = spare // sum(cost[other.name] for other in paged[index:])
        if paged[-1].window is None:
            more = min(more, _most_usable(group, pool) - 1)
        counts[group.name] += more
        spare -= more * cost[group.name]
    groups = [dataclasses.replace(group, blocks=counts[group.name]) for group in shape.groups]
    return dataclasses.replace(shape, groups=groups)


def length_limit(layout: Layout, pool: PoolConfig, context: int) -> int:
    """The longest sequence that the pool can hold when it holds no other."""
    bounded = [g for g in layout.groups if not g.is_state and (g.window is None or g.blocks < _peak(g, pool))]
    return min([context, *(group.blocks * group.block_size for group in bounded)])


def _window_blocks(group: Group) -> int:
    return group.blocks_for(group.window or 0) + 1


def _peak(group: Group, pool: PoolConfig) -> int:
    """A prompt in progress holds the window at its end, the window behind its chunk, and the chunk."""
    return 2 * _window_blocks(group) + group.blocks_for(max(pool.chunk_tokens, 1 + pool.drafts))


def _most_usable(group: Group, pool: PoolConfig) -> int:
    if group.window is None:
        return 2**31 - 1
    return (pool.max_requests * _window_blocks(group) + _peak(group, pool)) * (2 if pool.prefix_cache else 1)
