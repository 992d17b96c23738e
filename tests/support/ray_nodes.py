"""Finding what a test has started on Ray."""

import os

import psutil
from support.commands import is_running


def ours():
    """Every process of disagg's on this network."""
    here = os.readlink("/proc/self/ns/net")
    found = (p for p in psutil.process_iter(["cmdline"]) if "disagg" in (p.info["cmdline"] or ()) and is_running(p))
    return [process for process in found if _network_of(process) == here]


def _network_of(process):
    try:
        return os.readlink(f"/proc/{process.pid}/ns/net")
    except OSError:  # it has exited, or is not in this user namespace
        return None
