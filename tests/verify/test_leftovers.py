"""What `disagg verify` starts and writes is gone after it, however it ends."""

import contextlib
import socket
import subprocess
import sys
import tempfile

import psutil
import pytest
from support.commands import DISAGG, is_running, write_config
from support.waiting import eventually

from disagg.launch.scratch import Scratch, new_scratch_id


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    folder = tmp_path / "tmp"
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@contextlib.contextmanager
def python(code, *arguments):
    """It has run the code, and waits to be killed."""
    command = [sys.executable, "-c", f"import sys\n{code}\nprint(flush=True)\ninput()", *map(str, arguments)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        yield process
        process.kill()


def test_the_last_holder_removes_the_folder_and_no_other_trials(temporary):
    scratch_id = new_scratch_id()
    first, second, other = Scratch(scratch_id), Scratch(scratch_id), Scratch(new_scratch_id())
    (first.folder / "block.kv").write_text("prompt")
    assert first.folder.stat().st_mode & 0o777 == 0o700
    first.close()
    assert (second.folder / "block.kv").read_text() == "prompt"
    second.close()
    assert list(temporary.iterdir()) == [other.folder]
    other.close()


def test_the_folder_goes_when_its_holder_is_killed(temporary):
    code = "from disagg.launch.scratch import *\n(Scratch(new_scratch_id()).folder / 'block.kv').touch()"
    with python(code):
        assert list(temporary.rglob("block.kv"))
    eventually(lambda: not list(temporary.iterdir()))


def test_the_next_trial_removes_what_a_crash_left_but_not_another_machines(temporary, monkeypatch):
    def abandon():
        scratch = Scratch(new_scratch_id())
        scratch.close()
        crashed = scratch.folder.with_name(scratch.folder.name[:-12] + new_scratch_id())  # no sweeper knows it
        (crashed / "store").mkdir(parents=True)
        return crashed

    with monkeypatch.context() as other_machine:
        other_machine.setattr(socket, "gethostname", lambda: "another")
        theirs = abandon()
    abandon()
    Scratch(new_scratch_id()).close()
    assert list(temporary.iterdir()) == [theirs]


def test_a_paused_process_resumes_when_chaos_is_killed():
    code = "from disagg.verify.chaos.faults import paused\npause = paused([int(sys.argv[1])])\npause.__enter__()"
    with python("") as victim:
        status = psutil.Process(victim.pid).status
        with python(code, victim.pid):
            eventually(lambda: status() == psutil.STATUS_STOPPED)
        eventually(lambda: status() != psutil.STATUS_STOPPED)


@pytest.mark.soak
def test_a_killed_verify_leaves_no_stored_block_or_process(llama, tmp_path, temporary):
    config = write_config(tmp_path, model={"name": llama}, store={"backend": "embedded"})
    with psutil.Popen([*DISAGG, "verify", config]) as verify:
        eventually(lambda: list(temporary.rglob("*.kv")), 240)
        children = verify.children(recursive=True)
        verify.kill()
    eventually(lambda: not any(map(is_running, children)))
    eventually(lambda: not list(temporary.glob("disagg-*")))
