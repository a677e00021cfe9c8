"""Finding a table's columns by name, and converting their values to the intended types."""

import re
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rasterbatch_workers.core.arrays import Flags
from rasterbatch_workers.core.errors import InputError

_NO_VALUE = r"(?i)^(na|#?n/a|nan|null|none|-|\\N|)$"
_INTEGER = r"^(0|-?[1-9]\d{0,17})$"
_DECIMAL = r"^[+-]?((0|[1-9]\d{0,14})([.,]\d*)?|\.\d+)([eE][+-]?\d+)?$"
_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
_MAYBE_THOUSANDS = r"^[+-]?[1-9]\d{0,2},\d{3}$"


def normalised_name(name: str) -> str:
    """Return a normalised column name, so that `Col Off`, `col-off` and `col_off` are equal."""
    return re.sub(r"[\s_-]+", "", name).casefold()


def find_column(names: Iterable[str], *wanted: str) -> str | None:
    """Return the column for the earliest of `wanted` that is present, or None.

    Names are compared by `normalised_name`, but an exact match is preferred.
    """
    present = list(names)
    for name in wanted:
        alike = [other for other in present if normalised_name(other) == normalised_name(name)]
        if alike:
            return name if name in alike else alike[0]
    return None


def require_column(table: pa.Table, *wanted: str) -> str:
    """Return the column that `find_column` finds, or raise InputError."""
    if found := find_column(table.column_names, *wanted):
        return found
    others = f" (nor {', '.join(wanted[1:])})" if wanted[1:] else ""
    raise InputError(
        f"it has no column named {wanted[0]}{others}; "
        f"its columns are {', '.join(table.column_names) or 'none'}"
    )


def refuse_rows(bad: Flags, column: pa.ChunkedArray, name: str, fix: str) -> None:
    """Raise an InputError that shows the first bad value, if there is one."""
    if bad.any():
        row = int(bad.argmax())
        value = column[row].as_py()
        shown = "empty" if value is None else repr(value)
        others = f" (and {bad.sum() - 1} more)" if bad.sum() > 1 else ""
        raise InputError(f"{name} is {shown} in data row {row + 1}{others}; {fix}")


def flags(condition: pa.ChunkedArray) -> Flags:
    """Return a boolean column as a NumPy array, with nulls as False."""
    return np.array(condition.fill_null(False).to_numpy(zero_copy_only=False), bool)


def is_text(column: pa.ChunkedArray) -> bool:
    return column.type in (pa.string(), pa.large_string())


def as_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return a column as text that is null where it is empty."""
    text = column.cast(pa.string())
    empty = pc.equal(text, "")
    return pc.if_else(empty, None, text) if pc.any(empty).as_py() else text


def without_placeholders(text: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return the text with placeholders such as `NA`, `null` and `-` replaced by nulls."""
    return pc.if_else(pc.match_substring_regex(text, _NO_VALUE), None, text)


def numbers(column: pa.ChunkedArray, name: str) -> NDArray[np.float64]:
    """Return a column as floats, with NaN where it is empty. A decimal comma is understood."""
    values = column
    if is_text(column):
        values = pc.replace_substring(
            without_placeholders(pc.utf8_trim_whitespace(column)), ",", "."
        )
        values = pc.replace_substring(values, "\N{MINUS SIGN}", "-")
        bad = flags(pc.invert(pc.match_substring_regex(values, _NUMBER)))
        refuse_rows(bad, column, name, "write a plain number, without units or digit grouping")
    elif pa.types.is_boolean(column.type) or pa.types.is_nested(column.type):
        refuse_rows(flags(column.is_valid()), column, name, "write a number")
    return np.asarray(values.cast(pa.float64(), safe=False).to_numpy(), np.float64)


def whole_numbers(column: pa.ChunkedArray, name: str) -> NDArray[np.float64]:
    """Return a column as `numbers` does, but raise InputError for a fractional value."""
    if is_text(column):
        grouped = flags(pc.match_substring_regex(column, r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"))
        refuse_rows(grouped, column, name, "write a whole number without digit grouping")
    values = numbers(column, name)
    refuse_rows(
        (values != np.floor(values)) & ~np.isnan(values), column, name, "write a whole number"
    )
    return values


def beyond_exact_floats(column: pa.ChunkedArray) -> Flags:
    """Return which values are floats so large that neighbouring integers become the same float."""
    if column.type != pa.float64():
        return np.zeros(len(column), bool)
    return flags(pc.greater_equal(pc.abs(column), 2.0**53))


def check_encoding(column: pa.ChunkedArray, name: str) -> None:
    """Refuse text that is not UTF-8, which the readers of Parquet and OGR pass on unchecked."""
    try:
        column.validate(full=True)
    except pa.ArrowInvalid as error:
        raise InputError(
            f"the column {name} holds text that is not UTF-8; save the file as UTF-8, or name a "
            "shapefile's real encoding in its .cpg file"
        ) from error


def as_ids(text: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return text ids as integers if that loses nothing; a column with `007` stays text."""
    # An export that passed through floats writes 7 as 7.0.
    whole = pc.replace_substring_regex(text, r"\.0$", "") if all_match(text, r"\.0$") else text
    return whole.cast(pa.int64()) if all_match(whole, _INTEGER) else text


def inferred(text: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return text as integers, floats or booleans where every value clearly is one."""
    values = without_placeholders(text)
    if all_match(values, _INTEGER):
        return values.cast(pa.int64())
    if all_match(values, "(?i)^(true|false)$"):
        return values.cast(pa.bool_())
    with_comma = values.filter(pc.match_substring(values, ","))
    if all_match(values, _DECIMAL) and not all_match(with_comma, _MAYBE_THOUSANDS):
        return pc.replace_substring(values, ",", ".").cast(pa.float64())
    return text


def any_match(text: pa.ChunkedArray, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(text, pattern)).as_py())


def all_match(text: pa.ChunkedArray, pattern: str) -> bool:
    return bool(pc.all(pc.match_substring_regex(text, pattern)).as_py())
