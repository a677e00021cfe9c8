"""The work list: units in seeded order, as columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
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
from rasterbatch.planning.mosaics import Mosaics
from rasterbatch.planning.pairing import Pairing
from rasterbatch.planning.shuffle import shuffle
from rasterbatch_workers.core.arrays import Flags, Ints
from rasterbatch_workers.core.errors import InputError, ObjectError
from rasterbatch_workers.core.ragged import Ragged
from rasterbatch_workers.core.units import Asset, Unit
from rasterbatch_workers.core.windows import FieldJoin, Rows, Windows
from rasterbatch_workers.tasks import schemas

_ASSET_COLUMNS = (
    *("uri", "asset", "size", "etag", "sidecars", "layout"),
    *("scale", "offset", "nodata", "band_names"),
)


class UnitLabels(NamedTuple):
    """The values that identify units in the results. A unit uses the row of its first object."""

    names: pa.ChunkedArray
    """The column `uri` of the results, without secrets."""
    columns: dict[str, pa.ChunkedArray]
    """The other columns that the results carry."""


class Scope(NamedTuple):
    """The part of a unit that is to be computed. None stands for all that the job asks for."""

    subset: int | None = None
    """An index into `WorkList.subsets`."""
    bands: tuple[str, ...] | None = None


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
    scope: NDArray[np.int32]
    """For each unit, the index in `scopes` of what is still to do."""
    prefix_names: list[str]
    scopes: tuple[Scope, ...] = (Scope(),)
    subsets: tuple[Rows, ...] = ()
    """Sets of windows that many units share."""
    finished: Mapping[int, Rows] = field(default_factory=dict)
    """By a unit's key, the windows that an interrupted run has committed."""
    pairing: Pairing | None = None
    join: FieldJoin | None = None
    footprint: NDArray[np.int32] | None = None
    """Each unit's row in `join`."""
    mosaics: Mosaics | None = None
    """Under `--per`, the scenes and windows of the units. A unit's `label` is its row there."""

    @classmethod
    def of(cls, catalog: Catalog, sources: Ragged, labels: UnitLabels, keys: Hashes) -> "WorkList":
        """Return units that are not yet joined to windows or shuffled."""
        return cls(
            catalog=catalog,
            sources=sources,
            labels=labels,
            label=sources.firsts,
            keys=keys,
            prefix_groups=np.zeros(len(keys), np.uint8),
            window_counts=np.broadcast_to(np.int64(1), len(keys)),
            scope=np.zeros(len(keys), np.int32),
            prefix_names=[""],
        )

    def __len__(self) -> int:
        return len(self.keys)

    def followed_by(self, other: "WorkList") -> "WorkList":
        """Return the units of two lists that come from `of`. The other's catalog rows come last."""
        if not len(other):
            return self
        both = self, other
        objects, labels = (
            schemas.concatenate(tables).combine_chunks()
            for tables in (
                [each.catalog.objects for each in both],
                [pa.table({**each.labels.columns, "uri": each.labels.names}) for each in both],
            )
        )
        rows = np.append(self.sources.flat(), other.sources.flat() + len(self.catalog))
        columns = {name: labels[name] for name in labels.column_names if name != "uri"}
        return WorkList.of(
            Catalog(objects, {}),
            Ragged.of_sizes(rows, np.append(self.sources.sizes, other.sources.sizes)),
            UnitLabels(labels["uri"], columns),
            np.append(self.keys, other.keys),
        )

    @property
    def most_sources(self) -> int:
        return int(self.sources.sizes.max(initial=1))

    @property
    def object_count(self) -> int:
        """The number of objects in the units. Under `--per`, several units may read the same."""
        return (
            int(self.mosaics.object_counts[self.label].sum())
            if self.mosaics
            else self.sources.total
        )

    def has_scheme(self, scheme: str) -> bool:
        """Return whether any object of the catalog has a URI with this scheme."""
        return bool(pc.any(pc.starts_with(self.catalog.objects["uri"], f"{scheme}://")).as_py())

    def take(self, index: NDArray[Any] | slice) -> "WorkList":
        names = ("label", "keys", "prefix_groups", "window_counts", "scope")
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
        metadata = (
            pa.table(self.metadata(numbers)).to_pylist() if with_metadata or self.mosaics else []
        )
        described = zip(
            numbers.tolist(), chosen.names().to_pylist(), chosen.sources.sizes.tolist(), strict=True
        )
        units = [
            Unit(
                number,
                name,
                tuple(islice(assets, size)),
                self._windows(number),
                None if self.footprint is None else int(self.footprint[number]),
                metadata[position] if metadata else None,
                bands=self.scopes[int(self.scope[number])].bands,
                finished=self.finished.get(int(self.keys[number])) if self.finished else None,
            )
            for position, (number, name, size) in enumerate(described)
        ]
        if (mosaics := self.mosaics) is None:
            return units
        return [
            unit._replace(
                windows=mosaics.windows[row].astype(np.int64),
                scenes=mosaics.scenes_of(row),
                homes=mosaics.homes_of(row),
                reach_m=mosaics.reach_m,
                counted=int(mosaics.object_counts[row]),
            )
            for unit, row in zip(units, chosen.label.tolist(), strict=True)
        ]

    def _windows(self, number: int) -> Rows | int | None:
        subset = self.scopes[int(self.scope[number])].subset
        if self.pairing is None:
            return subset
        own = self.pairing.windows(self.sources[number])
        if subset is None:
            return own
        pending = self.subsets[subset]
        return own[pending[np.searchsorted(pending, own) % len(pending)] == own]


def _asset(
    uri: str, name: str | None, size: int | None, etag: str | None, sidecars: Any, *rest: Any
) -> Asset:
    sidecar_uris = None if sidecars is None else tuple(sidecar["uri"] for sidecar in sidecars)
    return Asset(uri, name or "", size, etag, sidecar_uris, *rest)


def select_units(
    job: Job, catalog: Catalog, windows: Windows, shared: Sequence[str] = ()
) -> tuple[WorkList, list[ObjectError]]:
    """Return the units of all shards, and an error for each asset that a scene of ours lacks."""
    catalog = _for_results(catalog, has_ids=not windows.are_whole_rasters)
    sources, gaps = grouping.group(catalog, job.task, job.selection.assets, shared)
    labels = _labels(catalog, sources)
    index, count = job.shard
    return (
        WorkList.of(catalog, sources, labels, hashing.of_column(labels.names)[sources.firsts]),
        [gap for gap in gaps if hashing.of_text(gap.uri) % count == index],
    )


def in_shard(keys: Hashes, shard: tuple[int, int]) -> Flags:
    index, count = shard
    return np.asarray(keys % np.uint64(count) == index)


def joined(units: WorkList, windows: Windows) -> WorkList:
    """Return the units with the number of windows that each may touch, which can be none."""
    pairing = Pairing.of(units.catalog, windows)
    counts, join, footprint = _join(units.catalog, units.sources, windows, pairing)
    return replace(units, window_counts=counts, pairing=pairing, join=join, footprint=footprint)


def shuffled(units: WorkList, seed: int) -> tuple[WorkList, Ints]:
    """Return the units in the order of the seed, and the former position of each."""
    names = units.labels.names
    # If every object is a unit, in catalog order, avoid copying what may be millions of names.
    in_place = np.array_equal(units.label, np.arange(len(names)))
    order, groups, prefixes = shuffle(names if in_place else units.names(), units.keys, seed)
    return replace(units, prefix_groups=groups, prefix_names=prefixes).take(order), order


def plan_work(job: Job, catalog: Catalog, windows: Windows) -> WorkList:
    """Return this shard's units that some window may touch, in the order of the job's seed."""
    units, _ = select_units(job, catalog, windows)
    units = joined(units.take(in_shard(units.keys, job.shard)), windows)
    return shuffled(units.take(units.window_counts > 0), job.seed)[0]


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
