"""Disaggregated LLM serving with checked handoffs.

The public Python API is the names in `__all__`, and those in `disagg.kda.__all__`.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from disagg.config.schema import SecurityConfig, TransferConfig
    from disagg.contract.late_blocks import LateSlice
    from disagg.contract.layout import Group, Layout, TensorSpec
    from disagg.contract.slices import Slice, Ticket
    from disagg.errors import (
        ConfigError,
        ContractError,
        DisaggError,
        HandoffCancelledError,
        HandoffError,
        HandoffTimeoutError,
        PeerLostError,
        ResourceExhaustedError,
        Violation,
    )
    from disagg.transfer.agent import Agent
    from disagg.transfer.control import Control, CoordinatorControl
    from disagg.transfer.handoff import Receipt
    from disagg.transfer.leases import Leases
    from disagg.transfer.pool import Pool, allocate
    from disagg.transfer.ranks import RankOutcomes
    from disagg.transfer.receive import Receive
    from disagg.transfer.send import Pin, Send

__version__ = "0.2.0"

__all__ = [
    "Agent",
    "ConfigError",
    "ContractError",
    "Control",
    "CoordinatorControl",
    "DisaggError",
    "Group",
    "HandoffCancelledError",
    "HandoffError",
    "HandoffTimeoutError",
    "LateSlice",
    "Layout",
    "Leases",
    "PeerLostError",
    "Pin",
    "Pool",
    "RankOutcomes",
    "Receipt",
    "Receive",
    "ResourceExhaustedError",
    "SecurityConfig",
    "Send",
    "Slice",
    "TensorSpec",
    "Ticket",
    "TransferConfig",
    "Violation",
    "allocate",
]

# Searched in order and on demand, so that importing disagg loads neither numpy nor UCX.
_HOMES = (
    "errors",
    "contract.layout",
    "contract.slices",
    "contract.late_blocks",
    "config.schema",
    "transfer.control",
    "transfer.pool",
    "transfer.handoff",
    "transfer.ranks",
    "transfer.agent",
    "transfer.leases",
)


def __getattr__(name: str) -> object:
    if name in __all__:
        for home in _HOMES:
            module = importlib.import_module(f"disagg.{home}")
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module 'disagg' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
