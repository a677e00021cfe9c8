"""Columns and their names for formats that have no lists, structs or other rare types."""

import json
from collections.abc import Iterable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from rasterbatch.results.rows import is_number


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind))


def flat(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return a column as numbers, booleans, times or text.

    A list of text is joined with commas, other lists and structs become JSON, and bytes become hex.
    """
    kind = column.type
    if is_number(kind) or kind in (pa.string(), pa.bool_(), pa.date32()):
        return column
    if pa.types.is_timestamp(kind):
        return column
    if pa.types.is_decimal(kind):
        return column.cast(pa.float64())
    if is_list(kind) and kind.value_type == pa.string() and not pc.list_flatten(column).null_count:
        return pc.binary_join(column, ",")
    convert = _json if pa.types.is_nested(kind) else _each_as_text
    return pa.chunked_array(map(convert, column.chunks), pa.string())


def flat_table(table: pa.Table) -> pa.Table:
    return pa.table(list(map(flat, table.columns)), table.column_names)


def _as_text(value: Any) -> str:
    return value.hex() if isinstance(value, bytes) else str(value)


def _each_as_text(array: pa.Array) -> pa.Array:
    texts = [None if value is None else _as_text(value) for value in array.to_pylist()]
    return pa.array(texts, pa.string())


def _json(array: pa.Array) -> pa.Array:
    """Return each value as JSON. Histograms are converted a column at a time, as they are many."""
    kind = array.type
    if is_number(kind) and pc.all(pc.is_finite(array)).as_py():
        return array.cast(pa.string())
    if pa.types.is_struct(kind) and kind.num_fields:
        parts: list[Any] = []
        for field, member in zip(kind, array.flatten(), strict=True):
            opening = ", " if parts else "{"
            parts += [f"{opening}{json.dumps(field.name)}: ", _json(member).fill_null("null")]
        return pc.if_else(array.is_valid(), pc.binary_join_element_wise(*parts, "}", ""), None)
    if pa.types.is_list(kind):
        offsets = pc.subtract(array.offsets, array.offsets[0])
        values = array.values[array.offsets[0].as_py() : array.offsets[-1].as_py()]
        items = pc.binary_join(
            pa.ListArray.from_arrays(offsets, _json(values).fill_null("null")), ", "
        )
        return pc.if_else(array.is_valid(), pc.binary_join_element_wise("[", items, "]", ""), None)
    texts = [
        None if value is None else json.dumps(value, default=_as_text, ensure_ascii=False)
        for value in array.to_pylist()
    ]
    return pa.array(texts, pa.string())


def unique_names(names: Iterable[str]) -> list[str]:
    """Return the names with a number after each that repeats an earlier one in any case."""
    taken: dict[str, str] = {}
    repeats: dict[str, int] = {}
    for name in names:
        unique, folded = name, name.casefold()
        while unique.casefold() in taken:
            repeats[folded] = repeats.get(folded, 1) + 1
            unique = f"{name}_{repeats[folded]}"
        taken[unique.casefold()] = unique
    return list(taken.values())
