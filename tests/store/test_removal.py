"""Only a value that is proven corrupt is removed. test_mooncake.py has the faults of Mooncake's own."""

import contextlib
import errno
import os

import pytest
from support.stores import load, save
from support.waiting import eventually

from disagg.config.schema import StoreConfig
from disagg.store import client as store_client
from disagg.store import embedded
from disagg.store.backend import MissError
from disagg.store.embedded import EmbeddedBackend

PAYLOADS = {f"key{number}": bytes([number]) * 80 for number in range(4)}


@pytest.fixture
def client(tmp_path, monkeypatch):
    monkeypatch.setattr(store_client, "BATCH_BYTES", 100)  # one value in each
    config = StoreConfig(backend="embedded", path=str(tmp_path), timeout=20)
    with contextlib.closing(store_client.StoreClient(config)) as client:
        save(client, PAYLOADS)
        yield client


def miss_of(client):
    with pytest.raises(MissError) as miss:
        load(client, PAYLOADS)
    client.flush(60)
    return str(miss.value)


@pytest.mark.parametrize("code", [errno.EMFILE, errno.EACCES, errno.EIO])
def test_a_read_error_is_down_is_logged_once_and_removes_nothing(client, monkeypatch, caplog, code):
    def failing(path, mode):
        if os.path.exists(path):
            raise OSError(code, os.strerror(code))
        raise FileNotFoundError

    with monkeypatch.context() as patch:
        patch.setattr(embedded, "open", failing, raising=False)
        for _ in range(3):
            assert miss_of(client) == "down"
            eventually(lambda: client.is_up)
    assert load(client, PAYLOADS) == PAYLOADS
    assert len(caplog.messages) == 1


@pytest.mark.parametrize(("answer", "cause"), [(None, "missing"), (bytes(96), "corrupt")])
def test_one_bad_read_of_a_good_value_removes_nothing(client, monkeypatch, answer, cause):
    def once(*_):
        monkeypatch.setattr(EmbeddedBackend, "get", get)
        return [answer]

    get = EmbeddedBackend.get
    monkeypatch.setattr(EmbeddedBackend, "get", once)
    assert miss_of(client) == cause
    assert load(client, PAYLOADS) == PAYLOADS


def test_corrupt_values_go_and_the_good_ones_after_them_stay(client, tmp_path):
    other = EmbeddedBackend(tmp_path, 2**20, 20)
    other.remove(["key0", "key2"])
    other.put({"key0": bytes(96), "key2": b""})
    assert miss_of(client) == "corrupt"
    assert client.exists(list(PAYLOADS)) == [False, True, False, True]
