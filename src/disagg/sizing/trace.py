"""Reads a request trace in Mooncake's format or Bailian's: a JSON object on each line.

The two have the same field names, but Mooncake's has milliseconds and blocks of 512 tokens, and Bailian's has seconds
and blocks of 16. Neither says so, and people convert and trim them, so both are worked out from the numbers.
"""

import gzip
import io
import json
import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from disagg.errors import ConfigError

MAX_LINE_CHARACTERS = 2**24
MAX_BLOCK_SIZE = 2**20
PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
_GZIP_MAGIC = b"\x1f\x8b"
_SAVE_AS_UTF8 = "Save it as UTF-8. If it is UTF-16, `iconv -f UTF-16 -t UTF-8` converts it."
_LISTED = 20  # problems
_UNIX_SECONDS = (1e9, 4e9)  # the years 2001 to 2096
# Mean gaps between timestamps. Real traces have from one request a minute to some tens a second.
_SURELY_SECONDS = 1.0  # less would be over 1,000 requests a second, in milliseconds
_HARDLY_MILLISECONDS = 5.0  # less would be over 200
_SURELY_MILLISECONDS = 100.0  # more would be under one request in 100 s, in seconds
_ENOUGH_FOR_A_RATE = 10  # requests. Fewer may be one burst


class Arrival(NamedTuple):
    time: float  # seconds from the first
    tokens: int
    blocks: list[int]  # each one's content hash


@dataclass
class Trace:
    arrivals: list[Arrival]
    block_size: int
    time_unit: str
    malformed: int
    problems: list[str]  # the first few, each with its file and line


class _TraceLine(NamedTuple):
    line: int
    timestamp: float
    tokens: int
    blocks: list[int]
    is_bailians: bool  # it has the fields that only that format has

    @property
    def block_sizes(self) -> range:
        """Those that give this many ids, whether or not a last, partial block has one."""
        count = len(self.blocks)
        smallest = self.tokens // (count + 1) + 1
        largest = MAX_BLOCK_SIZE
        if count >= 2:
            largest = min(largest, max((self.tokens - 1) // (count - 1), self.tokens // count))
        return range(smallest, largest + 1)


def read_trace(path: Path, block_size: int | None = None, time_unit: str | None = None) -> Trace:
    """It may be gzipped, and in any order. A malformed line is counted and left out."""
    requests = []
    problems = {}  # by line
    has_zero_bytes = False
    for number, line in enumerate(_lines(path), 1):
        if "\0" in line:
            has_zero_bytes = True
        if line.strip(" \t\n\ufeff[],"):
            try:
                requests.append(_request(number, line))
            except (ValueError, RecursionError) as error:
                problems[number] = str(error)
    if not requests and has_zero_bytes:
        raise ConfigError(f"{path}: it is not UTF-8 text. {_SAVE_AS_UTF8}")
    if not requests:
        reason = f"{path}: it has no request that can be read. Each line must be one JSON object."
        raise ConfigError("\n".join([*_listed(path, problems)[:3], reason]))

    block_size = _block_size(path, requests, block_size)
    for request in requests:
        if block_size not in request.block_sizes:
            problems[request.line] = f"{_counts(request)}, but --block-size is {block_size}"
    requests = [request for request in requests if request.line not in problems]

    time_unit = time_unit or _time_unit(path, requests)
    per_second = PER_SECOND[time_unit]
    requests.sort(key=lambda request: request.timestamp)
    start = requests[0].timestamp / per_second
    arrivals = [Arrival(each.timestamp / per_second - start, each.tokens, each.blocks) for each in requests]
    return Trace(arrivals, block_size, time_unit, len(problems), _listed(path, problems))


def _listed(path: Path, problems: dict[int, str]) -> list[str]:
    return [f"{path}:{line}: {problems[line]}" for line in sorted(problems)[:_LISTED]]


def _lines(path: Path) -> Iterator[str]:
    try:
        with path.open("rb") as file:
            is_gzipped = file.peek(2).startswith(_GZIP_MAGIC)
            binary: Any = gzip.GzipFile(fileobj=file) if is_gzipped else file
            # A damaged byte costs only its line.
            with io.TextIOWrapper(binary, "utf-8-sig", errors="replace") as text:
                yield from iter(lambda: text.readline(MAX_LINE_CHARACTERS), "")
    except (OSError, EOFError, zlib.error) as error:
        raise ConfigError(f"{path}: cannot read it: {getattr(error, 'strerror', None) or error}.") from None


def _request(number: int, line: str) -> _TraceLine:
    try:
        fields = json.loads(line.strip(" \t\n\ufeff").removesuffix(","))
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON: {error.msg.lower()} at column {error.colno}") from None
    if not isinstance(fields, dict):
        raise ValueError("it is not a JSON object")
    timestamp = _number(fields, "timestamp")
    tokens = _number(fields, "input_length")
    ids = fields.get("hash_ids")
    if not 1 <= tokens < 2**31 - 1 or tokens % 1:
        raise ValueError(f"input_length is {tokens:g}, but must be a whole number from 1")
    if not isinstance(ids, list) or not all(type(block) in (int, float, str) for block in ids):
        raise ValueError("hash_ids must be a list of ids")
    names = (str(block).removesuffix(".0").encode(errors="replace") for block in ids)
    is_bailians = "chat_id" in fields and "parent_chat_id" in fields
    return _TraceLine(number, timestamp, int(tokens), list(map(xxh3_64_intdigest, names)), is_bailians)


def _number(fields: dict[str, Any], name: str) -> float:
    if name not in fields:
        raise ValueError(f"{name} is missing")
    try:
        number = float(fields[name])
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if isinstance(fields[name], bool) or not math.isfinite(number):
        raise ValueError(f"{name} is not a number")
    return number


def _counts(request: _TraceLine) -> str:
    return f"it has {len(request.blocks)} hash_ids for {request.tokens} tokens"


def _block_size(path: Path, requests: Sequence[_TraceLine], given: int | None) -> int:
    """The one that most lines fit. Among equals it is the format's own, or else the only power of two."""
    fits = _fitting_lines(requests)
    most = int(fits.max())
    best: list[int] = np.flatnonzero(fits == most).tolist()
    if given:
        if fits[given] and 2 * fits[given] >= most:
            return given
        misfit = next(request for request in requests if given not in request.block_sizes)
        raise ConfigError(
            f"{path}:{misfit.line}: {_counts(misfit)}, but --block-size is {given}. That fits {fits[given]} of "
            f"{len(requests)} lines. Correct it, or leave it out to have it worked out."
        )
    usual = 16 if any(request.is_bailians for request in requests) else 512
    if most and usual in best:
        return usual
    if 2 * most <= len(requests):
        raise ConfigError(
            f"{path}: no block size fits the hash_ids and input_length of over half of its lines. "
            "Give --block-size, to read those that fit it."
        )
    likely = [size for size in best if size.bit_count() == 1] or best
    if len(likely) > 1:
        raise ConfigError(
            f"{path}: its hash_ids fit blocks of {likely[0]} tokens as well as of {likely[1]}. "
            "Say how many each stands for, with --block-size."
        )
    return likely[0]


def _fitting_lines(requests: Sequence[_TraceLine]) -> NDArray[np.int64]:
    """By block size."""
    steps = np.zeros(MAX_BLOCK_SIZE + 2, np.int64)
    for request in requests:
        sizes = request.block_sizes
        if sizes:
            steps[sizes.start] += 1
            steps[sizes.stop] -= 1
    return steps.cumsum()


def _time_unit(path: Path, requests: Sequence[_TraceLine]) -> str:
    timestamps = [request.timestamp for request in requests]
    first = min(timestamps)
    span = max(timestamps) - first
    unix_unit = _unix_unit(first)
    if unix_unit and unix_unit != "s":
        return unix_unit
    is_bailians = any(request.is_bailians for request in requests)
    if not span:
        return "s" if is_bailians else "ms"  # it makes no difference

    gap = span / (len(requests) - 1)
    has_fractions = any(abs(timestamp - round(timestamp)) > 1e-6 for timestamp in timestamps)
    if unix_unit:
        if gap < (_SURELY_MILLISECONDS if has_fractions else _HARDLY_MILLISECONDS):
            return "s"
        doubt = "its timestamps may be Unix time, or the milliseconds since a machine started"
    elif is_bailians:
        if has_fractions or gap < _HARDLY_MILLISECONDS:
            return "s"
        doubt = "it has Bailian's fields, but its timestamps are all whole numbers, as milliseconds would be"
    elif has_fractions:
        if gap < _SURELY_SECONDS:
            return "s"
        if gap >= _SURELY_MILLISECONDS:
            return "ms"
        doubt = "its timestamps have fractions, as seconds would, but Mooncake's format has milliseconds"
    else:
        if gap >= _HARDLY_MILLISECONDS or len(requests) < _ENOUGH_FOR_A_RATE:
            return "ms"
        doubt = "Mooncake's format has milliseconds, but its timestamps are as close together as seconds would be"
    raise ConfigError(
        f"{path}: {doubt}. Its {len(requests)} requests may span {span:g} seconds or {span:g} milliseconds. "
        "Say which, with --time-unit s or --time-unit ms."
    )


def _unix_unit(timestamp: float) -> str | None:
    """The one in which it is a date of this century."""
    for unit, per_second in PER_SECOND.items():
        if _UNIX_SECONDS[0] <= timestamp / per_second < _UNIX_SECONDS[1]:
            return unit
    return None
