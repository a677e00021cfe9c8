"""Acquisition times: filling the catalog's time columns, and filtering by a time range."""

from datetime import timedelta

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rasterbatch.catalog.model import Catalog
from rasterbatch.catalog.selection import Selection
from rasterbatch.inputs.columns import find_column, flags
from rasterbatch.inputs.times import TIMESTAMP, times
from rasterbatch_workers.core.arrays import Flags
from rasterbatch_workers.core.errors import InputError
from rasterbatch_workers.core.redaction import redact

DATE_COLUMNS = ("datetime", "date", "acquired", "acquisition_date", "start_datetime", "timestamp")
"""The first of these columns that a manifest has gives the acquisition time."""
NO_DATES = (
    "a time range needs dates, and these objects have none; "
    "use a template with {date}, or a manifest with a date column"
)
_REST_OF_DAY = timedelta(days=1, microseconds=-1)


def with_time(catalog: Catalog, *, required: bool) -> Catalog:
    """Return the catalog with `time`, `start` and `end` filled from its extra columns.

    Text columns are parsed only if `required` is true, so that an unreadable date raises InputError
    only when a time range needs it.
    """

    def parsed(*names: str) -> pa.ChunkedArray | None:
        name = find_column(catalog.extra_columns, *names)
        if name is None or not (required or pa.types.is_temporal(catalog.extra_columns[name].type)):
            return None
        return times(catalog.extra_columns[name], name)

    if (dates := parsed(*DATE_COLUMNS)) is None:
        return catalog
    starts, ends = parsed("start_datetime", "start_date"), parsed("end_datetime", "end_date")
    whole_days = dates if pa.types.is_date(dates.type) else None
    candidates = {
        "time": [dates],
        "start": [catalog.column("start"), starts],
        "end": [catalog.column("end"), *map(_inclusive_ends, (ends, whole_days))],
    }
    known = {
        name: [column.cast(TIMESTAMP) for column in columns if column is not None]
        for name, columns in candidates.items()
    }
    return catalog.with_columns(
        **{name: pc.coalesce(*each) for name, each in known.items() if each}
    )


def _inclusive_ends(ends: pa.ChunkedArray | None) -> pa.ChunkedArray | None:
    """Return inclusive end times; a plain date covers its whole day, as in a template."""
    if ends is None or not pa.types.is_date(ends.type):
        return ends
    return pc.add(ends.cast(TIMESTAMP), _REST_OF_DAY)


def in_time_range(catalog: Catalog, selection: Selection) -> Flags:
    """Return which objects overlap the time range; raise InputError if any has no time."""
    if (acquired := catalog.column("time")) is None:
        raise InputError(NO_DATES)
    if acquired.null_count:
        name = find_column(catalog.extra_columns, *DATE_COLUMNS) or "the time"
        example = redact(catalog.objects["uri"].filter(acquired.is_null())[0].as_py())
        raise InputError(
            f"a time range needs dates, and {name} is empty for {acquired.null_count:,} object(s) "
            f"of the manifest, such as {example}; fill it in, or leave them out with --glob"
        )
    keep = np.ones(len(catalog), bool)
    tests = ("end", pc.greater_equal, selection.start), ("start", pc.less, selection.stop)
    for name, compare, bound in tests:
        if bound:
            edges = catalog.column(name)
            edges = acquired if edges is None else pc.coalesce(edges, acquired)
            keep &= flags(compare(edges, pa.scalar(bound, TIMESTAMP)))
    return keep
