"""Loading a tokenizer, its chat template, and the tokens that end an answer."""

import json

import pytest
from support.local import LocalCluster
from support.tokenizer_kinds import write_tokenizer

from disagg.engines.reference.api.requests import ChatRequest
from disagg.errors import RequestError, SettingError

QUESTION = {"role": "user", "content": "Hi"}
TEMPLATE = (
    "{{ reasoning_effort }}|{{ enable_thinking }}|{{ style }}|{% for d in documents or () %}{{ d.text }}{% endfor %}|"
    "{% for m in messages %}<s>{{ m.role }}{{ m.name }}{{ m.reasoning_content }}:{{ m.content }}<|eot|>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)


def chat(**fields):
    return ChatRequest.parse(json.dumps({"messages": [QUESTION]} | fields).encode())


def update(path, **settings):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | settings))


@pytest.fixture(scope="module", params=["byte_level", "python"])
def render(request, tmp_path_factory, load_tokenizer):
    folder = tmp_path_factory.mktemp("templated")
    own = write_tokenizer(request.param, folder, chat_template=TEMPLATE)
    tokenizer = load_tokenizer(folder, trust_remote_code=True)
    return lambda **fields: own.decode(tokenizer.encode_chat(chat(**fields)))


@pytest.mark.parametrize(
    ("fields", "start", "end"),
    [
        ({}, "||||", "<s>assistant:"),
        ({"add_generation_prompt": False}, "||||", "<s>user:Hi<|eot|>\n"),
        ({"chat_template_kwargs": {"enable_thinking": False, "style": "terse"}}, "|False|terse||", "<s>assistant:"),
        ({"reasoning_effort": "low"}, "low|True|||", "<s>assistant:"),
        ({"reasoning_effort": "none"}, "none|False|||", "<s>assistant:"),
        ({"documents": [{"text": "Facts"}]}, "|||Facts|", "<s>assistant:"),
        ({"messages": [QUESTION | {"name": "Ann", "reasoning": "Hm"}]}, "||||<s>userAnnHm:Hi", "<s>assistant:"),
        (
            {"messages": [QUESTION, {"role": "assistant", "content": "Well"}], "continue_final_message": True},
            "||||<s>user:Hi<|eot|>",
            "\n<s>assistant:Well",
        ),
    ],
    ids=lambda value: str(value)[:30],
)
def test_the_template_gets_what_the_request_says(render, fields, start, end):
    prompt = render(**fields)
    assert prompt.startswith(start)
    assert prompt.endswith(end)


@pytest.mark.parametrize(
    ("fields", "says"),
    [
        ({"continue_final_message": True, "add_generation_prompt": True}, "cannot both be true"),
        ({"chat_template_kwargs": {"chat_template": "other"}}, "chat_template_kwargs.chat_template is not supported"),
        ({"chat_template_kwargs": {"tools": [{}]}}, "chat_template_kwargs.tools is not supported"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs.messages is not supported"),
    ],
)
def test_what_a_template_cannot_be_given_is_refused(render, fields, says):
    with pytest.raises(RequestError, match=says):
        render(**fields)


def test_a_value_that_breaks_the_template_is_the_requests_fault(tmp_path, load_tokenizer):
    write_tokenizer("byte_level", tmp_path, chat_template="{{ 1 + depth | default(0) }}")
    with pytest.raises(RequestError, match="chat template refuses this request: unsupported operand"):
        load_tokenizer(tmp_path).encode_chat(chat(chat_template_kwargs={"depth": "deep"}))


@pytest.mark.parametrize("file", ["tokenizer_config.json", "special_tokens_map.json"])
@pytest.mark.parametrize("key", ["eos_token", "eot_token"])
@pytest.mark.parametrize("value", ["<|eot|>", {"__type": "AddedToken", "content": "<|eot|>"}], ids=["text", "object"])
def test_an_end_token_is_found_in_either_file(tmp_path, load_tokenizer, file, key, value):
    token = write_tokenizer("byte_level", tmp_path).convert_tokens_to_ids("<|eot|>")
    assert load_tokenizer(tmp_path).end_tokens == set()
    update(tmp_path / "tokenizer_config.json", added_tokens_decoder={token: {"content": "<|eot|>", "special": True}})
    update(tmp_path / file, **{key: value})
    assert load_tokenizer(tmp_path).end_tokens == {token}


@pytest.mark.parametrize(
    ("turn", "ends"),
    [
        ("{{ m.content }}<|eot|>\n", ["</s>", "<|eot|>"]),
        (
            "<think>{{ m.content }}<|eot|>\n{% if loop.last and not add_generation_prompt %}</s>{% endif %}",
            ["</s>", "<|eot|>"],
        ),
        ("{{ m.content }}\n", ["</s>"]),
        ("{{ m.content }}<|eot|>answer<s>", ["</s>"]),  # as Kimi K3's, where the token closes any element
        ("<s>final:{{ m.content }}<|eot|>", ["</s>"]),  # as Harmony, where it closes the reasoning too
    ],
)
def test_a_chat_also_ends_where_its_template_surely_ends_a_turn(tmp_path, load_tokenizer, turn, ends):
    template = "{% for m in messages %}{{ m.role }}:" + turn + "{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
    own = write_tokenizer("byte_level", tmp_path, chat_template=template, eos_token="</s>")
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.chat_end_tokens == set(own.convert_tokens_to_ids(ends))
    assert tokenizer.end_tokens == {own.eos_token_id}


def test_a_tokenizers_own_code_is_not_run_without_trust(tmp_path, load_tokenizer):
    write_tokenizer("python", tmp_path)
    (tmp_path / "python_tokenizers.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(SettingError, match=r"model\.trust_remote_code: the tokenizer of .* is Python code"):
        load_tokenizer(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_cluster_that_trusts_the_code_serves_text(llama, tmp_path):
    own = write_tokenizer("python", tmp_path)
    for name in ("config.json", "model.safetensors"):
        (tmp_path / name).write_bytes((llama / name).read_bytes())
    with LocalCluster(tmp_path, model={"trust_remote_code": True}) as cluster:
        (choice,) = cluster.complete("Hi, 🙂", 16).json()["choices"]
    assert choice["prompt_token_ids"] == list("Hi, 🙂".encode())
    assert choice["text"] == own.decode(choice["token_ids"])
