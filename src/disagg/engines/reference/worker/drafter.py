"""Guesses a request's next tokens from its own text."""

from collections.abc import Sequence

from disagg.config.schema import LONGEST_MATCH

_CODE_POINTS = 0x110000


class NgramDrafter:
    """Finds the latest earlier place where the last few tokens stood, and proposes what followed there."""

    def __init__(self, min_match: int) -> None:
        self._min_match = min_match
        self._text = ""  # a character for each token, so that searching is one call

    def propose(self, tokens: Sequence[int], count: int) -> list[int]:
        """`count` tokens, or none. `tokens` may only grow from one call to the next."""
        self._text += "".join(chr(token % _CODE_POINTS) for token in tokens[len(self._text) :])
        longest = min(LONGEST_MATCH, len(tokens) - 1)
        for length in reversed(range(self._min_match, longest + 1)):
            match_start = self._text.rfind(self._text[-length:], 0, -1)
            if match_start >= 0:
                start = match_start + length
                following = list(tokens[start : start + count])
                return (following * count)[:count]  # a match close to the end is a loop, which may go on
        return []
