"""Advice for a run that succeeded, but whose results suggest a mistake in the options."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from rasterbatch.job import Job
from rasterbatch_workers.core.arrays import Ints
from rasterbatch_workers.core.units import TaskOutput
from rasterbatch_workers.core.windows import Windows


@dataclass(slots=True)
class EmptyResults:
    """Counts of a run's windows that cover no pixel, and of its results with no valid pixel."""

    windows: int = 0
    windows_without_pixels: int = 0
    results: int = 0
    results_without_data: int = 0

    def add(self, output: TaskOutput[Any]) -> None:
        self.windows += len(output.windows)
        self.windows_without_pixels += output.without_pixels
        self.results += output.results
        self.results_without_data += output.results_without_data


def of_empty_results(counts: EmptyResults, job: Job) -> Iterator[str]:
    """Yield a warning with a remedy if most of a run's results are empty."""
    if 2 * counts.windows_without_pixels > counts.windows:
        shrunk = ", or a smaller --inward-buffer" if job.windows.inward_buffer_m else ""
        yield (
            f"in {counts.windows_without_pixels:,} of {counts.windows:,} cases a field holds no "
            "pixel's centre, since it is smaller than the raster's cells; "
            f"try --rule all-touched or --rule coverage{shrunk}"
        )
    elif 2 * counts.results_without_data > counts.results:
        cause = "check the rasters' nodata, and that the windows lie on their data"
        if where := job.task.band_selection.where:
            cause = (
                f"check that pixels can pass --where {where.text!r}, which sees values after "
                "scale and offset; --stats histogram without --where shows them"
            )
        share = f"{counts.results_without_data:,} of {counts.results:,}"
        yield f"{share} results have no valid pixel; {cause}"


def of_ids(windows: Windows, numbers: Ints) -> Iterator[str]:
    """Yield a warning if windows of one raster share an id, and so a number in the log."""
    _, firsts, counts = np.unique(numbers, return_index=True, return_counts=True)
    if len(repeated := firsts[counts > 1]):
        example = windows.ids[int(repeated.min())].as_py()
        yield (
            f"{len(repeated):,} id(s) repeat, such as {example!r:.100}, so several rows can have "
            "the same uri, id and band; name a column of unique values with --id-column, or merge "
            "the parts of each field into one geometry"
        )
