"""The work list: units in seeded order, as columns."""

from dataclasses import dataclass, replace
from itertools import islice, repeat
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rasterbatch.catalog.model import Catalog
from rasterbatch.job import Job
from rasterbatch.planning import grouping, hashing
from rasterbatch.planning.hashing import Hashes
from rasterbatch.planning.pairing import Pairing
from rasterbatch.planning.shuffle import shuffle
from rasterbatch_workers.core.arrays import Ints
from rasterbatch_workers.core.errors import InputError, ObjectError
from rasterbatch_workers.core.ragged import Ragged
from rasterbatch_workers.core.units import Asset, Unit
from rasterbatch_workers.core.windows import FieldJoin, Rows, Windows

ALL_WINDOWS = -1
_ASSET_COLUMNS = ("uri", "asset", "size", "etag", "sidecars", "layout", "scale", "offset", "nodata")


class UnitLabels(NamedTuple):
    """The values that identify units in the results. A unit uses the row of its first object."""

    names: pa.ChunkedArray
    """The column `uri` of the results, without secrets."""
    columns: dict[str, pa.ChunkedArray]
    """The other columns that the results carry."""


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkList:
    """The arrays have one row per unit. A unit's number is its position."""

    catalog: Catalog
    sources: Ragged
    """The catalog rows of each unit's objects."""
    labels: UnitLabels
    label: NDArray[np.int32]
    """Each unit's row in `labels`."""
    keys: Hashes
    """The hash of each unit's name, by which shards and the output folder know it."""
    prefix_groups: NDArray[np.uint8]
    window_counts: Ints
    """How many windows touch each unit; without footprints, how many might."""
    subset: NDArray[np.int32]
    """For each unit, the index in `subsets` of the windows still to do, or ALL_WINDOWS."""
    prefix_names: list[str]
    subsets: tuple[Rows, ...] = ()
    pairing: Pairing | None = None
    join: FieldJoin | None = None
    footprint: NDArray[np.int32] | None = None
    """Each unit's row in `join`."""

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def most_sources(self) -> int:
        return int(self.sources.sizes.max(initial=1))

    def has_scheme(self, scheme: str) -> bool:
        """Return whether any object of the catalog has a URI with this scheme."""
        return bool(pc.any(pc.starts_with(self.catalog.objects["uri"], f"{scheme}://")).as_py())

    def take(self, index: NDArray[Any] | slice) -> "WorkList":
        names = ("label", "keys", "prefix_groups", "window_counts", "subset")
        taken = {name: getattr(self, name)[index] for name in names}
        footprint = None if self.footprint is None else self.footprint[index]
        return replace(self, sources=self.sources.take(index), footprint=footprint, **taken)

    def names(self, numbers: NDArray[Any] | slice = slice(None)) -> pa.ChunkedArray:
        return self.labels.names.take(self.label[numbers])

    def metadata(self, numbers: NDArray[Any] | slice) -> dict[str, pa.ChunkedArray]:
        """Return the columns that the results of units carry."""
        rows = self.label[numbers]
        taken = {name: column.take(rows) for name, column in self.labels.columns.items()}
        return {
            name: hashing.redact_uris(column) if column.type == pa.string() else column
            for name, column in taken.items()
        }

    def of_sources(self, column: str) -> pa.ChunkedArray | None:
        """Return a catalog column in the order of `sources.flat`; None if nothing is known."""
        values = self.catalog.column(column)
        return None if values is None else values.take(self.sources.flat())

    def units(self, numbers: Ints, *, with_metadata: bool) -> list[Unit]:
        """Return the units with these numbers as `Unit` messages for workers."""
        chosen = self.take(numbers)
        columns = map(chosen.of_sources, _ASSET_COLUMNS)
        values = [repeat(None) if column is None else column.to_pylist() for column in columns]
        assets = (_asset(*row) for row in zip(*values, strict=False))
        metadata = pa.table(self.metadata(numbers)).to_pylist() if with_metadata else []
        described = zip(
            numbers.tolist(), chosen.names().to_pylist(), chosen.sources.sizes.tolist(), strict=True
        )
        return [
            Unit(
                number,
                name,
                tuple(islice(assets, size)),
                self._windows(number),
                None if self.footprint is None else int(self.footprint[number]),
                metadata[position] if metadata else None,
            )
            for position, (number, name, size) in enumerate(described)
        ]

    def _windows(self, number: int) -> Rows | int | None:
        subset = int(self.subset[number])
        if self.pairing is None:
            return None if subset == ALL_WINDOWS else subset
        own = self.pairing.windows(self.sources[number])
        if subset == ALL_WINDOWS:
            return own
        pending = self.subsets[subset]
        return own[pending[np.searchsorted(pending, own) % len(pending)] == own]


def _asset(
    uri: str, name: str | None, size: int | None, etag: str | None, sidecars: Any, *rest: Any
) -> Asset:
    sidecar_uris = None if sidecars is None else tuple(sidecar["uri"] for sidecar in sidecars)
    return Asset(uri, name or "", size, etag, sidecar_uris, *rest)


@dataclass(frozen=True, slots=True)
class Planned:
    """The result of planning one shard."""

    work: WorkList
    incomplete_scenes: list[ObjectError]
    """An error for each asset that a scene lacks."""
    unneeded: int
    """Objects that no window can touch, and that are therefore not opened."""


def plan_work(
    job: Job, catalog: Catalog, windows: Windows, shared: tuple[str, ...] = ()
) -> Planned:
    """Return this shard's units in the order of the job's seed."""
    catalog = _for_results(catalog, has_ids=not windows.are_whole_rasters)
    sources, incomplete_scenes = grouping.group(catalog, job.task, job.selection.assets, shared)
    labels, label = _labels(catalog, sources), sources.firsts
    keys = hashing.of_column(labels.names)[label]
    index, count = job.shard
    if count > 1:
        mine = keys % np.uint64(count) == index
        sources, label, keys = sources.take(mine), label[mine], keys[mine]
        incomplete_scenes = [
            incomplete
            for incomplete in incomplete_scenes
            if hashing.of_text(incomplete.uri) % count == index
        ]
    pairing = Pairing.of(catalog, windows)
    counts, join, footprint = _join(catalog, sources, windows, pairing)
    needed = counts > 0
    unneeded = sources.take(~needed).total
    kept = needed if unneeded else slice(None)  # A slice copies nothing.
    sources, label, keys, counts = sources.take(kept), label[kept], keys[kept], counts[kept]
    # If every object is a unit, in catalog order, avoid copying what may be millions of names.
    in_place = len(label) == len(catalog) and catalog.column("asset") is None
    order, prefix_groups, prefix_names = shuffle(
        labels.names if in_place else labels.names.take(label), keys, job.seed
    )
    work = WorkList(
        catalog=catalog,
        sources=sources,
        labels=labels,
        label=label,
        keys=keys,
        prefix_groups=prefix_groups,
        window_counts=counts,
        subset=np.full(len(keys), ALL_WINDOWS, np.int32),
        prefix_names=prefix_names,
        pairing=pairing,
        join=join,
        footprint=None if footprint is None else footprint[kept],
    )
    return Planned(work.take(order), incomplete_scenes, unneeded)


def _labels(catalog: Catalog, sources: Ragged) -> UnitLabels:
    """Return a label for each catalog row; a unit uses the label of its first object."""
    named = ("scene", "asset") if (sources.sizes == 1).all() else ("scene",)
    columns = {name: column for name in named if (column := catalog.column(name)) is not None}
    return UnitLabels(_distinct_redacted_uris(catalog), columns | catalog.extra_columns)


def _distinct_redacted_uris(catalog: Catalog) -> pa.ChunkedArray:
    given = catalog.objects["uri"]
    uris = hashing.redact_uris(given)
    if uris.equals(given):
        return uris
    distinct = hashing.redact_uris(given.unique())
    if len(counts := distinct.value_counts()) < len(distinct):
        shared = counts.field("values")[int(counts.field("counts").to_numpy().argmax())]
        raise InputError(
            f"several URLs are {shared} once their signatures are left out, "
            "so their results could not be told apart; name each object once, by its own path"
        )
    return uris


def _for_results(catalog: Catalog, *, has_ids: bool) -> Catalog:
    """Return the catalog in single chunks, with `id` renamed if it would clash with window ids."""
    renamed = {"id": "manifest_id"} if has_ids else {}
    # Taking rows from a column in many chunks would join the chunks every time.
    extra_columns = {
        renamed.get(name, name): pa.chunked_array([column.combine_chunks()])
        for name, column in catalog.extra_columns.items()
    }
    return Catalog(catalog.objects.combine_chunks(), extra_columns)


def _join(
    catalog: Catalog, sources: Ragged, windows: Windows, pairing: Pairing | None
) -> tuple[Ints, FieldJoin | None, NDArray[np.int32] | None]:
    """Return how many windows each unit has, the join if one is kept, and each unit's row in it."""
    footprints = catalog.column("geometry")
    if windows.geometries is not None and footprints is not None and len(sources):
        from rasterbatch.planning import join

        if (fields := join.in_lonlat(windows.geometries, windows.crs)) is not None:
            outlines = footprints.take(sources.flat())
            if pairing:
                rows = sources.firsts[sources.owners()].astype(np.int64)
                counts = join.count_paired(outlines, fields, pairing, rows)
                return sources.reduce(np.maximum, counts), None, None
            counts, kept, of_sources = join.fields_to_footprints(outlines, fields)
            of_units = of_sources[np.cumsum(sources.sizes) - sources.sizes] if kept else None
            return sources.reduce(np.maximum, counts), kept, of_units
    if pairing:
        return pairing.counts(sources), None, None
    return np.full(len(sources), len(windows) or 1), None, None
