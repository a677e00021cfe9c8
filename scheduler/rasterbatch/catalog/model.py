"""The catalog of objects that discovery passes to the planner."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc

from rasterbatch.inputs.locations import redacted
from rasterbatch_workers.core.arrays import Flags
from rasterbatch_workers.core.errors import ObjectError

KeyReading = Literal["uri", "bucket/key", "key", "relative"]
SIDECAR = pa.struct([("uri", pa.string()), ("etag", pa.string())])
COLUMNS: dict[str, pa.DataType] = {
    "uri": pa.string(),
    "size": pa.int64(),
    "etag": pa.string(),
    "modified": pa.timestamp("ms", "UTC"),
    # Null if sidecars were not looked for; an empty list if the object has none.
    "sidecars": pa.list_(SIDECAR),
    # WKB in longitude and latitude, split at the antimeridian.
    "geometry": pa.binary(),
    "crs": pa.string(),
    # The encoded block index. Only the workers' readers decode it, and it is valid only for the
    # object version in `etag`.
    "layout": pa.binary(),
    # Objects with the same `scene` are the assets of one acquisition.
    "scene": pa.string(),
    "asset": pa.string(),
    # The id of the only field that the object is paired with, as text.
    "field": pa.string(),
    # The acquisition time, whichever template capture or manifest column supplied it.
    "time": pa.timestamp("us", "UTC"),
    # The inclusive time span of an object that covers a period, such as a composite or a whole day.
    "start": pa.timestamp("us", "UTC"),
    "end": pa.timestamp("us", "UTC"),
    # Values declared by the manifest (such as STAC): one per band, or one for all bands.
    "scale": pa.list_(pa.float64()),
    "offset": pa.list_(pa.float64()),
    "nodata": pa.list_(pa.float64()),
    # The common name of each band, such as red, or the kind of mask that the object is.
    "band_names": pa.list_(pa.string()),
    # Why the declared offset cannot be trusted; the user must then state one.
    "offset_doubt": pa.string(),
    # The service whose token is needed to read the object.
    "signer": pa.string(),
    # The satellite, in lower case.
    "platform": pa.string(),
    # Equal for the scenes of one tile, or of one path and row, on any date.
    "tile": pa.string(),
    # When the scene was processed, which tells a reprocessing from its original.
    "processed": pa.timestamp("us", "UTC"),
}
"""The columns that `Catalog.objects` may have. Only `uri` is required; null means unknown."""
PROPERTY_PREFIX = "property_"
"""`Catalog.objects` may also have a column for each STAC property, named with this prefix."""
RESULT_COLUMNS = frozenset(
    {"uri", "id", "band", "count", "mean", "min", "max", "std", "valid_fraction", "scene", "asset"}
)
"""Column names reserved for the results, which a catalog's extra columns may not use."""


@dataclass(frozen=True, slots=True)
class Catalog:
    """An unordered table of objects: one row each, or one per scene if scenes share an object."""

    objects: pa.Table
    extra_columns: dict[str, pa.ChunkedArray]
    """Columns to copy into the results, row for row with `objects`."""

    @classmethod
    def empty(cls) -> "Catalog":
        return cls(pa.table({"uri": pa.array([], pa.string())}), {})

    def __len__(self) -> int:
        return int(self.objects.num_rows)

    @property
    def properties(self) -> dict[str, pa.ChunkedArray]:
        """The STAC properties by their own names. Only `--keep` copies them into the results."""
        names = (name for name in self.objects.column_names if name.startswith(PROPERTY_PREFIX))
        return {name.removeprefix(PROPERTY_PREFIX): self.objects[name] for name in names}

    def column(self, name: str) -> pa.ChunkedArray | None:
        """Return a column of `objects`, or None if it is absent or entirely null."""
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
        """Return the rows where `keep` is true, without copying if every row is kept."""
        if pc.all(keep, skip_nulls=False, min_count=0).as_py():
            return self
        extra_columns = {name: column.filter(keep) for name, column in self.extra_columns.items()}
        return Catalog(self.objects.filter(keep), extra_columns)


@dataclass(frozen=True, slots=True, kw_only=True)
class Discovery:
    """A catalog and how it was found."""

    catalog: Catalog
    path: Literal["manifest", "listing", "search"]
    fallback_reason: str | None = None
    manifest_format: str | None = None
    key_reading: KeyReading | None = None
    sidecars: Literal["listing", "manifest", "unknown"] = "unknown"
    duplicates: int = 0
    shared: tuple[str, ...] = ()
    """The URIs of objects that also belong to scenes that the time range or filter left out."""
    kept: tuple[str, ...] = ()
    """The extra columns that are there only because of `--keep`."""
    failures: tuple[ObjectError, ...] = ()
    """An error for each file of variables whose steps could not be read."""

    def to_save(self) -> Catalog:
        """Return the catalog as a manifest for later jobs, which may keep other columns."""
        extra = {n: c for n, c in self.catalog.extra_columns.items() if n not in self.kept}
        catalog = Catalog(self.catalog.objects, extra)
        if self.path != "search":
            return catalog
        # A server may sign the URLs of its assets, and a run never stores a signature.
        return catalog.with_columns(uri=redacted(catalog.objects["uri"]))


def rename_reserved(extra_columns: Mapping[str, pa.ChunkedArray]) -> dict[str, pa.ChunkedArray]:
    """Return the columns, prefixing `manifest_` to names that clash with a result column."""
    renamed = {}
    for name, column in extra_columns.items():
        # Compare in lower case, because DuckDB treats `ID` and `id` as the same column.
        free = name
        while free.lower() in RESULT_COLUMNS or (free != name and free in extra_columns):
            free = f"manifest_{free}"
        renamed[free] = column
    return renamed
