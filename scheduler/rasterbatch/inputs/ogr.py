"""Vector formats that OGR reads, from a private copy on local disk.

Some OGR drivers follow paths and URLs that a file names (VRT, WFS, GDALG), and pyogrio cannot
restrict drivers. So OGR gets only files that start like a self-contained format, under the
extension of that format.
"""

import re
import tempfile
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

import pyarrow as pa

from rasterbatch.inputs import columns, gpx, shapefiles, tables
from rasterbatch.inputs.layers import choose_layer
from rasterbatch_workers.core.errors import InputError

_XML = rb"(?s)(\xef\xbb\xbf)?\s*(<\?.*?\?>\s*|<!--.*?-->\s*)*+<(\w+:)?"
_SIGNATURES = {
    ".shp": re.compile(rb"\0\0\x27\x0a"),
    ".gpkg": re.compile(rb"(?s)SQLite format 3\0.{52}GP"),
    ".sqlite": re.compile(rb"SQLite format 3\0"),
    ".fgb": re.compile(rb"fgb.fgb"),
    ".kml": re.compile(_XML + rb"kml\b"),
    ".gpx": re.compile(_XML + rb"gpx\b"),
    ".gml": re.compile(_XML + rb"FeatureCollection\b"),
}
EXTENSIONS = tuple(_SIGNATURES)
# Drivers look for these anywhere in a file's first bytes, whatever its extension.
_INDIRECT = re.compile(rb"(?i)<OGR\w+DataSource|WFS_Capabilities|gdal_streamed_alg")
_HEAD_BYTES = 2**16
# The GML driver would fetch schemas that the file, or its registry of namespaces, names.
_OPEN_OPTIONS = {".gml": {"DOWNLOAD_SCHEMA": "NO", "REGISTRY": "/dev/null"}}
_PLAIN_GEOMETRY = re.compile(r"(Multi)?(Point|LineString|Polygon)")
_STEM = "fields"
_GML_FIELD_TYPES = "GML_FIELDTYPES"
_CONFIGURATION_LOCK = threading.Lock()


@dataclass(frozen=True, slots=True)
class Dataset:
    """The files of one vector dataset."""

    stem: str
    """The name of the main file without its extension."""
    files: dict[str, bytes]
    """File contents by suffix, such as ".shp" or ".gdb/gdb", with the main file first."""

    @property
    def extension(self) -> str:
        return next(iter(self.files)).partition("/")[0]


def extension_of(data: bytes) -> str | None:
    """Return the extension of the format of `data`, if it is one of EXTENSIONS."""
    head = data[:_HEAD_BYTES]
    if _INDIRECT.search(head):
        raise InputError("it only points to other data, which is not followed; name that data")
    return next((ending for ending, start in _SIGNATURES.items() if start.match(head)), None)


def read_dataset(dataset: Dataset, layer: str | None) -> tables.Table:
    """Return the named layer or the only one, with its feature ids where they are a column."""
    from pyogrio.errors import DataLayerError, DataSourceError

    if dataset.extension == ".shp" and ".shx" not in dataset.files:
        raise InputError("its .shx file is missing; put all of the shapefile's parts beside it")
    with (
        tempfile.TemporaryDirectory() as folder,
        warnings.catch_warnings(action="ignore"),
        _gml_as_text(),
    ):
        for ending, data in dataset.files.items():
            path = Path(folder, _STEM + ending)
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(data)
        main = str(Path(folder, _STEM + dataset.extension))
        try:
            return _read_layer(main, dataset, _find_layer(main, dataset, layer))
        except (DataSourceError, DataLayerError, OSError) as error:
            cause = str(error).replace(main, "the file").partition(";")[0]
            raise InputError(f"it is damaged ({cause}); export it again") from error


def linearised(curves: Iterable[str | bytes]) -> list[bytes | None]:
    """Return WKB with straight segments for curves, which must be valid WKT or WKB."""
    rows = (f'"{curve.hex() if isinstance(curve, bytes) else curve}",\n' for curve in curves)
    # OGR takes hexadecimal WKB too under a name that starts with _WKT, and wants two columns.
    text = "".join(["_WKTcurve,unused\n", *rows])
    table = read_dataset(Dataset("curves", {".csv": text.encode()}), None)
    wkb: list[bytes | None] = table.arrow["geometry"].to_pylist()
    return wkb


@contextmanager
def _gml_as_text() -> Iterator[None]:
    """Make the GML driver read attributes as text; its type guessing turns 1.10 into 1.1.

    The driver has no open option for this, only a process-wide setting.
    """
    import pyogrio

    with _CONFIGURATION_LOCK:
        before = pyogrio.get_gdal_config_option(_GML_FIELD_TYPES)
        pyogrio.set_gdal_config_options({_GML_FIELD_TYPES: "ALWAYS_STRING"})
        try:
            yield
        finally:
            pyogrio.set_gdal_config_options({_GML_FIELD_TYPES: before})


def _find_layer(path: str, dataset: Dataset, wanted: str | None) -> dict[str, Any]:
    """Return pyogrio's info for the chosen layer.

    If there are several layers, an empty one is chosen only when it is named.
    """
    layers = {info["layer_name"]: info for info in _layers(path, dataset) if info["geometry_type"]}
    if dataset.extension == ".shp":
        # OGR names the layer after the private copy.
        layers = dict(zip([dataset.stem], layers.values(), strict=False))
    if wanted is None and len(layers) > 1:
        repeated = gpx.VERTEX_LAYERS if dataset.extension == ".gpx" else ()
        layers = {n: info for n, info in layers.items() if info["features"] and n not in repeated}
    return layers[choose_layer(list(layers), wanted)]


def _layers(path: str, dataset: Dataset) -> Iterator[dict[str, Any]]:
    import pyogrio

    # `list_layers` takes no open options, so the layers are asked for until there is none left.
    options = _OPEN_OPTIONS.get(dataset.extension, {})
    for index in count():
        try:
            yield pyogrio.read_info(path, index, force_feature_count=True, **options)
        except pyogrio.errors.DataLayerError:
            return


def _read_layer(path: str, dataset: Dataset, info: dict[str, Any]) -> tables.Table:
    import pyogrio

    layer, options = info["layer_name"], _OPEN_OPTIONS.get(dataset.extension, {})
    # The Arrow reader leaves the bytes of a shapefile that declares no encoding as they are.
    encoding = info["encoding"] if dataset.extension == ".shp" else "UTF-8"
    plain = bool(_PLAIN_GEOMETRY.fullmatch(info["geometry_type"]))
    meta, arrow = pyogrio.read_arrow(
        path,
        layer,
        encoding=None if encoding == "UTF-8" else encoding,
        read_geometry=plain,
        return_fids=True,
        **options,
    )
    if plain:
        last = arrow.num_columns - 1
        wkb, arrow = arrow.column(last), arrow.remove_column(last)
    else:
        # This reader makes a Python object of each geometry, but it also turns the curves and
        # surfaces that shapely lacks into lines and polygons.
        meta, _, wkb, _ = pyogrio.raw.read(path, layer, columns=[], force_2d=True, **options)
    attributes = arrow if info["fid_column"] else arrow.remove_column(0)
    table = _as_stored(attributes, arrow.column(0), dataset, layer)
    return replace(table, arrow=tables.with_geometry(table.arrow, "geometry", wkb, meta["crs"]))


def _as_stored(
    arrow: pa.Table, fids: pa.ChunkedArray, dataset: Dataset, layer: str
) -> tables.Table:
    """Return the attributes, undoing or flagging the changes that the OGR driver made."""
    match dataset.extension:
        case ".shp":
            exact = shapefiles.with_exact_integers(arrow, fids, dataset.files.get(".dbf", b""))
            if ".cpg" in dataset.files:
                return tables.Table(exact, rounds_numbers=True)
            decoded = shapefiles.with_undeclared_utf8(exact)
            doubts = shapefiles.encoding_doubts(decoded)
            return tables.Table(decoded, doubts=doubts, rounds_numbers=True)
        case ".gpx":
            return gpx.with_written_extensions(arrow, dataset.files[".gpx"], layer)
        case ".gml":
            return tables.Table(arrow, [n for n in arrow.column_names if columns.is_text(arrow[n])])
    # OGR reads the unsigned 64-bit integers of FlatGeobuf as floats.
    return tables.Table(arrow, rounds_numbers=dataset.extension == ".fgb")
