"""Every process of a cluster runs one version of disagg. This reads a mismatch from a failed gRPC call.

Each call names its caller's version, and a server that refuses it names its own (see interceptors.py). Release 0.1.0
does neither. But its services are in another protobuf package, so it knows none of our methods and acts on no call.
"""

from typing import Any

import grpc

from disagg import __version__
from disagg.errors import ContractError, Violation

METADATA_KEY = "disagg-version"
UNNAMED = "0.1.0 or unknown"  # of a peer that names no version, and may not be disagg at all
_LONGEST = 64  # characters of a peer's version that are repeated in messages
_REFUSALS = (grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.UNIMPLEMENTED)


def version_in(metadata: dict[str, str | bytes]) -> str:
    return str(metadata.get(METADATA_KEY, UNNAMED))[:_LONGEST]


def server_version(error: grpc.RpcError) -> str | None:
    """The server's version if the call failed because that is not ours, and otherwise None."""
    if error.code() not in _REFUSALS:
        return None
    pairs: Any = error.trailing_metadata() or ()
    version = version_in(dict(iter(pairs)))
    return None if version == __version__ else version


def mismatch(peer: str, version: str) -> str:
    """A sentence, without its full stop, about a `peer` that runs `version`."""
    return (
        f"{peer} runs disagg {version}, but this process runs {__version__}. "
        "Every process of a cluster must run the same version"
    )


def mismatch_violation(peer: str, version: str) -> ContractError:
    """The same as the result of a handoff, which is then not retried."""
    return ContractError(Violation.VERSION_MISMATCH, f"the disagg version of {peer}", version, __version__)
