"""Vector formats that OGR reads, from a private copy on local disk.

Some OGR drivers follow paths and URLs that a file names (VRT, WFS, GDALG), and pyogrio cannot
restrict drivers. So OGR gets only files that start like a self-contained format, under the
extension of that format.
"""

import re
import tempfile
import warnings
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

import pyarrow as pa

from rasterbatch.inputs import tables
from rasterbatch.inputs.files import path_of
from rasterbatch_workers.errors import InputError, ObjectError, Reason
from rasterbatch_workers.groups import task_group
from rasterbatch_workers.storage.store import Store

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
# Drivers look for these anywhere in a file's first bytes, whatever its extension.
_INDIRECT = re.compile(rb"(?i)<OGR\w+DataSource|WFS_Capabilities|gdal_streamed_alg")
_HEAD_BYTES = 2**16
_COMPANIONS = (".shx", ".dbf", ".prj", ".cpg")
# The GML driver would fetch schemas that the file, or its registry of namespaces, names.
_OPEN_OPTIONS = {".gml": {"DOWNLOAD_SCHEMA": "NO", "REGISTRY": "/dev/null"}}
_STEM = "fields"

Dataset = dict[str, bytes]
"""Files by what follows their common stem, such as ".shp" or ".gdb/gdb"; the main one first."""


def extension_of(data: bytes) -> str | None:
    """Return the extension of the format that OGR is to read `data` as, if there is one."""
    head = data[:_HEAD_BYTES]
    if _INDIRECT.search(head):
        raise InputError("it only points to other data, which is not followed; name that data")
    return next((ending for ending, start in _SIGNATURES.items() if start.match(head)), None)


async def fetch_companions(store: Store, uri: str) -> Dataset:
    """Return the files beside a shapefile, in one GET each."""
    path = path_of(uri)
    stem, _, extension = path.rpartition(".")
    found: Dataset = {}

    async def fetch(ending: str) -> None:
        name = stem + (ending.upper() if extension.isupper() else ending)
        try:
            found[ending] = (await store.read(name + uri.removeprefix(path))).data
        except ObjectError as error:
            # Without the right to list, S3 calls a missing key denied, and most have no .cpg.
            absent = (Reason.MISSING, Reason.DENIED) if ending == ".cpg" else (Reason.MISSING,)
            if error.reason not in absent:
                raise

    async with task_group() as group:
        for ending in _COMPANIONS:
            group.create_task(fetch(ending))
    return found


def dataset_in(archive: dict[str, bytes]) -> Dataset:
    """Return the one dataset among the files of a zip archive."""
    paths = {PurePosixPath(name.lower()): data for name, data in archive.items()}
    mains = {path for path in paths if path.suffix in _SIGNATURES}
    mains |= {path.parent for path in paths if path.suffix == ".gdbtable"}
    if len(mains) != 1:
        held = ", ".join(sorted(map(str, mains or paths))[:10]) or "nothing"
        raise InputError(f"the zip archive holds {held}; unpack it and name the file of fields")
    (main,) = mains
    if main not in paths:
        return {f".gdb/{p.name}": data for p, data in paths.items() if p.parent == main}
    if not (extension := extension_of(paths[main])):
        raise InputError(f"{main} in the zip archive is damaged; export it again")
    beside = {ending: main.with_suffix(ending) for ending in _COMPANIONS}
    return {extension: paths[main]} | {e: paths[p] for e, p in beside.items() if p in paths}


def read_dataset(dataset: Dataset) -> tables.Table:
    """Return the one layer that has geometry, with its feature ids where they are a column."""
    from pyogrio.errors import DataLayerError, DataSourceError

    extension = next(iter(dataset)).partition("/")[0]
    if extension == ".shp" and ".shx" not in dataset:
        raise InputError("its .shx file is missing; put all of the shapefile's parts beside it")
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        for ending, data in dataset.items():
            path = Path(folder, _STEM + ending)
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(data)
        main = str(Path(folder, _STEM + extension))
        try:
            return _read_layer(main, _OPEN_OPTIONS.get(extension, {}))
        except (DataSourceError, DataLayerError, OSError) as error:
            cause = str(error).replace(main, "the file").partition(";")[0]
            raise InputError(f"it is damaged ({cause}); export it again") from error


def straightened(curves: Iterable[str | bytes]) -> list[bytes | None]:
    """Return WKB with straight segments for curves, which must be valid WKT or WKB."""
    rows = (f'"{curve.hex() if isinstance(curve, bytes) else curve}",\n' for curve in curves)
    # OGR takes hexadecimal WKB too under a name that starts with _WKT, and wants two columns.
    table = read_dataset({".csv": "".join(["_WKTcurve,unused\n", *rows]).encode()})
    wkb: list[bytes | None] = table.arrow["geometry"].to_pylist()
    return wkb


def _read_layer(path: str, options: dict[str, str]) -> tables.Table:
    import pyogrio

    # `list_layers` takes no open options, so a format that needs them is read as one layer.
    layer = None if options else _only_layer(path)
    has_fids = bool(pyogrio.read_info(path, layer, **options)["fid_column"])
    _, table = pyogrio.read_arrow(path, layer, read_geometry=False, return_fids=True, **options)
    # Unlike the Arrow reader, this one turns curves into lines, which shapely needs.
    meta, _, wkb, _ = pyogrio.raw.read(path, layer, columns=[], force_2d=True, **options)
    attributes: pa.Table = table if has_fids else table.remove_column(0)
    return tables.Table(tables.with_geometry(attributes, "geometry", wkb, meta["crs"]))


def _only_layer(path: str) -> str:
    import pyogrio

    layers = [str(name) for name, kind in pyogrio.list_layers(path) if kind]
    if len(layers) > 1:
        layers = [name for name in layers if pyogrio.read_info(path, name)["features"]]
    if len(layers) != 1:
        raise InputError(
            f"it has {len(layers)} layers with geometry ({', '.join(layers)}); "
            "export the layer of fields to a file of its own"
        )
    return layers[0]
