"""What a store must do."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from disagg.errors import DisaggError


class StoreError(DisaggError):
    """The store is down or slow."""


class Backend(Protocol):
    """One thread uses it. A call may block, or raise StoreError or OSError. Anything stored may be lost at any time."""

    def exists(self, keys: Sequence[str]) -> list[bool]:
        """It counts as a use of those that do."""

    def get(self, sizes: Mapping[str, int]) -> list[bytes | None]:
        """Each key's value. One that is not of the size given may come cut short, or as None."""

    def put(self, values: Mapping[str, bytes]) -> int:
        """How many it took. A key that exists keeps its value."""

    def remove(self, keys: Sequence[str]) -> None: ...
    def close(self) -> None: ...
