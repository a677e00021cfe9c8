"""Arranging rows by field, date and band, for wide tables and for arrays."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rasterbatch.inputs.columns import flags
from rasterbatch.results.rows import BUILT_IN_TASKS, SOURCES, Rows, distinct, is_number
from rasterbatch.results.spill import Spill
from rasterbatch.results.text import flat, is_list
from rasterbatch_workers.core.arrays import Flags, Ints
from rasterbatch_workers.core.errors import InputError

MAX_CLASSES = 10_000


class Block(NamedTuple):
    """All the rows of some consecutive fields."""

    table: pa.Table
    first_rows: Ints
    """The first row of each field."""
    cells: Ints
    """The row of each field and cell, or -1 where there is none."""


@dataclass(frozen=True, slots=True)
class Pivot:
    """Rows that are known to be unique by field and cell. A cell is a combination of the axes."""

    schema: pa.Schema
    axes: dict[str, pa.Array]
    """The values of `date` and of `band`, where the rows have any."""
    classes: dict[str, pa.Array]
    """The classes of each column that is a list of {value, X}, such as a histogram."""
    constant: list[str]
    """`id`, and the carried columns that have one value for each field."""
    varying: list[str]
    """The columns that get a value in each cell."""
    nullable: set[str]
    """The constant columns that are null for some field."""
    fields: int
    _tables: Iterable[pa.Table]

    @classmethod
    def of(
        cls, rows: Rows, ordered: Iterable[pa.Table], storage: Spill | list[pa.Table]
    ) -> "Pivot":
        """Survey the rows, which `ordered` yields by id. Raise InputError if a cell has several."""
        axes, classes = _axes(rows), _classes(rows)
        constant = [name for name in rows.schema.names if name not in (*rows.keys, *rows.measures)]
        fields, nullable = 0, set[str]()
        for table in _whole_fields(ordered, axes, rows):
            starts = _changes(table["id"])
            constant = [name for name in constant if not (_changes(table[name]) & ~starts).any()]
            nullable |= {name for name in ("id", *constant) if table[name].null_count}
            fields += int(starts.sum())
            storage.append(table)
        varying = [*rows.measures, *(name for name in rows.kept if name not in constant)]
        if rows.job.get("task") not in BUILT_IN_TASKS:
            # Text that changes with the date may be what the user's function computed.
            known = {*rows.keys, *constant, *varying, *SOURCES}
            varying += [name for name in rows.schema.names if name not in known]
        varying = [name for name in varying if name not in rows.keys]
        constant.insert(0, "id")
        return cls(rows.schema, axes, classes, constant, varying, nullable, fields, storage)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.axes.values()))

    @property
    def values_per_field(self) -> int:
        per_cell = sum(len(self.classes.get(name, [None])) for name in self.varying)
        return len(self.constant) + math.prod(self.shape) * per_cell

    def blocks(self, most_values: int) -> Iterator[Block]:
        """Yield the fields in order, as many at a time as spread to about `most_values` values."""
        step = max(1, most_values // self.values_per_field)
        for table in self._tables:
            first_rows = np.flatnonzero(_changes(table["id"]))
            for start, stop in itertools.pairwise([*first_rows[::step], table.num_rows]):
                part = table.slice(start, stop - start)
                starts = _changes(part["id"])
                cells = np.full((starts.sum(), math.prod(self.shape)), -1)
                cells[starts.cumsum() - 1, _cell_numbers(part, self.axes)] = np.arange(len(part))
                yield Block(part, np.flatnonzero(starts), cells)

    def amounts(self, table: pa.Table, name: str) -> NDArray[np.float64]:
        """Return rows x classes: 0 for a class that a row lacks, and NaN where it has no list."""
        lists = table[name].combine_chunks()
        entries = lists.flatten()
        amounts = np.zeros((len(lists), len(self.classes[name])))
        rows = np.repeat(np.arange(len(lists)), lists.value_lengths().fill_null(0).to_numpy())
        columns = pc.index_in(entries.field("value"), self.classes[name]).to_numpy()
        each = entries.field(amount_field(lists.type).name).to_numpy(zero_copy_only=False)
        np.add.at(amounts, (rows, columns), each)
        amounts[flags(lists.is_null())] = np.nan
        return amounts


def amount_field(kind: pa.DataType) -> pa.Field:
    """Return X for a list of {value, X} whose X is a number, and None for any other type."""
    if not is_list(kind) or not pa.types.is_struct(kind.value_type):
        return None
    others = [field for field in kind.value_type if field.name != "value"]
    is_pair = kind.value_type.num_fields == 2 and len(others) == 1
    return others[0] if is_pair and is_number(others[0].type) else None


def _classes(rows: Rows) -> dict[str, pa.Array]:
    classes = {}
    for name in rows.measures:
        if amount_field(kind := rows.schema.field(name).type) is None:
            continue
        found = pa.array([], kind.value_type.field("value").type)
        for table in rows:
            values = pc.struct_field(pc.list_flatten(table[name]), "value")
            found = distinct([found, values], found.type)
            if len(found) > MAX_CLASSES:
                raise InputError(
                    f"{name} has more than the limit of {MAX_CLASSES:,} distinct values, so they "
                    "cannot be classes; leave it out with --stats, or use the long table"
                )
        classes[name] = found
    return classes


def _axes(rows: Rows) -> dict[str, pa.Array]:
    found = [{key: table[key].unique() for key in rows.keys[1:]} for table in rows]
    axes = {
        key: distinct((each[key] for each in found), rows.schema.field(key).type)
        for key in rows.keys[1:]
    }
    if "date" in axes and not _are_time_steps(axes["date"]):
        axes["date"] = axes["date"].cast(pa.date32()).unique()
    return {key: values for key, values in axes.items() if values.null_count < len(values)}


def _are_time_steps(times: pa.Array) -> bool:
    """Return whether the times are a model's steps within a day, and not those of overflights."""
    on_the_half_hour = times.equals(pc.floor_temporal(times, 30, "minute"))
    return bool(on_the_half_hour and len(times.cast(pa.date32()).unique()) < len(times))


def _cell_numbers(table: pa.Table, axes: dict[str, pa.Array]) -> Ints:
    numbers = np.zeros(table.num_rows, np.int64)
    for key, values in axes.items():
        places = pc.index_in(table[key].cast(values.type), values)
        numbers = numbers * len(values) + places.to_numpy()
    return numbers


def _changes(column: pa.ChunkedArray) -> Flags:
    """Return which values differ from the one before, counting the first. Nulls and NaNs match."""
    codes = flat(column).combine_chunks().dictionary_encode(null_encoding="encode").indices
    return np.asarray(np.diff(codes.to_numpy(), prepend=-1) != 0)


def _whole_fields(
    ordered: Iterable[pa.Table], axes: dict[str, pa.Array], rows: Rows
) -> Iterator[pa.Table]:
    """Yield the rows in tables that never split a field, having checked that none repeats."""
    last_field = rows.schema.empty_table()
    for table in filter(len, ordered):
        table = pa.concat_tables([last_field, table])
        starts = _changes(table["id"])
        cells = starts.cumsum() * math.prod(map(len, axes.values())) + _cell_numbers(table, axes)
        order = np.argsort(cells, kind="stable")
        if len(repeats := np.flatnonzero(np.diff(cells[order]) == 0)):
            raise _several_rows(table.slice(order[repeats[0]], 1), axes, rows)
        cut = int(np.flatnonzero(starts)[-1])
        last_field = table.take(np.arange(cut, table.num_rows))
        if cut:
            yield table.slice(0, cut)
    if last_field.num_rows:
        yield last_field


def _several_rows(row: pa.Table, axes: dict[str, pa.Array], rows: Rows) -> InputError:
    field = row["id"][0].as_py()
    subject = "the whole rasters have" if field is None else f"the field {field!r} has"
    cell = " and ".join(f"{key} {row[key].cast(each.type)[0]}" for key, each in axes.items())
    combine = "--per day" if "date" in axes else "--per all (or --per day, if they have dates)"
    fix = f"run the job with {combine} to combine its scenes, rename fields that share an id"
    if rows.job.get("per") not in (None, "scene"):
        fix = "--per day cannot combine these, so give each field a distinct id and one row"
    return InputError(
        f"{subject} several rows{cell and ' for ' + cell}, and only one fits in a wide table or "
        f"an array; {fix}, or use the long table in CSV, Parquet or GeoPackage"
    )
