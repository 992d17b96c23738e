"""What a vLLM server is started with, after the config has gone the way that it goes to a worker's process."""

import importlib.metadata
import json

import pytest
from support.commands import write_config

from disagg.config.loading import Loaded, load_config
from disagg.config.schema import PoolConfig
from disagg.engines.vllm.command import check_installed, command_for
from disagg.errors import SettingError

VLLM = {"engine": "vllm", "devices": "cuda:0"}
ALWAYS = {"--host", "--port", "--served-model-name", "--enable-prompt-tokens-details", "--kv-transfer-config"}


@pytest.fixture
def options(tmp_path, llama):
    def of(model=None, prefill=VLLM, decode=VLLM):
        path = write_config(tmp_path, model={"name": str(llama)} | (model or {}), prefill=prefill, decode=decode)
        launched = load_config(path).override({"decode.threads": 1, "model.revision": "main"})
        config = Loaded.model_validate_json(launched.model_dump_json()).config
        arguments, _ = command_for(config, "decode", "decode-0", 8000)
        return {name: value for name, _, value in (argument.partition("=") for argument in arguments[2:])}

    return of


def chosen(options):
    return {name: value for name, value in options.items() if name not in ALWAYS}


def test_vllm_keeps_its_own_defaults(options):
    assert chosen(options()) == {}


def test_a_key_that_is_set_is_passed_on_even_at_the_reference_engines_default(options):
    pool = {"block_size": 16, "cache_size": "512MiB", "chunk_tokens": 512, "max_requests": 64, "prefix_cache": True}
    assert chosen(options({"dtype": "float32", "trust_remote_code": True}, decode=VLLM | pool)) == {
        "--dtype": "float32",
        "--trust-remote-code": "",
        "--block-size": "16",
        "--kv-cache-memory-bytes": "536870912",
        "--max-model-len": "-1",
        "--max-num-batched-tokens": "512",
        "--max-num-seqs": "64",
        "--enable-prefix-caching": "",
    }


def test_vllm_takes_the_dtype_of_a_reference_pool_that_it_must_pair_with(options):
    assert chosen(options(prefill={"engine": "reference"})) == {"--dtype": "float32"}


def test_servers_on_one_cpu_do_not_each_demand_most_of_its_memory(options):
    assert chosen(options(decode={"engine": "vllm"})) == {
        "--kv-cache-memory-bytes": "536870912",
        "--max-model-len": "-1",
    }


def test_a_name_for_the_weights_reaches_the_connector(options):
    transfer = json.loads(options({"weights": "llama@3"})["--kv-transfer-config"])
    assert transfer["kv_connector_extra_config"]["weights"] == "llama@3"


def test_a_gpu_build_of_vllm_with_no_devices_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "0.35.0")
    check_installed(PoolConfig(**VLLM), "decode")
    with pytest.raises(SettingError, match=r"decode\.devices: vLLM 0\.35\.0 is not a CPU build"):
        check_installed(PoolConfig(engine="vllm"), "decode")
