"""A client's request. The gateway reads the few fields that it needs, and leaves the rest as the client wrote them."""

import enum
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import msgspec

from disagg.errors import RequestError
from disagg.gateway.body import Fields, read_batch, read_fields

T = TypeVar("T")


class Api(enum.Enum):
    """The routes whose prompts are handed off."""

    COMPLETIONS = "/v1/completions"
    CHAT = "/v1/chat/completions"
    RESPONSES = "/v1/responses"
    MESSAGES = "/v1/messages"


_LENGTH_FIELDS = ("max_completion_tokens", "max_tokens", "max_output_tokens")  # the first that is set counts
_NOT_FOR_PREFILL = (*_LENGTH_FIELDS, "min_tokens", "stream", "stream_options", "return_token_ids")


@dataclass(frozen=True)
class ClientRequest:
    method: str
    target: str  # the path and the query
    headers: list[tuple[str, str]]
    body: bytes  # as it came
    fields: Fields | None = None  # None unless the body is a JSON object
    api: Api | None = None  # None if it is only passed on to one worker
    rendered_chat: list[int] | None = None  # tokens that take the place of a chat's messages

    def get(self, name: str, kind: type[T]) -> T | None:
        """None if the field is absent, null or of another type. It is for the engine to refuse that."""
        raw = (self.fields or {}).get(name)
        if raw is None:
            return None
        try:
            return msgspec.json.decode(raw, type=kind, strict=False)  # vLLM also takes "2" for 2
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            return None

    def has(self, name: str) -> bool:
        """Whether the field asks for anything, as null, false, 0 and an empty value do not."""
        raw = (self.fields or {}).get(name)
        if raw is None:
            return False
        return len(raw) > 16 or bool(json.loads(bytes(raw).decode(errors="replace")))

    def changed(self, **changes: Any) -> "ClientRequest":
        fields = dict(self.fields or {})
        for name, value in changes.items():
            fields[name] = msgspec.Raw(msgspec.json.encode(value))
        return replace(self, fields=fields)

    @cached_property
    def prompts(self) -> list[msgspec.Raw]:
        """A completion's, each a text or a list of token ids. Other routes have none."""
        raw = (self.fields or {}).get("prompt")
        if self.api is not Api.COMPLETIONS or raw is None:
            return []
        start = bytes(memoryview(raw)[:256]).translate(None, b" \t\r\n")
        if start.startswith((b'["', b"[[")):
            return read_batch(raw) or [raw]
        return [raw]

    @cached_property
    def n(self) -> int:
        if self.api not in (Api.COMPLETIONS, Api.CHAT):
            return 1
        return _bounded(self.get("n", int)) or 1

    @property
    def prompt_count(self) -> int:
        return max(1, len(self.prompts))

    @property
    def choice_count(self) -> int:
        return min(self.prompt_count * self.n, 2**31 - 1)

    @property
    def max_tokens(self) -> int:
        """0 if it does not say."""
        for name in _LENGTH_FIELDS:
            length = _bounded(self.get(name, int))
            if length:
                return length
        return 0

    def why_local(self) -> str | None:
        """Why the request gains nothing from a handoff, if its body shows that."""
        is_echoed = self.api is Api.COMPLETIONS and self.has("echo") and self.get("logprobs", int) is not None
        if is_echoed or self.get("prompt_logprobs", int) is not None:
            return "the prompt's log-probabilities need all of it computed on one worker"
        if self.get("truncate_prompt_tokens", int) == -1 or self.get("truncation", str) == "auto":
            return "two workers could cut the prompt to different lengths"
        if self.has("use_beam_search"):
            return "beam search runs on one worker"
        if self.has("prompt_embeds"):
            return "prompt embeddings have no hash by which to check a handoff"
        if self.api is Api.RESPONSES and (self.has("background") or self.has("previous_response_id")):
            return "a stored response stays on one worker"
        return None

    def decode_body(self, params: Mapping[str, Any]) -> bytes:
        return self._with_params(dict(self.fields or {}), params)

    def prefill_body(self, params: Mapping[str, Any]) -> bytes:
        fields: dict[str, Any] = dict(self.fields or {})
        for name in _NOT_FOR_PREFILL:
            fields.pop(name, None)
        fields["stream"] = False
        if self.api is Api.RESPONSES:
            fields["max_output_tokens"] = 1
            fields["store"] = False
        else:
            fields["max_tokens"] = 1
        return self._with_params(fields, params)

    def _with_params(self, fields: dict[str, Any], params: Mapping[str, Any]) -> bytes:
        if self.rendered_chat:
            params = {**params, "prompt_token_ids": self.rendered_chat}
        fields["kv_transfer_params"] = params
        return msgspec.json.encode(fields)


def read_request(
    method: str, target: str, headers: list[tuple[str, str]], body: bytes, api: Api | None
) -> ClientRequest:
    """A body that is no JSON object goes to one worker as it is, so that the error is the engine's own."""
    fields = read_fields(body) if body else None
    request = ClientRequest(method, target, headers, body, fields, api if fields is not None else None)
    if request.has("kv_transfer_params"):
        raise RequestError("kv_transfer_params is not supported, as the gateway sets it.", "kv_transfer_params")
    return request


def _bounded(count: int | None) -> int:
    """As protobuf can carry it."""
    return min(max(count or 0, 0), 2**30)
