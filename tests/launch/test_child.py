"""The launcher's end of one real process."""

import contextlib
import json
import signal
from unittest import mock

import psutil
import pytest
import transformers
from support.local import free_address, is_healthy
from support.stand_ins import StandInCluster
from support.tokenizer_kinds import write_tokenizer
from support.waiting import eventually

from disagg.config.loading import Loaded
from disagg.config.schema import Config
from disagg.coordinator.router import Router
from disagg.errors import ConfigError, UnavailableError
from disagg.index.tokens import pack
from disagg.launch.child import ChildProcess
from disagg.net.status import fetch_status


def child_of(name, **sections):
    return contextlib.closing(ChildProcess(name, Loaded(config=Config(**sections))))


def test_a_child_gets_its_token_but_not_on_its_command_line_or_in_its_environment():
    sections = {"coordinator": {"address": free_address()}, "security": {"token": "sesame-5e5a3e"}}

    def answers():
        with contextlib.suppress(UnavailableError):
            return fetch_status(Config(**sections)) is not None

    with child_of("coordinator", **sections) as child:
        eventually(answers, 120)
        with pytest.raises(UnavailableError, match=r"wants its security\.token"):
            fetch_status(Config(coordinator=sections["coordinator"]))
        process = psutil.Process(child.pid)
        assert "sesame" not in json.dumps([process.cmdline(), process.environ()])
        assert child.exit_error() is None
        child.signal(signal.SIGKILL)
        assert str(eventually(child.exit_error)) == "coordinator was killed by signal 9."


def test_a_fatal_error_comes_back_typed_and_whole_however_long(capfd):
    path = "/nowhere/" + "x" * 2**20  # more than a socket's buffer holds
    tls = {"certificate": path, "key": path}
    with child_of("coordinator", coordinator={"address": free_address()}, security={"tls": tls}) as child:
        error = eventually(child.exit_error, 120)
        assert str(child.exit_error()) == str(error)
    assert isinstance(error, ConfigError)
    assert path in str(error)
    assert "nowhere" not in "".join(capfd.readouterr())


@pytest.mark.parametrize("has_code", [True, False])
def test_the_gateway_runs_chat_templates_and_loads_torch_only_for_a_tokenizers_own_code(llama, tmp_path, has_code):
    write_tokenizer("python" if has_code else "byte_level", tmp_path, chat_template="no {{ messages[0].content }}")
    (tmp_path / "config.json").write_bytes((llama / "config.json").read_bytes())
    if has_code:
        code = tmp_path / "python_tokenizers.py"
        code.write_text(code.read_text() + "\nimport torch\n")
    model = {"name": str(tmp_path), "trust_remote_code": has_code}
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path, trust_remote_code=has_code)

    with (
        StandInCluster(llama) as cluster,
        mock.patch.object(Router, "pair", autospec=True, side_effect=Router.pair) as pair,
    ):
        cluster.stop("gateway")
        sections = {name: getattr(cluster.config, name) for name in ("gateway", "coordinator")}
        with child_of("gateway", model=model, **sections) as gateway:
            eventually(lambda: gateway.exit_error() or is_healthy(cluster.http), 120)
            cluster.http.post("/v1/chat/completions", json={"messages": [{"role": "user", "content": "thanks"}]})
            assert any("libtorch" in file.path for file in psutil.Process(gateway.pid).memory_maps()) == has_code
    assert pair.call_args.args[1].tokens == pack(tokenizer.encode("no thanks", add_special_tokens=False))
