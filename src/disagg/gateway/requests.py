"""The bodies of the OpenAI requests, and their limits."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from disagg.errors import RequestError
from disagg.v1 import worker_pb2 as pb

MAX_BODY_BYTES = 16 * 2**20
MAX_CHOICES = 128
MAX_LOGPROBS = 20

TokenId = Annotated[int, Field(ge=0, lt=2**31)]
Length = Annotated[int, Field(ge=1, lt=2**31)]
Top = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Stop = Annotated[str, Field(min_length=1, max_length=1024)]

# Parameters that would change the answer and are not implemented, with the values at which they change nothing.
# Ignoring them would give a wrong answer in silence. Any other unknown parameter is ignored.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "echo": (False,),
    "frequency_penalty": (0,),
    "functions": ([],),
    "logit_bias": ({},),
    "min_p": (0,),
    "min_tokens": (0,),
    "presence_penalty": (0,),
    "prompt_logprobs": (),
    "repetition_penalty": (1,),
    "response_format": ({"type": "text"},),
    "stop_token_ids": ([],),
    "suffix": ("",),
    "tools": ([],),
    "top_k": (0, -1),
}


class _Body(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)


class StreamOptions(_Body):
    include_usage: bool | None = None


class GenerationRequest(_Body):
    model: str | None = None
    max_tokens: Length | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] | None = None
    stop: Annotated[list[Stop], Field(max_length=64)] = []
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    ignore_eos: bool | None = None
    return_token_ids: bool | None = None
    cache_salt: Annotated[str, Field(min_length=1, max_length=1024)] | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _stop_is_a_list(cls, value: Any) -> Any:
        return [] if value in (None, "") else [value] if isinstance(value, str) else value

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            request = cls.model_validate_json(body)
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"][:1] if first["loc"][:1] == ("prompt",) else first["loc"]))
            problem = first["msg"].removeprefix("Value error, ")
            raise RequestError(f"{where or 'The body'}: {problem}.", str(first["loc"][0]) if where else None) from None
        for name, value in (request.model_extra or {}).items():
            if name in _UNSUPPORTED and value is not None and value not in _UNSUPPORTED[name]:
                raise RequestError(f"{name} is not supported.", name)
        return request

    @property
    def top_logprobs_wanted(self) -> int | None:
        """None if no log-probabilities are wanted at all."""
        raise NotImplementedError

    @property
    def length(self) -> int | None:
        return self.max_tokens

    def sampling(self, copy: int) -> pb.Sampling:
        """For one of a prompt's `n` copies, each of which has a seed of its own."""
        return pb.Sampling(
            max_tokens=self.length,
            temperature=1.0 if self.temperature is None else self.temperature,
            top_p=self.top_p or 1.0,
            seed=None if self.seed is None else (self.seed + copy + 2**63) % 2**64 - 2**63,
            logprobs=self.top_logprobs_wanted,
            ignore_eos=bool(self.ignore_eos),
        )


class CompletionRequest(GenerationRequest):
    prompt: list[str] | list[list[TokenId]]
    max_tokens: Length | None = 16
    logprobs: Top | None = None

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


class Message(_Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, value: Any) -> Any:
        if not isinstance(value, list):
            return value
        if not all(isinstance(p, dict) and p.get("type") == "text" and isinstance(p.get("text"), str) for p in value):
            raise ValueError("Only text parts are supported")
        return "\n".join(part["text"] for part in value)


class ChatRequest(GenerationRequest):
    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: Length | None = None
    logprobs: bool | None = None
    top_logprobs: Top | None = None

    @property
    def top_logprobs_wanted(self) -> int | None:
        return (self.top_logprobs or 0) if self.logprobs or self.top_logprobs else None

    @property
    def length(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens
