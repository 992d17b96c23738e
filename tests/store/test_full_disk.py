"""An embedded store on a real disk that is smaller than `store.size`."""

import contextlib
import errno
import os

import pytest
from support.stores import SmallDisk, load, save
from support.waiting import eventually

from disagg.config.schema import StoreConfig
from disagg.store.client import StoreClient
from disagg.store.embedded import EmbeddedBackend


def client_of(folder):
    return contextlib.closing(StoreClient(StoreConfig(backend="embedded", path=str(folder / "store"), timeout=20)))


def prefix(number):
    return {f"{number}/{block}": bytes([number]) * 10_000 for block in range(4)}


def fill(path):
    with open(path, "wb", buffering=0) as file, contextlib.suppress(OSError):
        while True:
            file.write(bytes(4096))
    assert os.statvfs(path).f_bavail == 0


@pytest.mark.parametrize("options", ["size=1m", "size=64m,nr_inodes=80"])
def test_new_prefixes_hit_and_a_twentieth_of_the_disk_stays_free(tmp_path, options, caplog):
    with SmallDisk(tmp_path, options) as disk, client_of(disk.path) as client:
        for number in range(60):
            save(client, prefix(number))
            assert load(client, prefix(number)) == prefix(number)
            assert client.exists(list(prefix(0))) == [True] * 4, "it is in use, so it stays"
            room = os.statvfs(disk.path)
            assert room.f_bavail >= room.f_blocks // 20
            assert room.f_favail >= room.f_files // 20
        assert client.exists(list(prefix(1))) == [False] * 4
        assert len(list(disk.path.glob("store/*.kv"))) >= 64, "it uses most of the disk"
        assert (client.counts["dropped"], caplog.text) == (0, "")


def test_a_disk_that_others_fill_is_shared_and_the_store_does_not_wither(tmp_path):
    with SmallDisk(tmp_path, "size=16m") as disk:
        with client_of(disk.path) as client:
            for number in range(10):
                save(client, prefix(number))
        fill(disk.path / "theirs")
        with client_of(disk.path) as client:
            assert client.is_writable
            assert len(list(disk.path.glob("store/*.kv"))) == 40, "opening it evicts nothing"
            for number in range(10, 40):
                save(client, prefix(number))
                assert load(client, prefix(number)) == prefix(number)
        assert 16 <= len(list(disk.path.glob("store/*.kv"))) <= 20


def test_a_disk_with_no_room_for_one_value_is_reported_once_and_used_when_there_is(tmp_path, caplog):
    with SmallDisk(tmp_path, "size=1m") as disk, client_of(disk.path) as client:
        small = {"small": b"value"}
        save(client, small)
        fill(disk.path / "theirs")
        for number in range(3):
            save(client, prefix(number))
        assert (client.is_up, client.is_writable, load(client, small)) == (True, False, small)
        (disk.path / "theirs").unlink()
        eventually(lambda: client.is_writable)
        save(client, prefix(3))
        assert load(client, prefix(3)) == prefix(3)
    (warning,) = caplog.messages
    assert warning.endswith("is full")


def test_a_disk_that_does_not_show_its_limit_evicts_when_a_write_fails(tmp_path, monkeypatch):
    """As with a quota, statvfs shows the room of a larger disk."""
    larger = os.statvfs_result((4096, 4096, 2**30, 2**30, 2**30, 2**30, 2**30, 2**30, 0, 255))
    monkeypatch.setattr(os, "statvfs", lambda _: larger)
    with SmallDisk(tmp_path, "size=512k") as disk, client_of(disk.path) as client:
        for number in range(30):
            save(client, prefix(number))
            assert load(client, prefix(number)) == prefix(number)
        assert 32 <= len(list(disk.path.glob("store/*.kv"))) <= 42
        assert not (disk.path / "store" / "draft.tmp").exists()


def test_a_quota_evicts_too(tmp_path, monkeypatch):
    write_draft = EmbeddedBackend._write_draft

    def within_quota(self, value):
        if len(list(tmp_path.glob("store/*.kv"))) >= 20:
            raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))
        write_draft(self, value)

    monkeypatch.setattr(EmbeddedBackend, "_write_draft", within_quota)
    with client_of(tmp_path) as client:
        for number in range(15):
            save(client, prefix(number))
            assert load(client, prefix(number)) == prefix(number)
    assert 18 <= len(list(tmp_path.glob("store/*.kv"))) <= 20
