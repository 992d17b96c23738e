"""The `disagg` command as a user runs it."""

import contextlib
import json
import re
import subprocess
import sys
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
DISAGG = [sys.executable, "-m", "disagg"]


def run(*arguments, **options):
    return subprocess.run([*DISAGG, *map(str, arguments)], capture_output=True, text=True, **options)


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def write_config(folder, **sections):
    """Ports are free ones unless given. JSON is YAML."""
    path = folder / "config.yaml"
    any_port = {"address": "127.0.0.1:0"}
    path.write_text(json.dumps({"coordinator": any_port, "gateway": any_port} | sections, indent=2, default=str))
    return path


@contextlib.contextmanager
def started(*arguments, prefix=()):
    process = psutil.Popen([*prefix, *DISAGG, *map(str, arguments)], stdout=subprocess.PIPE, text=True)
    try:
        yield process
    finally:
        if process.poll() is None:
            process.terminate()
        process.wait()
        process.stdout.close()


@contextlib.contextmanager
def up(config, *flags):
    """The launcher's process, and the gateway's URL."""
    with started("up", config, *flags) as process:
        line = process.stdout.readline()
        assert line, f"disagg up exited with {process.wait()}"
        yield process, re.search(r"(http://\S+)/v1", line)[1]
