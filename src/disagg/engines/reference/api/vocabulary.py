"""The bytes that each token adds to a text.

Most tokens are whole characters, and their text may depend on what came before: a space is dropped at the start of a
text, or put between two words. tokenizers' `DecodeStream` knows those rules for every kind of tokenizer.

Other tokens hold part of a character. The stream cannot give their bytes, and bytes that never become a character
make it fail. So they are read from the vocabulary, and the stream is given an ordinary token in their place.
"""

import copy
import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tokenizers
from tokenizers.decoders import Decoder, DecodeStream

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"  # what part of a character decodes to
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# A byte-level vocabulary writes each byte as its Latin-1 character, but for these, which take those from 256 on.
_UNPRINTABLE_BYTES = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_TO_LATIN_1 = dict(enumerate(_UNPRINTABLE_BYTES, 256))


@dataclass(frozen=True)
class Spelling:
    name: str  # how log-probabilities show the token
    data: bytes  # what it adds to the text, which is nothing for a special token that is skipped

    @classmethod
    def of(cls, data: bytes) -> "Spelling":
        """Part of a character is named as OpenAI names it, so that no two parts read alike."""
        try:
            return cls(data.decode(), data)
        except UnicodeDecodeError:
            return cls("bytes:" + "".join(f"\\x{byte:02x}" for byte in data), data)


class Vocabulary:
    """Of a transformers tokenizer, or of none, which then knows no token."""

    def __init__(self, tokenizer: Any = None) -> None:
        self._tokenizer = tokenizer
        self.backend = _backend_of(tokenizer)
        self._added: dict[int, str] = {}
        self.special: dict[int, str] = {}
        if tokenizer is not None:
            self.special = dict(zip(tokenizer.all_special_ids, tokenizer.all_special_tokens, strict=True))
            for token, added in tokenizer.added_tokens_decoder.items():
                self._added[token] = added.content
                if added.special and tokenizer.is_fast:  # one in Python skips only those that it names
                    self.special[token] = added.content
        self.raw_bytes = functools.cache(self._raw_bytes)

    def __contains__(self, token: int) -> bool:
        return self.backend.id_to_token(token) is not None

    @functools.cached_property
    def ordinary_token(self) -> int:
        """One that is whole characters, and stands for any text that came before."""
        tokens = (token for token in range(self.backend.get_vocab_size()) if token not in self._added)
        return next(token for token in tokens if self._decode([token]).isalnum())

    def _raw_bytes(self, token: int) -> bytes | None:
        """None for a token that is left to the stream."""
        if _REPLACEMENT not in self._decode([token]):
            return None
        if token in self._added:  # a byte-level decoder mistakes its accented letters for bytes
            return self._added[token].encode()
        piece = self._tokenizer.convert_ids_to_tokens(token)
        if isinstance(piece, bytes):
            return piece
        fallback = _FALLBACK_BYTE.fullmatch(piece)
        if fallback:
            return bytes.fromhex(fallback[1])
        if _REPLACEMENT in piece:  # the character itself, which the stream would hold back
            before = self._decode([self.ordinary_token])
            return self._decode([self.ordinary_token, token]).removeprefix(before).encode()
        data: bytes = piece.translate(_TO_LATIN_1).encode("latin-1", errors="replace")
        if _REPLACEMENT in data.decode(errors="replace"):
            return data
        return None  # its spelling is unknown, so the token that completes the character brings all of the bytes

    def _decode(self, tokens: list[int]) -> str:
        return str(self.backend.decode(tokens, skip_special_tokens=False))


class Detokenizer:
    """Spells the tokens that follow one prompt."""

    def __init__(self, vocabulary: Vocabulary, prompt: Sequence[int], *, skip_special: bool = True) -> None:
        self._vocabulary = vocabulary
        self._skipped = vocabulary.special if skip_special else {}
        self._stream = DecodeStream(skip_special_tokens=False)
        for token in reversed(prompt):
            if token in vocabulary and token not in self._skipped:
                self._begin_after(token)
                break

    def add(self, token: int) -> Spelling:
        return self._spell(token, self._stream)

    def peek(self, token: int) -> Spelling:
        """What `add` would give."""
        return self._spell(token, copy.copy(self._stream))

    def _begin_after(self, token: int) -> None:
        if _REPLACEMENT in self._vocabulary.backend.decode([token], skip_special_tokens=False):
            token = self._vocabulary.ordinary_token
        self._stream.step(self._vocabulary.backend, token)

    def _spell(self, token: int, stream: Any) -> Spelling:
        vocabulary = self._vocabulary
        if token not in vocabulary:  # a model's vocabulary is often padded beyond its tokenizer's
            return Spelling(f"token_id:{token}", b"")
        if token in self._skipped:
            return Spelling(self._skipped[token], b"")
        data = vocabulary.raw_bytes(token)
        if data is not None:
            stream.step(vocabulary.backend, vocabulary.ordinary_token)
            return Spelling.of(data)
        text = stream.step(vocabulary.backend, token) or ""
        return Spelling(text, text.encode())


class _PythonDecoder:
    """Lets the stream drive a tokenizer that is written in Python. Each token is named by its id."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def decode_chain(self, names: list[str]) -> list[str]:
        tokens = [int(name) for name in names]
        return [self._tokenizer.decode(tokens, skip_special_tokens=False, clean_up_tokenization_spaces=False)]


def _backend_of(tokenizer: Any) -> Any:
    if tokenizer is None:
        return tokenizers.Tokenizer(tokenizers.models.WordLevel())
    if tokenizer.is_fast:
        return tokenizer.backend_tokenizer
    tokens = {*range(tokenizer.vocab_size), *tokenizer.added_tokens_decoder}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(token): token for token in tokens}))
    backend.decoder = Decoder.custom(_PythonDecoder(tokenizer))
    return backend
