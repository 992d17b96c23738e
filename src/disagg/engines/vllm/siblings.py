"""The requests that vLLM makes of one HTTP call: one for each choice of each prompt.

Behind a proxy, the call's reply has room for one `kv_transfer_params`, its first prompt's, which every request gets on
decode. So the siblings' handoff ids all follow from one, and each side reads a request's place from vLLM's id for it.
A place that is misread leads to another prompt's handoff, which the contract refuses.
"""

import re
import secrets
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

REMEMBERED_IDS = 32768
_CHOICE = re.compile(r"(?P<choice>\d{1,7})_(?P<parent>.*)", re.ASCII | re.DOTALL)
_PROMPT = re.compile(r"(?P<call>cmpl-.*)-(?P<prompt>\d{1,7})(?:-[0-9a-f]{8})?", re.ASCII | re.DOTALL)


@dataclass(frozen=True)
class Place:
    """Which choice of which prompt of which HTTP call a request is."""

    call: str  # the client may choose this
    parent: str  # the id that a prompt's choices share, which ends in characters that vLLM draws
    prompt: int
    choice: int
    has_other_choices: bool

    @classmethod
    def of(cls, request_id: str) -> Self:
        choice, parent = read_choice(request_id)
        prompt, call = read_prompt(parent)
        return cls(call, parent, prompt, choice, has_other_choices=parent != request_id)


def read_choice(request_id: str) -> tuple[int, str]:
    """Its choice and its parent's id. A child of `n` is named CHOICE_PARENT, and any other is its own parent."""
    child = _CHOICE.fullmatch(request_id)
    if child is None:
        return 0, request_id
    return int(child["choice"]), child["parent"]


def read_prompt(parent: str) -> tuple[int, str]:
    """Its prompt and its call's id. A prompt of /v1/completions is named cmpl-CALL-PROMPT-RANDOM."""
    completion = _PROMPT.fullmatch(parent)
    if completion is None:
        return 0, parent
    return int(completion["prompt"]), completion["call"]


def sibling_handoff_id(first: str, prompt: int, choice: int) -> str:
    """`first` is the id of the first prompt's first choice."""
    if prompt == 0 and choice == 0:
        return first
    return f"{first}-{prompt}-{choice}"


class Call:
    """The requests of one HTTP call that have reached this prefill server."""

    def __init__(self) -> None:
        self.first_handoff_id = secrets.token_hex(8)
        self.choices = 0  # of the first prompt. The reply has the offer of the last to finish, by when all have arrived
        self.holds_later_prompts = True
        self.has_offered = False
        self._parents: dict[int, str] = {}  # by prompt
        self._places: set[tuple[int, int]] = set()

    def takes(self, place: Place) -> bool:
        is_free = (place.prompt, place.choice) not in self._places
        return is_free and self._parents.get(place.prompt, place.parent) == place.parent

    def add(self, place: Place) -> None:
        self._parents[place.prompt] = place.parent
        self._places.add((place.prompt, place.choice))
        if place.prompt == 0:
            self.choices = max(self.choices, place.choice + 1)


class Calls:
    """A call is remembered after its requests have finished, since a sibling may still be on its way."""

    def __init__(self, is_unfinished: Callable[[Call], bool]) -> None:
        self._is_unfinished = is_unfinished
        self._calls: OrderedDict[int, Call] = OrderedDict()  # by the hash of a call's id, or of a parent's

    def join(self, place: Place) -> Call:
        """The call that a new request belongs to. An id may be used again: a place that is taken begins a new call."""
        latest = self._calls.get(hash(place.call))
        call = self._calls.get(hash(place.parent), latest)
        if call is None or not call.takes(place):
            call = Call()
            if latest is not None and self._is_unfinished(latest):  # their later prompts cannot be told apart
                call.holds_later_prompts = False
                if not latest.has_offered:
                    latest.holds_later_prompts = False
            self._remember(place.call, call)
        self._remember(place.parent, call)
        call.add(place)
        return call

    def _remember(self, name: str, call: Call) -> None:
        self._calls[hash(name)] = call
        self._calls.move_to_end(hash(name))
        if len(self._calls) > REMEMBERED_IDS:
            self._calls.popitem(last=False)
