"""The requests that vLLM makes of one HTTP call: one for each choice of each prompt.

The call's reply has room for one `kv_transfer_params`, its first prompt's, and a proxy gives that to every request on
decode. So the siblings' handoff ids all follow from one, and each side reads a request's place from vLLM's id for it.
A place that is misread leads to another prompt's handoff, which the contract refuses.
"""

import re
import secrets
from collections import Counter, OrderedDict
from dataclasses import dataclass
from typing import Self

REMEMBERED_CALLS = 16384
_CHOICE = re.compile(r"(?:(?P<choice>\d{1,7})_)?(?P<parent>.*)", re.ASCII | re.DOTALL)
_PROMPT = re.compile(r"(?P<call>cmpl-.*)-(?P<prompt>\d{1,7})(?:-[0-9a-f]{8})?", re.ASCII | re.DOTALL)


@dataclass(frozen=True)
class Place:
    """Which choice of which prompt of which HTTP call a request is."""

    call: str
    prompt: int
    choice: int

    @classmethod
    def of(cls, request_id: str) -> Self:
        """A child of `n` is named CHOICE_PARENT, and a prompt of /v1/completions cmpl-CALL-PROMPT-RANDOM."""
        child = _CHOICE.fullmatch(request_id)
        assert child is not None  # the pattern takes any text
        choice = int(child["choice"] or 0)
        completion = _PROMPT.fullmatch(child["parent"])
        if completion is None:
            return cls(child["parent"], 0, choice)
        return cls(completion["call"], int(completion["prompt"]), choice)


def sibling_handoff_id(first: str, prompt: int, choice: int) -> str:
    """`first` is the id of the first prompt's first choice."""
    if prompt == 0 and choice == 0:
        return first
    return f"{first}-{prompt}-{choice}"


class Call:
    """The requests of one HTTP call that have reached this prefill server."""

    def __init__(self) -> None:
        self.first_handoff_id = secrets.token_hex(8)
        self.has_offer = True  # whether its reply will carry one
        self._places: set[tuple[int, int]] = set()
        self._choices: Counter[int] = Counter()  # by prompt

    @property
    def choices(self) -> int:
        """Of the first prompt. The reply carries the offer of the last to finish, by when all have arrived."""
        return self._choices[0]

    def has(self, place: Place) -> bool:
        return (place.prompt, place.choice) in self._places

    def add(self, place: Place) -> str:
        """The request's handoff id. Choices are numbered as they arrive, since other data-parallel ranks take some."""
        choice = self._choices[place.prompt]
        self._choices[place.prompt] += 1
        self._places.add((place.prompt, place.choice))
        return sibling_handoff_id(self.first_handoff_id, place.prompt, choice)


class Calls:
    """A call is remembered after its requests have finished, since a sibling may still be on its way."""

    def __init__(self) -> None:
        self._calls: OrderedDict[int, Call] = OrderedDict()

    def find(self, place: Place) -> Call:
        """Clients choose calls' ids, and may use one again: a place that is taken begins a new call."""
        key = hash(place.call)  # an id may be as long as a header
        call = self._calls.pop(key, None)
        if call is None or call.has(place):
            call = Call()
        self._calls[key] = call
        if len(self._calls) > REMEMBERED_CALLS:
            self._calls.popitem(last=False)
        return call
