"""tune: its decisions, with injected timings, its edits, and the command itself."""

import codecs
import json
import os
import random
import re

import pytest
from support.commands import run, started

from disagg import ConfigError, DisaggError, TransferConfig
from disagg.bench.rewrite import rewrite, why_fixed
from disagg.bench.tune import search
from disagg.config.loading import load_config

DEFAULTS = {"path": "auto", "message_size": 2**21, "in_flight": 4}


class TimedPair:
    """Stands in for two processes with shm and TCP. `timing` gives a move's time, from its link and its number."""

    def __init__(self, timing):
        self.size = {"bytes": 2**30}
        self.opened = []
        self.is_exact = True
        self._timing = timing
        self._links = {}
        self._moves = 0

    def open(self, name, kind, **options):
        if options["path"] in ("rdma", "cuda_ipc"):
            raise ConfigError(f"{options['path']} is not to be had here")
        self._links[name] = options | {"earlier": self.opened.count(options)}
        self.opened.append(options)

    def close(self, name):
        self._links.pop(name, None)
        return True

    def move(self, name, mode, prefill):
        link = self._links[name]
        self._moves += 1
        transport = "shm" if link["path"] == "auto" else link["path"]
        return {"ms": self._timing(link, self._moves), "exact": self.is_exact, "transport": transport}


def tuned(timing, fixed=None, **transfer):
    return search(TimedPair(timing), TransferConfig(**transfer), 9, fixed or {}, print)


def test_a_required_path_is_the_only_one_tried_and_the_rest_is_tuned_on_it():
    pair = TimedPair(lambda link, _: {("tcp", 8): 50, ("shm", 4): 1}.get((link["path"], link["in_flight"]), 100))
    outcome = search(pair, TransferConfig(path="tcp"), 9, {}, print)
    assert outcome.best == DEFAULTS | {"path": "tcp", "in_flight": 8}
    assert {options["path"] for options in pair.opened} == {"tcp"}
    assert {key for options in pair.opened for key in options} == set(DEFAULTS)
    assert "requires" in outcome.kept["path"]
    assert "50% less time" in outcome.changed["in_flight"]


def test_a_required_path_that_is_not_to_be_had_is_an_error():
    with pytest.raises(ConfigError, match="rdma is not to be had"):
        tuned(lambda *_: 1, path="rdma")


def test_auto_stays_and_a_faster_path_is_named():
    outcome = tuned(lambda link, _: 50 if link["path"] == "tcp" else 100)
    assert outcome.best == DEFAULTS
    assert outcome.kept["path"].startswith("tcp took 50% less time")


def test_a_fixed_key_stays_and_a_faster_value_is_named():
    outcome = tuned(lambda link, _: 50 if link["message_size"] == 2**20 else 100, {"message_size": "it is fixed"})
    assert outcome.best == DEFAULTS
    assert re.fullmatch("1MiB took 50% less time.*, but it is fixed", outcome.kept["message_size"])


@pytest.mark.parametrize("noise", [0.05, 0.2, 0.5])
def test_noise_alone_changes_nothing(noise):
    draws = random.Random(0)
    outcomes = [tuned(lambda *_: draws.lognormvariate(0, noise)) for _ in range(20)]
    assert noise < 0.1 or any("seemed faster" in outcome.kept.get("in_flight", "") for outcome in outcomes)
    assert [outcome.changed for outcome in outcomes] == [{}] * 20


@pytest.mark.parametrize(
    "timing",
    [
        pytest.param(lambda link, _: 96 if link["in_flight"] == 8 else 100, id="a gain below the margin"),
        pytest.param(lambda link, _: 50 if link["in_flight"] == 8 and link["earlier"] < 2 else 100, id="lucky links"),
        pytest.param(lambda _, move: 0.98**move, id="a machine that speeds up"),
        pytest.param(lambda _, move: 100 if move % 2 else 50, id="a penalty for going first"),
    ],
)
def test_what_only_looks_like_a_gain_changes_nothing(timing):
    assert tuned(timing).best == DEFAULTS


def test_real_gains_are_found_through_noise_and_within_the_staging_ring():
    draws = random.Random(0)

    def timing(link, _):
        size = {2**22: 0.7, 2**25: 0.1}.get(link["message_size"], 1)
        return size * {2: 0.7}.get(link["in_flight"], 1) * draws.lognormvariate(0, 0.08)

    assert tuned(timing, staging_size="16MiB").best == DEFAULTS | {"message_size": 2**22, "in_flight": 2}


def test_wrong_bytes_end_the_search():
    pair = TimedPair(lambda *_: 1)
    pair.is_exact = False
    with pytest.raises(DisaggError, match="not those sent"):
        search(pair, TransferConfig(), 1, {}, print)


EDITS = [  # [old|new] marks what changes
    "[|transfer:\n  in_flight: 8\n]",
    "# only a comment[|\ntransfer:\n  in_flight: 8\n]",
    "---\n# nothing\n[|transfer:\n  in_flight: 8\n]",
    "transfer: # empty\n[|  in_flight: 8\n]decode: {workers: 2}\n",
    "transfer:[|\n  in_flight: 8\n]",
    "transfer: [~|{in_flight: 8}] # none\n",
    "transfer: {[|in_flight: 8]}\n",
    "transfer: {[|in_flight: 8, ]path: tcp}\n",
    "---\nTransfer:\n    In_Flight:   [2|8]    # ü\n    checksum: True\n\n\ndecode:   { workers: 0x2 }\n...\n",
    "transfer:\n    # why\n    path: tcp # required\n[|    in_flight: 8\n]\n# about decode\ndecode:\n    workers: 2\n",
    "transfer:\n\xa0\xa0ucx:\n    A: >\n      text\n[|  in_flight: 8\n]decode: {}\n",
    "transfer:\n  in_flight: &unused '[2|8]'\n",
    'prefill: &p\n  address: "127.0.0.1:0"\ndecode: *p\n[|transfer:\n  in_flight: 8\n]',
    "x-base: &b {in_flight: 2, path: tcp}\ntransfer:\n  <<: *b\n[|  in_flight: 8\n]",
    "x-base: &b\n  path: tcp\n[|  in_flight: 8\n]transfer: *b\n",
    "x-all: &a\n  transfer: {path: tcp, in_flight: [2|8]}\n<<: *a\n",
    "security:\n  token: ${TUNE_TOKEN}\ntransfer:\n  in_flight: [2|8]\n",
    '{[|"transfer": {"in_flight": 8}, ]\n  "decode": {"workers": 2}\n}',
]
ENCODINGS = [("utf-8", b"", "\n"), ("utf-8", codecs.BOM_UTF8, "\r\n"), ("utf-16-be", codecs.BOM_UTF16_BE, "\n")]


@pytest.mark.parametrize("edit", EDITS)
def test_a_rewrite_changes_no_other_byte(tmp_path, monkeypatch, edit):
    monkeypatch.setenv("TUNE_TOKEN", "a-secret-that-is-long-enough")
    path = tmp_path / "c.yaml"
    before, after = (re.sub(r"\[([^|]*)\|([^]]*)\]", side, edit) for side in (r"\1", r"\2"))
    for codec, mark, line_end in ENCODINGS if "\n" in before else ENCODINGS[:1]:
        path.write_bytes(mark + before.replace("\n", line_end).encode(codec))
        rewrite(path, {"in_flight": 8})
        assert path.read_bytes() == mark + after.replace("\n", line_end).encode(codec)
    assert list(tmp_path.iterdir()) == [path]


def test_a_rewrite_keeps_a_link_a_mode_and_the_way_that_a_size_is_written(tmp_path):
    target, link = tmp_path / "real.yaml", tmp_path / "c.yaml"
    link.symlink_to(target)
    for old, new in (("1024", "4194304"), ("1 kib", "4MiB")):
        target.write_text(f"transfer:\n  message_size: {old}\n")
        target.chmod(0o640)
        rewrite(link, {"message_size": 2**22, "in_flight": 8})
        assert target.read_text() == f"transfer:\n  message_size: {new}\n  in_flight: 8\n"
    assert (link.is_symlink(), target.stat().st_mode & 0o777) == (True, 0o640)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("transfer:\n  in_flight: ${DEPTH:-2}\n", "environment"),
        ("x-base: &b\n  in_flight: $DEPTH\ntransfer:\n  <<: [*b]\n", "environment"),
        ("transfer:\n  in_flight: &n 2\ndecode:\n  workers: *n\n", "anchor &n"),
        ("decode:\n  workers: &n 2\ntransfer:\n  in_flight: *n\n", "anchor &n"),
    ],
)
def test_a_value_that_comes_from_elsewhere_is_not_replaced(tmp_path, text, reason):
    path = tmp_path / "c.yaml"
    path.write_text(text)
    assert reason in why_fixed(path, "in_flight")
    assert why_fixed(path, "message_size") is None
    with pytest.raises(ConfigError, match=f"{reason}.*set in_flight: 8"):
        rewrite(path, {"in_flight": 8})
    assert path.read_text() == text


@pytest.mark.parametrize("step", ["fsync", "replace"])
@pytest.mark.parametrize("fault", [KeyboardInterrupt(), OSError(28, "No space left on device")], ids=repr)
def test_an_interrupted_rewrite_leaves_the_old_file(tmp_path, monkeypatch, step, fault):
    def fail(*_):
        raise fault

    path = tmp_path / "c.yaml"
    path.write_text("transfer: {in_flight: 2}\n")
    monkeypatch.setattr(os, step, fail)
    with pytest.raises(ConfigError if isinstance(fault, OSError) else KeyboardInterrupt):
        rewrite(path, {"in_flight": 8})
    assert (path.read_text(), list(tmp_path.iterdir())) == ("transfer: {in_flight: 2}\n", [path])


def test_an_edit_that_would_not_load_is_not_written(tmp_path):
    path = tmp_path / "c.yaml"
    path.write_text("transfer: {staging_size: 4MiB}\n")
    with pytest.raises(ConfigError, match="It is unchanged"):
        rewrite(path, {"message_size": 2**22})
    assert path.read_text() == "transfer: {staging_size: 4MiB}\n"


@pytest.mark.soak
def test_tune_between_two_processes_keeps_the_path_and_writes_only_what_it_confirmed(kimi, tmp_path):
    config = tmp_path / "c.yaml"
    text = f"# mine\nmodel:\n  name: {kimi} # a hybrid\ntransfer:\n  path: tcp\n  message_size: 1KiB # far too small\n"
    config.write_text(text)
    with started("tune", config, "--listen", "127.0.0.1:0") as source:
        peer = re.search(r"--peer (\S+)`", source.stdout.readline())[1]
        result = run("tune", config, "--peer", peer, "--repeats", 1, "--json")
        assert (result.returncode, source.wait()) == (0, 0), result.stderr
    report, transfer = json.loads(result.stdout), load_config(config).config.transfer
    assert ({trial["transport"] for trial in report["trials"]}, transfer.path) == ({"tcp"}, "tcp")
    assert all(trial["exact"] for trial in report["trials"])
    assert {key: getattr(transfer, key) for key in report["best"]} == report["best"]
    assert report["kept"].keys() >= report["best"].keys() - report["changed"].keys()
    assert re.findall("#.*", config.read_text()) == re.findall("#.*", text)
