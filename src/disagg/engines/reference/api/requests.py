"""The bodies of the OpenAI requests, and their limits.

Ignoring a field could give a wrong answer in silence. So each part of a body declares the fields that it obeys, and
lists those that cannot change an answer. Any other field is refused by name, unless it is null.

pydantic holds the interpreter's lock, so even on a thread of its own it can stall a worker for seconds. Two things take
it that long: gathering every fault of a long list, so each list stops at its first; and building millions of arrays and
objects, so their number is limited.
"""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

import msgspec
import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic_core import PydanticCustomError

from disagg.engines.reference.api.tokens import Sampling
from disagg.errors import RequestError

MAX_BODY_BYTES = 16 * 2**20
MAX_CONTAINERS = 2**16  # JSON arrays and objects in a body
MAX_CHOICES = 128
MAX_LOGPROBS = 20

_FAIL_FAST = Field(fail_fast=True)
TokenId = Annotated[int, Field(ge=0, lt=2**31)]
TokenIds = Annotated[list[TokenId], _FAIL_FAST]
Length = Annotated[int, Field(ge=1, lt=2**31)]
Top = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Stop = Annotated[str, Field(min_length=1, max_length=1024)]
Neutral = Mapping[str, tuple[object, ...]]

# With any value, these say who asks, what to record, or how soon to answer.
_IGNORED = frozenset(
    {
        "metadata",
        "parallel_tool_calls",
        "prediction",
        "priority",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "request_id",
        "safety_identifier",
        "service_tier",
        "session_id",
        "store",
        "stream_interval",
        "user",
    }
)
# OpenAI's and vLLM's fields that are not implemented, with the values at which they ask for nothing.
_NEUTRAL: Neutral = {
    "bad_words": ([],),
    "best_of": (1,),
    "echo": (False,),
    "frequency_penalty": (0,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "include_reasoning": (True,),
    "length_penalty": (1,),
    "logit_bias": ({},),
    "min_p": (0,),
    "min_tokens": (0,),
    "modalities": (["text"],),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "response_format": ({"type": "text"},),
    "return_prompt_text": (False,),
    "return_token_offsets": (False,),
    "return_tokens_as_token_ids": (False,),
    "spaces_between_special_tokens": (True,),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_k": (0, -1),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
    "vllm_xargs": ({},),
    "watermarking": (False,),
}


class _Body(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)
    _ignored: ClassVar[frozenset[str]] = frozenset()
    _neutral: ClassVar[Neutral] = {}

    @model_validator(mode="after")
    def _refuse_what_is_not_obeyed(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if value is None or name in self._ignored or value in self._neutral.get(name, ()):
                continue
            raise PydanticCustomError("unsupported", "This field is not supported", {"name": name})
        return self


class StreamOptions(_Body):
    _ignored = frozenset({"include_obfuscation"})

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class KvTransferParams(_Body):
    _ignored = frozenset({"do_remote_decode", "do_remote_prefill"})  # the assignment says as much

    disagg: Any = None  # an Assignment
    prompt_token_ids: Annotated[TokenIds, Field(min_length=1)] | None = None


class ModelRequest(_Body):
    """A whole body."""

    _ignored = _IGNORED

    model: str | None = None

    @classmethod
    def parse(cls, body: bytes) -> Self:
        if len(body) > MAX_CONTAINERS and _count_containers(body) > MAX_CONTAINERS:
            raise RequestError(f"The body is over the limit of {MAX_CONTAINERS} JSON arrays and objects.")
        try:
            return cls.model_validate_json(body)
        except ValidationError as error:
            raise _describe(error) from None


class GenerationRequest(ModelRequest):
    _neutral = _NEUTRAL

    max_tokens: Length | None = None
    max_completion_tokens: Length | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] | None = None
    stop: Annotated[list[Stop], _FAIL_FAST, Field(max_length=64)] = []
    stop_token_ids: Annotated[TokenIds, Field(max_length=1024)] | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    ignore_eos: bool | None = None
    return_token_ids: bool | None = None
    cache_salt: Annotated[str, Field(min_length=1, max_length=1024)] | None = None
    kv_transfer_params: KvTransferParams | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _stop_is_a_list(cls, value: Any) -> Any:
        if value in (None, ""):
            return []
        return [value] if isinstance(value, str) else value

    @property
    def copies(self) -> int:
        """How many choices each prompt has."""
        return self.n or 1

    @property
    def new_tokens(self) -> int | None:
        """The most to generate, or None for as many as fit."""
        return self.max_completion_tokens or self.max_tokens

    @property
    def prompt_token_ids(self) -> list[int] | None:
        """What takes the place of a chat's rendered messages."""
        return self.kv_transfer_params.prompt_token_ids if self.kv_transfer_params else None

    @property
    def top_logprobs_wanted(self) -> int | None:
        """None if no log-probabilities are wanted at all."""
        raise NotImplementedError

    def sampling(self, copy: int) -> Sampling:
        """For one of a prompt's `n` copies, each of which has a seed of its own."""
        seed = None
        if self.seed is not None:
            seed = (self.seed + copy + 2**63) % 2**64 - 2**63  # it wraps, as a signed 64-bit number
        return Sampling(
            max_tokens=self.new_tokens,
            temperature=1.0 if self.temperature is None else self.temperature,
            top_p=self.top_p or 1.0,
            seed=seed,
            top_logprobs=self.top_logprobs_wanted or 0,
            ignore_eos=bool(self.ignore_eos),
        )


class CompletionRequest(GenerationRequest):
    prompt: Annotated[list[str], _FAIL_FAST] | Annotated[list[TokenIds], _FAIL_FAST]
    max_tokens: Length | None = 16
    logprobs: Top | None = None
    add_special_tokens: bool | None = None

    @field_validator("prompt", mode="wrap")
    @classmethod
    def _prompt_is_a_batch(cls, value: Any, validate: Any) -> Any:
        is_batch = isinstance(value, list) and value and isinstance(value[0], str | list)
        try:
            return validate(value if is_batch else [value])
        except ValidationError:
            raise ValueError("It must be a string, a list of token ids from 0 up, or a list of either") from None

    @property
    def top_logprobs_wanted(self) -> int | None:
        return self.logprobs


class TextPart(_Body):
    _ignored = frozenset({"annotations", "cache_control", "id", "index", "prompt_cache_breakpoint"})

    type: Literal["text"]
    text: str


class Message(_Body):
    _ignored = frozenset({"annotations", "cache_control", "id"})
    _neutral: ClassVar[Neutral] = {"partial": (False,), "prefix": (False,), "refusal": ("",), "tool_calls": ([],)}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[TextPart], _FAIL_FAST]
    name: str | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _content_is_parts(cls, value: Any) -> Any:
        if isinstance(value, str):
            return [{"type": "text", "text": value}]
        if not isinstance(value, list):
            raise ValueError("It must be a string or a list of text parts")
        return value

    def turn(self) -> dict[str, str]:
        """As chat templates take it."""
        reasoning = self.reasoning or self.reasoning_content
        fields = {
            "role": "system" if self.role == "developer" else self.role,
            "content": "\n".join(part.text for part in self.content),
            "name": self.name,
            "tool_call_id": self.tool_call_id,
            "reasoning": reasoning,
            "reasoning_content": reasoning,
        }
        return {name: value for name, value in fields.items() if value is not None}


class ChatRequest(GenerationRequest):
    _neutral: ClassVar[Neutral] = {**_NEUTRAL, "add_special_tokens": (False,)}

    messages: Annotated[list[Message], _FAIL_FAST, Field(min_length=1)]
    logprobs: bool | None = None
    top_logprobs: Top | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    documents: Annotated[list[Annotated[dict[str, str], _FAIL_FAST]], _FAIL_FAST] | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None

    @property
    def top_logprobs_wanted(self) -> int | None:
        if self.top_logprobs:
            return self.top_logprobs
        return 0 if self.logprobs else None

    def template_arguments(self) -> dict[str, Any]:
        """`reasoning_effort` also turns thinking on or off, as it does in vLLM."""
        arguments = dict(self.chat_template_kwargs or {})
        if self.reasoning_effort:
            arguments["reasoning_effort"] = self.reasoning_effort
            arguments.setdefault("enable_thinking", self.reasoning_effort != "none")
        if self.documents:
            arguments["documents"] = self.documents
        if self.continue_final_message:
            if self.add_generation_prompt:
                problem = "continue_final_message and add_generation_prompt cannot both be true."
                raise RequestError(problem, "continue_final_message")
            arguments["continue_final_message"] = True
            arguments["add_generation_prompt"] = False
        else:
            arguments["add_generation_prompt"] = self.add_generation_prompt is not False
        return arguments


class TokenizeRequest(ModelRequest):
    prompt: str
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


class TokenizeChatRequest(ChatRequest):
    return_token_strs: bool | None = None


class DetokenizeRequest(ModelRequest):
    tokens: TokenIds


class _Messages(msgspec.Struct):
    messages: msgspec.Raw = msgspec.Raw()


def has_messages(body: bytes) -> bool:
    """False too for a body that is not a JSON object, which any kind of request refuses by name."""
    try:
        return bool(msgspec.json.decode(body, type=_Messages).messages)
    except (ValueError, RecursionError):
        return False


def _count_containers(body: bytes) -> int:
    """The opening brackets and braces that are not within strings."""
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    characters = np.frombuffer(unescaped, np.uint8)
    is_in_string = np.logical_xor.accumulate(characters == ord('"'))
    is_opening = (characters == ord("[")) | (characters == ord("{"))
    return int(np.count_nonzero(is_opening & ~is_in_string))


def _describe(error: ValidationError) -> RequestError:
    first = error.errors(include_url=False, include_input=False)[0]
    path = [str(step) for step in first["loc"]]
    if first["type"] == "unsupported":
        path.append(first["ctx"]["name"])
        return RequestError(f"{'.'.join(path)} is not supported.", path[0])
    problem = first["msg"].removeprefix("Value error, ")
    if not path:
        return RequestError(f"The body: {problem}.")
    return RequestError(f"{'.'.join(path)}: {problem}.", path[0])
