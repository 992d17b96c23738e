"""Runs part of a test in a process of its own, which may crash, and which may have its own namespaces."""

import contextlib
import ctypes
import multiprocessing.connection
import os
import subprocess
import traceback

import pytest
from support.processes import CONTEXT

_CLONE_NEWNS, _CLONE_NEWIPC, _CLONE_NEWNET = 0x20000, 0x8000000, 0x40000000


def in_a_process(function, *arguments, seconds=120):
    """Fail unless `function` returns, and its process then exits, in time."""
    here, there = CONTEXT.Pipe()
    process = CONTEXT.Process(target=_run, args=(there, function, arguments))
    process.start()
    there.close()
    try:
        assert multiprocessing.connection.wait([here, process.sentinel], seconds), "it hung"
        outcome, text = "crashed", ""
        with contextlib.suppress(EOFError):
            outcome, text = here.recv()
        if outcome == "skipped":
            pytest.skip(text)
        assert outcome != "failed", text
        process.join(seconds)
        assert (outcome, process.exitcode) == ("passed", 0)
    finally:
        process.kill()
        process.join()


def _run(pipe, function, arguments):
    try:
        function(*arguments)
    except pytest.skip.Exception as skip:
        pipe.send(("skipped", skip.msg))
    except BaseException:
        pipe.send(("failed", traceback.format_exc()))
    else:
        pipe.send(("passed", ""))


def enter_namespaces(*commands):
    """Give this thread, and those that it starts, their own mounts, System V memory, and a network with no way out.

    `commands` then set them up. The test is skipped where that is not permitted.
    """
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNS | _CLONE_NEWIPC | _CLONE_NEWNET):
        pytest.skip(f"namespaces cannot be made here: {os.strerror(ctypes.get_errno())}")
    for command in ("mount --make-rprivate /", "mount -t sysfs sysfs /sys", "ip link set lo up", *commands):
        result = subprocess.run(command, shell=True, capture_output=True, text=True)
        if result.returncode:
            pytest.skip(f"`{command}` cannot be run here: {result.stderr.strip()}")
