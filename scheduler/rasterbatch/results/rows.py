"""What each column of the results means, and the rows with their time under the name `date`."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from rasterbatch.catalog.acquisition import DATE_COLUMNS
from rasterbatch.inputs.columns import find_column
from rasterbatch.inputs.times import times
from rasterbatch_workers.core.errors import InputError

BUILT_IN_TASKS = ("stats", "chips", "stacks")
COUNTS = ("count", "valid_fraction", "nodata", "nan", "area")
"""These say how much of a field was seen, so `--min-valid` leaves them alone."""
SOURCES = ("uri", "scene", "scenes")
_CALENDAR = ("year", "month", "day")
_Dates = Callable[[pa.Table], pa.ChunkedArray]


class Rows:
    """The rows of a folder in no set order, which can be iterated many times.

    `stored` must allow that too. With `stats`, the task's other columns are left out.
    """

    def __init__(
        self,
        job: Mapping[str, Any],
        schema: pa.Schema,
        stored: Iterable[pa.Table],
        *,
        min_valid: float | None = None,
        stats: Sequence[str] = (),
    ) -> None:
        self.job, self._stored, self._min_valid = job, stored, min_valid
        self._shared_bands: list[str] = []
        self.kept = [name for name in job.get("keep") or () if name in schema.names]
        if "id" not in schema.names:  # No run has committed a row yet.
            schema = schema.append(pa.field("id", pa.string()))
        time_column, self._dates = _find_dates(schema, stored, self.kept)
        names = [name for name in schema.names if name != time_column]
        has_bands = "band" in names and not pa.types.is_nested(schema.field("band").type)
        self.keys = ["id", *["date"] * bool(self._dates), *["band"] * has_bands]
        """Those of `id`, `date` and `band` that the rows have."""
        others = [name for name in names if name not in self.keys]
        computed = _computed(job, schema, [name for name in others if name not in self.kept])
        if unknown := [name for name in stats if name not in computed]:
            raise InputError(
                f"--stats names {unknown[0]!r}, which these results lack; "
                f"they have {', '.join(computed) or 'no statistics'}"
            )
        if min_valid and names != ["id"] and not has_valid_fraction(schema):
            raise InputError(
                "--min-valid needs numbers in the column valid_fraction, which these results "
                "lack; have your function return them"
            )
        self.order = [*self.keys, *(name for name in names if name == "uri")]
        """The columns that the rows are sorted by."""
        self.measures = list(stats or computed)
        """The columns that the task computed, as opposed to those that it carried along."""
        wanted = [name for name in others if name in self.measures or name not in computed]
        self._names = [*self.keys, *sorted(wanted, key=lambda name: name in SOURCES)]
        self.schema: pa.Schema = self._presented(schema.empty_table()).schema

    def __iter__(self) -> Iterator[pa.Table]:
        return (self._presented(table) for table in self._stored if table.num_rows)

    def by_asset(self) -> "Rows":
        """Return the rows with each band that assets share named ASSET.BAND, as --per does."""
        if "band" not in self.keys or "asset" not in self.schema.names or "asset" in self.kept:
            return self
        if {self.schema.field(name).type for name in ("asset", "band")} != {pa.string()}:
            return self
        assets: dict[str, set[str]] = {}
        for table in self:
            for pair in table.group_by(["band", "asset"]).aggregate([]).drop_null().to_pylist():
                assets.setdefault(pair["band"], set()).add(pair["asset"])
        renamed = copy.copy(self)
        renamed._shared_bands = [band for band, names in assets.items() if len(names) > 1]
        return renamed

    def _presented(self, table: pa.Table) -> pa.Table:
        columns = {name: table[name] for name in self._names if name in table.column_names}
        if self._dates:
            columns["date"] = self._dates(table)
        columns = {name: _plain(columns[name]) for name in self._names}
        if self._shared_bands:
            band = columns["band"]
            joined = pc.binary_join_element_wise(columns["asset"], band, ".").fill_null(band)
            columns["band"] = pc.if_else(pc.is_in(band, pa.array(self._shared_bands)), joined, band)
        if self._min_valid and table.num_rows:
            thin = pc.less(table["valid_fraction"], self._min_valid).fill_null(False)
            for name in set(self.measures) - set(COUNTS):
                columns[name] = pc.if_else(thin, pa.scalar(None, columns[name].type), columns[name])
        return pa.table(columns)


def is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))


def has_valid_fraction(schema: pa.Schema) -> bool:
    return "valid_fraction" in schema.names and is_number(schema.field("valid_fraction").type)


def _plain(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return a column in a type that Arrow can sort and compare."""
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if column.type in (pa.null(), pa.large_string(), pa.string_view()):
        return column.cast(pa.string())
    return column.cast(pa.float32()) if column.type == pa.float16() else column


def _computed(job: Mapping[str, Any], schema: pa.Schema, names: list[str]) -> list[str]:
    if job.get("stats"):
        return [name for name in names if name in job["stats"] or name in COUNTS[:2]]
    if job.get("task") in BUILT_IN_TASKS:
        return [name for name in names if name in ("chip", "stack", *COUNTS[:2])]
    # A folder does not record which columns a user's function returned. Text and times are taken
    # to describe the field or the scene, and everything else to be the function's values.
    kinds = {name: _plain(pa.chunked_array([], schema.field(name).type)).type for name in names}
    return [
        name
        for name, kind in kinds.items()
        if name not in (*SOURCES, *_CALENDAR)
        and kind != pa.string()
        and not pa.types.is_temporal(kind)
    ]


def _find_dates(
    schema: pa.Schema, stored: Iterable[pa.Table], kept: list[str]
) -> tuple[str | None, _Dates | None]:
    """Return the column that `date` replaces, if any, and a function that gives a table's dates."""
    carried = [name for name in schema.names if name not in kept]
    name = "date" if "date" in schema.names else find_column(carried, *DATE_COLUMNS)
    if name is None:
        parts = [part for part in _CALENDAR if part in carried]
        if "year" not in parts:
            return None, None
        return None, _parsed(lambda table: _calendar_text(table, parts), stored)
    kind = schema.field(name).type
    if pa.types.is_date(kind) or pa.types.is_timestamp(kind):
        return name, lambda table: times(table[name], name)
    dates = _parsed(lambda table: table[name].cast(pa.string()), stored)
    return (name, dates) if dates else (None, None)


def _calendar_text(table: pa.Table, present: list[str]) -> pa.ChunkedArray:
    parts = [
        pc.utf8_lpad(table[part].cast(pa.string()), 2, "0") if part in present else "01"
        for part in _CALENDAR
    ]
    return pc.binary_join_element_wise(*parts, "-")


def _parsed(text_of: _Dates, stored: Iterable[pa.Table]) -> _Dates | None:
    """Return a function that reads the text as dates, or None if it is something else."""
    try:
        # All spellings are parsed together, since they decide whether the day or the month leads.
        spellings = distinct(map(text_of, stored), pa.string())
        dates = times(pa.chunked_array([spellings]), "date")
    except (InputError, pa.ArrowException):
        return None
    return lambda table: dates.take(pc.index_in(text_of(table), spellings))


def distinct(columns: Iterable[pa.ChunkedArray], kind: pa.DataType) -> pa.Array:
    """Return the distinct values of many columns in ascending order, with any null last."""
    held = [pa.array([], kind)]
    for column in columns:
        held.append(column.unique())
        # Merging whenever the values have doubled keeps both time and memory in proportion.
        if sum(map(len, held)) > 2 * len(held[0]):
            held = [pa.chunked_array(held, kind).unique()]
    return pa.chunked_array(held, kind).unique().sort()
