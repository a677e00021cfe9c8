"""Reading tables in any supported format, for windows, fields and manifests."""

import json
import os
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from rasterbatch.inputs import columns
from rasterbatch.inputs.delimited import TableHeader, find_header, first_lines, read_delimited
from rasterbatch.inputs.documents import is_json, json_batches
from rasterbatch.inputs.files import MAX_UNPACKED_BYTES, check_unpacked_size, gunzip
from rasterbatch_workers.core.errors import InputError

if TYPE_CHECKING:
    from pyarrow.parquet import ParquetFile

BARE = "uri"
"""The name given to the single column of a plain list of strings."""


@dataclass(frozen=True, slots=True)
class Table:
    """Rows as a user gave them. Geometry is described by GeoParquet's schema metadata."""

    arrow: pa.Table
    untyped: Collection[str] = ()
    """The columns that are text only because the format gives them no type."""
    doubts: Mapping[str, str] = field(default_factory=dict)
    """Error messages for columns that may have been misread, raised only if they are used."""
    rounds_numbers: bool = False
    """Whether a float may be the reader's approximation of a longer number."""

    def ids(self, id_column: str | None) -> pa.Array:
        """Return the values of `id_column`, which must be filled, or else row numbers from 0."""
        if id_column is None:
            return pa.array(np.arange(self.arrow.num_rows))
        name = columns.require_column(self.arrow, id_column)
        ids = self._typed(name, is_id=True)
        fix = "give every row a single value there, or name another column with --id-column"
        unusable = columns.flags(ids.is_null(nan_is_null=True)) | pa.types.is_nested(ids.type)
        columns.refuse_rows(unusable, ids, name, fix)
        if self.rounds_numbers:
            fix = "a number this large cannot be read exactly, so store the ids as text"
            columns.refuse_rows(columns.beyond_exact_floats(ids), ids, name, fix)
        return ids.combine_chunks()

    def others(
        self, used: Collection[str | None], id_column: str | None = None
    ) -> dict[str, pa.ChunkedArray]:
        """Return the columns not in `used`, with inferred types; ids such as `007` stay text."""
        names = self.arrow.column_names
        id_name = columns.find_column(names, id_column or "id")
        return {n: self._typed(n, is_id=n == id_name) for n in names if n not in used}

    def _typed(self, name: str, *, is_id: bool) -> pa.ChunkedArray:
        column = self.arrow[name]
        if name in self.doubts:
            raise InputError(self.doubts[name])
        columns.check_encoding(column, name)
        if name not in self.untyped:
            return column
        return columns.as_ids(column) if is_id else columns.inferred(column)


def read_table(data: bytes, known: Collection[str]) -> Table:
    """Return the table in a Parquet, JSON or CSV file; `known` names identify a CSV's header."""
    data = gunzip(data)
    if is_parquet(data):
        return from_parquet(data)
    if is_json(data):
        return from_json(json_batches(data), known)
    if header := find_header(data, known):
        return from_delimited(data, header)
    top = next((line for line in first_lines(data) if line.strip()), None)
    if top is None:
        raise InputError("it is empty; export it again")
    raise InputError(
        f"it starts with {top!r:.200} and has no header that names any of {', '.join(known)}; "
        "add one, or save it as CSV, JSON or Parquet"
    )


def is_parquet(data: bytes) -> bool:
    return data.startswith(b"PAR1")


def from_parquet(data: bytes) -> Table:
    from pyarrow import parquet

    try:
        file = parquet.ParquetFile(pa.BufferReader(data))
        # Valid Parquet can have any compression ratio, so only the total size is limited.
        check_unpacked_size(unpacked_bytes(file), packed_bytes=MAX_UNPACKED_BYTES)
        # Reading in batches on one thread takes half the memory of reading all at once.
        batches = file.iter_batches(use_threads=False)
        return Table(_tidied(pa.Table.from_batches(batches, file.schema_arrow)))
    except (OSError, pa.ArrowInvalid) as error:
        raise InputError(f"its Parquet data is damaged ({error}); copy it again") from error


def unpacked_bytes(file: "ParquetFile") -> int:
    return sum(file.metadata.row_group(n).total_byte_size for n in range(file.num_row_groups))


def from_delimited(data: bytes, header: TableHeader) -> Table:
    table = _tidied(read_delimited(data, header))
    return Table(table, untyped=table.column_names)


def from_json(batches: Iterable[list[Any]], known: Collection[str]) -> Table:
    """Return a table from batches of JSON values: rows, strings or a mapping of columns."""
    tables = [_from_values(batch, known) for batch in batches]
    try:
        table = pa.concat_tables(tables, promote_options="permissive")
    except (pa.ArrowTypeError, pa.ArrowInvalid):
        # A column changes its type between batches, and `as_column` must see all of it.
        table = from_records([row for part in tables for row in part.to_pylist()])
    return Table(_tidied(table))


def from_memory(value: Any, known: Collection[str]) -> Table:
    """Return the table of a data frame, an Arrow table, a mapping of columns or a list of rows."""
    if hasattr(value, "to_frame"):
        value = value.to_frame(value.name or ("geometry" if hasattr(value, "crs") else BARE))
    if hasattr(value, "iloc"):
        return Table(_tidied(_from_frame(value)))
    if isinstance(value, pa.Array | pa.ChunkedArray):
        return Table(_tidied(pa.table({BARE: value})))
    if hasattr(value, "__arrow_c_stream__"):
        return Table(_tidied(pa.table(value)))
    if isinstance(value, Iterable):
        return from_json([[value] if isinstance(value, Mapping) else list(value)], known)
    raise InputError(f"a {type(value).__name__} is not a table; pass a path, a frame or a list")


def from_records(records: Sequence[Mapping[str, Any]]) -> pa.Table:
    names = dict.fromkeys(chain.from_iterable(records))
    return pa.table({str(name): as_column([row.get(name) for row in records]) for name in names})


def with_geometry(table: pa.Table, name: str, wkb: Any, crs: str | None) -> pa.Table:
    """Return `table` with the WKB column `name` added or replaced, and GeoParquet metadata."""
    others = {other: table[other] for other in table.column_names if other != name}
    geo = {"primary_column": name, "columns": {name: {"encoding": "WKB", "crs": crs}}}
    column = wkb if isinstance(wkb, pa.ChunkedArray) else pa.array(wkb, pa.binary())
    return pa.table({**others, name: column}, metadata={"geo": json.dumps(geo)})


def _from_values(values: list[Any], known: Collection[str]) -> pa.Table:
    kinds = set(map(type, values))
    if len(values) == 1 and isinstance(values[0], Mapping):
        lists = {k: v for k, v in values[0].items() if isinstance(v, list | tuple | np.ndarray)}
        if len(lists) > 1 and len(lists) == len(values[0]):
            return pa.table({name: as_column(list(column)) for name, column in lists.items()})
        is_row = columns.find_column(map(str, values[0].keys() - lists.keys()), *known)
        if len(lists) == 1 and not is_row:
            return _from_values(list(*lists.values()), known)  # Such as {"files": [...]}.
    if all(issubclass(kind, str | os.PathLike) for kind in kinds):
        return pa.table({BARE: as_column(values).cast(pa.string())})
    rows = [{BARE: value} if isinstance(value, str) else value for value in values]
    for row in rows:
        if not isinstance(row, Mapping):
            raise InputError(f"the entry {row!r:.200} is neither text nor an object; correct it")
    return from_records(rows)


def _from_frame(frame: Any) -> pa.Table:
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index()
    shapes = [name for name, dtype in frame.dtypes.items() if dtype.name == "geometry"]
    plain = [(str(name), as_column(values)) for name, values in frame.items() if name not in shapes]
    table = pa.table([column for _, column in plain], [name for name, _ in plain])
    if not shapes:
        return table
    import shapely

    active = getattr(frame, "active_geometry_name", None) or shapes[0]
    geometries = frame[active].array
    crs = geometries.crs and geometries.crs.to_wkt()
    return with_geometry(table, str(active), shapely.to_wkb(np.asarray(geometries)), crs)


def as_column(values: Any) -> pa.Array:
    """Return values in their common type, or as text where they have none."""
    with suppress(pa.ArrowException, OverflowError):
        column = pa.array(values, from_pandas=True)
        if not _has_converted(values, column.type):
            return column
    return pa.array([_text(value) for value in values], pa.string())


def _has_converted(values: Any, kind: pa.DataType) -> bool:
    """Return whether Arrow coerced booleans to floats, or text to bytes, in a mixed column."""
    converted = {pa.float64(): bool, pa.binary(): str}.get(kind)
    return converted is not None and converted in set(map(type, values))


def _text(value: Any) -> str | None:
    if isinstance(value, dict | list | bool):
        return json.dumps(value, default=str)
    # Arrow knows all the ways in which pandas and NumPy mark a missing value.
    with suppress(pa.ArrowException, OverflowError):
        if not isinstance(value, str | int) and not pa.scalar(value, from_pandas=True).is_valid:
            return None
    return str(value)


def _tidied(table: pa.Table) -> pa.Table:
    """Return `table` in plain types, without the unnamed columns that exports add."""
    for position, stored in reversed(list(enumerate(table.schema))):
        name, column = stored.name.strip(), table.column(position)
        if not name or name.startswith("__index_level_"):
            table = table.remove_column(position)
            continue
        if pa.types.is_dictionary(column.type):
            column = column.cast(column.type.value_type)
        if column.type in (pa.large_string(), pa.string_view()):
            column = column.cast(pa.string())
        if column.type == pa.binary_view():
            column = column.cast(pa.binary())
        table = table.set_column(position, stored.with_name(name).with_type(column.type), column)
    for name, count in Counter(table.column_names).items():
        if count > 1:
            raise InputError(f"it has {count} columns named {name!r}; rename or remove one")
    return table
