"""Placing scenes in periods, by the local solar day."""

from dataclasses import replace
from datetime import timedelta

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import shapely

from rasterbatch.catalog.model import COLUMNS
from rasterbatch.job import Job
from rasterbatch.planning import hashing
from rasterbatch.planning.hashing import Hashes
from rasterbatch.planning.worklist import UnitLabels, WorkList
from rasterbatch_workers.core.arrays import Floats, Ints
from rasterbatch_workers.core.errors import InputError
from rasterbatch_workers.core.periods import DEGREE, Periods, Times, has_time_of_day, local_days
from rasterbatch_workers.core.ragged import Ragged
from rasterbatch_workers.core.steps import Step

PERIOD, WEST, EAST, _DIGEST = OWN_LABELS = ("_period", "_west", "_east", "_digest")
"""The labels that say where a scene is placed. They do not reach the results."""
EVERYWHERE = (-180.0, 180.0)
# A field can reach a little beyond a scene's footprint.
_MARGIN_DEGREES = 1
_CHOOSING_COLUMNS = ("time", "platform", "tile", "processed", "geometry")


def of_scenes(scenes: WorkList, name: str) -> pa.ChunkedArray:
    """Return a catalog column with one row for each scene, which may be all null."""
    column = scenes.catalog.column(name)
    if column is None:
        return pa.chunked_array([pa.nulls(len(scenes), COLUMNS[name])])
    return column.take(scenes.sources.firsts)


def times_of(scenes: WorkList) -> Times:
    return np.asarray(of_scenes(scenes, "time").to_numpy(), "datetime64[us]")


def with_exact_times(scenes: WorkList, job: Job) -> WorkList:
    """Return the scenes with a time of midnight moved by a microsecond, where it is no mere date.

    Keys and the steps of a file say whether they have a time of day, and other catalogues do not.
    """
    catalog, times = scenes.catalog, scenes.catalog.column("time")
    dates = (
        catalog.extra_columns.get("date") if "{date}" in (job.selection.template or "") else None
    )
    if times is None or not len(scenes):
        return scenes
    is_of_steps = (
        Step.parse(scenes.names(slice(1))[0].as_py()) and "datetime" in catalog.extra_columns
    )
    if not is_of_steps and (dates is None or not pa.types.is_timestamp(dates.type)):
        return scenes
    moved = pc.if_else(
        has_time_of_day(times.to_numpy()), times, pc.add(times, timedelta(microseconds=1))
    )
    return replace(scenes, catalog=catalog.with_columns(time=moved))


def refuse_undated(scenes: WorkList, periods: Periods) -> None:
    if periods.needs_dates and (undated := np.flatnonzero(np.isnat(times_of(scenes)))).size:
        raise InputError(
            f"--per {periods.name} needs dates, and {len(undated):,} scene(s) have none, such as "
            f"{scenes.names(undated[:1])[0]}; use a template with {{date}} or a manifest with a "
            "date column, or --per all for undated tiles"
        )


def longitudes_of(footprints: pa.ChunkedArray) -> Floats:
    """Return the west and east between which the fields of each scene can lie."""
    encoded = pc.dictionary_encode(footprints.combine_chunks(), null_encoding="encode")
    bounds = shapely.bounds(shapely.from_wkb(encoded.dictionary.to_numpy(zero_copy_only=False)))
    ranges = bounds[:, ::2] + (-_MARGIN_DEGREES, _MARGIN_DEGREES)
    ranges[~((ranges[:, 0] > -180) & (ranges[:, 1] < 180))] = EVERYWHERE
    return np.asarray(ranges[encoded.indices.to_numpy()])


def placed(scenes: WorkList, longitudes: Floats, periods: Periods, job: Job) -> WorkList:
    """Return a unit for each scene and period, with only the labels that matter under `--per`.

    A scene is in two periods if local midnight, or the date line, divides its fields between them.
    """
    times = times_of(scenes)
    west, east = (local_days(times, side) for side in longitudes.T)
    first, last = periods.first_days(west), periods.first_days(east)
    divided = np.flatnonzero(first.view(np.int64) != last.view(np.int64))
    rows = np.append(np.arange(len(scenes)), divided)
    ranges = np.tile([-np.inf, np.inf], (len(rows), 1))
    ranges[divided, 1] = ranges[len(scenes) :, 0] = (east - times)[divided] / DEGREE
    days, units = np.append(first, last[divided]), scenes.take(rows)
    kept = {
        name: column
        for name, column in units.metadata(slice(None)).items()
        if name == "scene" or name in job.keep or name.removeprefix("manifest_") in job.keep
    }
    digest = np.zeros(len(units), np.uint64)
    for name in _CHOOSING_COLUMNS:
        digest = hashing.mix(hashing.of_values(of_scenes(units, name)), digest)
    own = dict(zip(OWN_LABELS, (days.view(np.int64), *ranges.T, digest), strict=True))
    # Each row gets objects of its own, since labels belong to the rows of a catalog.
    owners = units.sources.owners()
    columns = kept | {name: pa.chunked_array([values]) for name, values in own.items()}
    return WorkList.of(
        replace(units.catalog, extra_columns={}).take(units.sources.flat()),
        Ragged.of_sizes(np.arange(len(owners)), units.sources.sizes),
        UnitLabels(units.names().take(owners), {n: c.take(owners) for n, c in columns.items()}),
        hashing.mix(units.keys, period_keys(days.view(np.int64))),
    )


def period_of(placements: WorkList) -> Ints:
    """Return each placement's period, as the number that NumPy gives its first day."""
    return label(placements, PERIOD).astype(np.int64)


def label(placements: WorkList, name: str) -> Floats:
    if not len(placements):
        return np.zeros(0)
    return np.asarray(placements.labels.columns[name].take(placements.label).to_numpy())


def dates_of(periods: Ints) -> pa.Array:
    return pa.array(periods.view("datetime64[D]"), pa.date32(), from_pandas=True)


def period_keys(periods: Ints) -> Hashes:
    distinct, which = np.unique(periods, return_inverse=True)
    return hashing.of_dates(dates_of(distinct))[which]
