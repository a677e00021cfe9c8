"""The results as arrays on id, date and band: an xarray Dataset, or a NetCDF file."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rasterbatch.results.pivot import Block, Pivot
from rasterbatch.results.rows import is_number
from rasterbatch.results.text import flat, unique_names

if TYPE_CHECKING:
    import xarray

_CHUNK_VALUES = 2**15


class _Variable(NamedTuple):
    name: str
    dimensions: tuple[str, ...]
    values: NDArray[Any]


def _array(column: pa.Array | pa.ChunkedArray) -> NDArray[Any]:
    """Return a column for NumPy, where a null is NaN, NaT or empty text."""
    column = flat(column if isinstance(column, pa.ChunkedArray) else pa.chunked_array([column]))
    if column.type == pa.string():
        column = column.fill_null("")
    elif pa.types.is_temporal(column.type):
        return np.asarray(column.to_numpy(), "datetime64[us]")
    elif column.type == pa.bool_():
        column = column.cast(pa.float64())
    return np.asarray(column.to_numpy())


def _axes(pivot: Pivot) -> list[_Variable]:
    axes = pivot.axes | {f"{name}_value": values for name, values in pivot.classes.items()}
    return [_Variable(name, (name,), _array(values)) for name, values in axes.items()]


def _variables(pivot: Pivot, block: Block) -> Iterator[_Variable]:
    """Yield the part of each variable that lies along these fields."""
    for name in pivot.constant:
        column = block.table[name].take(block.first_rows)
        if name in pivot.nullable and is_number(column.type):
            column = column.cast(pa.float64(), safe=False)
        yield _Variable(name, ("id",), _array(column))
    dimensions, shape = ("id", *pivot.axes), (len(block.first_rows), *pivot.shape)
    rows = block.cells.ravel()
    indices = pa.array(rows, mask=rows < 0)
    for name in pivot.varying:
        if name in pivot.classes:
            amounts = pivot.amounts(block.table, name)[rows]
            amounts[rows < 0] = np.nan
            values = amounts.reshape(*shape, amounts.shape[1])
            yield _Variable(name, (*dimensions, f"{name}_value"), values)
            continue
        column = block.table[name]
        if is_number(column.type):  # A cell without a row is NaN, so counts too are floats.
            column = column.cast(pa.float64(), safe=False)
        yield _Variable(name, dimensions, _array(column.take(indices)).reshape(shape))


def _empty_block(pivot: Pivot) -> Block:
    cells = np.zeros((0, math.prod(pivot.shape)), np.int64)
    return Block(pivot.schema.empty_table(), np.zeros(0, np.int64), cells)


def to_dataset(pivot: Pivot) -> "xarray.Dataset":
    """Return a variable for each statistic, with the constant columns as coordinates on `id`."""
    import xarray

    blocks = [*pivot.blocks(2**62)] or [_empty_block(pivot)]
    variables = [
        parts[0]._replace(values=np.concatenate([part.values for part in parts]))
        for parts in zip(*(_variables(pivot, block) for block in blocks), strict=True)
    ]
    count = len(pivot.constant)
    data, coordinates = (
        {name: (dimensions, values) for name, dimensions, values in group}
        for group in (variables[count:], [*variables[:count], *_axes(pivot)])
    )
    return xarray.Dataset(data, coordinates)


def write_netcdf(path: Path, pivot: Pivot, most_values: int) -> None:
    """Write what `to_dataset` returns, a block of fields at a time."""
    import netCDF4

    axes, empty = _axes(pivot), list(_variables(pivot, _empty_block(pivot)))
    stated = [variable.name for variable in (*axes, *empty)]
    names = unique_names(re.sub(r"^\W|[/\s\0-\x1f\x7f]", "_", name)[:60] or "_" for name in stated)
    renamed = dict(zip(stated, names, strict=True))
    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("id", pivot.fields)
        for axis in axes:
            file.createDimension(renamed[axis.name], len(axis.values))
        stored = {each.name: _create(file, each, renamed) for each in (*axes, *empty)}
        for axis in axes:
            stored[axis.name][:] = _encoded(axis.values)
        if labels := " ".join(renamed[each.name] for each in empty[1 : len(pivot.constant)]):
            for each in empty[len(pivot.constant) :]:
                stored[each.name].coordinates = labels
        start = 0
        for block in pivot.blocks(most_values):
            stop = start + len(block.first_rows)
            for name, _, values in _variables(pivot, block):
                stored[name][start:stop] = _encoded(values)
            start = stop


def _create(file: Any, variable: _Variable, renamed: dict[str, str]) -> Any:
    name, kind = renamed[variable.name], variable.values.dtype.kind
    dimensions = [renamed[each] for each in variable.dimensions]
    if kind == "O":
        return file.createVariable(name, str, dimensions)
    fields, *others = (max(1, len(file.dimensions[each])) for each in dimensions)
    created = file.createVariable(
        name,
        _encoded(variable.values).dtype,
        dimensions,
        # Fields that lie far apart share few dates, so without compression most of a file is NaN.
        compression="zlib",
        complevel=1,
        chunksizes=(min(fields, max(1, _CHUNK_VALUES // math.prod(others))), *others),
        chunk_cache=_CHUNK_VALUES * 32,
        fill_value=np.nan if kind in "fM" else False,
    )
    if kind == "M":
        created.setncatts({"units": "seconds since 1970-01-01", "calendar": "proleptic_gregorian"})
    return created


def _encoded(values: NDArray[Any]) -> NDArray[Any]:
    if values.dtype.kind != "M":
        return values
    return np.asarray((values - np.datetime64(0, "s")) / np.timedelta64(1, "s"))
