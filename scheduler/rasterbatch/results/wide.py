"""A table with one row per field."""

import itertools
import math
import re
from collections.abc import Iterator
from datetime import datetime
from typing import Any

import numpy as np
import pyarrow as pa

from rasterbatch.results.pivot import Block, Pivot, amount_field
from rasterbatch.results.text import unique_names


def wide_schema(pivot: Pivot) -> pa.Schema:
    """Return the constant columns, and then one named BAND_STATISTIC_DATE for each value."""
    fields = [pivot.schema.field(name) for name in pivot.constant]
    names, kinds = [field.name for field in fields], [field.type for field in fields]
    dates, bands = (
        list(map(_label, pivot.axes[key].to_pylist())) if key in pivot.axes else [""]
        for key in ("date", "band")
    )
    for name in pivot.varying:
        kind, labels = pivot.schema.field(name).type, [""]
        if name in pivot.classes:
            kind = amount_field(kind).type
            labels = list(map(_label, pivot.classes[name].to_pylist()))
        for label, band, date in itertools.product(labels, bands, dates):
            names.append("_".join(filter(None, (_label(band), _label(name), label, date))))
            kinds.append(kind)
    return pa.schema(zip(unique_names(names), kinds, strict=True))


def _label(value: Any) -> str:
    if isinstance(value, datetime):
        return f"{value:%Y-%m-%dT%H%M}"
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return "none" if value is None else re.sub(r"[^\w-]+", "_", str(value))


def wide_tables(pivot: Pivot, schema: pa.Schema, most_values: int) -> Iterator[pa.Table]:
    """Yield the rows of `wide_schema` in the order of their ids."""
    for block in pivot.blocks(most_values):
        yield pa.Table.from_arrays(list(_columns(pivot, block)), schema=schema)


def _columns(pivot: Pivot, block: Block) -> Iterator[pa.Array]:
    fields = len(block.first_rows)
    yield from block.table.select(pivot.constant).take(block.first_rows).columns
    # Reversing the axes gives the order of the columns: by band, then by date, and fields last.
    rows = block.cells.reshape(fields, *pivot.shape).T.ravel()
    indices = pa.array(rows, mask=rows < 0)
    for name in pivot.varying:
        series = [block.table[name]]
        if name in pivot.classes:
            kind = amount_field(series[0].type).type
            amounts = pivot.amounts(block.table, name).T
            series = [pa.array(each, mask=np.isnan(each)).cast(kind) for each in amounts]
        for values in series:
            spread = values.take(indices)
            yield from (spread.slice(n * fields, fields) for n in range(math.prod(pivot.shape)))
