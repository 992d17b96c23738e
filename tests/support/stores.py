"""The keys of one prompt under any groups, a real Mooncake store, and a small disk."""

import contextlib
import itertools
import math
import subprocess
from pathlib import Path

import pytest
from support.commands import started
from support.waiting import eventually

from disagg import ConfigError
from disagg.contract.reachable import HitRule, alignment
from disagg.contract.tokens import block_hashes, root_hash
from disagg.store.backend import StoreError
from disagg.store.keys import VERSION, GroupKeys
from disagg.store.mooncake import MooncakeBackend, find_master

V4 = [HitRule(256), HitRule(64, 128), HitRule(64, 128), HitRule(4, 8), HitRule(8, 128)]  # like DeepSeek-V4's groups


class StoredKeys:
    def __init__(self, reaches, tokens, ranks=1):
        self._reaches, self._unit = reaches, math.gcd(*(reach.block_size for reach in reaches))
        self.hashes = block_hashes(root_hash(), list(range(tokens)), self._unit)
        self.groups = [
            (r, [GroupKeys(VERSION, "model", rank, 0, g) for rank in range(ranks)]) for g, r in enumerate(reaches)
        ]
        self.spans = [range(tokens // reach.block_size) for reach in reaches]

    def masked(self, *rules):
        masks = (
            reach.mask(span, alignment(self._reaches), *rules)
            for reach, span in zip(self._reaches, self.spans, strict=True)
        )
        return [
            span if mask is None else list(itertools.compress(span, mask))
            for mask, span in zip(masks, self.spans, strict=True)
        ]

    def of(self, group, names, blocks):
        return names.keys(self.hashes, blocks, self._reaches[group].block_size // self._unit)

    def keys(self, blocks):
        return [
            key for g, (_, names) in enumerate(self.groups) for each in names for key in self.of(g, each, blocks[g])
        ]


def require_mooncake():
    try:
        find_master()
    except ConfigError as error:
        pytest.skip(str(error))


def require_namespace(kind, command):
    """The prefix that runs a program in a new namespace, given that `command` works in one."""
    prefix = ["unshare", "--map-root-user", f"--{kind}"]
    trial = subprocess.run(["env", *prefix, "sh", "-c", command], capture_output=True, text=True)
    if trial.returncode:
        pytest.skip(f"`{command}` fails in a new {kind} namespace: {trial.stderr.strip()}")
    return prefix


def await_mooncake(address):
    def takes_values():
        with contextlib.suppress(StoreError):
            return backend.put({"ready": b"yes"})

    with contextlib.closing(MooncakeBackend(address, "tcp", 10)) as backend:
        eventually(takes_values)


@contextlib.contextmanager
def mooncake(config, address):
    """`disagg store`, once it takes values."""
    require_mooncake()
    with started("store", config, "--address", address) as process:
        await_mooncake(address)
        yield process


def save(client, payloads):
    client.save({key: len(payload) for key, payload in payloads.items()}, payloads.get)
    client.flush(60)


def load(client, payloads):
    """What the store has under the same keys."""
    loaded = client.load({key: len(payload) for key, payload in payloads.items()})
    return dict(zip(payloads, map(bytes, loaded), strict=True))


class SmallDisk:
    """A tmpfs in a mount namespace that a shell holds. This process reaches it through that shell's root."""

    def __init__(self, mount_point, options):
        prefix = require_namespace("mount", "mount -t tmpfs none /tmp")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._shell = subprocess.Popen([*prefix, "sh", "-s", mount_point], text=True, **pipes)
        self._run(f'mount -t tmpfs -o {options} none "$1"')
        self.path = Path(f"/proc/{self._shell.pid}/root{mount_point}")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._shell.communicate()

    def remount(self, options):
        self._run(f'mount --options-source=disable -o remount,{options} none "$1"')

    def _run(self, command):
        print(f"{command}; echo $?", file=self._shell.stdin, flush=True)
        assert self._shell.stdout.readline() == "0\n", command
