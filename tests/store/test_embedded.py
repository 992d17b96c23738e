import fcntl
from concurrent.futures import ThreadPoolExecutor

import pytest

from disagg.store.backend import StoreError
from disagg.store.embedded import EmbeddedBackend

PAGE = bytes(4096)


def test_writers_together_stay_within_the_size_and_leave_other_files_alone(tmp_path):
    (tmp_path / "notes.kv").write_text("mine")

    def write(writer):
        backend = EmbeddedBackend(tmp_path, 20 * 4096, 60)
        for number in range(40):
            assert backend.put({f"{writer}/../{number}": PAGE}) == 1
            assert len(list(tmp_path.glob("*.kv"))) <= 21
        assert backend.put({"too large": PAGE * 21}) == 0

    list(ThreadPoolExecutor().map(write, range(3)))
    assert len(files := list(tmp_path.glob("*.kv"))) >= 19
    assert (tmp_path / "notes.kv").read_text() == "mine"
    assert {file.stat().st_mode & 0o777 for file in files if file.stem != "notes"} == {0o600}


def test_the_least_recently_used_prefix_loses_its_end_first_even_after_losing_the_ledger(tmp_path):
    backend, old, new = EmbeddedBackend(tmp_path, 10 * 4096, 1), list("abcde"), list("vwxyz")
    backend.put(dict.fromkeys(new + old, PAGE))
    for prefix in (old, new):
        backend.exists(prefix)
    (tmp_path / "ledger").write_bytes(b"")
    backend.put({"more": PAGE * 2})
    assert backend.exists(old + new) == [True] * 3 + [False] * 2 + [True] * 5


def test_a_frozen_writer_holds_up_no_reader(tmp_path):
    (backend := EmbeddedBackend(tmp_path, 2**20, 0.05)).put({"a": b"value"})
    with open(tmp_path / "ledger") as ledger:
        fcntl.flock(ledger, fcntl.LOCK_EX)
        assert backend.get({"a": 5, "b": 5}) == [b"value", None]
        with pytest.raises(StoreError, match="locked"):
            backend.put({"b": b""})
