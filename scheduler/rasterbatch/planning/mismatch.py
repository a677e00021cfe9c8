"""The errors for a job in which no window overlaps any raster."""

from collections.abc import Iterable

import numpy as np

from rasterbatch.catalog.model import Catalog
from rasterbatch.planning.hashing import redact_uris
from rasterbatch_workers.core.errors import InputError
from rasterbatch_workers.core.windows import Windows


def nothing_needed(windows: Windows, catalog: Catalog) -> InputError:
    """Return the error for a catalog whose every object the planner has ruled out."""
    footprints = catalog.column("geometry")
    if footprints is not None and windows.are_fields:
        from rasterbatch.planning.join import extent_of

        return nothing_touches(windows, f"{_format_extent(extent_of(footprints))} in EPSG:4326")
    named = windows.ids if windows.uris is None else redact_uris(windows.uris.drop_null())
    return InputError(
        f"no window belongs to any object: the windows name {named[0]} and the like, "
        f"and the objects are such as {redact_uris(catalog.objects['uri'][:1])[0]}"
    )


def nothing_touches(windows: Windows, rasters: str) -> InputError:
    """Return an error that gives the windows' extent and `rasters`, the rasters' extent as text."""
    if windows.rects is not None:
        corners, sizes = windows.rects[:, :2], windows.rects[:, 2:]
        reach = _format_extent([*corners.min(axis=0), *(corners + sizes).max(axis=0)])
        return InputError(
            f"no window touches any raster: the windows span {reach}, and the rasters are {rasters}"
        )
    from rasterbatch_workers.geometry.projection import crs_label

    bounds = windows.bounds
    assert bounds is not None
    if np.isnan(bounds).all():
        return InputError(f"none of the fields can be used; the first is {windows.problems[0]}")
    span = [*np.nanmin(bounds[:, :2], axis=0), *np.nanmax(bounds[:, 2:], axis=0)]
    return InputError(
        f"no field touches any raster: the fields span "
        f"{_format_extent(span)} in {crs_label(windows.crs)}, and the "
        f"rasters span {rasters}; if the fields' CRS is wrong, state it with --fields-crs"
    )


def _format_extent(extent: Iterable[float]) -> str:
    return f"({', '.join(f'{value:.7g}' for value in extent)})"
