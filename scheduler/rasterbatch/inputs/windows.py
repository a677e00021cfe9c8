"""The windows of a job, as the planner sees them."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray


@dataclass(frozen=True, slots=True, kw_only=True)
class Windows:
    """Pixel rectangles or fields; every array has one row per window."""

    ids: pa.Array
    """The user's own values and type, else row numbers from 0. Never null; may repeat."""
    attributes: dict[str, pa.ChunkedArray] = field(default_factory=dict)
    rects: NDArray[np.int64] | None = None
    """Rows of col_off, row_off, width, height."""
    uris: pa.Array | None = None
    """The full URI of the one object that a rectangle applies to; null for every object."""
    geometries: NDArray[np.object_] | None = None
    """Valid two-dimensional shapely geometries; None where a field is unusable."""
    crs: str | None = None
    """The fields' CRS as WKT; None where they have none."""
    problems: dict[int, str] = field(default_factory=dict)
    """By row: why a field was repaired or is unusable."""

    def __len__(self) -> int:
        return len(self.ids)
