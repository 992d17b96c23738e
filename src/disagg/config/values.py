"""Sizes, durations and addresses as people write them."""

import math
import re
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator

_QUANTITY = re.compile(r"\s*(\d[\d_]*\.?\d*|\.\d+)\s*([a-z]*)\s*", re.IGNORECASE | re.ASCII)
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("b", 1000), ("ib", 1024), ("i", 1024))
}
_SECONDS = {
    name: seconds
    for names, seconds in (
        (("ms",), 1e-3),
        (("", "s", "sec", "secs", "second", "seconds"), 1),
        (("m", "min", "mins", "minute", "minutes"), 60),
        (("h", "hour", "hours"), 3600),
    )
    for name in names
}
_ADDRESS = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+)):(\d{1,5})", re.IGNORECASE | re.ASCII)


def _quantity(value: object, units: dict[str, float] | dict[str, int], problem: str) -> float:
    amount = math.nan
    if isinstance(value, int | float) and not isinstance(value, bool):
        amount = value
    elif isinstance(value, str) and (match := _QUANTITY.fullmatch(value)) and match[2].lower() in units:
        amount = float(match[1].replace("_", "")) * units[match[2].lower()]
    if not 0 < amount < 2**62:
        raise ValueError(f'"{value}" {problem}')
    return amount


def parse_size(value: object) -> int:
    """Bytes. KiB, MiB, GiB and TiB are powers of 1024; kB, MB, GB and TB of 1000."""
    return int(_quantity(value, _BYTES, "is not a size. Write it like 4MiB or 4194304."))


def parse_duration(value: object) -> float:
    """Seconds."""
    return _quantity(value, _SECONDS, "is not a duration above zero. Write it like 500ms, 10s or 5m.")


def format_size(size: float) -> str:
    power = min(4, int(math.log2(size)) // 10) if size >= 1 else 0
    return f"{size / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def split_address(address: str) -> tuple[str, int]:
    if not (match := _ADDRESS.fullmatch(address.strip())) or int(match[3]) > 65535:
        raise ValueError(f'"{address}" is not an address. Write it like 127.0.0.1:8000 or "[::1]:8000".')
    return match[1] or match[2], int(match[3])


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _count(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"{str(value).lower()} is not a number.")
    return value


Size = Annotated[int, BeforeValidator(parse_size)]
Duration = Annotated[float, BeforeValidator(parse_duration)]
Address = Annotated[str, BeforeValidator(str), AfterValidator(lambda address: join_address(*split_address(address)))]
Count = Annotated[int, BeforeValidator(_count)]
AnyCase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
