"""What both kinds of `disagg verify` need to start a cluster of their own."""

from collections.abc import Mapping

from disagg.config.loading import Loaded
from disagg.config.schema import ROLES
from disagg.config.values import any_port
from disagg.launch.ports import SECTIONS


def trial_config(loaded: Loaded, changes: Mapping[str, object]) -> Loaded:
    """With `changes`, free ports and a Mooncake store of its own, so that it can run beside the real cluster."""
    isolation: dict[str, object] = {"store.address": None}
    for section in SECTIONS:
        isolation[f"{section}.address"] = any_port(getattr(loaded.config, section).address)
    for role in ROLES:
        isolation[f"{role}.advertise"] = None
        isolation[f"{role}.events"] = None
    return loaded.override({**isolation, **changes}, "disagg verify")
