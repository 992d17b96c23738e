"""Reads a body into what the worker is to do. That can take long, so it runs on threads other than the event loop's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from starlette.exceptions import HTTPException

from disagg.config.schema import Config
from disagg.engines.interface import Assignment
from disagg.engines.reference.api.choices import Choice
from disagg.engines.reference.api.outputs import OutputProcessor, Stops
from disagg.engines.reference.api.replies import Json
from disagg.engines.reference.api.requests import (
    MAX_CHOICES,
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    GenerationRequest,
    ModelRequest,
    TokenizeChatRequest,
    TokenizeRequest,
    has_messages,
)
from disagg.engines.reference.api.text import Tokenizer
from disagg.engines.reference.api.vocabulary import Detokenizer
from disagg.errors import RequestError

R = TypeVar("R", bound=ModelRequest)


@dataclass(frozen=True)
class ReadRequest:
    request: GenerationRequest
    prompts: list[list[int]]
    choices: list[Choice]


class RequestReader:
    """Text far longer than `max_tokens` is refused from its start alone. `check` is `Service.check`."""

    def __init__(
        self, config: Config, tokenizer: Tokenizer, max_tokens: int, check: Callable[[list[int], int | None], None]
    ) -> None:
        self._config = config
        self._tokenizer = tokenizer
        self._max_tokens = max_tokens
        self._check = check

    def completion(self, body: bytes) -> ReadRequest:
        request = self._parse(CompletionRequest, body)
        if request.prompt_token_ids is not None:
            problem = "kv_transfer_params.prompt_token_ids is for chats. Send the token ids as the prompt."
            raise RequestError(problem, "kv_transfer_params")
        if len(request.prompt) * request.copies > MAX_CHOICES:
            raise RequestError(f"The prompts times n may be at most {MAX_CHOICES}.", "prompt")
        add_special = request.add_special_tokens is not False
        prompts = [self._tokenizer.encode(text, self._max_tokens, add_special=add_special) for text in request.prompt]
        return self._read(request, prompts, self._tokenizer.end_tokens)

    def chat(self, body: bytes) -> ReadRequest:
        request = self._parse(ChatRequest, body)
        prompt = request.prompt_token_ids or self._tokenizer.encode_chat(request, self._max_tokens)
        return self._read(request, [prompt], self._tokenizer.chat_end_tokens)

    def tokenize(self, body: bytes) -> Json:
        request: TokenizeRequest | TokenizeChatRequest
        if has_messages(body):
            request = self._parse(TokenizeChatRequest, body)
            tokens = self._tokenizer.encode_chat(request, self._max_tokens)
        else:
            request = self._parse(TokenizeRequest, body)
            add_special = request.add_special_tokens is not False
            tokens = self._tokenizer.encode_text(request.prompt, self._max_tokens, add_special=add_special)
        names = self._tokenizer.names(tokens) if request.return_token_strs else None
        return {"count": len(tokens), "max_model_len": self._max_tokens, "tokens": tokens, "token_strs": names}

    def detokenize(self, body: bytes) -> Json:
        request = self._parse(DetokenizeRequest, body)
        return {"prompt": self._tokenizer.decode(request.tokens)}

    def _parse(self, kind: type[R], body: bytes) -> R:
        request = kind.parse(body)
        served = self._config.model.name
        if request.model not in (None, "", served):
            raise HTTPException(404, f"That model is not served here. The model is {served}.")
        return request

    def _read(self, request: GenerationRequest, prompts: list[list[int]], end_tokens: set[int]) -> ReadRequest:
        assignment = self._assignment(request)
        for prompt in prompts:
            self._check(prompt, request.new_tokens)
        stop_tokens = set(request.stop_token_ids or ())
        if not request.ignore_eos:
            stop_tokens |= end_tokens
        stops = Stops(request.stop, stop_tokens, included=bool(request.include_stop_str_in_output))
        skip_special = request.skip_special_tokens is not False

        choices: list[Choice] = []
        for prompt in prompts:
            for copy in range(request.copies):
                index = len(choices)
                detokenizer = Detokenizer(self._tokenizer.vocabulary, prompt, skip_special=skip_special)
                output = OutputProcessor(index, detokenizer, stops)
                salt = request.cache_salt or ""
                choices.append(Choice(index, prompt, salt, request.sampling(copy), output, assignment))
        return ReadRequest(request, prompts, choices)

    def _assignment(self, request: GenerationRequest) -> Assignment | None:
        params = request.kv_transfer_params
        if params is None or params.disagg is None:
            return None
        assignment = Assignment.read({"disagg": params.disagg}, self._config.security)
        if assignment is not None and assignment.audit and not self._config.debug.audit:
            raise RequestError("This worker was not started with debug.audit.", "audit")
        return assignment
