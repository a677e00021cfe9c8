"""A unit of work, and the output of a task for it.

These values are tuples, which pickle several times faster than dataclasses.
"""

import math
from collections.abc import Mapping
from datetime import datetime
from typing import Any, Generic, NamedTuple, TypeVar

from rasterbatch_workers.core.grid import GeoBox
from rasterbatch_workers.core.meter import Limit
from rasterbatch_workers.core.ragged import Ragged
from rasterbatch_workers.core.windows import Rows

R = TypeVar("R")
STORED_BANDS = ""
OPEN_OBJECTS = 24
"""The most objects whose memory and descriptors a unit under `--per` is allowed at a time."""


class Asset(NamedTuple):
    """One object and its metadata from discovery. Size, ETag and layout may be stale."""

    uri: str
    name: str = ""
    size: int | None = None
    etag: str | None = None
    sidecars: tuple[str, ...] | None = None
    layout: bytes | None = None
    scale: tuple[float | None, ...] | None = None
    offset: tuple[float | None, ...] | None = None
    nodata: tuple[float | None, ...] | None = None
    band_names: tuple[str | None, ...] | None = None


class PeriodScene(NamedTuple):
    """One of the scenes of a period, from which a unit under `--per` takes pixels."""

    name: str
    assets: range
    """The positions of its objects in `Unit.assets`."""
    overflight: int
    """The number of its pass. Later passes have higher numbers."""
    time: datetime | None
    footprint: bytes | None
    """WKB in degrees. None for a scene that is paired with the unit's one field."""
    longitudes: tuple[float, float] = (-math.inf, math.inf)
    """The half-open range of the fields for which the scene's local day lies in the period."""
    optional: bool = False
    """Whether the scene is only remembered from an earlier run, and is left out if it is gone."""


class Unit(NamedTuple):
    """One piece of work: some objects, and the windows to compute on them."""

    number: int
    """Its position in the work list."""
    name: str
    """The `uri` of its result rows, which also identifies the unit in the output folder."""
    assets: tuple[Asset, ...]
    windows: Rows | int | None = None
    """Rows of the job's `Windows`, an index into `WorkerConfig.subsets`, or None for all."""
    footprint: int | None = None
    """Its row in the planner's join of fields and footprints."""
    metadata: Mapping[str, Any] | None = None
    grid: GeoBox | None = None
    """The grid to compute on; None for the finest grid of the assets that each band names."""
    limit: Limit | None = None
    bands: tuple[str, ...] | None = None
    """The formulas to compute, with STORED_BANDS for the bands that are output as they are.

    None stands for all that the job asks for.
    """
    finished: Rows | None = None
    """The windows that earlier results of this unit have covered, which are left out."""
    scenes: tuple[PeriodScene, ...] = ()
    """Under `--per`: the scenes of the period that may reach the unit's fields.

    They are ordered by pass, and within a pass from best to worst for a field that none of them
    holds whole. The scene whose first asset is the unit's `name` gives the grid.
    """
    homes: Rows | None = None
    """Each window's home scene, as a position in `scenes`, if they do not all have the same."""
    reach_m: float = 0
    """How far around its fields the planner has looked for `scenes`."""
    counted: int | None = None
    """How many objects the record counts for the unit, if other units share its assets."""

    @property
    def object_count(self) -> int:
        return len(self.assets) if self.counted is None else self.counted


class TaskOutput(NamedTuple, Generic[R]):
    """The output of a task for one unit."""

    windows: Rows
    """The windows that touch the raster, and that this output covers."""
    rows: R | None
    extent: tuple[float, float, float, float] | None = None
    """In longitude and latitude; east exceeds 180 across the antimeridian."""
    grid: str | None = None
    """A description of the raster's extent and CRS, set if no field touches the raster."""
    without_pixels: int = 0
    """The number of windows that are too small to select any pixel."""
    results: int = 0
    """The number of statistics rows, chips, or windows passed to a user's function."""
    results_without_data: int = 0
    scenes: Ragged | None = None
    """Under `--per`, for each of `windows`: the positions in `Unit.scenes` that supplied pixels."""
    more: bool = False
    """Whether windows remain, so that the unit must be sent again with these ones as finished."""
