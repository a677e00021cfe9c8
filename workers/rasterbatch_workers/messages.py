"""What the scheduler tells workers, and what they answer.

Values that travel once per object are tuples, which pickle several times faster than dataclasses.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, TypeVar

from rasterbatch_workers.errors import BatchError
from rasterbatch_workers.pixels.formulas import Formula
from rasterbatch_workers.readers.raster import Grid
from rasterbatch_workers.storage.access import SharedAccess
from rasterbatch_workers.storage.cloud_access import CloudOptions
from rasterbatch_workers.storage.meter import Limit, Prices, Usage
from rasterbatch_workers.windows import FieldJoin, Rows, Windows

if TYPE_CHECKING:
    from rasterbatch_workers.tasks.base import Task

R = TypeVar("R")
SidecarSearch = Literal["listed", "trusted", "unmasked", "probe"]
"""Which remote objects a worker probes for sidecars that discovery has not named.

With "listed", none; with "trusted", those without georeferencing; with "unmasked", also those in
which nothing marks a pixel as not data; with "probe", all.
"""
ALL_ASSETS = "*"


@dataclass(frozen=True, slots=True, kw_only=True)
class Recipe:
    """Which values a task gets. The overrides are by asset name, or under ALL_ASSETS."""

    bands: tuple[int, ...] = ()
    formulas: Mapping[str, Formula] = field(default_factory=dict)
    where: Formula | None = None
    assets: tuple[str, ...] = ()
    """The assets whose bands are output; where empty, those that `where` does not use."""
    raw: bool = False
    scale: Mapping[str, float] = field(default_factory=dict)
    offset: Mapping[str, float] = field(default_factory=dict)
    nodata: Mapping[str, float] = field(default_factory=dict)

    @property
    def formula_assets(self) -> tuple[str, ...]:
        """The assets that formulas name: those of outputs first, then those of the condition."""
        outputs = {asset for formula in self.formulas.values() for asset in formula.assets}
        return (*sorted(outputs), *sorted(self.where.assets - outputs if self.where else ()))

    def named_bands(self, asset: str) -> list[int]:
        """Return the bands of an asset that the formulas or the condition use."""
        formulas = [*self.formulas.values(), *([self.where] if self.where else [])]
        return [band.number for f in formulas for band in f.bands if band.asset in (asset, "")]

    def stated(self, overrides: Mapping[str, float], asset: str) -> float | None:
        """Return what `scale` or `offset` states for an asset.

        A value without an asset's name is meant for measurements, and would spoil a cloud mask.
        """
        if asset in overrides or not overrides or self.only_in_condition(asset):
            return overrides.get(asset)
        return overrides.get(ALL_ASSETS)

    def only_in_condition(self, asset: str) -> bool:
        """Return whether an asset serves `where` and no output, as a cloud mask does."""
        return (
            self.where is not None
            and asset in self.where.assets
            and not (
                any(asset in formula.assets for formula in self.formulas.values())
                or (asset in self.assets and (bool(self.bands) or not self.formulas))
            )
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class Reading:
    """How bytes are fetched; none of it changes a result."""

    reader: Literal["auto", "gdal"] = "auto"
    partial_blocks: bool = False
    sidecars: SidecarSearch = "trusted"
    cache: str | None = None
    cache_bytes: int = 0
    memory_bytes: int = 2**30
    """What one worker may use for pixels and geometry."""
    cores: int = 1

    @property
    def block_cache_bytes(self) -> int:
        """The part of `memory_bytes` that GDAL's decoded blocks may take."""
        return min(2**27, self.memory_bytes // 8)


@dataclass(frozen=True, slots=True, kw_only=True)
class Job:
    """All that is the same for every unit."""

    task: "Task[Any]"
    windows: Windows = field(default_factory=Windows)
    subsets: tuple[Rows, ...] = ()
    """Sets of windows that many units share."""
    join: FieldJoin | None = None
    reading: Reading = field(default_factory=Reading)
    clouds: CloudOptions = field(default_factory=CloudOptions)
    prices: Prices = field(default_factory=Prices)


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
    grid: Grid | None = None
    """The grid to compute on; None for the finest grid of the assets that each band names."""
    limit: Limit | None = None


class Product(NamedTuple, Generic[R]):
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


class Outcome(NamedTuple):
    """How one attempt at a unit ended: with a product or with an error."""

    number: int
    usage: Usage
    seconds: float
    product: Product[Any] | None = None
    error: BatchError | None = None
    etags: tuple[str | None, ...] = ()
    """Of every file that the result depends on, sidecars included."""
    size: int = 0
    notes: tuple[tuple[str, str], ...] = ()
    """Pairs such as ("opened", "vsis3"), which the record counts."""


class Throttled(NamedTuple):
    """Sent at once, since the unit's outcome may be seconds away."""

    number: int


@dataclass(frozen=True, slots=True)
class Ready:
    """The worker has loaded the job."""

    gdal_version: str


@dataclass(frozen=True, slots=True)
class Stop:
    """Give up the running units, report them, and end."""


MAX_UNITS = 512
"""The most units that one worker takes at a time."""
Order = Job | bytes | Unit | SharedAccess | Stop
"""Bytes are a pickled job, whose task may need more than plain pickle."""
Report = Outcome | Throttled | Ready | BatchError
