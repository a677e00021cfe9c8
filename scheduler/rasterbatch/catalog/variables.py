"""Replacing the files of variables in a catalog by one row for each variable and step."""

import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rasterbatch.catalog.model import COLUMNS, Catalog
from rasterbatch.catalog.selection import Selection
from rasterbatch.inputs.columns import flags
from rasterbatch_workers.core import steps
from rasterbatch_workers.core.arrays import Flags
from rasterbatch_workers.core.errors import InputError
from rasterbatch_workers.core.raster import Version
from rasterbatch_workers.core.steps import Step

_DAY = np.timedelta64(1, "D")
_REST_OF_DAY = timedelta(days=1, microseconds=-1)


class Series(NamedTuple):
    """One variable of a file."""

    variable: str
    times: Sequence[str]
    """As `Step.time` spells them."""
    footprint: bytes | None
    crs: str | None


class Contents(NamedTuple):
    """What a job reads of one file."""

    version: Version
    assets: Mapping[str, Series]


def are_variable_files(catalog: Catalog) -> Flags:
    """Return which rows are named like a NetCDF, HDF5 or GRIB file."""
    return flags(pc.match_substring_regex(catalog.objects["uri"], steps.FILE_NAME))


def may_select_variable_files(selection: Selection) -> bool:
    """Return whether the source or a pattern has the extension of such a file."""
    texts = selection.source, selection.glob, selection.template
    return any(re.search(rf"(?i)[.,{{]({steps.EXTENSIONS})\b", text or "") for text in texts)


def expanded(
    catalog: Catalog, files: Mapping[int, Contents], selection: Selection, named: Collection[str]
) -> Catalog:
    """Return the steps of the files in these rows that lie in the time range.

    `named` is the assets that the job names. A step keeps the other columns of its file's row.
    """
    rows: list[int] = []
    values: list[tuple[object, ...]] = []
    scenes = catalog.column("scene")
    for row, contents in files.items():
        uri = catalog.objects["uri"][row].as_py()
        scene = None if scenes is None else scenes[row].as_py()
        if scene is None and not set(named) <= contents.assets.keys():
            # Archives often keep each variable in a file of its own.
            scene = os.path.dirname(uri.partition("?")[0]) + "/"  # noqa: PTH120 (it may be a URL)
        found = list(_steps(uri, scene or uri, contents, selection))
        rows += [row] * len(found)
        values += found
    names = ("uri", "scene", "asset", "size", "etag", "geometry", "crs", "time")
    *columns, exact = list(zip(*values, strict=True)) or [()] * (len(names) + 1)
    table = {n: pa.chunked_array([c], COLUMNS[n]) for n, c in zip(names, columns, strict=True)}
    taken = catalog.take(pa.array(rows, pa.int64()))
    return _with_times(
        taken.with_columns(
            **{name: column for name, column in table.items() if name != "time"},
            sidecars=pa.chunked_array([[[]] * len(rows)], COLUMNS["sidecars"]),
            layout=pa.chunked_array([pa.nulls(len(rows), COLUMNS["layout"])]),
        ),
        table["time"],
        pa.chunked_array([exact], COLUMNS["time"]),
    )


def _steps(
    uri: str, scene: str, contents: Contents, selection: Selection
) -> Iterator[tuple[object, ...]]:
    """Yield the catalog's values for each step, and last its time if that has a time of day."""
    size, etag = contents.version[:2]
    dated = sorted({time for each in contents.assets.values() for time in each.times} - {""})
    for asset, (variable, own, footprint, crs) in contents.assets.items():
        # A variable without time, such as a land mask, belongs to every step of the others.
        spellings = dated if dated and list(own) == [""] else own
        exact = np.array(spellings, "datetime64[us]")
        # Daily values are often stamped at noon, which is no time of observation.
        gaps = np.diff(np.sort(exact))
        are_days = bool(len(gaps) and (gaps >= _DAY).all())
        times = exact.astype("datetime64[D]").astype(exact.dtype) if are_days else exact
        keep = np.ones(len(times), bool)
        if start := selection.start:
            ends = times + np.timedelta64(_REST_OF_DAY) if are_days else times
            keep &= ~(ends < np.datetime64(start.replace(tzinfo=None)))
        if stop := selection.stop:
            keep &= ~(times >= np.datetime64(stop.replace(tzinfo=None)))
        has_hours = any("T" in each for each in spellings) and not are_days
        for position in np.flatnonzero(keep).tolist():
            time, moment = spellings[position], times[position].item()
            names = Step(uri, variable, time).uri, Step(scene, "", time).uri if time else scene
            yield *names, asset, size, etag, footprint, crs, moment, moment if has_hours else None


def _with_times(catalog: Catalog, times: pa.ChunkedArray, exact: pa.ChunkedArray) -> Catalog:
    """Return the steps with their own times. Those without keep what their file's row says."""
    if times.null_count == len(times):
        return catalog
    columns, extra = {"time": times}, dict(catalog.extra_columns)
    for name in ("time", "start", "end"):
        if (given := catalog.column(name)) is not None:
            columns[name] = pc.coalesce(times, given)
    extra["date"] = columns["time"].cast(pa.date32())
    if exact.null_count < len(exact) or "datetime" in extra:
        extra["datetime"] = columns["time"]
    return Catalog(catalog.with_columns(**columns).objects, extra)


def joined(one: Catalog, other: Catalog) -> Catalog:
    """Return the rows of both catalogs, with nulls in the columns that only one has."""
    if not len(one) or not len(other):
        return one if len(one) else other
    both = [pa.table({**each.extra_columns, "uri": each.objects["uri"]}) for each in (one, other)]
    try:
        extra = pa.concat_tables(both, promote_options="permissive").drop_columns("uri")
    except pa.ArrowException as error:
        raise InputError(
            f"the dates of the rasters and of the variables differ in type ({error}); "
            "read them in separate runs"
        ) from error
    objects = pa.concat_tables([one.objects, other.objects], promote_options="permissive")
    return Catalog(objects, dict(zip(extra.column_names, extra.columns, strict=True)))
