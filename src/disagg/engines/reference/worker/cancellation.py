"""Holds a cancel back while work that uses blocks is still running."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

T = TypeVar("T")


async def uninterrupted(work: Awaitable[T]) -> T:
    """Await `work` to its end. A cancel that comes meanwhile is raised after that."""
    future = asyncio.ensure_future(work)
    was_cancelled = False
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError:
            was_cancelled = True
    if was_cancelled:
        future.exception()  # the cancel replaces any error, which asyncio should not log as unread
        raise asyncio.CancelledError
    return future.result()
