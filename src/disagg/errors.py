"""Every error that disagg raises on purpose."""

import enum


class DisaggError(Exception):
    """The base of all others."""


class ConfigError(DisaggError, ValueError):
    """Bad input, found before any work began. Commands exit with 2."""


class SettingError(ConfigError):
    """A setting that cannot work here. Commands add the file and line that `key` came from."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(key, problem)
        self.key = key
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.key}: {self.problem}"


class RequestError(DisaggError, ValueError):
    """A request that can never be served as it stands. The gateway answers 400."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class UnavailableError(DisaggError):
    """A process that the work needs is not running, or not ready."""


class OverloadedError(UnavailableError):
    """A queue is full. The gateway answers 429."""


class DeadlineError(DisaggError):
    """A request ran past `gateway.request_timeout`. The gateway answers 504."""


class ReplayError(DisaggError):
    """A call that would have read or written the wrong KDA state or history. Nothing was changed."""


class HandoffError(DisaggError):
    """A handoff ended without a commit. Its blocks are no longer touched, and the destination's hold nothing valid."""


class PeerLostError(HandoffError):
    """The other side, or the coordinator, could not be reached, died or fell silent."""


class ResourceExhaustedError(PeerLostError):
    """A link could not open, as one side is out of file descriptors, shared memory or threads. A retry may succeed."""


class HandoffTimeoutError(HandoffError):
    """One side waited for the other for longer than `queue_timeout`."""


class HandoffCancelledError(HandoffError):
    """One of the sides cancelled. On both sides, `reason` is what it gave to `cancel` or `decline`."""

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason


class Violation(enum.StrEnum):
    """The ways to break the block contract. docs/contract.md gives the condition for each."""

    VERSION_MISMATCH = "VERSION_MISMATCH"
    GEOMETRY_MISMATCH = "GEOMETRY_MISMATCH"
    TP_NOT_DIVISIBLE = "TP_NOT_DIVISIBLE"
    STATE_SIZE_MISMATCH = "STATE_SIZE_MISMATCH"
    BAD_RANGE = "BAD_RANGE"
    END_MISMATCH = "END_MISMATCH"
    BAD_BLOCK_ID = "BAD_BLOCK_ID"
    DUPLICATE_BLOCK = "DUPLICATE_BLOCK"
    LIST_TOO_LONG = "LIST_TOO_LONG"
    START_MISMATCH = "START_MISMATCH"
    BAD_DST_START = "BAD_DST_START"
    COVERAGE_GAP = "COVERAGE_GAP"
    SEED_MISSING = "SEED_MISSING"
    SEED_POSITION = "SEED_POSITION"
    CONTENT_MISMATCH = "CONTENT_MISMATCH"
    CHUNK_ORDER = "CHUNK_ORDER"
    STALE_TICKET = "STALE_TICKET"
    MANIFEST_MISMATCH = "MANIFEST_MISMATCH"
    PIN_REVOKED = "PIN_REVOKED"
    SHORT_TRANSFER = "SHORT_TRANSFER"
    CHECKSUM_MISMATCH = "CHECKSUM_MISMATCH"


class ContractError(HandoffError):
    """The block contract was broken: `field` is `found` where it had to be `expected`."""

    def __init__(self, violation: Violation, field: str, found: object, expected: object) -> None:
        self.violation = violation
        self.field = field
        self.found = str(found)
        self.expected = str(expected)
        super().__init__(violation, field, self.found, self.expected)

    def __str__(self) -> str:
        return f"{self.violation}: {self.field} is {self.found} but must be {self.expected}"
