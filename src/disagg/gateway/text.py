"""Text to tokens, and tokens back to text as they arrive."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jinja2

from disagg.checkpoint import Checkpoint
from disagg.errors import RequestError, SettingError
from disagg.gateway.requests import Message

LONG_TEXT = 2**16  # characters
_UNFINISHED = "\N{REPLACEMENT CHARACTER}"  # what half a character decodes to


class Tokenizer:
    """The model's own. A checkpoint that has none takes token ids only, and its text is empty."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._inner: Any = None
        if any(checkpoint.folder.glob("tokenizer*")) or any(checkpoint.folder.glob("vocab*")):
            import transformers

            transformers.logging.set_verbosity_error()
            try:
                self._inner = transformers.AutoTokenizer.from_pretrained(checkpoint.folder, trust_remote_code=False)
            except Exception as error:
                raise SettingError(
                    "model.name", f"the tokenizer of {checkpoint.name} does not load: {error}"
                ) from error
        self.token_text: Callable[[int], str] = functools.cache(lambda token: self.decode([token], special=True))

    def encode(self, prompt: str | list[int], limit: int | None = None) -> list[int]:
        if not prompt:
            raise RequestError("The prompt is empty.", "prompt")
        return self._encode(prompt, "prompt", limit, special=True) if isinstance(prompt, str) else prompt

    def encode_chat(self, messages: Sequence[Message], limit: int | None = None) -> list[int]:
        inner = self._require("messages")
        if not inner.chat_template:
            raise RequestError("This model has no chat template. Use /v1/completions.", "messages")
        turns = [{"role": "system" if m.role == "developer" else m.role, "content": m.content} for m in messages]
        try:
            text = inner.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
        except jinja2.TemplateError as error:
            raise RequestError(f"The model's chat template refuses these messages: {error}", "messages") from None
        return self._encode(text, "messages", limit, special=False)

    def decode(self, tokens: Sequence[int], *, special: bool = False) -> str:
        if self._inner is None:
            return " ".join(f"token_id:{token}" for token in tokens) if special else ""
        return str(self._inner.decode(tokens, skip_special_tokens=not special, clean_up_tokenization_spaces=False))

    def _encode(self, text: str, param: str, limit: int | None, *, special: bool) -> list[int]:
        """A text that is far over `limit` tokens is refused from its start alone."""
        inner, size = self._require(param), LONG_TEXT
        while limit and size < len(text):
            if (count := len(inner.encode(text[:size]))) > 2 * limit + 64:
                found = f"the prompt's first {size} characters are {count} tokens"
                raise RequestError(f"The maximum context length is {limit} tokens, but {found}.", param)
            size *= 4
        return list(inner.encode(text, add_special_tokens=special))

    def _require(self, param: str) -> Any:
        if self._inner is None:
            raise RequestError("This model has no tokenizer. Send token ids to /v1/completions.", param)
        return self._inner


class TextStream:
    """One choice's text. It holds back half a character, and anything that may be the start of a stop string."""

    def __init__(self, decode: Callable[[Sequence[int]], str], prompt: Sequence[int], stops: Sequence[str]) -> None:
        self._decode, self._stops = decode, stops
        # Tokens are decoded after some that came before, since a tokenizer may drop the space that starts a text.
        self._before = [] if decode(prompt[-4:]).endswith(_UNFINISHED) else list(prompt[-4:])
        self._waiting: list[int] = []
        self._held = ""
        self.length = 0  # of all the text so far, released or not
        self.stopped = False

    def add(self, token: int, *, last: bool) -> str:
        """The text that is now certain."""
        self._waiting.append(token)
        text = self._decode(self._before + self._waiting)[len(self._decode(self._before)) :]
        if last or (text and not text.endswith(_UNFINISHED)):
            self._before, self._waiting = self._waiting, []
            self._held += text
            self.length += len(text)

        if matches := [index for stop in self._stops if (index := self._held.find(stop)) >= 0]:
            self.stopped = True
            return self._held[: min(matches)]
        starts = (i for i in range(len(self._held)) if any(stop.startswith(self._held[i:]) for stop in self._stops))
        certain = len(self._held) if last else next(starts, len(self._held))
        released, self._held = self._held[:certain], self._held[certain:]
        return released
