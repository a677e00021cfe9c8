"""Windows files: tables of pixel rectangles."""

import asyncio
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rasterbatch.inputs import columns, tables
from rasterbatch.inputs.files import reading
from rasterbatch.inputs.locations import full_uris
from rasterbatch.option_limits import MAX_PIXELS
from rasterbatch_workers.core import uris
from rasterbatch_workers.core.errors import InputError
from rasterbatch_workers.core.windows import Windows
from rasterbatch_workers.storage.store import Store

_OFFSETS = ("col_off", "row_off")
_SIZES = ("width", "height")


async def load_windows(
    store: Store,
    location: Any,
    *,
    source: str | None,
    id_column: str | None,
    with_attributes: bool = True,
) -> Windows:
    """Return the rectangles of a table at a full URI, in one GET, or of one in memory."""
    with reading("windows", location):
        if isinstance(location, str):
            body = await store.read(location)
            table = await asyncio.to_thread(tables.read_table, body.data, _OFFSETS + _SIZES)
        else:
            table = tables.from_memory(location, _OFFSETS + _SIZES)
        return await asyncio.to_thread(_windows, table, source, id_column, with_attributes)


def _windows(
    table: tables.Table, source: str | None, id_column: str | None, with_attributes: bool
) -> Windows:
    arrow = table.arrow
    if not arrow.num_rows:
        raise InputError("it has no rows; add at least one window")
    names = [columns.require_column(arrow, name) for name in _OFFSETS + _SIZES]
    lowest = [-MAX_PIXELS] * len(_OFFSETS) + [1] * len(_SIZES)
    rects = [_pixels(arrow[name], name, low) for name, low in zip(names, lowest, strict=True)]
    uri = columns.find_column(arrow.column_names, "uri")
    prefix = uris.join(source, "") if source else None
    return Windows(
        ids=table.ids(id_column or columns.find_column(arrow.column_names, "id")),
        attributes=table.others([*names, uri], id_column) if with_attributes else {},
        rects=np.column_stack(rects),
        uris=_uris(arrow[uri], prefix) if uri else None,
    )


def _pixels(column: pa.ChunkedArray, name: str, lowest: int) -> NDArray[np.int64]:
    values = columns.whole_numbers(column, name)
    within = (values >= lowest) & (values <= MAX_PIXELS)
    columns.refuse_rows(~within, column, name, f"write a number from {lowest} to {MAX_PIXELS}")
    return values.astype(np.int64)


def _uris(column: pa.ChunkedArray, prefix: str | None) -> pa.Array | None:
    columns.check_encoding(column, "uri")
    locations = columns.as_text(column)
    if locations.null_count == len(locations):
        return None
    return full_uris(locations, prefix).combine_chunks()
