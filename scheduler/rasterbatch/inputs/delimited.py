"""Reading CSV and other delimited text, including the quirks of spreadsheet exports."""

import csv
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from rasterbatch.inputs.columns import normalised_name
from rasterbatch.inputs.files import decode, refuse_packed_table
from rasterbatch_workers.core.errors import InputError

SEPARATORS = ",;\t|"
_TOTAL = re.compile(r"(?i)(grand )?totals?:?")
_HEAD_BYTES = 2**16
_HEAD_LINES = 50
_NOT_ASCII = bytes(range(128, 256))
# A row must fit in a block, and a WKT cell can be large.
_BLOCK_BYTES = 2**24


@dataclass(frozen=True, slots=True)
class TableHeader:
    """The column names and separator of a delimited file, and where its rows start."""

    names: list[str]
    separator: str = ","
    lines: int = 0
    """How many lines come before the first row."""


def first_lines(data: bytes) -> list[str]:
    """Return the first lines as text; raise InputError for a spreadsheet or zip archive."""
    refuse_packed_table(data)
    # Drop trailing non-ASCII bytes, because a character cut in two would fail to decode.
    head = data[:_HEAD_BYTES].rstrip(_NOT_ASCII) if len(data) > _HEAD_BYTES else data
    return [decode(line) for line in head.splitlines()[:_HEAD_LINES]]


def find_header(data: bytes, known: Collection[str]) -> TableHeader | None:
    """Return the early line that names the most `known` columns; None if no line names one."""
    plain = {normalised_name(name) for name in known}
    headers = []
    for number, line in enumerate(first_lines(data), 1):
        for separator in SEPARATORS:
            with suppress(csv.Error):
                cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
                headers.append(TableHeader([cell.strip() for cell in cells], separator, number))

    def score(header: TableHeader) -> int:
        return len(plain & {normalised_name(name) for name in header.names})

    # A title such as "Path" names a column too, but has fewer cells than the header.
    # The first cell is not counted, because pandas leaves it empty above its index.
    best = max(headers, key=lambda h: (score(h), sum(map(bool, h.names[1:]))), default=None)
    return best if best and score(best) else None


def read_delimited(data: bytes, header: TableHeader) -> pa.Table:
    """Return the rows as trimmed text; empty cells are null and empty rows are left out."""
    from pyarrow import csv as arrow_csv

    ragged: list[Any] = []

    def on_ragged(row: Any) -> str:
        if not row.text.strip(SEPARATORS + ' "\x1a') or row.text.startswith("# "):
            return "skip"
        ragged.append(row)
        return "error"

    positions = [str(position) for position in range(len(header.names))]
    start = sum(map(len, data[:_HEAD_BYTES].splitlines(keepends=True)[: header.lines]))
    if start == len(data):
        return pa.table([pa.array([], pa.string())] * len(positions), header.names)
    try:
        table = arrow_csv.read_csv(
            pa.py_buffer(data)[start:],
            arrow_csv.ReadOptions(
                column_names=positions, block_size=_BLOCK_BYTES, use_threads=False
            ),
            arrow_csv.ParseOptions(
                delimiter=header.separator, newlines_in_values=True, invalid_row_handler=on_ragged
            ),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(positions, pa.string())),
        )
    except pa.ArrowInvalid:
        if not ragged:
            raise
        raise InputError(
            f"the row {ragged[0].text!r:.300} has {ragged[0].actual_columns} cells where "
            f"{len(positions)} are expected; complete or remove it, and put quotes around values "
            f"that hold {header.separator!r}"
        ) from None
    if any(pc.any(pc.match_substring_regex(c, "[\r\n]")).as_py() for c in table.columns):
        _check_quotes(data[start:], header.separator)
    return _data_rows(pa.table([_trimmed(column) for column in table.columns], header.names))


def _check_quotes(rows: bytes, separator: str) -> None:
    """Raise InputError for an unclosed quote, which would merge later rows into one cell."""
    inside_cell = rb"[^%b\r\n]" % separator.encode()
    quoted = rb'(?<!%b)"(?:[^"]+|"")*+(?P<closed>" *(?!%b))?' % (inside_cell, inside_cell)
    for cell in re.finditer(quoted, rows):
        if not cell["closed"] and len(lines := cell[0].splitlines()) > 1:
            raise InputError(
                f"the quote that opens {decode(lines[0])!r:.300} is never closed; "
                "close it, or remove it"
            )


def _data_rows(table: pa.Table) -> pa.Table:
    filled = reduce(pc.or_, (column.is_valid() for column in table.columns))
    rows = table if pc.all(filled).as_py() else table.filter(filled)
    if rows.num_rows and _TOTAL.fullmatch(label := rows.column(0)[-1].as_py() or ""):
        raise InputError(f"its last row, {label!r}, is a spreadsheet's total; remove that row")
    return rows


def _trimmed(column: pa.ChunkedArray) -> pa.ChunkedArray:
    chunks = []
    for chunk in column.chunks:
        # After a space, the parser takes quotes for part of the value.
        if pc.any(pc.starts_with(chunk, ' "')).as_py():
            chunk = pc.replace_substring_regex(chunk, r'^ "(.*)"\s*$', r"\1")
        text = pc.utf8_trim_whitespace(chunk)
        chunks.append(pc.if_else(pc.equal(text, ""), None, text))
    return pa.chunked_array(chunks, pa.string())
