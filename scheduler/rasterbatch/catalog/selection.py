"""Which objects a job asks for."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from rasterbatch.catalog.conditions import Condition
from rasterbatch_workers.core.windows import Windows


@dataclass(frozen=True, slots=True, kw_only=True)
class Selection:
    """The options that choose a job's objects.

    Locations are full URIs; patterns are relative to `source`.
    """

    source: str | None = None
    manifest: Any = None
    """A URI, or in memory: a list of URIs or keys, a table, a data frame, or pystac's objects."""
    require_manifest: bool = False
    stac: str | None = None
    """The URL of a STAC API, which is searched unless there is a manifest."""
    collections: tuple[str, ...] = ()
    windows: Windows | None = None
    """The job's windows, once they are loaded. A search covers the area of their fields."""
    filter: Condition | None = None
    keep: tuple[str, ...] = ()
    """The properties of the scenes that become extra columns."""
    all_properties: bool = False
    """Whether every STAC property is read, for a manifest that later jobs can filter."""
    glob: str | None = None
    template: str | None = None
    start: datetime | None = None
    stop: datetime | None = None
    """The half-open time range, in UTC."""
    assets: tuple[str, ...] = ()
    """The assets to keep; an empty tuple keeps all raster assets."""
    field_ids: tuple[str, ...] | None = None
    """The values that a template's `{id}` may take; None allows any value."""
    exclude: str | None = None
    """A folder that is never input: the run's own output."""
    needs_times: bool = False
    """Whether dates that a manifest holds as text must be read, even without a time range."""
    allow_empty: bool = False
    """Whether selecting nothing gives an empty catalog, and not an error."""
    prefer_s3: bool = False
    """Whether a STAC asset is read at its `alternate.s3` address where it has one."""

    def describe_time_range(self) -> str:
        """Return the time range in words; empty where there is none."""
        ends = {"from": self.start, "before": self.stop}
        return " ".join(f"{word} {time.isoformat()}" for word, time in ends.items() if time)
