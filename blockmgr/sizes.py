"""Byte counts as people type and read them."""

from __future__ import annotations

import numbers
import re
from fractions import Fraction

from blockmgr.errors import ConfigError

__all__ = ["format_size", "parse_size"]

_LIMIT = 1 << 63
_PREFIXES = "kmgtp"
_UNITS = {"": 1, "b": 1, "byte": 1, "bytes": 1}
for _power, _prefix in enumerate(_PREFIXES, 1):
    _UNITS |= dict.fromkeys((_prefix, f"{_prefix}b"), 1000**_power)
    _UNITS |= dict.fromkeys((f"{_prefix}i", f"{_prefix}ib"), 1024**_power)

_SIZE = re.compile(r"\+?((?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:e\+?\d{1,2})?)\s*([a-z]*)")
_EXAMPLES = 'write a number of bytes, or a number and a unit such as "8GiB" or "500 MB"'


def parse_size(value: int | float | str, name: str = "size") -> int:
    """Bytes from 8589934592, 8e9, "8GiB" or "8 gb". GB and G are powers of 1000, GiB and Gi of 1024.

    `name` is the option that the value was given for, and appears in errors.
    """
    size = _from_text(value, name) if isinstance(value, str) else _from_number(value, name)
    if not 0 <= size < _LIMIT:
        raise ConfigError(f"{name} is {'negative' if size < 0 else '8 EiB or more'}; {_EXAMPLES}")
    return size


def format_size(size: int) -> str:
    """A size for people to read, such as "1.5 GiB"."""
    power = min(max(abs(size).bit_length() - 1, 0) // 10, len(_PREFIXES))
    if power == 0:
        return f"{size} B"
    return f"{round(size / 1024**power, 2):g} {_PREFIXES[power - 1].upper()}iB"


def _from_number(value: object, name: str) -> int:
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return int(value)
    if isinstance(value, float) and value.is_integer():
        return int(value)
    raise ConfigError(f"{name} is {value!r:.80}, not a whole number of bytes; {_EXAMPLES}")


def _from_text(text: str, name: str) -> int:
    shown = f"{name} is {text!r:.80}"
    if "," in text:
        raise ConfigError(f"{shown}; a comma can mean thousands or decimals, so write 1500 or 1.5")
    found = _SIZE.fullmatch(text.strip().lower()) if len(text) <= 80 else None
    if found is None:
        raise ConfigError(f"{shown}, which is not a size; {_EXAMPLES}")
    number, unit = found.groups()
    if unit not in _UNITS:
        raise ConfigError(f"{shown}, with an unknown unit; use B, kB, MB, GB, TB, PB or KiB, MiB, GiB, TiB, PiB")
    size = Fraction(number.replace("_", "")) * _UNITS[unit]
    if _UNITS[unit] == 1 and size.denominator != 1:
        raise ConfigError(f"{shown}, not a whole number of bytes; {_EXAMPLES}")
    return int(size)
