"""Splits a JSON body into its fields, and a batch into its prompts, without building their values.

Building a million small objects would hold up every other client. So each count has a limit, at which parsing stops.
"""

import itertools
import json
from typing import Any

import msgspec

from disagg.errors import RequestError

Fields = dict[str, msgspec.Raw]
MAX_FIELDS = 1024
MAX_PROMPTS = 4096  # vLLM's default is 1,024
_LENIENT_BYTES = 2**20  # Python's parser holds up other clients, so a larger body must be strict JSON
_ABSENT = msgspec.Raw()
# Unlike a list's length, a struct's is checked while it is parsed.
_Batch = msgspec.defstruct(
    "Batch",
    [(f"prompt_{place}", msgspec.Raw, _ABSENT) for place in range(MAX_PROMPTS)],
    array_like=True,
    forbid_unknown_fields=True,
)


class _FieldName(str):
    """msgspec calls a hook for each value of a type that it does not know."""


class _TooManyFieldsError(Exception):
    pass


def read_fields(body: bytes) -> Fields | None:
    """None unless the body is a JSON object."""
    try:
        return _read_strictly(body)
    except _TooManyFieldsError:
        raise _too_many_fields() from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        if len(body) > _LENIENT_BYTES:
            raise RequestError(f"The body is not a JSON object: {error}.") from None
    return _read_as_python_does(body)


def read_batch(prompts: msgspec.Raw) -> list[msgspec.Raw]:
    """The items of a JSON array. There are none if it is not strict JSON."""
    try:
        batch = msgspec.json.decode(prompts, type=_Batch)
    except msgspec.ValidationError:
        raise RequestError(f"A batch may have at most {MAX_PROMPTS} prompts.", "prompt") from None
    except (msgspec.DecodeError, RecursionError):
        return []
    return list(itertools.takewhile(len, msgspec.structs.astuple(batch)))


def _read_strictly(body: bytes) -> Fields:
    counter = itertools.count(1)

    def count(_: type, name: Any) -> _FieldName:
        if next(counter) > MAX_FIELDS:
            raise _TooManyFieldsError
        return _FieldName(name)

    fields = msgspec.json.decode(body, type=dict[_FieldName, msgspec.Raw], dec_hook=count)
    return {str(name): value for name, value in fields.items()}


def _read_as_python_does(body: bytes) -> Fields | None:
    """vLLM takes what Python does, such as NaN, and no body that it would serve may get past the gateway unread."""
    try:
        value = json.loads(body)
        if not isinstance(value, dict):
            return None
        if len(value) > MAX_FIELDS:
            raise _too_many_fields()
        return {name: msgspec.Raw(json.dumps(field)) for name, field in value.items() if name.isascii()}
    except RecursionError:
        raise RequestError("The body is nested too deeply.") from None
    except (json.JSONDecodeError, UnicodeError):
        return None


def _too_many_fields() -> RequestError:
    return RequestError(f"A body may have at most {MAX_FIELDS} fields.")
