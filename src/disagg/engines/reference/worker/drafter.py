"""Guesses a request's next tokens from its own text."""

from collections.abc import Sequence

from disagg.config.schema import LONGEST_MATCH


class NgramDrafter:
    """Finds the latest earlier place where the last few tokens stood, and proposes what followed there."""

    def __init__(self, min_match: int) -> None:
        self._min_match = min_match
        self._text = ""  # a character for each token, so that searching is one call

    def propose(self, tokens: Sequence[int], count: int) -> list[int]:
        """`count` tokens, or none. `tokens` may only grow from one call to the next."""
        self._text += "".join(chr(token % 0x110000) for token in tokens[len(self._text) :])
        for length in range(min(LONGEST_MATCH, len(tokens) - 1), self._min_match - 1, -1):
            if (start := self._text.rfind(self._text[-length:], 0, -1)) >= 0:
                following = list(tokens[start + length : start + length + count])
                return (following * count)[:count]  # a match close to the end is a loop, which may go on
        return []
