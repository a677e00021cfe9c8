"""Telling the user when a run has succeeded, but probably not at what was meant."""

from collections.abc import Iterator

import numpy as np

from rasterbatch.inputs.windows import Windows
from rasterbatch.job import CheckedJob
from rasterbatch.planning.hashing import Hashes
from rasterbatch.records.tally import Tally


def of_empty_results(tally: Tally, job: CheckedJob) -> Iterator[str]:
    """Yield what to try if most of a run's results have no pixel."""
    if 2 * tally.windows_without_pixels > tally.windows:
        shrunk = ", or a smaller --inward-buffer" if job.inward_buffer_m else ""
        yield (
            f"in {tally.windows_without_pixels:,} of {tally.windows:,} cases a field holds no "
            "pixel's centre, since it is smaller than the raster's cells; "
            f"try --rule all-touched or --rule coverage{shrunk}"
        )
    elif 2 * tally.results_without_data > tally.results:
        cause = "check the rasters' nodata, and that the windows lie on their data"
        if where := job.task.recipe.where:
            cause = (
                f"check that pixels can pass --where {where.text!r}, which sees values after "
                "scale and offset; --stats histogram without --where shows them"
            )
        share = f"{tally.results_without_data:,} of {tally.results:,}"
        yield f"{share} results have no valid pixel; {cause}"


def of_ids(windows: Windows, keys: Hashes) -> Iterator[str]:
    """Yield what to try if windows of one raster share an id; `keys` is `WindowSet.keys`."""
    _, firsts, counts = np.unique(keys, return_index=True, return_counts=True)
    if len(repeated := firsts[counts > 1]):
        example = windows.ids[int(repeated.min())].as_py()
        yield (
            f"{len(repeated):,} id(s) repeat, such as {example!r:.100}, so several rows can have "
            "the same uri, id and band; name a column of unique values with --id-column, or merge "
            "the parts of each field into one geometry"
        )
