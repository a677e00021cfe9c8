"""Parsing columns of dates and times in any common format."""

import re
import warnings
from contextlib import suppress
from datetime import UTC, datetime, time

import pyarrow as pa
import pyarrow.compute as pc

from rasterbatch.inputs.columns import flags, refuse_rows, without_placeholders
from rasterbatch_workers.core.errors import InputError

TIMESTAMP = pa.timestamp("us", "UTC")
_YEAR_FIRST = re.compile(r"\d{4}")
_MAYBE_YEAR_FIRST = re.compile(r"\d\d-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])(?!\d)")
_DOTTED = re.compile(r"\d\d?\.(\d\d?)\.\d{4}")
# dateutil reads GMT+2 as POSIX does: two hours behind, where people mean ahead.
_BEFORE_OFFSET = re.compile(r"(GMT|UTC)(?=[+-]\d)")
_FIX = "write dates as 2024-02-01, or rename the column if it holds something else"


def times(column: pa.ChunkedArray, name: str) -> pa.ChunkedArray:
    """Return a column as dates, or as UTC timestamps where it has times of day.

    A time without a zone is taken as UTC. The column's other values decide whether 01/02/2024 is
    day-first or month-first; if they cannot, InputError is raised.
    """
    if pa.types.is_date(column.type):
        return column
    if pa.types.is_timestamp(column.type):
        return column.cast(TIMESTAMP, safe=False)
    text = without_placeholders(column.cast(pa.string()))
    for iso_type in (pa.date32(), TIMESTAMP):
        with suppress(pa.ArrowInvalid):
            return text.cast(iso_type)
    spellings = text.unique().drop_null()
    rows = pc.index_in(text, spellings)
    day_first, month_first = _parse_both_orders(spellings.to_pylist())
    unknown = pa.array([moment is None for moment in day_first]).take(rows)
    refuse_rows(flags(unknown), column, name, _FIX)
    moments = _choose_day_order(spellings.to_pylist(), day_first, month_first, name)
    parsed = pa.array(moments, TIMESTAMP)
    if all(moment and moment.time() == time() for moment in moments):
        parsed = parsed.cast(pa.date32())
    return pc.take(parsed, rows)


def _parse_both_orders(spellings: list[str]) -> tuple[list[datetime | None], list[datetime | None]]:
    """Return the values parsed day-first, and parsed month-first where that is plausible."""
    dotted = [_DOTTED.match(spelling) for spelling in spellings]
    # Dates with dots start with the day, unless one of them cannot.
    usual_dots = not any(match and int(match[1]) > 12 for match in dotted)
    day_first = [_parse(spelling, day_first=True) for spelling in spellings]
    month_first = [
        moment if match and usual_dots else _parse(spelling, day_first=False)
        for spelling, match, moment in zip(spellings, dotted, day_first, strict=True)
    ]
    return day_first, month_first


def _choose_day_order(
    spellings: list[str],
    day_first: list[datetime | None],
    month_first: list[datetime | None],
    name: str,
) -> list[datetime | None]:
    """Return the day-first or month-first dates, as decided by values with a day above 12."""
    short = [spelling for spelling in spellings if re.match(r"\d\d?-\d", spelling)]
    if short and all(map(_MAYBE_YEAR_FIRST.match, short)):
        raise InputError(f"{name} is {short[0]!r}, which could start or end with the year; {_FIX}")
    ambiguous = [s for s, a, b in zip(spellings, day_first, month_first, strict=True) if a != b]
    pairs = [re.match(r"(\d\d?)\D(\d\d?)\D", spelling) for spelling in spellings]
    days_lead = any(pair and int(pair[1]) > 12 for pair in pairs)
    months_lead = any(pair and int(pair[2]) > 12 for pair in pairs)
    if ambiguous and days_lead == months_lead:
        raise InputError(
            f"{name} is {ambiguous[0]!r}, which could start with the day or the month; {_FIX}"
        )
    return day_first if days_lead else month_first


def _parse(spelling: str, *, day_first: bool) -> datetime | None:
    from dateutil import parser

    day_first = day_first and not _YEAR_FIRST.match(spelling)
    spelling = _BEFORE_OFFSET.sub("", spelling)
    try:
        with warnings.catch_warnings(action="error", category=parser.UnknownTimezoneWarning):
            # dateutil fills missing fields from `default`, so an incomplete date gives different
            # results with two defaults.
            moment, again = (
                parser.parse(spelling, default=datetime(n, n, n, tzinfo=UTC), dayfirst=day_first)
                for n in (1, 3)
            )
        return moment.astimezone(UTC) if moment == again else None
    except (ValueError, OverflowError, parser.UnknownTimezoneWarning):
        return None
