"""bench. Its tests assert what moved and what was reported, never how fast."""

import json

import pytest
import torch
from support.commands import run

from disagg.bench.workload import BenchPool, Workload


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
        False,
        True,
    ]
    assert {"disagg", "memcpy", "raw socket", "ucxx", "NIXL", "NIXL + staging"} < set(report["contenders"])
    assert report["speed_over_nixl"] == pytest.approx(
        report["contenders"]["NIXL"]["median_ms"] / report["median_ms"], abs=1e-3
    )
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_what_is_left_after_a_prefill_is_timed_with_every_byte_checked():
    result = run("bench", "--shape", "tiny", "--path", "shm", "--map", "--prefill", 20, "--repeats", 1, "--json")
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    left = report["prefill"]["left"]
    assert report["prefill"]["ms"] == pytest.approx(20 * report["median_ms"])
    assert [(each["exact"], each["mapped"]) for each in left.values()] == [(True, True)] * 2
    assert left["all at the end"]["messages"] == 1


def test_the_check_notices_one_wrong_bit_a_missing_piece_and_a_stray_write():
    source, side = (BenchPool(Workload.of_shape("tiny"), source=is_source) for is_source in (True, False))
    mine, theirs = side.views["full", "kv"], source.views["full", "kv"]
    (block,), (origin,) = side.moved_blocks["full"], source.moved_blocks["full"]
    assert not side.check_and_clear(source)
    mine[:, block] = theirs[:, origin]
    assert side.check_and_clear(source)
    assert side.is_clear()
    mine[:, block] = theirs[:, origin]
    mine[63, block, -1] ^= torch.tensor(1, dtype=torch.uint8)
    assert not side.check_and_clear(source)
    assert not side.is_clear()
