"""The events of a run, from which the Recorder builds the run record."""

from typing import Any, Literal, NamedTuple

from rasterbatch.records.record import Reconciliation, Status
from rasterbatch_workers.core.errors import ObjectError
from rasterbatch_workers.core.units import Unit
from rasterbatch_workers.runtime.messages import UnitResult
from rasterbatch_workers.storage.s3.access import S3Access


class StageTimed(NamedTuple):
    name: str
    seconds: float


class Warned(NamedTuple):
    name: str
    """The name of the event in the log."""
    message: str


class WindowsLoaded(NamedTuple):
    total: int
    problems: list[dict[str, Any]]
    """The id and the problem of the first few fields that were repaired or left out."""


class Discovered(NamedTuple):
    path: Literal["manifest", "listing", "search"]
    fallback_reason: str | None
    objects: int
    duplicates: int
    manifest_format: str | None
    key_reading: str | None
    sidecars: Literal["listing", "manifest", "sampled", "ignored"]


class ListingSaved(NamedTuple):
    uri: str


class Reconciled(NamedTuple):
    """The manifest has been compared with a listing."""

    differences: Reconciliation


class WorkPlanned(NamedTuple):
    """The work list is ready. The counts are numbers of objects, as in `record.Objects`."""

    pending: int
    skipped: int
    unchecked: int
    unneeded: int
    prefixes: list[str]


class WorkersStarted(NamedTuple):
    processes: int
    memory_bytes: int
    probe_every_object: bool
    """Whether the workers look for the sidecars of every object."""
    access: S3Access | None


class UnitFinished(NamedTuple):
    unit: Unit
    result: UnitResult
    prefix: int
    """The unit's position in `WorkPlanned.prefixes`."""


class SliceFinished(NamedTuple):
    """A unit has returned the rows of some of its windows, and goes on."""

    result: UnitResult
    prefix: int


class ObjectsFailed(NamedTuple):
    """The objects of a unit have failed, or a scene lacks an asset and so never became a unit."""

    error: ObjectError
    objects: int


class Progress(NamedTuple):
    """A periodic sample of the run's state. `last` marks the final sample."""

    in_flight: int
    concurrency: int
    peak_memory_bytes: int
    gdal_version: str | None
    lost_counts: bool
    """Whether a worker died or hung with requests that it never reported."""
    last: bool


class Committed(NamedTuple):
    rows: int
    """All the rows that this run has committed so far."""


class UntouchedCounted(NamedTuple):
    """The number of windows that touched no raster, and the file that lists them."""

    windows: int
    file: str | None


class UnselectedCounted(NamedTuple):
    """What the output folder holds beyond the run's selection, as in `record.UnselectedRecord`."""

    objects: int
    windows: int
    recomputed_objects: int
    pruned: bool


class RunEnded(NamedTuple):
    status: Status
    error: str | None


Event = (
    StageTimed
    | Warned
    | WindowsLoaded
    | Discovered
    | ListingSaved
    | Reconciled
    | WorkPlanned
    | WorkersStarted
    | UnitFinished
    | SliceFinished
    | ObjectsFailed
    | Progress
    | Committed
    | UntouchedCounted
    | UnselectedCounted
    | RunEnded
)
