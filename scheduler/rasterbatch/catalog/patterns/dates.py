"""Parsing the dates in object keys."""

import calendar
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

_YEARS = range(1900, 2100)
_YEAR = "(?:19|20)[0-9]{2}"
_SEPARATORS = ("-", ".", "_", "")
_DAY = _YEAR + "(?:" + "|".join(f"{re.escape(s)}[0-9]{{2}}" * 2 for s in _SEPARATORS) + ")"
# Without a T, six digits count as a time only if they form a valid HHMMSS.
_TIME = "(?:T[0-9]{2}(?:[-:_]?[0-9]{2}){2}Z?|[-_]?(?:[01][0-9]|2[0-3])(?:[0-5][0-9]){2})"
SPELLINGS = {
    "date": f"{_DAY}{_TIME}?",
    "year": _YEAR,
    "month": "[0-9]{1,2}",
    "day": "[0-9]{1,2}",
}
"""The regular expression for each date capture."""

_NOT_DIGITS = re.compile("[^0-9]")
_SEPARATE_WORD = re.compile(f"[A-Za-z].*{_DAY}|{SPELLINGS['date']}.*[-_. ][A-Za-z]")
_TICK = timedelta(microseconds=1)


@dataclass(frozen=True, slots=True)
class Period:
    """The year, month, day or second that a name stands for."""

    first: datetime
    last: datetime

    @classmethod
    def of(cls, texts: Sequence[str]) -> "Period | None":
        """Parse a date, or a year with optional month and day; None if the date is impossible."""
        digits = "".join(_NOT_DIGITS.sub("", text).zfill(2) for text in texts)
        year = int(digits[:4])
        fields = [int(digits[at : at + 2]) for at in range(4, len(digits), 2)]
        month, day, hour, minute, second = fields + [1, 1, 0, 0, 0][len(fields) :]
        try:
            first = datetime(year, month, day, hour, minute, second, tzinfo=UTC)
        except ValueError:
            return None
        if len(fields) > 2:
            return cls(first, first)
        days = (365 + calendar.isleap(year), calendar.monthrange(year, month)[1], 1)[len(fields)]
        return cls(first, first + timedelta(days) - _TICK)


@dataclass(frozen=True, slots=True)
class TimeRange:
    """A half-open range of time; either end may be left open."""

    start: datetime | None = None
    stop: datetime | None = None

    def overlaps(self, period: Period) -> bool:
        return (self.start is None or period.last >= self.start) and (
            self.stop is None or period.first < self.stop
        )

    def unwanted(self, capture: str) -> list[tuple[str, str]]:
        """Return sorted half-open string ranges that a listing can skip for this time range.

        `capture` is "date" or "year". No value of it inside the time range sorts into these ranges.
        """
        start = self.start if self.start and self.start.year in _YEARS else None
        last = self.stop - _TICK if self.stop and self.stop.year in _YEARS else None
        ranges = []
        if start:
            ranges.append((str(_YEARS.start), str(start.year)))
        if last:
            ranges.append((str(last.year + 1), str(_YEARS.stop)))
        for s in _SEPARATORS if capture == "date" else ():
            if start:
                ranges.append((f"{start:%Y}{s}0", f"{start:%Y{s}%m{s}%d}"))
            if last:
                ranges.append((f"{last:%Y{s}%m{s}}{last.day + 1:02}", f"{last:%Y}{s}13"))
        return sorted((low, high) for low, high in ranges if low < high)


def is_date_with_more(text: str) -> bool:
    """Return whether `text` is a date next to a word (2024-06-01_mask), not a malformed date."""
    return _SEPARATE_WORD.search(text) is not None
