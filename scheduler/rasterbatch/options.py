"""The definition of every option, for Python keywords, command-line flags and job files.

This module imports nothing heavy, so that `--help` answers at once.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, Field, dataclass, field
from datetime import date
from typing import Any, Literal, TypeVar

T = TypeVar("T")
Location = str | os.PathLike[str]
PerAsset = float | str | Mapping[str, float] | Sequence[str] | None
Group = Literal["inputs", "windows", "task", "store", "reading", "limits", "run", "command"]
LOCATIONS = ("source", "out", "manifest", "fields", "windows", "cache")
"""The options that may name a path or a URL."""


def _option(default: T, group: Group, metavar: str, text: str, *, repeats: bool = False) -> T:
    about = {"group": group, "metavar": metavar, "help": text, "repeats": repeats}
    return field(default=default, metadata=about)


def is_switch(option: "Field[Any]") -> bool:
    """Return whether an option is turned on or off, and takes no value."""
    return not option.metadata["metavar"]


def flag_of(name: str) -> str:
    """Return an option's name as the command line spells it."""
    return "SOURCE" if name == "source" else f"--{name.replace('_', '-')}"


@dataclass(frozen=True, slots=True)
class Options:
    """A job as its user states it. Each command uses the options that concern it."""

    source: Location | None = _option(
        None, "inputs", "SOURCE", "The folder or prefix of the rasters: a path or any fsspec URL."
    )
    _: KW_ONLY
    out: Location | None = _option(None, "command", "URI", "Where to write: a path or fsspec URL.")

    manifest: Any = _option(
        None,
        "inputs",
        "URI",
        "Take the objects from this list, table, S3 Inventory or STAC file instead of listing "
        "SOURCE.",
    )
    require_manifest: bool = _option(
        False, "inputs", "", "Fail if the manifest does not exist, rather than list or search."
    )
    stac: str | None = _option(
        None, "inputs", "URL", "Search this STAC API over the fields' area and the time range."
    )
    collection: str | Sequence[str] | None = _option(
        None, "inputs", "A,B", "Which STAC collections. Default: all."
    )
    glob: str | None = _option(
        None,
        "inputs",
        "PATTERN",
        "Which objects under SOURCE. Default: .tif, .tiff and .jp2 at any depth, in any case.",
    )
    template: str | None = _option(
        None,
        "inputs",
        "PATTERN",
        "Select objects and name the parts of their keys, as in '{id}/{date}_{asset}.tif'.",
    )
    start: str | date | None = _option(
        None, "inputs", "DATE", "Keep objects from this date or time on (UTC)."
    )
    end: str | date | None = _option(
        None, "inputs", "DATE", "Keep objects up to and including this date or time."
    )
    filter: str | None = _option(
        None,
        "inputs",
        "CONDITION",
        "Keep scenes whose properties or manifest columns pass, as in 'eo:cloud_cover < 60'.",
    )
    keep: str | Sequence[str] | None = _option(
        None,
        "inputs",
        "A,B",
        "Copy these columns of the fields, or properties of the scenes, into the results.",
    )
    assets: str | Sequence[str] | None = _option(
        None,
        "inputs",
        "A,B",
        "Which assets of each scene. Default: those that the formulas use, else all.",
    )
    allow_empty: bool = _option(
        False, "inputs", "", "End as ok if the time range, filter or search selects nothing."
    )
    seed: int = _option(0, "inputs", "N", "Seed of the order in which objects are read.")

    fields: Any = _option(
        None,
        "windows",
        "FILE",
        "Polygons, lines or points: GeoJSON, GeoPackage, shapefile, GeoParquet, KML or CSV.",
    )
    layer: str | None = _option(
        None,
        "windows",
        "NAME",
        "Which layer of the fields file. Default: its only one, or all folders of a KML file.",
    )
    id_column: str | None = _option(
        None, "windows", "NAME", "The column that names fields. Default: row numbers."
    )
    fields_crs: str | None = _option(
        None,
        "windows",
        "CRS",
        "State the fields' CRS where it is missing or wrong; 'raster' for each raster's own.",
    )
    inward_buffer: float = _option(
        0.0, "windows", "METRES", "Shrink polygons by this much, to drop edge pixels."
    )
    margin: float = _option(
        0.0, "windows", "METRES", "Widen the windows of chips, stacks and functions by this much."
    )
    size: int | None = _option(
        None,
        "windows",
        "PIXELS",
        "Give windows of chips, stacks and functions this size, centred on the field.",
    )
    rule: Literal["centre", "all-touched", "coverage"] = _option(
        "centre",
        "windows",
        "RULE",
        "Which pixels are a field's: centre, all-touched, or coverage (weighted by area).",
    )
    windows: Any = _option(
        None,
        "windows",
        "FILE",
        "A table of col_off, row_off, width, height, and optionally id and uri.",
    )
    grid: int | None = _option(
        None, "windows", "PIXELS", "Cut each raster into squares of this size."
    )
    overlap: int = _option(
        0, "windows", "PIXELS", "How far neighbouring squares of --grid overlap."
    )

    task: str | Callable[..., Any] = _option(
        "stats", "task", "TASK", "stats, chips, stacks, or package.module:function."
    )
    per: str = _option(
        "scene",
        "task",
        "PERIOD",
        "One row per field and scene, or per day, week, dekad, month, year, Nd (as in 10d) or all, "
        "from a mosaic of the best scenes.",
    )
    composite: Literal["median", "mean", "min", "max", "sum", "first", "last"] | None = _option(
        None,
        "task",
        "METHOD",
        "How the passes of a period are combined, pixel by pixel: median, mean, min, max, sum, "
        "first or last. Default: median, or last for class_area.",
    )
    bands: str | Sequence[int] | None = _option(
        None, "task", "1,2", "Which bands, from 1. Default: all."
    )
    stats: str | Sequence[str] | None = _option(
        None,
        "task",
        "A,B",
        "Any of mean, min, max, std (the default four), sum, variance, range, median, p0 to p100, "
        "majority, minority, variety, histogram, nodata, nan, area, class_area, weighted_mean, "
        "weighted_sum. count and valid_fraction are always there.",
    )
    expr: str | Sequence[str] | Mapping[str, str] | None = _option(
        None,
        "task",
        "NAME=FORMULA",
        "Compute a band, as in 'ndvi=(b4-b3)/(b4+b3)', or known indices, as in 'ndvi,evi'. "
        "Repeatable.",
        repeats=True,
    )
    where: str | None = _option(
        None, "task", "CONDITION", "Keep only pixels where this holds, as in 'scl in (4, 5)'."
    )
    resolution: float | None = _option(
        None,
        "task",
        "METRES",
        "Work on pixels of this size, from the coarsest overview that is fine enough. Default: "
        "each raster's own.",
    )
    resampling: str | None = _option(
        None,
        "task",
        "METHOD",
        "How pixels are brought to --resolution: nearest or average. Masks and classes always "
        "take nearest. Default: nearest.",
    )
    weights: Location | None = _option(
        None,
        "task",
        "URI|area",
        "Weights for weighted_mean and weighted_sum: a raster, or each pixel's ground area.",
    )
    nodata: PerAsset = _option(
        None, "task", "[ASSET=]VALUE", "Replace the declared nodata. Repeatable.", repeats=True
    )
    scale: PerAsset = _option(
        None,
        "task",
        "[ASSET=]VALUE",
        "Replace the declared scale. A value without an asset's name leaves alone an asset that "
        "only --where uses. Repeatable.",
        repeats=True,
    )
    offset: PerAsset = _option(
        None,
        "task",
        "[ASSET=]VALUE",
        "Replace the declared offset, which is added after scaling. A value without an asset's "
        "name leaves alone an asset that only --where uses. Repeatable.",
        repeats=True,
    )
    raw: bool = _option(False, "task", "", "Ignore declared scales and offsets.")

    profile: str | None = _option(
        None, "store", "NAME", "AWS profile. Default: as the AWS CLI would choose."
    )
    endpoint_url: str | None = _option(
        None, "store", "URL", "S3 endpoint. Default: AWS_ENDPOINT_URL, else AWS."
    )
    region: str | None = _option(
        None, "store", "NAME", "AWS region. A bucket elsewhere is followed."
    )
    anonymous: bool = _option(False, "store", "", "Send unsigned requests, for public buckets.")
    requester_pays: bool = _option(
        False, "store", "", "Accept the charges of a requester-pays bucket."
    )
    server_side_encryption: str | None = _option(
        None,
        "store",
        "KIND",
        "Encryption that writes to S3 ask for: AES256, aws:kms, aws:kms:dsse or a KMS key's ARN.",
    )

    concurrency: int | str = _option(
        "auto", "reading", "N|auto", "Units in flight over all processes."
    )
    processes: int | None = _option(
        None,
        "reading",
        "N",
        "Worker processes; 0 works in this one. Default: one per core, fewer for a small job.",
    )
    memory: int | str | None = _option(
        None,
        "reading",
        "SIZE",
        "Memory for all processes together, as in 4GB. Default: 80% of the container's.",
    )
    reader: Literal["auto", "gdal"] = _option(
        "auto",
        "reading",
        "auto|gdal",
        "auto fetches the blocks of plain GeoTIFFs itself; gdal sends every byte through GDAL.",
    )
    partial_blocks: bool = _option(
        False,
        "reading",
        "",
        "Fetch and inflate blocks only to the last needed row, giving up their checksums.",
    )
    probe_sidecars: bool | None = _option(
        None,
        "reading",
        "",
        "Look for .aux.xml and .msk files beside every object of a manifest; with "
        "--no-probe-sidecars, beside none. Default: where they could change the result.",
    )
    cache: Location | None = _option(
        None, "reading", "DIR", "Keep pixels in this local folder for later runs."
    )
    cache_size: int | str = _option("10GB", "reading", "SIZE", "The most that --cache may hold.")
    dask: Any = _option(None, "reading", "ADDRESS", "Run the workers on this Dask cluster.")

    max_requests: int | None = _option(
        None, "limits", "N", "Stop, resumably, before sending more requests than this."
    )
    max_cost: float | None = _option(
        None, "limits", "USD", "Stop, resumably, before requests cost more than this."
    )
    prices: str | Mapping[str, float] | None = _option(
        None,
        "limits",
        "KIND=USD,...",
        "Dollars per 1,000 list, head, get, put or delete, and per gb. Default: S3 Standard.",
    )

    shard: str | tuple[int, int] | None = _option(
        None, "run", "I/N", "Do only share I of N, counted from 0."
    )
    max_missing: float = _option(
        0.5,
        "run",
        "SHARE|N",
        "Fail if more objects are gone than this: a share up to 1, or a count from 2.",
    )
    verify: bool = _option(
        False, "run", "", "Ask the store whether finished objects have changed (one HEAD each)."
    )
    reconcile: bool = _option(
        False, "run", "", "Also list SOURCE, and record how it differs from the manifest."
    )
    prune: bool = _option(
        False, "run", "", "Remove the rows of objects and fields that this run does not select."
    )
    overwrite: bool = _option(
        False, "run", "", "Remove earlier results from the output folder and start afresh."
    )

    level: Literal["keys", "stat", "bounds", "index"] = _option(
        "stat",
        "command",
        "LEVEL",
        "keys; stat adds size, ETag and time; bounds adds footprint and CRS; index adds block "
        "offsets.",
    )
    sample: int | None = _option(
        None, "command", "N", "How many units may be opened. Default: 64 to plan, 5,000 to tune."
    )
