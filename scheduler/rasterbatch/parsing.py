"""Turning the text of options into values, with errors that name the flag."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import fields
from datetime import UTC, date, datetime, time, timedelta
from typing import Any

from rasterbatch_workers.core.errors import InputError
from rasterbatch_workers.core.meter import Prices

_SIZE = re.compile(r"(\d{1,19}(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)
_PAIR = re.compile(r"\s*([\w.*-]+)\s*=(?!=)(.*)", re.DOTALL)
_LARGEST = 2**63 - 1
_MAX_SIZE_BYTES = 10**18
_MAX_PRICE_USD = 10**6


def whole_number(flag: str, value: Any, least: int, most: int = _LARGEST) -> int:
    """Return an integer from `least` to `most` inclusive, or raise InputError."""
    if not re.fullmatch(r"\s*-?\d{1,19}\s*", str(value)) or int(value) < least:
        raise InputError(f"--{flag} must be a whole number from {least}, not {value!r}")
    _check_at_most(flag, int(value), most)
    return int(value)


def _check_at_most(flag: str, value: float, most: int, unit: str = "") -> None:
    if value > most:
        raise InputError(f"--{flag} must be at most {most:,}{unit}")


def number(flag: str, value: Any, *, signed: bool = False, finite: bool = True) -> float:
    """Return a float, by default finite and not negative, or raise InputError."""
    try:
        parsed = float(value)
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"--{flag} must be a number, not {value!r}") from None
    if finite and not math.isfinite(parsed):
        raise InputError(f"--{flag} must be a finite number, not {value!r}")
    if parsed < 0 and not signed:
        raise InputError(f"--{flag} must be a number from 0, not {value!r}")
    return parsed


def choice(flag: str, value: Any, *allowed: str) -> Any:
    """Return the allowed value that `value` spells, accepting any case, "_" and "center"."""
    spelled = str(value).lower().replace("_", "-").replace("center", "centre")
    if spelled not in allowed:
        raise InputError(f"--{flag} must be one of {', '.join(allowed)}, not {value!r}")
    return spelled


def size_bytes(flag: str, value: int | str) -> int:
    """Return the bytes in text such as 512MB (decimal) or 4Gi (binary)."""
    match = _SIZE.fullmatch(str(value).strip())
    if not match:
        raise InputError(f"--{flag} must be a size such as 512MB or 4GiB, not {value!r}")
    power = " kmgt".index((match[2] or " ").lower())
    size = int(float(match[1]) * (1024 if match[3] else 1000) ** power)
    _check_at_most(flag, size, _MAX_SIZE_BYTES, " bytes")
    return size


def items(value: Any) -> tuple[str, ...]:
    """Return the distinct items of a list, or of text with commas."""
    texts = value.split(",") if isinstance(value, str) else _texts(value)
    return tuple(dict.fromkeys(text.strip() for text in texts if text.strip()))


def pairs(value: Any) -> list[tuple[str, Any]]:
    """Return the pairs of a mapping or of `name=value` texts; a name left out is ""."""
    if isinstance(value, Mapping):
        return [(str(name), each) for name, each in value.items()]
    matches = [(_PAIR.fullmatch(text), text) for text in _texts(value)]
    return [(match[1], match[2]) if match else ("", text) for match, text in matches]


def _texts(value: Any) -> list[str]:
    if isinstance(value, Iterable) and not isinstance(value, str):
        return [str(each) for each in value]
    return [] if value is None else [str(value)]


def moment(flag: str, value: str | date | None, *, inclusive_end: bool = False) -> datetime | None:
    """Return a time in UTC. With `inclusive_end`, return the matching exclusive end.

    That is the next midnight for a date, and one millisecond later for a time.
    """
    if value is None:
        return None
    text = value.isoformat() if isinstance(value, date) else str(value).strip()
    try:
        parsed = datetime.fromisoformat(text)
        if inclusive_end:
            whole_day = len(text) <= len("2024-06-01") and parsed.time() == time()
            parsed += timedelta(days=1) if whole_day else timedelta(milliseconds=1)
        return parsed.astimezone(UTC) if parsed.tzinfo else parsed.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        raise InputError(f"--{flag} must be a date such as 2024-06-01, not {value!r}") from None


def shard(value: str | tuple[int, int] | None) -> tuple[int, int]:
    """Return the index and the count; (0, 1) is the whole job."""
    if value is None:
        return 0, 1
    text = "/".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
    match = re.fullmatch(r"\s*(\d{1,6})/(\d{1,6})\s*", text)
    if not match or int(match[1]) >= int(match[2]):
        raise InputError(f"--shard must be I/N with I from 0 to N-1, not {value!r}")
    return int(match[1]), int(match[2])


def prices(value: str | Mapping[str, float] | None) -> Prices:
    """Return the default prices with the user's `KIND=USD` overrides applied."""
    stated = dict(pairs(items(value) if isinstance(value, str) else value))
    known = [field.name for field in fields(Prices)]
    if not stated.keys() <= set(known):
        raise InputError(
            f"--prices takes KIND=USD with the kinds {', '.join(known)}, not {value!r}"
        )
    usd = {kind: number("prices", text) for kind, text in stated.items()}
    _check_at_most("prices", max(usd.values(), default=0), _MAX_PRICE_USD)
    return Prices(**usd)
