"""Reads a request trace in Mooncake's format: a JSON object on each line."""

import gzip
import io
import json
import math
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest

from disagg.config.yaml import encoding_of
from disagg.errors import ConfigError

MAX_LINE_CHARACTERS = 2**24
_LISTED = 20  # problems


class Arrival(NamedTuple):
    time: float  # seconds from the first
    tokens: int
    blocks: list[int]  # each one's content hash


@dataclass
class Trace:
    arrivals: list[Arrival] = field(default_factory=list)
    malformed: int = 0
    problems: list[str] = field(default_factory=list)  # the first few, each with its file and line


def read_trace(path: Path, block_size: int) -> Trace:
    """It may be gzipped, and in any order. A malformed line is counted and left out."""
    trace = Trace()
    try:
        with path.open("rb") as raw, gzip.open(raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw as opened:
            binary: Any = opened
            text = io.TextIOWrapper(binary, encoding_of(binary.peek(4)), errors="replace")
            for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARACTERS), ""), 1):
                try:
                    trace.arrivals += [_arrival(line, block_size)] if line.strip(" \t\n\ufeff[],") else []
                except (ValueError, RecursionError) as error:
                    trace.malformed += 1
                    trace.problems += [f"{path}:{number}: {error}"] * (trace.malformed <= _LISTED)
    except (OSError, EOFError, zlib.error) as error:
        raise ConfigError(f"{path}: cannot read it: {getattr(error, 'strerror', None) or error}.") from None
    if not trace.arrivals:
        raise ConfigError(
            "\n".join(
                [*trace.problems[:3], f"{path}: it has no request that can be read. Each line must be one JSON object."]
            )
        )
    start = min(arrival.time for arrival in trace.arrivals)
    trace.arrivals = sorted((a._replace(time=a.time - start) for a in trace.arrivals), key=lambda arrival: arrival.time)
    return trace


def _arrival(line: str, block_size: int) -> Arrival:
    try:
        request = json.loads(line.strip(" \t\n\ufeff").removesuffix(","))
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON: {error.msg.lower()} at column {error.colno}") from None
    if not isinstance(request, dict):
        raise ValueError("it is not a JSON object")
    time, tokens, ids = _number(request, "timestamp"), _number(request, "input_length"), request.get("hash_ids")
    if not 1 <= tokens < 2**31 - 1 or tokens % 1:
        raise ValueError(f"input_length is {tokens:g}, but must be a whole number from 1")
    if not isinstance(ids, list) or not all(type(block) in (int, float, str) for block in ids):
        raise ValueError("hash_ids must be a list of ids")
    if len(ids) not in (tokens // block_size, math.ceil(tokens / block_size)):
        raise ValueError(f"it has {len(ids)} hash_ids for {tokens:.0f} tokens, but --block-size is {block_size}")
    names = (str(block).removesuffix(".0").encode(errors="replace") for block in ids)
    return Arrival(time / 1e3, int(tokens), list(map(xxh3_64_intdigest, names)))


def _number(request: dict[str, Any], name: str) -> float:
    try:
        if type(value := request.get(name)) in (int, float, str) and math.isfinite(number := float(value)):  # type: ignore[arg-type]
            return number
    except (ValueError, OverflowError):
        pass
    raise ValueError(f"{name} is {'not a number' if name in request else 'missing'}")
