"""The parts of a shapefile, and the attributes that OGR does not read from them exactly."""

import struct
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rasterbatch.inputs import columns
from rasterbatch.inputs.files import path_of
from rasterbatch_workers.core.aio import task_group
from rasterbatch_workers.core.errors import ObjectError, Reason
from rasterbatch_workers.storage.store import Store

COMPANIONS = (".shx", ".dbf", ".prj", ".cpg")
# The size of a DBF file's header, and of each column descriptor that follows it.
_DESCRIPTOR_BYTES = 32
_WIDTH_OFFSET = 16
# What a character of two or more bytes in UTF-8 turns into when it is read as Latin-1.
_UTF8_AS_LATIN1 = r"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xf4][\x80-\xbf]{2}"


async def fetch_companions(store: Store, uri: str) -> dict[str, bytes]:
    """Return the files beside a shapefile by their extensions, in one GET each."""
    path = path_of(uri)
    stem, _, extension = path.rpartition(".")
    found: dict[str, bytes] = {}

    async def fetch(ending: str) -> None:
        name = stem + (ending.upper() if extension.isupper() else ending)
        try:
            found[ending] = (await store.read(name + uri.removeprefix(path))).data
        except ObjectError as error:
            # Without list permission, S3 reports a missing key as denied. Accept that for the .cpg
            # file, which most shapefiles do not have.
            absent = (Reason.MISSING, Reason.DENIED) if ending == ".cpg" else (Reason.MISSING,)
            if error.reason not in absent:
                raise

    async with task_group() as group:
        for ending in COMPANIONS:
            group.create_task(fetch(ending))
    return found


def with_exact_integers(table: pa.Table, records: pa.ChunkedArray, dbf: bytes) -> pa.Table:
    """Return the attributes, re-reading from the DBF any integers that OGR rounded.

    OGR reads a column of more than 18 digits as floats. `records` is each row's place in the file.
    """
    for position, name in enumerate(table.column_names):
        if columns.beyond_exact_floats(table[name]).any():
            cells = pc.if_else(table[name].is_valid(), _cells(dbf, position).take(records), None)
            digits = pc.replace_substring_regex(cells, r"\.0*$", "")
            if columns.all_match(digits, r"^-?\d+$"):
                table = table.set_column(position, name, columns.as_ids(digits))
    return table


def _cells(dbf: bytes, position: int) -> pa.Array:
    """Return the text of one numeric column, for every record."""
    start, record_bytes = struct.unpack_from("<HH", dbf, 8)
    widths = dbf[_DESCRIPTOR_BYTES + _WIDTH_OFFSET : start : _DESCRIPTOR_BYTES]
    # The first byte of a record says whether the record is deleted.
    first = start + 1 + sum(widths[:position])
    cells = (dbf[at : at + widths[position]] for at in range(first, len(dbf), record_bytes))
    return pa.array([cell.strip(b" \0").decode("latin-1") for cell in cells], pa.string())


def with_undeclared_utf8(table: pa.Table) -> pa.Table:
    """Return the attributes of a shapefile without a .cpg file, reading valid UTF-8 as UTF-8.

    Many programs write UTF-8 and declare nothing. Real Latin-1 text is almost never valid UTF-8.
    """
    for position, column in enumerate(table.columns):
        if columns.is_text(column) and columns.any_match(column, _UTF8_AS_LATIN1):
            with suppress(UnicodeError):
                texts = [text and text.encode("latin-1").decode() for text in column.to_pylist()]
                table = table.set_column(
                    position, table.field(position), pa.array(texts, column.type)
                )
    return table


def encoding_doubts(table: pa.Table) -> dict[str, str]:
    """Return an error message for each column that may be UTF-8 misread as Latin-1."""
    doubts = {}
    for name in table.column_names:
        if columns.is_text(column := table[name]):
            rows = np.flatnonzero(columns.flags(pc.match_substring_regex(column, _UTF8_AS_LATIN1)))
            if len(rows):
                doubts[name] = (
                    f"{name} is {column[rows[0]].as_py()!r} in data row {rows[0] + 1} if the text "
                    "is Latin-1, but the text may be UTF-8; put a .cpg file beside the .shp file "
                    "that holds the name of the encoding, such as UTF-8 or ISO-8859-1"
                )
    return doubts
