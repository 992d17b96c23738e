"""What a store must do."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from disagg.errors import DisaggError


class StoreError(DisaggError):
    """The store is down or slow."""


class UnwritableError(StoreError):
    """The store takes no values, but those that it has can still be read."""


class MissError(StoreError):
    """Its only argument is the cause: missing, corrupt, slow or down."""


class StoreBackend(Protocol):
    """One thread uses it. A call may block, or raise StoreError or OSError. Anything stored may be lost at any time."""

    def check_loads(self) -> None:
        """Raises unless values can be read."""

    def check_saves(self) -> None:
        """Raises unless values can be written."""

    def exists(self, keys: Sequence[str]) -> list[bool]:
        """It counts as a use of those that do."""

    def get(self, sizes: Mapping[str, int]) -> list[bytes | None]:
        """Each key's value, or None if the store does not have it. A read that fails raises.

        A value that is not of the size given may come cut short, but never to that size.
        """

    def put(self, values: Mapping[str, bytes]) -> int:
        """How many it took. A key that exists keeps its value."""

    def remove(self, keys: Sequence[str]) -> None: ...
    def close(self) -> None: ...
