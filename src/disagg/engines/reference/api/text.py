"""The model's tokenizer: prompts and chats to tokens, and which tokens end an answer."""

import inspect
from pathlib import Path
from typing import Any

from disagg.engines.checkpoint import Checkpoint
from disagg.engines.checkpoint.tokenizer import load_tokenizer, read_settings
from disagg.engines.reference.api.requests import ChatRequest
from disagg.engines.reference.api.vocabulary import Detokenizer, Spelling, Vocabulary
from disagg.errors import RequestError

LONG_TEXT = 2**16  # characters
_SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json")
_END_NAMES = ("eos_token", "eot_token")
_TEMPLATE_INPUTS = {"messages", "conversations"}  # what transformers gives a template beside its own parameters
_SAMPLE_ANSWER = "Sample answer"


class Tokenizer:
    """A checkpoint that has none takes token ids only, and its text is empty.

    Engines stop at the tokens that the model's generation config names. `end_tokens` and `chat_end_tokens` are those
    that the tokenizer's files name, which many checkpoints leave out of it.
    """

    def __init__(self, checkpoint: Checkpoint, *, trust_remote_code: bool = False) -> None:
        self._inner = load_tokenizer(checkpoint, trust_remote_code)
        self.vocabulary = Vocabulary(self._inner)
        self.end_tokens: set[int] = set()
        self.chat_end_tokens: set[int] = set()
        if self._inner is not None:
            self.end_tokens = self._named_end_tokens(checkpoint.folder)
            self.chat_end_tokens = self.end_tokens | self._template_end_tokens()

    def encode(self, prompt: str | list[int], limit: int | None = None, *, add_special: bool = True) -> list[int]:
        if not prompt:
            raise RequestError("The prompt is empty.", "prompt")
        if not isinstance(prompt, str):
            return prompt
        return self.encode_text(prompt, limit, add_special=add_special)

    def encode_text(self, text: str, limit: int | None, *, add_special: bool) -> list[int]:
        inner = self._require("prompt")
        self._refuse_far_too_long(text, limit, "prompt")
        return list(inner.encode(text, add_special_tokens=add_special))

    def encode_chat(self, request: ChatRequest, limit: int | None = None) -> list[int]:
        self._check_template(request)
        turns = [message.turn() for message in request.messages]
        arguments = request.template_arguments()
        if limit:
            self._refuse_far_too_long(self._apply_template(turns, tokenize=False, **arguments), limit, "messages")
        # The tokenizer goes from messages to tokens itself, since some keep users' text from becoming special tokens.
        return list(self._apply_template(turns, tokenize=True, return_dict=False, **arguments))

    def decode(self, tokens: list[int]) -> str:
        """As an answer spells them, special tokens included."""
        detokenizer = Detokenizer(self.vocabulary, prompt=[], skip_special=False)
        data = b"".join(detokenizer.add(token).data for token in tokens)
        return data.decode(errors="replace")

    def names(self, tokens: list[int]) -> list[str]:
        """As the vocabulary writes them."""
        names = self._inner.convert_ids_to_tokens(tokens)
        return [Spelling.of(name).name if isinstance(name, bytes) else name for name in names]

    def _apply_template(self, turns: list[dict[str, str]], **arguments: Any) -> Any:
        try:
            return self._inner.apply_chat_template(turns, **arguments)
        except Exception as error:  # a template is a program, and a request's values can make it raise anything
            cause = str(error).partition("\n")[0]
            raise RequestError(f"The model's chat template refuses this request: {cause}", "messages") from None

    def _check_template(self, request: ChatRequest) -> None:
        from transformers import PreTrainedTokenizerBase

        inner = self._require("messages")
        standard = PreTrainedTokenizerBase.apply_chat_template
        if not inner.chat_template and type(inner).apply_chat_template is standard:
            raise RequestError("This model has no chat template. Use /v1/completions.", "messages")

        reserved = _TEMPLATE_INPUTS | set(inspect.signature(standard).parameters)
        for name in request.chat_template_kwargs or ():
            if name in reserved:
                problem = f"chat_template_kwargs.{name} is not supported, as it is not a variable of the template."
                raise RequestError(problem, "chat_template_kwargs")

        source = str(inner.chat_template)
        if request.reasoning_effort and "reasoning_effort" not in source and "enable_thinking" not in source:
            raise RequestError("reasoning_effort is not supported by this model's chat template.", "reasoning_effort")
        if request.documents and "documents" not in source:
            raise RequestError("documents is not supported by this model's chat template.", "documents")

    def _refuse_far_too_long(self, text: str, limit: int | None, param: str) -> None:
        """From its start alone, since tokenizing all of it would be slow."""
        size = LONG_TEXT
        while limit and size < len(text):
            count = len(self._inner.encode(text[:size]))
            if count > 2 * limit + 64:
                found = f"the prompt's first {size} characters are {count} tokens"
                raise RequestError(f"The maximum context length is {limit} tokens, but {found}.", param)
            size *= 4

    def _require(self, param: str) -> Any:
        if self._inner is None:
            raise RequestError("This model has no tokenizer. Send token ids to /v1/completions.", param)
        return self._inner

    def _named_end_tokens(self, folder: Path) -> set[int]:
        """The files are read here too, because transformers skips the second when the first lists added tokens."""
        names = [self._inner.eos_token]
        for file in _SETTINGS_FILES:
            settings = read_settings(folder / file)
            for key in _END_NAMES:
                name = settings.get(key)
                names.append(name.get("content") if isinstance(name, dict) else name)
        tokens = self._inner.get_vocab()
        return {tokens[name] for name in names if isinstance(name, str) and name in tokens}

    def _template_end_tokens(self) -> set[int]:
        """The special token with which the chat template closes an answer, if there is no doubt about it.

        A template that opens an answer with special tokens of its own may close the model's reasoning with the same
        token as its answer. Stopping there would lose the answer.
        """
        question = [{"role": "user", "content": "Sample question"}]
        answered = [*question, {"role": "assistant", "content": _SAMPLE_ANSWER}]
        try:
            prompt = self._apply_template(question, tokenize=False, add_generation_prompt=True)
            whole = self._apply_template(answered, tokenize=False, add_generation_prompt=False)
        except RequestError:
            return set()
        if not whole.startswith(prompt):
            return set()
        opening, _, closing = whole.removeprefix(prompt).partition(_SAMPLE_ANSWER)
        special = {name: token for token, name in self.vocabulary.special.items()}
        if any(name in opening for name in special):
            return set()
        closing = closing.strip().removesuffix(self._inner.eos_token or "").strip()
        return {special[closing]} if closing in special else set()
