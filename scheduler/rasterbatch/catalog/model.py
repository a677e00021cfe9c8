"""What discovery hands to the planner."""

from dataclasses import dataclass
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc

from rasterbatch_workers.core.arrays import Flags

KeyReading = Literal["uri", "bucket/key", "key", "relative"]
SIDECAR = pa.struct([("uri", pa.string()), ("etag", pa.string())])
COLUMNS: dict[str, pa.DataType] = {
    "uri": pa.string(),
    "size": pa.int64(),
    "etag": pa.string(),
    "modified": pa.timestamp("ms", "UTC"),
    # Null where nobody looked, empty where there are none.
    "sidecars": pa.list_(SIDECAR),
    # WKB in longitude and latitude, split at the antimeridian.
    "geometry": pa.binary(),
    "crs": pa.string(),
    # The block index, opaque outside the workers' readers and valid only for `etag`.
    "layout": pa.binary(),
    # Objects with the same `scene` are the assets of one acquisition.
    "scene": pa.string(),
    "asset": pa.string(),
    # The id of the only field that the object is paired with, as text.
    "field": pa.string(),
    # When the object was acquired, whatever its template or manifest calls that.
    "time": pa.timestamp("us", "UTC"),
    # The first and last moment of what spans a range of time: a composite, or a whole day.
    "start": pa.timestamp("us", "UTC"),
    "end": pa.timestamp("us", "UTC"),
    # What a catalogue declares, one value per band or one for all.
    "scale": pa.list_(pa.float64()),
    "offset": pa.list_(pa.float64()),
    "nodata": pa.list_(pa.float64()),
    # Why the declared offset cannot be trusted; the user must then state one.
    "offset_doubt": pa.string(),
    # The service whose token is needed to read the object.
    "signer": pa.string(),
}
"""Every column that `Catalog.objects` may have. Only `uri` is always there; nulls are unknowns."""
RESULT_COLUMNS = frozenset(
    {"uri", "id", "band", "count", "mean", "min", "max", "std", "valid_fraction", "scene", "asset"}
)
"""Names that the results use themselves, and that no column of a catalog may bring into them."""


@dataclass(frozen=True, slots=True)
class Catalog:
    """Objects in no particular order, each once or, if scenes share it, once in each scene."""

    objects: pa.Table
    extra_columns: dict[str, pa.ChunkedArray]
    """Columns to copy into the results, row for row with `objects`."""

    def __len__(self) -> int:
        return int(self.objects.num_rows)

    def column(self, name: str) -> pa.ChunkedArray | None:
        """Return a column of `objects`, or None where nothing is known of it."""
        known = name in self.objects.column_names and self.objects[name].null_count < len(self)
        return self.objects[name] if known else None

    def with_columns(self, **columns: pa.ChunkedArray) -> "Catalog":
        """Return the catalog with these columns of `objects` added or replaced."""
        present = dict(zip(self.objects.column_names, self.objects.columns, strict=True))
        return Catalog(pa.table(present | columns), self.extra_columns)

    def take(self, rows: pa.Array) -> "Catalog":
        extra_columns = {name: column.take(rows) for name, column in self.extra_columns.items()}
        return Catalog(self.objects.take(rows), extra_columns)

    def filter(self, keep: Flags | pa.ChunkedArray) -> "Catalog":
        """Return the rows to keep, without a copy where that is all of them."""
        if pc.all(keep, skip_nulls=False, min_count=0).as_py():
            return self
        extra_columns = {name: column.filter(keep) for name, column in self.extra_columns.items()}
        return Catalog(self.objects.filter(keep), extra_columns)


@dataclass(frozen=True, slots=True, kw_only=True)
class Discovery:
    """A catalog and how it was found."""

    catalog: Catalog
    path: Literal["manifest", "listing"]
    fallback_reason: str | None = None
    manifest_format: str | None = None
    key_reading: KeyReading | None = None
    sidecars: Literal["listing", "manifest", "unknown"] = "unknown"
    duplicates: int = 0
    shared: tuple[str, ...] = ()
    """The URIs of objects that also belong to scenes outside the time range."""
