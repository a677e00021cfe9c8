"""The windows of a job, in the one form that the scheduler and the workers share."""

import functools
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rasterbatch_workers.core.packed import PackedGeometries, Wkb
from rasterbatch_workers.core.ragged import Ragged

if TYPE_CHECKING:
    import pyarrow as pa

Rule = Literal["centre", "all-touched", "coverage"]
Labels = Literal["none", "ids", "attributes"]
"""Which columns of each window a task needs, in addition to its geometry."""
Rows = NDArray[np.int64]
"""Row numbers in a job's `Windows`."""
NO_WINDOW = -1
"""The row of a result that is about a whole raster."""


@dataclass(frozen=True, kw_only=True)
class Windows:
    """A job's windows: pixel rectangles, fields, a grid, or else each whole raster.

    Every array has one row per window. The squares of a grid depend on the raster and have no rows.
    For a grid or for whole rasters, `len` is therefore 0 and the object is falsy.
    """

    ids: "pa.Array" = None
    """The user's IDs in their original type, or row numbers from 0. Never null; may repeat."""
    attributes: "dict[str, pa.ChunkedArray]" = field(default_factory=dict)
    rects: NDArray[np.int64] | None = None
    """Rows of col_off, row_off, width, height."""
    uris: "pa.Array | None" = None
    """The full URI of the one object that a rectangle applies to; null for every object."""
    geometries: PackedGeometries | None = None
    """Valid two-dimensional geometries; None where a field is unusable."""
    crs: str | None = None
    """The fields' CRS as WKT; None where they have none."""
    use_raster_crs: bool = False
    """Whether fields without a CRS are assumed to be in the CRS of each raster."""
    rule: Rule = "centre"
    grid: tuple[int, int] | None = None
    """The size and the overlap of the squares, in pixels."""
    problems: dict[int, str] = field(default_factory=dict)
    """By row: why a field was repaired or is unusable."""

    def __len__(self) -> int:
        arrays = (self.rects, self.geometries)
        return next((len(array) for array in arrays if array is not None), 0)

    @property
    def are_fields(self) -> bool:
        return self.geometries is not None

    @property
    def wkb(self) -> Wkb | None:
        return None if self.geometries is None else self.geometries.wkb

    @property
    def bounds(self) -> NDArray[np.float64] | None:
        return None if self.geometries is None else self.geometries.bounds

    @property
    def are_whole_rasters(self) -> bool:
        return self.rects is None and not self.are_fields and self.grid is None

    def for_workers(self, labels: Labels) -> "Windows":
        """Return the part that workers need. Without labels, a worker need not import Arrow."""
        return replace(
            self,
            ids=None if labels == "none" else self.ids,
            attributes=self.attributes if labels == "attributes" else {},
            uris=None,
            problems={},
        )

    @property
    def nbytes(self) -> int:
        columns = (self.ids, self.rects, self.uris, self.geometries, *self.attributes.values())
        return sum(int(column.nbytes) for column in columns if column is not None)

    def labels(self, rows: Rows) -> list[dict[str, Any]]:
        """Return the `id` and the attributes of some windows. A grid's squares are numbered."""
        if self.ids is None:
            return [{"id": None if row == NO_WINDOW else row} for row in rows.tolist()]
        # Slicing is several times faster than taking, which counts where each object has one field.
        table = self._label_table
        chosen = table.slice(int(rows[0]), 1) if len(rows) == 1 else table.take(rows)
        return list(chosen.to_pylist())

    def repeat_of(self, row: int) -> int:
        """Return how many earlier windows have the same id as this one."""
        return 0 if self.ids is None else int(self._repeats[row])

    @functools.cached_property
    def _repeats(self) -> Rows:
        codes = getattr(self.ids, "storage", self.ids).dictionary_encode().indices.to_numpy()
        order, repeats = np.argsort(codes, kind="stable"), np.empty(len(codes), np.int64)
        repeats[order] = np.arange(len(codes)) - np.searchsorted(codes[order], codes[order])
        return repeats

    @functools.cached_property
    def _label_table(self) -> "pa.Table":
        import pyarrow as pa

        return pa.table({**self.attributes, "id": self.ids})


class FieldJoin(NamedTuple):
    """The planner's join of fields and footprints, which the workers and resume reuse."""

    boxes: NDArray[np.float64]
    """A box in degrees around each distinct footprint, as west, south, east, north."""
    fields: Ragged
    """For each box, the rows of all the fields that may reach into it."""

    def near(self, footprint: int, extent: NDArray[np.float64]) -> Rows | None:
        """Return the sorted rows of the fields that may reach into a raster's `extent`.

        Return None if the raster reaches beyond the box of its footprint. A catalog's footprint
        may outline only the valid pixels of a raster, or be out of date.
        """
        box = self.boxes[footprint]
        if (box[:2] <= extent[:2]).all() and (extent[2:] <= box[2:]).all():
            return np.sort(self.fields[footprint]).astype(np.int64)
        return None
