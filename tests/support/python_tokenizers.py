"""Tokenizers that a checkpoint brings as Python code. They have the same tokens, and spell them in different ways."""

from transformers import PreTrainedTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

TOKENS = [*(bytes([byte]) for byte in range(256)), b" the", " 漢".encode()[:-1]]


class _Tokenizer(PreTrainedTokenizer):
    def __init__(self, **settings):
        self.pieces = [self.spell(token) for token in TOKENS]
        self.data = dict(zip(self.pieces, TOKENS, strict=True))
        super().__init__(**settings)

    @property
    def vocab_size(self):
        return len(TOKENS)

    def get_vocab(self):
        return {piece: token for token, piece in enumerate(self.pieces)} | self.added_tokens_encoder

    def _tokenize(self, text):
        rest = text.encode()
        while rest:
            token = max((token for token in TOKENS if rest.startswith(token)), key=len)
            yield self.spell(token)
            rest = rest.removeprefix(token)

    def _convert_token_to_id(self, piece):
        return self.pieces.index(piece)

    def _convert_id_to_token(self, token):
        return self.pieces[token]

    def convert_tokens_to_string(self, pieces):
        return b"".join(self.data.get(piece) or piece.encode() for piece in pieces).decode(errors="replace")


class ByteLevelPieces(_Tokenizer):
    """As Kimi's."""

    def spell(self, token):
        letters = bytes_to_unicode()
        return "".join(letters[byte] for byte in token)


class BytesPieces(_Tokenizer):
    """As GLM-4's and the first Qwen's."""

    def spell(self, token):
        return token


class NumberedPieces(_Tokenizer):
    def spell(self, token):
        return f"piece {TOKENS.index(token)}"
