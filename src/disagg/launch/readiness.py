"""Tells which of a starting cluster's processes are ready, and when they never will be."""

import time
from collections.abc import Set

import httpx

from disagg.config.schema import Config
from disagg.errors import ConfigError, UnavailableError
from disagg.net.status import fetch_status, ready_workers
from disagg.v1 import coordinator_pb2 as pb


class Readiness:
    def __init__(self) -> None:
        self._last_reachable_at = time.monotonic()

    def ready_processes(self, config: Config, names: Set[str], gateway: httpx.Client) -> set[str]:
        """`names` are all the cluster's processes. The gateway counts as ready only once the others are."""
        try:
            status = fetch_status(config)
        except UnavailableError:
            return set()
        self._check_pairs(config, status)
        ready = {"coordinator", *ready_workers(status)}
        if any(worker.load.store.get("is_up") for worker in status.workers):
            ready.add("store")
        others_are_ready = ready >= names - {"gateway"} and not status.unreachable
        if others_are_ready and _is_healthy(gateway):
            ready.add("gateway")
        return ready

    def _check_pairs(self, config: Config, status: pb.StatusReply) -> None:
        if status.mismatches:  # with one config for all, no other pair can do better
            pair = status.mismatches[0]
            raise ConfigError(f"{pair.prefill} and {pair.decode} cannot pair: {pair.failure.message}")
        grace_seconds = 2 * config.transfer.stall_timeout  # loading makes probes slow
        if not status.unreachable:
            self._last_reachable_at = time.monotonic()
        elif time.monotonic() > self._last_reachable_at + grace_seconds:
            pair = status.unreachable[0]
            raise UnavailableError(f"{pair.prefill} and {pair.decode} failed their probe: {pair.failure.message}")


def _is_healthy(gateway: httpx.Client) -> bool:
    try:
        return gateway.get("/health").is_success
    except httpx.HTTPError:
        return False
