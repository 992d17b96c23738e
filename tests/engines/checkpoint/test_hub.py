"""The hub's real client against a hub on loopback."""

import json
import traceback

import huggingface_hub
import pytest
from huggingface_hub import constants
from support.hub import MODEL, Hub

from disagg.config.schema import ModelConfig
from disagg.engines.checkpoint import Checkpoint
from disagg.errors import SettingError

CONFIG = {"config.json": b'{"model_type": "llama"}'}
SHARDS = {"a.safetensors": b"a", "parts/b[1].safetensors": b"b"}
INDEX = {"model.safetensors.index.json": json.dumps({"weight_map": {name: name for name in SHARDS}}).encode()}
BOTH = CONFIG | {"params.json": b"{}", "model.safetensors": b"m", "consolidated.safetensors": b"c"}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The client reads its environment when it is imported, so here its constants are set too."""
    with Hub() as hub:
        for name, value in hub.environment(tmp_path).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("HF_TOKEN", "hf_hunter2")
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hf/hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", hub.url)
        yield hub


def fetch(weights=True, load_format="auto", **model):
    return Checkpoint(ModelConfig(**{"name": MODEL} | model), weights=weights, load_format=load_format)


def names_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def test_every_kind_of_tokenizer_file_and_the_models_code_are_downloaded(hub):
    wanted = ["tokenization_kimi.py", "tiktoken.model", "qwen.tiktoken", "tekken.json", "tokenizer.model.v3"]
    wanted += ["merges.txt", "chat_template.jinja", "additional_chat_templates/tools.jinja", "code/layers.py"]
    hub.push(CONFIG | dict.fromkeys([*wanted, "model.safetensors", "demo.mp4", "onnx/config.json"], b"x"))
    assert names_in(fetch(weights=False).folder) == {"config.json", *wanted}


@pytest.mark.parametrize(
    ("files", "load_format", "weights"),
    [
        (CONFIG | {"model.safetensors": b"m", "pytorch_model.bin": b"p"}, "auto", {"model.safetensors"}),
        (CONFIG | {"weights.00.safetensors": b"w", "w.pt": b"p"}, "auto", {"weights.00.safetensors"}),
        (CONFIG | INDEX | SHARDS | {"unused.safetensors": b"u"}, "auto", set(SHARDS)),
        (CONFIG | INDEX | SHARDS, "transformers", set(SHARDS)),
        (CONFIG | {"pytorch_model.bin": b"p", "training_args.bin": b"t", "w.pt": b"p"}, "auto", {"pytorch_model.bin"}),
        (CONFIG | {"w.pt": b"p", "optimizer.pt": b"o", "original/w.pt": b"p"}, "auto", {"w.pt"}),
        ({"params.json": b"{}", "consolidated.safetensors": b"c"}, "auto", {"consolidated.safetensors"}),
        (BOTH, "auto", {"consolidated.safetensors"}),
        (BOTH, "hf", {"model.safetensors"}),
        (BOTH, "transformers", {"model.safetensors"}),
        (BOTH, "dummy", set()),
    ],
)
def test_only_the_format_that_the_engine_reads_is_downloaded(hub, tmp_path, files, load_format, weights):
    hub.push(files)
    checkpoint = fetch(load_format=load_format)
    assert {name for name in names_in(checkpoint.folder) if not name.endswith(".json")} == weights

    for name, data in files.items():
        (tmp_path / "clone" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "clone" / name).write_bytes(data)
    clone = fetch(load_format=load_format, name=str(tmp_path / "clone"))
    assert (clone.weights_digest(), clone.config_digest) == (checkpoint.weights_digest(), checkpoint.config_digest)


def test_pickles_are_refused_for_the_built_in_engine_before_they_are_downloaded(hub):
    hub.push(CONFIG | {"pytorch_model.bin": b"p"})
    with pytest.raises(SettingError, match=r"only as pickles.*engine: vllm"):
        fetch(load_format="transformers")
    assert not any(path.endswith(".bin") for path in hub.requests)


def test_a_commit_that_is_here_needs_no_hub_and_one_that_was_deleted_comes_back(hub):
    first = hub.push(CONFIG | {"model.safetensors": b"1"})
    assert fetch().commit == first
    hub.push(CONFIG | {"model.safetensors": b"2"})
    hub.requests.clear()
    weights = fetch(revision=first).folder / "model.safetensors"
    assert (weights.read_bytes(), hub.requests) == (b"1", [])
    weights.unlink()
    fetch(revision=first)
    assert weights.read_bytes() == b"1"


def test_a_look_without_weights_does_not_spoil_an_offline_start(hub):
    first = hub.push(CONFIG | {"model.safetensors": b"1"})
    fetch()
    second = hub.push(CONFIG | {"model.safetensors": b"2"})
    assert fetch(weights=False).commit == second
    hub.status = 503
    assert fetch().commit == first

    hub.status = None
    assert fetch().commit == second
    hub.status = 503
    assert fetch().commit == second


def test_a_cache_that_another_program_filled_serves_offline(hub, monkeypatch):
    commit = hub.push(CONFIG | {"model.safetensors": b"1", "unused.py": b""})
    huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch().commit == fetch(revision=commit).commit == commit


@pytest.mark.parametrize(
    ("fault", "says"),
    [
        ("typo", "model.name: acme/tinny is not a folder, nor a model at .* Check its spelling"),
        ("bad name", "model.name: my model is not a folder, nor a name on the hub"),
        ("revision", 'model.revision: acme/tiny has no branch, tag or commit "v2"'),
        ("gated", "model.name: acme/tiny is gated. Ask for access .* HF_TOKEN"),
        ("hub down", "answered 503 Service Unavailable"),
        ("no network", "could not be downloaded from http://127.0.0.1.*refused"),
        ("offline", "HF_HUB_OFFLINE is set"),
        ("cache", "cannot be saved to .*/hf/hub"),
        ("unsendable token", "could not be downloaded"),
    ],
)
def test_an_error_names_its_cause_and_not_the_token(hub, tmp_path, monkeypatch, fault, says):
    hub.push(CONFIG | {"model.safetensors": b"1"})
    model = {"typo": {"name": "acme/tinny"}, "bad name": {"name": "my model"}, "revision": {"revision": "v2"}}
    match fault:
        case "gated":
            hub.token = "another"
        case "hub down":
            hub.status = 503
        case "no network":
            hub.__exit__()
        case "offline":
            monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        case "cache":
            (tmp_path / "hf").write_text("a file")
        case "unsendable token":
            monkeypatch.setenv("HF_TOKEN", "hf_hunter2\f2")
    with pytest.raises(SettingError, match=says) as raised:
        fetch(**model.get(fault, {}))
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))
