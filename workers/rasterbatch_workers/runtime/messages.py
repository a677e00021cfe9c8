"""What the scheduler tells workers, and what they answer.

Values that travel once per object are tuples, which pickle several times faster than dataclasses.
"""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from rasterbatch_workers.core.errors import BatchError
from rasterbatch_workers.core.meter import Prices, Usage
from rasterbatch_workers.core.raster import Version
from rasterbatch_workers.core.read_options import ReadOptions
from rasterbatch_workers.core.units import TaskOutput, Unit
from rasterbatch_workers.core.windows import FieldJoin, Rows, Windows
from rasterbatch_workers.runtime.channel import Pickled
from rasterbatch_workers.storage.clouds.access import CloudOptions
from rasterbatch_workers.storage.s3.access import SharedAccess

if TYPE_CHECKING:
    from rasterbatch_workers.tasks.base import Task


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkerConfig:
    """The configuration that is sent to each worker once and applies to every unit."""

    task: "Task[Any]"
    windows: Windows = field(default_factory=Windows)
    subsets: tuple[Rows, ...] = ()
    """Sets of windows that many units share."""
    join: FieldJoin | None = None
    read_options: ReadOptions = field(default_factory=ReadOptions)
    clouds: CloudOptions = field(default_factory=CloudOptions)
    prices: Prices = field(default_factory=Prices)


class UnitResult(NamedTuple):
    """The result of one attempt at a unit: either an output or an error."""

    number: int
    usage: Usage
    seconds: float
    output: TaskOutput[Any] | None = None
    error: BatchError | None = None
    versions: tuple[Version | None, ...] = ()
    """The version that was read of each of the unit's assets; None if it was not opened."""
    notes: tuple[tuple[str, str], ...] = ()
    """Pairs such as ("opened", "vsis3"), which the record counts."""


class Throttled(NamedTuple):
    """Tells the scheduler of throttling at once, since the UnitResult may be seconds away."""

    number: int


@dataclass(frozen=True, slots=True)
class Ready:
    """The worker has loaded its WorkerConfig and can accept units."""

    gdal_version: str


@dataclass(frozen=True, slots=True)
class Stop:
    """Tells a worker to cancel its running units, send their results, and exit."""


@dataclass(frozen=True, slots=True)
class Hold:
    """Tells a worker whether the scheduler is out of room for rows, so that no slice may begin."""

    held: bool


MAX_UNITS = 512
"""The most units that one worker takes at a time."""
ToWorker = WorkerConfig | Pickled | Unit | SharedAccess | Hold | Stop
"""`Pickled` holds a WorkerConfig, since its task may need more than plain pickle."""
FromWorker = UnitResult | Throttled | Ready | BatchError
