"""GeoPackage files, in which each row has the outline of its field."""

import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rasterbatch.output.window_files import Outlines
from rasterbatch.results.text import flat_table, unique_names
from rasterbatch_workers.core.errors import InputError

MAX_COLUMNS = 1998
"""SQLite allows 2,000 columns, and the feature id and the geometry take two."""
_LAYER = "results"
# GDAL builds the spatial index in memory, at about this size.
_INDEX_BYTES_PER_ROW = 48
_TYPES = ("Point", "LineString", "Polygon", "MultiPoint", "MultiLineString", "MultiPolygon")
_TYPE_OF_WKB = {bytes([1, code, 0, 0, 0]): name for code, name in enumerate(_TYPES, 1)}


def refuse_other_layers(path: Path) -> None:
    """Refuse to replace a GeoPackage that holds anything but an earlier export."""
    from pyogrio import list_layers
    from pyogrio.errors import DataSourceError

    try:
        others = [name for name, _ in list_layers(path) if name != _LAYER]
    except DataSourceError:  # There is no such file, or it is no GeoPackage.
        return
    if others:
        raise InputError(
            f"--out {path} holds the layer {others[0]!r}, which would be lost; choose another name"
        )


def write_geopackage(
    path: Path,
    schema: pa.Schema,
    tables: Iterable[pa.Table],
    *,
    outlines: Outlines,
    rows: int,
    table_bytes: int,
) -> None:
    """Write the layer `results`, with a spatial index if there is memory for one."""
    from pyogrio import raw
    from pyogrio.errors import DataLayerError, DataSourceError

    shapes = _one_per_id(outlines.table)
    *names, fid, geometry = unique_names([*schema.names, "fid", "geom"])
    flat_schema = flat_table(schema.empty_table()).rename_columns(names).schema
    layer_schema = flat_schema.append(pa.field(geometry, pa.binary()))
    interruptions: list[BaseException] = []

    def batches() -> Iterator[pa.RecordBatch]:
        try:
            for table in tables:
                for columns in _with_outlines(flat_table(table), shapes, table_bytes // 4):
                    yield from pa.Table.from_arrays(columns, schema=layer_schema).to_batches()
        except (Exception, KeyboardInterrupt, SystemExit) as error:
            # GDAL would report any of these as a failure of its own.
            interruptions.append(error)

    indexed = rows * _INDEX_BYTES_PER_ROW <= 2 * table_bytes
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "'crs' was not provided")
            raw.write_arrow(
                pa.RecordBatchReader.from_batches(layer_schema, batches()),
                str(path),
                layer=_LAYER,
                driver="GPKG",
                geometry_name=geometry,
                geometry_type=_geometry_type(shapes["geometry"]),
                crs=outlines.crs,
                layer_options={"FID": fid, "GEOMETRY_NAME": geometry, "SPATIAL_INDEX": indexed},
            )
    except (DataLayerError, DataSourceError) as error:
        raise OSError(str(error)) from error
    if interruptions:
        raise interruptions[0]


def _with_outlines(
    table: pa.Table, shapes: pa.Table, most_bytes: int
) -> Iterator[list[pa.ChunkedArray]]:
    """Yield the columns and then the outlines of a few rows at a time, as outlines can be large."""
    ids = table["id"].combine_chunks().dictionary_encode(null_encoding="encode")
    known = shapes["id"].cast(ids.dictionary.type)
    wanted = pc.is_in(known, ids.dictionary)
    outlines = shapes["geometry"].filter(wanted).combine_chunks()
    places = pc.index_in(ids.dictionary, known.filter(wanted)).take(ids.indices)
    ends = pc.binary_length(outlines).take(places).fill_null(0).to_numpy().cumsum()
    start = 0
    for stop in [*np.flatnonzero(np.diff(ends // most_bytes)) + 1, table.num_rows]:
        rows = table.slice(start, stop - start)
        yield [*rows.columns, outlines.take(places[start:stop]).cast(pa.binary())]
        start = stop


def _one_per_id(outlines: pa.Table) -> pa.Table:
    """Join the outlines of fields that share an id, since their rows cannot be told apart."""
    counts = outlines["id"].value_counts()
    repeated = counts.field("values").filter(pc.greater(counts.field("counts"), 1))
    if not len(repeated):
        return outlines
    import shapely

    shared = pc.is_in(outlines["id"], repeated)
    parts = outlines.filter(shared).sort_by("id")
    groups = parts["id"].value_counts()
    shapes = shapely.make_valid(shapely.from_wkb(parts["geometry"].to_pylist()))
    each = np.split(shapes, groups.field("counts").to_numpy().cumsum()[:-1])
    joined = [shapely.union_all(group).wkb for group in each]
    merged = pa.table({"id": groups.field("values"), "geometry": joined}, schema=outlines.schema)
    return pa.concat_tables([outlines.filter(pc.invert(shared)), merged])


def _geometry_type(outlines: pa.ChunkedArray) -> str:
    headers = pc.binary_slice(outlines, 0, 5).unique().drop_null().to_pylist()
    return _TYPE_OF_WKB.get(headers[0], "Unknown") if len(headers) == 1 else "Unknown"
