"""CSV files that are safe to open in a spreadsheet."""

import codecs
import shutil
from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from rasterbatch import logs
from rasterbatch.results.text import flat, flat_table

# Some spreadsheets skip leading blanks, and read full-width signs as the usual ones. Text that
# already starts with apostrophes gets one more, so that no two ids become the same.
_FORMULA = r"^'*([\t\r\n]|[\s\pZ\pC]*[=+\-@\x{FF1D}\x{FF0B}\x{FF0D}\x{FF20}])"
_NEGATIVE_NUMBER = r"^-\d+(\.\d+)?$"
_LOSES_DIGITS = r"^(0\d+|\d{16,}|\d+[eE]\d+)$"


def write_csv(path: Path, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    """Write UTF-8 with all text quoted, and with an apostrophe before what could be a formula."""
    header = _defused(pa.array(schema.names, pa.string())).to_pylist()
    is_ascii, fragile_id = "".join(header).isascii(), None
    flat_schema = flat_table(schema.empty_table()).rename_columns(header).schema
    with pyarrow.csv.CSVWriter(str(path), flat_schema) as writer:
        for table in tables:
            columns = flat_table(table).columns
            for number, column in enumerate(columns):
                if column.type == pa.string():
                    # Text repeats a great deal, so only its distinct values are examined.
                    encoded = column.combine_chunks().dictionary_encode()
                    texts = encoded.dictionary
                    is_ascii &= pc.all(pc.string_is_ascii(texts), min_count=0).as_py()
                    columns[number] = _defused(texts).take(encoded.indices)
            fragile_id = fragile_id or _fragile_id(table["id"])
            writer.write_table(pa.Table.from_arrays(columns, schema=flat_schema))
    if not is_ascii:
        _prepend_byte_order_mark(path)
    if fragile_id:
        message = (
            f"ids such as {fragile_id} are written as they are, but a spreadsheet or pandas may "
            "read them as numbers and change their digits; import the column id as text"
        )
        logs.event("warning", "ids_look_like_numbers", message=message)


def _defused(text: pa.Array) -> pa.Array:
    risky = pc.and_not(
        pc.match_substring_regex(text, _FORMULA), pc.match_substring_regex(text, _NEGATIVE_NUMBER)
    )
    return pc.if_else(risky, pc.binary_join_element_wise("'", text, ""), text)


def _fragile_id(ids: pa.ChunkedArray) -> str | None:
    texts = flat(ids).unique().cast(pa.string())
    found = texts.filter(pc.match_substring_regex(texts, _LOSES_DIGITS))
    return str(found[0]) if len(found) else None


def _prepend_byte_order_mark(path: Path) -> None:
    """Mark the file as UTF-8, since Excel otherwise assumes a legacy encoding.

    Files of plain ASCII go without the mark, because some programs take it for part of the header.
    """
    marked = path.with_suffix(".marked")
    with path.open("rb") as source, marked.open("wb") as target:
        target.write(codecs.BOM_UTF8)
        shutil.copyfileobj(source, target)
    marked.replace(path)
