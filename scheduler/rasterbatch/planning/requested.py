"""What a run wants of each unit."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from rasterbatch.inputs.columns import find_column
from rasterbatch.job import Job
from rasterbatch.planning import hashing
from rasterbatch.planning.versions import WindowDigests, window_set
from rasterbatch_workers.core.units import STORED_BANDS
from rasterbatch_workers.core.windows import Windows
from rasterbatch_workers.tasks.base import WindowTask
from rasterbatch_workers.tasks.first_revision import first_revision


@dataclass(frozen=True, kw_only=True)
class RequestedWork:
    """The task and the windows of a run, in the form in which an output folder compares them."""

    task: WindowTask[Any]
    windows: Windows
    digests: WindowDigests | None
    """None for whole rasters and grids, whose windows have no rows."""
    numbered: bool
    """Whether the windows' ids are their row numbers."""

    kept: Mapping[str, pa.ChunkedArray]
    """The columns of the windows that are copied into the results."""

    @classmethod
    def of(cls, job: Job, windows: Windows) -> "RequestedWork":
        numbered = (
            bool(windows)
            and job.windows.id_column is None
            and np.array_equal(windows.ids.to_numpy(zero_copy_only=False), np.arange(len(windows)))
        )
        kept, digests = kept_columns(job, windows), None
        if windows:
            with_attributes = job.task.labels == "attributes"
            digests = window_set(windows, kept, with_attributes=with_attributes)
        return cls(task=job.task, windows=windows, digests=digests, numbered=numbered, kept=kept)

    @functools.cached_property
    def code(self) -> int:
        """A hash of the revision of the user's function."""
        return hashing.of_text(self.task.revision())

    @functools.cached_property
    def migrated_code(self) -> int:
        """What `code` is in an entry of format 1."""
        function = self.task.function
        return hashing.of_text(first_revision(function) if function else None)

    @property
    def divisible(self) -> bool:
        """Whether some of a unit's windows can be computed without the others."""
        return self.task.access == "pixels"

    @property
    def bands(self) -> tuple[str, ...]:
        """The parts of a unit's output that can be computed apart, as in `Unit.bands`."""
        selection = self.task.band_selection
        if not has_separate_bands(self.task) or not selection.formulas:
            return (STORED_BANDS,)
        return (*([STORED_BANDS] if selection.bands else []), *selection.formulas)


def kept_columns(job: Job, windows: Windows) -> dict[str, pa.ChunkedArray]:
    """Return the windows' columns that `--keep` names. Its other names are the scenes'."""
    found = {name: find_column(windows.attributes, name) for name in job.keep}
    return {name: windows.attributes[column] for name, column in found.items() if column}


def has_separate_bands(task: WindowTask[Any]) -> bool:
    """Return whether each band of a task has rows of its own, so that formulas can be added."""
    return "band" in task.columns
