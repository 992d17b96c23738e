"""The kinds of request that a cluster must answer as one vLLM server does, for the model of vision_model.py."""

import enum
import json
import zlib
from dataclasses import dataclass, field

from support.vision_model import CONTEXT, png

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"

# Token ids.
ANIMALS = [2644, 2767, 5615, 2698]  # " cat", " dog", " bird", " fish"
START_OF_TURN = 1
END_OF_TURN = 2

_TAG = "{tag}"


class Route(enum.Enum):
    HANDOFF = enum.auto()
    ONE_WORKER = enum.auto()  # it gains nothing from a handoff
    NO_GENERATION = enum.auto()


@dataclass(frozen=True)
class Kind:
    """A request is `base` with `fields`, which must change the reply. `shows` is a pattern that the reply must have."""

    name: str
    path: str
    base: dict | bytes | None
    fields: dict = field(default_factory=dict)
    shows: str = ""
    route: Route = Route.HANDOFF
    status: int = 200
    streams: bool = True

    def body(self, stream, with_fields=True):
        """Each kind's prompt starts in its own way, so that it is cold at first."""
        if not isinstance(self.base, dict):
            return self.base
        body = self.base | self.fields if with_fields else dict(self.base)
        if stream:
            body["stream"] = True
        if stream and self.path in (CHAT, COMPLETIONS):
            body.setdefault("stream_options", {"include_usage": True})
        tag = zlib.crc32(f"{self.path} {self.name} {stream}".encode())
        return json.loads(json.dumps(body).replace(_TAG, str(tag)))


STORY = (
    "The harbour master kept a list of every ship that came in, with its cargo, its captain and the weather on that "
    "day. In the winter of the long storm only three ships came, and none of them was on the list. What happened?"
)
PROMPT = f"{_TAG}. {STORY}<think></think>"  # with a reasoning parser, a grammar applies once thinking has ended
SYSTEM = {"role": "system", "content": f"{_TAG}. Be brief."}
QUESTION = {"role": "user", "content": STORY}
GREEDY = {"model": "tiny", "temperature": 0, "max_tokens": 8}
SAMPLED = {"temperature": 1, "seed": 7}
FEW_WORDS = {"allowed_token_ids": ANIMALS}
ROOM = {"max_tokens": 80}  # for a grammar to finish

A_CHAT = GREEDY | {"messages": [SYSTEM, QUESTION]}
A_COMPLETION = GREEDY | {"prompt": PROMPT}
A_RESPONSE = {"model": "tiny", "temperature": 0, "max_output_tokens": 8, "input": PROMPT}
A_MESSAGE = GREEDY | {"system": SYSTEM["content"], "messages": [QUESTION]}

CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Oslo", "Lima"]}},
    "required": ["city"],
    "additionalProperties": False,
}
FUNCTIONS = [{"name": name, "parameters": CITY, "strict": True} for name in ("weather", "time")]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
NAMED_TOOL = {"type": "function", "function": {"name": "time"}}
CITY_FORMAT = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
THINKING = {"chat_template_kwargs": {"enable_thinking": True}}
SHORT_THINKING = THINKING | {"thinking_token_budget": 5}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
A_CITY = r"(Paris|Oslo|Lima)"


def says(text):
    return ROOM | {"structured_outputs": {"choice": [text]}}


def image_url(seed):
    return f"data:image/png;base64,{png(seed)}"


def about_images(*urls):
    images = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return {"messages": [SYSTEM, {"role": "user", "content": [*images, {"type": "text", "text": STORY}]}]}


def _tokens(first, length):
    return {"prompt": list(range(first, first + length))}


def _sampling(path, base):
    """The fields that chat and completions share."""
    forced_end = {"logit_bias": {END_OF_TURN: 100}}
    one_word = {"allowed_token_ids": ANIMALS[:1]}
    stop = {"stop": [" cat cat"]}
    repetition = {"max_pattern_size": 2, "min_pattern_size": 1, "min_count": 3}
    return [
        Kind("greedy", path, base),
        Kind("temperature", path, base | {"seed": 7}, {"temperature": 0.8}),
        Kind("seed", path, base | SAMPLED, {"seed": 2**40}),
        Kind("top_p", path, base | SAMPLED, {"top_p": 0.01}),
        Kind("top_k", path, base | SAMPLED, {"top_k": 3}),
        Kind("min_p", path, base | SAMPLED, {"min_p": 0.5}),
        Kind("presence_penalty", path, base, {"presence_penalty": -2}),
        Kind("frequency_penalty", path, base, {"frequency_penalty": -2}),
        Kind("repetition_penalty", path, base, {"repetition_penalty": 0.2}),
        Kind("logit_bias", path, base, {"logit_bias": {ANIMALS[1]: 100}}, " dog dog"),
        Kind("allowed_token_ids", path, base, FEW_WORDS),
        Kind("stop", path, base | one_word, stop, "stop_reason.*cat cat"),
        Kind("include_stop_str_in_output", path, base | one_word | stop, {"include_stop_str_in_output": True}),
        Kind("stop_token_ids", path, base | FEW_WORDS, {"stop_token_ids": ANIMALS}, "finish_reason.*stop"),
        Kind("an end at the first token", path, base, forced_end, "finish_reason.*stop"),
        Kind("ignore_eos", path, base | forced_end, {"ignore_eos": True}, "finish_reason.*length"),
        Kind("min_tokens", path, base | forced_end, {"min_tokens": 4}),
        Kind("one token", path, base, {"max_tokens": 1}),
        Kind("repetition_detection", path, base | one_word, {"repetition_detection": repetition}),
        Kind("truncate_prompt_tokens", path, base, {"truncate_prompt_tokens": 40, "truncation_side": "right"}),
        Kind("add_special_tokens", path, base | {"add_special_tokens": True, "spaces_between_special_tokens": False}),
        Kind("return_token_ids", path, base, {"return_token_ids": True}, "prompt_token_ids.*40"),
        Kind("n", path, base | SAMPLED, {"n": 3}, r"choices\.2"),
        Kind("request_id", path, base, {"request_id": f"mine-{_TAG}", "user": "ann"}, "mine-"),
        Kind("cache_salt", path, base | {"cache_salt": "tenant-1"}),
        Kind("an alias", path, base | {"model": "acme/tiny-alias"}),
        Kind("no model", path, {name: value for name, value in base.items() if name != "model"}),
        Kind("an unknown field", path, base | {"colour": "blue", "vllm_xargs": {"colour": "blue"}}),
        Kind("an adapter", path, base, {"model": "pirate"}, "model.*pirate"),
        Kind("a JSON schema", path, base | ROOM, {"response_format": CITY_FORMAT}, A_CITY),
        Kind("a regex", path, base | ROOM, {"structured_outputs": {"regex": "[0-9]{3}-[a-f]{4}"}}, r"\d{3}-[a-f]{4}'"),
        Kind("prompt_logprobs", path, base, {"prompt_logprobs": 1}, "rank", Route.ONE_WORKER, streams=False),
        Kind(
            "beam search",
            path,
            base | SAMPLED | {"n": 2},
            {"use_beam_search": True},
            "",
            Route.ONE_WORKER,
            streams=False,
        ),
    ]


def _chats():
    with_tools = A_CHAT | ROOM | {"tools": TOOLS}
    lax_tools = [{"type": "function", "function": function | {"strict": False}} for function in FUNCTIONS]
    twice = A_CHAT | {"tools": lax_tools} | says(f"{CALL}\n{CALL.replace('Oslo', 'Lima')}") | {"max_tokens": 160}
    call = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    called = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "call_1", "content": "Wet"}]
    begun = {"messages": [SYSTEM, QUESTION, {"role": "assistant", "content": "They were"}]}
    continued = {"continue_final_message": True, "add_generation_prompt": False}
    grammar = 'root ::= "(" ("yes" | "no") ")"'
    tag = {"begin": "<city>", "content": {"type": "json_schema", "json_schema": CITY}, "end": "</city>"}
    tagged = {"type": "structural_tag", "format": {"type": "tag", **tag}}
    logprobs = {"logprobs": True, "top_logprobs": 3}
    thinks = A_CHAT | {"max_tokens": 12}
    an_image = about_images(image_url(0))
    return [
        Kind("max_completion_tokens", CHAT, A_CHAT, {"max_completion_tokens": 3}),
        Kind("bad_words", CHAT, A_CHAT | {"logit_bias": {ANIMALS[0]: 100}}, {"bad_words": ["cat"]}),
        Kind("logprobs", CHAT, A_CHAT, logprobs, "top_logprobs.2"),
        Kind("logprobs of ids", CHAT, A_CHAT | logprobs, {"return_tokens_as_token_ids": True}, "token_id:"),
        Kind("logprob_token_ids", CHAT, A_CHAT | {"logprobs": True}, {"logprob_token_ids": ANIMALS}, "fish"),
        Kind("echo", CHAT, A_CHAT | begun | continued, {"echo": True}, "They were", Route.ONE_WORKER, streams=False),
        Kind("continue_final_message", CHAT, A_CHAT | begun, continued),
        Kind("chat_template_kwargs", CHAT, A_CHAT, {"chat_template_kwargs": {"language": "French"}}),
        Kind("documents", CHAT, A_CHAT, {"documents": [{"title": "Log", "text": "Three ships."}]}),
        Kind("return_prompt_text", CHAT, A_CHAT, {"return_prompt_text": True}, "im_start"),
        Kind("text in any script", CHAT, A_CHAT, says('Grüße, 世界 🚢\u2028"data: [DONE]"\n\nend'), "世界 🚢"),
        Kind("any JSON object", CHAT, A_CHAT, {"response_format": {"type": "json_object"}}, r"content.*\{"),
        Kind("a choice", CHAT, A_CHAT | ROOM, {"structured_outputs": {"choice": ["Paris", "Oslo"]}}, A_CITY),
        Kind("a grammar", CHAT, A_CHAT | ROOM, {"structured_outputs": {"grammar": grammar}}, r"\((yes|no)\)"),
        Kind("a structural tag", CHAT, A_CHAT | ROOM, {"response_format": tagged}, "</city>"),
        Kind("tools that go unused", CHAT, A_CHAT, {"tools": TOOLS}),
        Kind("tool_choice none", CHAT, with_tools | says(CALL), {"tool_choice": "none"}, "content.*Oslo"),
        Kind("tool_choice auto", CHAT, with_tools, says(f"Let me see.{CALL}"), "function.arguments.*Oslo"),
        Kind("tool_choice required", CHAT, with_tools, {"tool_choice": "required"}, f"function.arguments.*{A_CITY}"),
        Kind("a named tool", CHAT, with_tools, {"tool_choice": NAMED_TOOL}, "function.name.*time"),
        Kind("two tool calls", CHAT, twice, shows=r"tool_calls\.1\.function.arguments.*Lima"),
        Kind("parallel_tool_calls", CHAT, twice, {"parallel_tool_calls": False}, "function.arguments.*Oslo"),
        Kind("a tool's result", CHAT, A_CHAT | {"tools": TOOLS}, {"messages": [SYSTEM, QUESTION, *called]}),
        Kind("reasoning that is cut short", CHAT, A_CHAT, THINKING, r"\.reasoning\S* '."),
        Kind("reasoning, then an answer", CHAT, thinks, SHORT_THINKING, r"(?s)\.content\S* '[^'].*\.reasoning\S* '."),
        Kind("include_reasoning", CHAT, thinks | SHORT_THINKING, {"include_reasoning": False}),
        Kind("reasoning_effort", CHAT, A_CHAT, {"reasoning_effort": "low"}, r"\.reasoning\S* '."),
        Kind("reasoning, then JSON", CHAT, A_CHAT | ROOM | {"response_format": CITY_FORMAT}, SHORT_THINKING, A_CITY),
        Kind("reasoning, then a tool", CHAT, with_tools | {"tool_choice": NAMED_TOOL}, SHORT_THINKING, A_CITY),
        Kind("an image", CHAT, A_CHAT, an_image),
        Kind("two images", CHAT, A_CHAT | an_image, about_images(image_url(0), image_url(1))),
        Kind("an image and an adapter", CHAT, A_CHAT | an_image, {"model": "pirate"}),
        Kind("an image and n", CHAT, A_CHAT | SAMPLED | an_image, {"n": 2}),
    ]


def _completions():
    base = A_COMPLETION
    batch = {"prompt": [PROMPT, f"{_TAG}? {STORY} Say.", f"{_TAG}! Go"]}
    batch_of_ids = {"prompt": [_tokens(4000, 70)["prompt"], _tokens(5000, 5)["prompt"]]}
    special = {"allowed_token_ids": [START_OF_TURN]}
    fit = {"truncate_prompt_tokens": -1}
    scored = {"echo": True, "logprobs": 2}
    return [
        Kind("logprobs", COMPLETIONS, base, {"logprobs": 3}, "token_logprobs"),
        Kind("skip_special_tokens", COMPLETIONS, base | special, {"skip_special_tokens": False}, "im_start"),
        Kind("echo", COMPLETIONS, base, {"echo": True}, "harbour"),
        Kind("echo with logprobs", COMPLETIONS, base, scored, "token_logprobs.40", Route.ONE_WORKER),
        Kind("scoring", COMPLETIONS, base | scored, {"max_tokens": 0}, "token_logprobs.40", Route.ONE_WORKER),
        Kind("the default length", COMPLETIONS, {"model": "tiny", "temperature": 0, "prompt": PROMPT}),
        Kind("a batch", COMPLETIONS, base, batch, r"choices\.2"),
        Kind("a batch and n", COMPLETIONS, base | SAMPLED | batch, {"n": 2}, r"choices\.5"),
        Kind("a batch with echo", COMPLETIONS, base | batch, {"echo": True}, "Say"),
        Kind("a batch of token ids", COMPLETIONS, base, batch_of_ids, r"choices\.1"),
        Kind("one prompt twice", COMPLETIONS, base, {"prompt": [f"{_TAG} ships"] * 2}, r"choices\.1"),
        Kind("a prompt of one token", COMPLETIONS, base, _tokens(1000, 1), route=Route.ONE_WORKER),
        Kind("a prompt of one word", COMPLETIONS, base, {"prompt": " cat"}, route=Route.ONE_WORKER),
        Kind("a prompt of two tokens", COMPLETIONS, base, _tokens(1000, 2)),
        Kind("a prompt of two blocks", COMPLETIONS, base, _tokens(2000, 64)),
        Kind("a prompt of two blocks and a token", COMPLETIONS, base, _tokens(3000, 65)),
        Kind("truncation to fit", COMPLETIONS, base | _tokens(9000, 2000) | fit, route=Route.ONE_WORKER),
        Kind("a prompt that fills the context", COMPLETIONS, base, _tokens(6000, CONTEXT - 8)),
    ]


def _responses():
    room = {"max_output_tokens": 80}
    tools = room | {"tools": [{"type": "function", **function} for function in FUNCTIONS]}
    parts = [
        {"type": "input_text", "text": PROMPT},
        {"type": "input_image", "image_url": image_url(0), "detail": "auto"},
    ]
    city = {"text": {"format": {"type": "json_schema", "name": "city", "schema": CITY}}}
    named = {"tool_choice": {"type": "function", "name": "time"}}
    return [
        Kind("greedy", RESPONSES, A_RESPONSE, shows="output_text"),
        Kind("instructions", RESPONSES, A_RESPONSE, {"instructions": SYSTEM["content"]}),
        Kind("sampling", RESPONSES, A_RESPONSE, SAMPLED | {"top_k": 5}),
        Kind("logprobs", RESPONSES, A_RESPONSE, {"include": ["message.output_text.logprobs"], "top_logprobs": 2}),
        Kind("a JSON schema", RESPONSES, A_RESPONSE | room, city, rf"\.text\S* .*{A_CITY}"),
        Kind("a named tool", RESPONSES, A_RESPONSE | tools, named, f"arguments.*{A_CITY}"),
        Kind("reasoning", RESPONSES, A_RESPONSE, {"reasoning": {"effort": "low"}}, "reasoning_text"),
        Kind("an image", RESPONSES, A_RESPONSE, {"input": [{"role": "user", "content": parts}]}),
        Kind("an adapter", RESPONSES, A_RESPONSE, {"model": "pirate"}),
    ]


def _messages():
    functions = [{"name": function["name"], "input_schema": CITY, "strict": True} for function in FUNCTIONS]
    tools = ROOM | {"tools": functions}
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": png(0)}}
    an_image = {"messages": [{"role": "user", "content": [image, {"type": "text", "text": STORY}]}]}
    letters = {"stop_sequences": ["a", "e", "i", "o"]}
    return [
        Kind("greedy", MESSAGES, A_MESSAGE, shows="stop_reason.*max_tokens"),
        Kind("stop_sequences", MESSAGES, A_MESSAGE, letters),
        Kind("a named tool", MESSAGES, A_MESSAGE | tools, {"tool_choice": {"type": "tool", "name": "time"}}, A_CITY),
        Kind("thinking", MESSAGES, A_MESSAGE, THINKING, "thinking"),
        Kind("an image", MESSAGES, A_MESSAGE, an_image),
        Kind("an adapter", MESSAGES, A_MESSAGE, {"model": "pirate"}),
    ]


def _lookups():
    def lookup(name, path, body, shows):
        return Kind(name, path, body, shows=shows, route=Route.NO_GENERATION, streams=False)

    chat = {"model": "tiny", "messages": [SYSTEM, QUESTION]}
    return [
        lookup("the list", "/v1/models", None, "(?s)acme/tiny-alias.*pirate"),
        lookup("a prompt", "/tokenize", {"model": "tiny", "prompt": PROMPT, "return_token_strs": True}, "ships"),
        lookup("a chat with tools", "/tokenize", chat | {"tools": TOOLS}, "tokens.100"),
        lookup("an image", "/tokenize", chat | about_images(image_url(0)), "tokens.100"),
        lookup("token ids", "/detokenize", {"model": "tiny", "tokens": ANIMALS}, "cat dog bird fish"),
        lookup("a chat", "/v1/messages/count_tokens", {"model": "tiny", "messages": [QUESTION]}, "input_tokens"),
    ]


def _errors():
    def error(name, path, body, shows, status=400):
        streams = isinstance(body, dict) and path in (CHAT, COMPLETIONS, RESPONSES, MESSAGES)
        return Kind(name, path, body, shows=shows, route=Route.NO_GENERATION, status=status, streams=streams)

    too_long = STORY * 30
    return [
        error("a salt with @", CHAT, A_CHAT | {"cache_salt": "ann@example.com"}, "cache_salt"),
        error("temperature 3", CHAT, A_CHAT | {"temperature": 3}, "temperature"),
        error("top_p 0", COMPLETIONS, A_COMPLETION | {"top_p": 0}, "top_p"),
        error("n 0", COMPLETIONS, A_COMPLETION | {"n": 0}, "n must be"),
        error("max_tokens 0", CHAT, A_CHAT | {"max_tokens": 0}, "max_tokens"),
        error("a word for a number", CHAT, A_CHAT | {"max_tokens": "many"}, "max_tokens"),
        error("min_tokens over max_tokens", CHAT, A_CHAT | {"min_tokens": 9}, "min_tokens"),
        error("too many logprobs", COMPLETIONS, A_COMPLETION | {"logprobs": 1000}, "logprobs"),
        error("too long a prompt", COMPLETIONS, A_COMPLETION | {"prompt": too_long}, "context length"),
        error("too long a prompt", CHAT, A_CHAT | {"messages": [{"role": "user", "content": too_long}]}, "context"),
        error("too long a prompt", RESPONSES, A_RESPONSE | {"input": too_long}, "context length"),
        error("too long an answer", COMPLETIONS, A_COMPLETION | {"max_tokens": 10**6}, "max_tokens"),
        error("a batch with one bad prompt", COMPLETIONS, A_COMPLETION | {"prompt": [PROMPT, too_long]}, "context"),
        error("an empty prompt", COMPLETIONS, A_COMPLETION | {"prompt": ""}, "empty"),
        error("a token outside the vocabulary", COMPLETIONS, A_COMPLETION | _tokens(10**6, 3), "vocabulary"),
        error("suffix", COMPLETIONS, A_COMPLETION | {"suffix": "The end."}, "suffix"),
        error("priority", CHAT, A_CHAT | {"priority": "high"}, "priority"),
        error("no messages", CHAT, GREEDY, "messages"),
        error("a tool that is not listed", CHAT, A_CHAT | {"tools": TOOLS[:1], "tool_choice": NAMED_TOOL}, "tool"),
        error("a bad regex", CHAT, A_CHAT | {"structured_outputs": {"regex": "("}}, "(?i)regex"),
        error("a template of the client's", CHAT, A_CHAT | {"chat_template": "{{ messages }}"}, "template"),
        error("too many images", CHAT, A_CHAT | about_images(*map(image_url, range(3))), "At most 2"),
        error("a broken image", CHAT, A_CHAT | about_images("data:image/png;base64,AAAA"), "image"),
        error("an unknown model", CHAT, A_CHAT | {"model": "nobody"}, "nobody", 404),
        error("an unknown model", COMPLETIONS, A_COMPLETION | {"model": "nobody"}, "nobody", 404),
        error("an unknown model", RESPONSES, A_RESPONSE | {"model": "nobody"}, "nobody", 404),
        error("an unknown model", MESSAGES, A_MESSAGE | {"model": "nobody"}, "nobody", 404),
        error("an unknown model", "/tokenize", {"model": "nobody", "prompt": "Hi"}, "nobody", 404),
        error("no max_tokens", MESSAGES, {"model": "tiny", "messages": [QUESTION]}, "max_tokens"),
        error("an unknown response", RESPONSES, A_RESPONSE | {"previous_response_id": "resp_1"}, "resp_1", 404),
        error("malformed JSON", CHAT, b'{"model": "tiny", "messages": [', "JSON"),
        error("malformed JSON", MESSAGES, b'{"model": "tiny",', "JSON"),
        error("a list for a body", COMPLETIONS, b"[1, 2]", "dictionary"),
    ]


KINDS = [
    *_sampling(CHAT, A_CHAT),
    *_chats(),
    *_sampling(COMPLETIONS, A_COMPLETION),
    *_completions(),
    *_responses(),
    *_messages(),
    *_lookups(),
    *_errors(),
]
