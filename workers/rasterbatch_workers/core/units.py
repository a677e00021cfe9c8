"""A unit of work, and what a task makes of it.

These values are tuples, which pickle several times faster than dataclasses.
"""

from collections.abc import Mapping
from typing import Any, Generic, NamedTuple, TypeVar

from rasterbatch_workers.core.grid import GeoBox
from rasterbatch_workers.core.meter import Limit
from rasterbatch_workers.core.windows import Rows

R = TypeVar("R")


class Asset(NamedTuple):
    """One object and what discovery says of it. Size, ETag and layout may be stale."""

    uri: str
    name: str = ""
    size: int | None = None
    etag: str | None = None
    sidecars: tuple[str, ...] | None = None
    layout: bytes | None = None
    scale: tuple[float | None, ...] | None = None
    offset: tuple[float | None, ...] | None = None
    nodata: tuple[float | None, ...] | None = None


class Unit(NamedTuple):
    """One piece of work: some objects, and the windows to compute on them."""

    number: int
    """Its position in the work list."""
    name: str
    """What its rows show as `uri`, and what the output folder knows it by."""
    assets: tuple[Asset, ...]
    windows: Rows | int | None = None
    """Its own rows, the number of a shared subset, or None for all."""
    footprint: int | None = None
    """Its row in the planner's join of fields and footprints."""
    metadata: Mapping[str, Any] | None = None
    grid: GeoBox | None = None
    """The grid to compute on; None for the finest grid of the assets that each band names."""
    limit: Limit | None = None


class TaskOutput(NamedTuple, Generic[R]):
    """What a task made of one unit."""

    windows: Rows
    """The windows that touch the raster."""
    rows: R | None
    extent: tuple[float, float, float, float] | None = None
    """In longitude and latitude; east exceeds 180 across the antimeridian."""
    grid: str | None = None
    """Its extent and CRS in words, where no field touches it."""
    without_pixels: int = 0
    """How many of the windows are too small to claim a pixel."""
    results: int = 0
    """Rows of statistics, chips, or windows given to a function."""
    results_without_data: int = 0
