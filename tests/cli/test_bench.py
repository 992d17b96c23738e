"""bench and tune. They assert what moved and what was reported, never how fast."""

import json
import re

import pytest
import torch
from support.commands import run, started, write_config

from disagg.bench.workload import Side, Workload
from disagg.cli.tune import rewrite
from disagg.config.loading import load_config


@pytest.mark.soak
def test_every_contender_moves_every_piece_exactly(tmp_path):
    plot = tmp_path / "race.png"
    result = run("bench", "--shape", "tiny", "--path", "shm", "--peers", "--repeats", 1, "--plot", plot, "--json")
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert [report[key] for key in ("pieces", "bytes", "transport", "mapped", "exact")] == [
        64,
        2**21,
        "shm",
        True,
        True,
    ]
    assert {"disagg", "memcpy", "raw socket", "ucxx", "NIXL", "NIXL + staging"} < set(report["contenders"])
    assert report["speed_over_nixl"] == pytest.approx(
        report["contenders"]["NIXL"]["median_ms"] / report["median_ms"], abs=1e-3
    )
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_the_check_notices_one_wrong_bit_a_missing_piece_and_a_stray_write():
    source, side = (Side(Workload.of_shape("tiny"), source=is_source) for is_source in (True, False))
    mine, theirs = side.views["full", "kv"], source.views["full", "kv"]
    (block,), (origin,) = side.listed["full"], source.listed["full"]
    assert not side.take(source)
    mine[:, block] = theirs[:, origin]
    assert side.take(source)
    assert side.is_clear()
    mine[:, block] = theirs[:, origin]
    mine[63, block, -1] ^= torch.tensor(1, dtype=torch.uint8)
    assert not side.take(source)
    assert not side.is_clear()


@pytest.mark.soak
def test_tune_between_two_processes_writes_only_what_it_measured_and_keeps_comments(kimi, tmp_path):
    config = write_config(tmp_path)
    text = f"# mine\nmodel:\n  name: {kimi} # a hybrid\ntransfer:\n  path: tcp\n  message_size: 1KiB # far too small\n"
    config.write_text(text)
    with started("tune", config, "--listen", "127.0.0.1:0") as source:
        peer = re.search(r"--peer (\S+)`", source.stdout.readline())[1]
        result = run("tune", config, "--peer", peer, "--repeats", 1, "--json")
        assert (result.returncode, source.wait()) == (0, 0), result.stderr
    report, transfer = json.loads(result.stdout), load_config(config).config.transfer
    assert {trial["transport"] for trial in report["trials"]} == {"shm", "tcp"}
    assert all(trial["exact"] for trial in report["trials"])
    assert {key: getattr(transfer, key) for key in report["best"]} == report["best"]
    assert re.findall("#.*", config.read_text()) == re.findall("#.*", text)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (b"# only a comment", b"# only a comment\ntransfer:\n  in_flight: 8\n"),
        (b"transfer: # empty\ndecode: {workers: 2}\n", None),
        (b"\xef\xbb\xbftransfer:\r\n  in_flight: 2 # why\r\n", b"\xef\xbb\xbftransfer:\r\n  in_flight: 8 # why\r\n"),
        ("# ü\ntransfer: {in_flight: 2}\n".encode("utf-16"), "# ü\ntransfer: {in_flight: 8}\n".encode("utf-16")),
        (
            b'prefill: &p\n  address: "[::1]:0"\ndecode: *p\n',
            b'prefill: &p\n  address: "[::1]:0"\ndecode: *p\ntransfer:\n  in_flight: 8\n',
        ),
    ],
)
def test_a_rewrite_keeps_the_file_as_it_was_saved(tmp_path, before, after):
    (path := tmp_path / "c.yaml").write_bytes(before)
    rewrite(path, {"in_flight": 8})
    assert load_config(path).config.transfer.in_flight == 8
    assert path.read_bytes() == after if after else b"# empty" in path.read_bytes()
