"""Chooses and loads the UCX shared libraries, then the compiled module that is linked against them."""

import ctypes
import subprocess
import sys

import libucx

OLDEST_UCX = (1, 19)

# Runs in a child, since a library that turns out to be too old cannot be unloaded again.
_PRINT_SYSTEM_VERSION = """
import ctypes
version = ctypes.CDLL("libucp.so.0").ucp_get_version_string
version.restype = ctypes.c_char_p
print(*version().decode().split(".")[:2])
"""


def _system_ucx_is_recent() -> bool:
    probe = subprocess.run(
        [sys.executable, "-I", "-S", "-c", _PRINT_SYSTEM_VERSION], stdin=subprocess.DEVNULL, capture_output=True
    )
    return probe.returncode == 0 and tuple(map(int, probe.stdout.split()[-2:])) >= OLDEST_UCX


# The system's UCX comes first because the wheel's has no InfiniBand modules.
if _system_ucx_is_recent():
    ctypes.CDLL("libucp.so.0")
else:
    libucx.load_library()

from disagg.transport import _native as native  # noqa: E402

__all__ = ["native"]
