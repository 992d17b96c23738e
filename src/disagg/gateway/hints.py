"""Works out a prompt's token ids, for routing by prefix. Only speed depends on their being right."""

import asyncio
import inspect
import logging
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec

from disagg.config.schema import Config
from disagg.engines.checkpoint import Checkpoint
from disagg.engines.checkpoint.tokenizer import load_tokenizer
from disagg.errors import ConfigError
from disagg.gateway.failures import Json
from disagg.gateway.request import Api, ClientRequest
from disagg.index import tokens
from disagg.v1 import coordinator_pb2 as pb

log = logging.getLogger(__name__)
LONGEST_BODY = 4 * 2**20  # bytes. A longer one is routed by load
_THREADS = 4
_QUEUE_SECONDS = 0.05  # for a thread, after which a request is routed by load
_BYTES_PER_TOKEN = 4  # for an estimate
_MEDIA_TOKENS = 2048  # for an estimate, since an image's bytes say little about its tokens
_MOST_OBJECTS = 2**17  # roughly, in a body that is tokenized. Building more would hold up other clients
_TOKEN_BYTES = 4  # packed
_LONGEST_NAME = 4096  # characters of a salt or a model's name. No engine takes more


class Hints:
    def __init__(self, config: Config) -> None:
        self._model = pb.Model(name=config.model.name)
        self._tokenizer: Any = None
        self._threads = ThreadPoolExecutor(_THREADS, "disagg-tokenizer")
        self._free_threads = asyncio.Semaphore(_THREADS)
        try:
            checkpoint = Checkpoint(config.model, weights=False)
            self._model.config_digest = checkpoint.config_digest
            self._tokenizer = load_tokenizer(checkpoint, config.trusts_remote_code)
        except ConfigError as error:
            log.warning("text is routed by load, as the gateway has no tokenizer: %s", error)

    def close(self) -> None:
        self._threads.shutdown(wait=False)

    async def describe(self, request: ClientRequest, *, wants_tokens: bool) -> pb.PairRequest:
        """What the coordinator is told of a request. A batch is routed by its first prompt."""
        description = pb.PairRequest(model=self._model)
        if request.api is None:
            description.decode_only = True
            return description
        description.max_tokens = request.max_tokens
        description.choices = request.choice_count
        description.cache_salt = (request.get("cache_salt", str) or "")[:_LONGEST_NAME]
        description.served_name = (request.get("model", str) or "")[:_LONGEST_NAME]
        description.prompt_tokens = _guess_length(request)
        if not wants_tokens or len(request.body) > LONGEST_BODY:
            return description
        description.tokens = _given_tokens(request) or await self._tokenize(request)
        is_whole = request.prompt_count == 1
        if description.tokens and (is_whole or len(description.tokens) > _TOKEN_BYTES):
            description.prompt_tokens = len(description.tokens) // _TOKEN_BYTES
        return description

    async def _tokenize(self, request: ClientRequest) -> bytes:
        if self._tokenizer is None or sum(map(request.body.count, b"{[:")) > _MOST_OBJECTS:
            return b""
        try:
            async with asyncio.timeout(_QUEUE_SECONDS):
                await self._free_threads.acquire()
        except TimeoutError:
            return b""
        encoded = asyncio.get_running_loop().run_in_executor(self._threads, self._encode, request)
        encoded.add_done_callback(lambda _: self._free_threads.release())
        return await asyncio.shield(encoded)

    def _encode(self, request: ClientRequest) -> bytes:
        try:
            if request.api is Api.COMPLETIONS:
                text = msgspec.json.decode(request.prompts[0], type=str)
                add_special = request.get("add_special_tokens", bool) is not False
                return tokens.pack(self._tokenizer.encode(text, add_special_tokens=add_special))
            arguments = self._template_arguments(request)
            return tokens.pack(self._tokenizer.apply_chat_template(_conversation(request), **arguments))
        except Exception:  # a template is a program, and a request can make it raise anything. The engine will say what
            return b""

    def _template_arguments(self, request: ClientRequest) -> Json:
        """A client may set a template's variables, but not the template."""
        reserved = inspect.signature(self._tokenizer.apply_chat_template).parameters
        given = request.get("chat_template_kwargs", dict[str, Any]) or {}
        arguments = {name: value for name, value in given.items() if name not in {*reserved, "chat_template"}}
        if request.api is Api.CHAT and request.has("tools"):
            arguments["tools"] = request.get("tools", list[Json])
        arguments["add_generation_prompt"] = request.get("add_generation_prompt", bool) is not False
        arguments["tokenize"] = True
        arguments["return_dict"] = False
        return arguments


class _TextPart(msgspec.Struct):
    """An image has no `text`, so a request with one gets no hint."""

    text: str


def _guess_length(request: ClientRequest) -> int:
    """Of one prompt, in tokens."""
    text_bytes = request.body.find(b"base64", 0, LONGEST_BODY)
    if text_bytes >= 0:
        return min(text_bytes // _BYTES_PER_TOKEN + _MEDIA_TOKENS, len(request.body) // _BYTES_PER_TOKEN)
    return max(2, len(request.body) // (_BYTES_PER_TOKEN * request.prompt_count))


def _given_tokens(request: ClientRequest) -> bytes:
    if not request.prompts:
        return b""
    try:
        return tokens.from_json(request.prompts[0])
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return b""


def _conversation(request: ClientRequest) -> list[Json]:
    """As chat templates take it."""
    system: str | list[Json] | None
    if request.api is Api.RESPONSES:
        system = request.get("instructions", str)
        messages = request.get("input", list[Json]) or [{"role": "user", "content": request.get("input", str)}]
    else:
        system = request.get("system", str) or request.get("system", list[Json])
        messages = request.get("messages", list[Json]) or []
    if system:
        messages.insert(0, {"role": "system", "content": system})
    for message in messages:
        if isinstance(message.get("content"), list):
            parts = msgspec.convert(message["content"], list[_TextPart])
            message["content"] = "\n".join(part.text for part in parts)
    return messages
