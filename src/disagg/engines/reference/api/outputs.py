"""Turns one choice's tokens into text as they arrive, and decides where it ends. It does no I/O."""

import codecs
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from disagg.engines.reference.api.tokens import Token
from disagg.engines.reference.api.vocabulary import Detokenizer, Spelling


@dataclass(frozen=True)
class Delta:
    """One token of one choice."""

    index: int
    token: Token
    spelling: Spelling  # with only the bytes that are in the answer
    top: list[Spelling]  # of `token.top`
    text: str  # the characters that this token completes
    offset: int  # in the choice's text, of the character in which the token starts
    finish_reason: str | None


@dataclass(frozen=True)
class Stops:
    strings: Sequence[str] = ()
    tokens: Collection[int] = ()
    included: bool = False  # whether the string or token that ends the answer is part of its text


@dataclass(frozen=True)
class _Held:
    token: Token
    spelling: Spelling
    top: list[Spelling]


class OutputProcessor:
    """Its text is its tokens' bytes, joined. A token is held back while it may hold the start of a stop string."""

    def __init__(self, index: int, detokenizer: Detokenizer, stops: Stops) -> None:
        self._index = index
        self._detokenizer = detokenizer
        self._stops = stops
        self._stop_bytes = [stop.encode() for stop in stops.strings]
        self._held: deque[_Held] = deque()
        self._characters = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._length = 0  # of the text released
        self.finished = False

    def add(self, token: Token) -> list[Delta]:
        """The tokens that are now certain."""
        top = [self._detokenizer.peek(other.token) for other in token.top]
        spelling = self._detokenizer.add(token.id)
        reason = "stop" if token.id in self._stops.tokens else token.finish_reason
        if reason == "stop" and not self._stops.included:
            spelling = Spelling(spelling.name, b"")
        self._held.append(_Held(token, spelling, top))

        data = b"".join(held.spelling.data for held in self._held)
        cut = self._find_stop(data)
        if cut is not None:
            return self._finish(cut, "stop")
        if reason:
            return self._finish(len(data), reason)

        certain = self._certain_length(data)
        deltas = []
        while self._held and len(self._held[0].spelling.data) <= certain:
            held = self._held.popleft()
            certain -= len(held.spelling.data)
            deltas.append(self._release(held, held.spelling.data, None))
        return deltas

    def _find_stop(self, data: bytes) -> int | None:
        """Where the text ends. The first string to be completed counts, so the place does not depend on the tokens."""
        matches = [(data.find(stop) + len(stop), data.find(stop)) for stop in self._stop_bytes if stop in data]
        if not matches:
            return None
        end, start = min(matches)
        return end if self._stops.included else start

    def _certain_length(self, data: bytes) -> int:
        for start in range(len(data)):
            rest = data[start:]
            if any(stop.startswith(rest) for stop in self._stop_bytes):
                return start
        return len(data)

    def _finish(self, length: int, reason: str) -> list[Delta]:
        """Release every token, but only the first `length` of their bytes."""
        self.finished = True
        deltas = []
        while self._held:
            held = self._held.popleft()
            data = held.spelling.data[:length]
            length -= len(data)
            deltas.append(self._release(held, data, None if self._held else reason))
        return deltas

    def _release(self, held: _Held, data: bytes, reason: str | None) -> Delta:
        # The first byte goes alone, as it shows whether an unfinished character is continued or given up.
        text = self._characters.decode(data[:1])
        unfinished, _ = self._characters.getstate()
        offset = self._length + len(text)
        if text and not unfinished:
            offset -= 1
        text += self._characters.decode(data[1:], final=reason is not None)
        self._length += len(text)
        return Delta(self._index, held.token, Spelling(held.spelling.name, data), held.top, text, offset, reason)
