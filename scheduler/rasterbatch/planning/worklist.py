"""The work list: units in seeded order, as columns."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rasterbatch.discovery.catalog import Catalog
from rasterbatch.inputs.windows import Windows
from rasterbatch.job import CheckedJob
from rasterbatch.planning import hashing, scenes
from rasterbatch.planning.hashing import Hashes
from rasterbatch.planning.order import deal
from rasterbatch.planning.pairing import Pairing
from rasterbatch_workers.errors import InputError, ObjectError
from rasterbatch_workers.geometry.runs import Ints
from rasterbatch_workers.messages import Asset, Rows, Unit

ALL_WINDOWS = -1
_ASSET_COLUMNS = ("uri", "asset", "size", "etag", "sidecars", "layout", "scale", "offset", "nodata")


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkList:
    """The arrays have one row per unit. A unit's number is its position."""

    catalog: Catalog
    members: Ints
    """Catalog rows, as units x assets."""
    keys: Hashes
    """The hash of each unit's URI."""
    lanes: NDArray[np.uint8]
    window_counts: Ints
    """Without footprints, every window that might touch."""
    subset: NDArray[np.int32]
    """Which of `subsets` is still to do, or ALL_WINDOWS."""
    lane_names: list[str]
    subsets: tuple[Rows, ...] = ()
    pairing: Pairing | None = None

    def __len__(self) -> int:
        return len(self.members)

    @property
    def assets_per_unit(self) -> int:
        return int(self.members.shape[1])

    def take(self, index: NDArray[Any] | slice) -> "WorkList":
        names = ("members", "keys", "lanes", "window_counts", "subset")
        return replace(self, **{name: getattr(self, name)[index] for name in names})

    def uris(self, numbers: NDArray[Any] | slice = slice(None)) -> pa.ChunkedArray:
        """Return the URIs of units as results show them."""
        return hashing.public_uris(self.catalog.objects["uri"].take(self.members[numbers, 0]))

    def metadata(self, numbers: NDArray[Any] | slice) -> dict[str, pa.ChunkedArray]:
        """Return the columns that the results of units carry."""
        named = ("scene", "asset") if self.assets_per_unit == 1 else ("scene",)
        columns = {name: self.catalog.column(name) for name in named} | self.catalog.carried
        rows = self.members[numbers, 0]
        taken = {name: column.take(rows) for name, column in columns.items() if column is not None}
        return {
            name: hashing.public_uris(column) if column.type == pa.string() else column
            for name, column in taken.items()
        }

    def units(self, numbers: Ints, *, with_metadata: bool) -> list[Unit]:
        """Return a few units as messages."""
        rows, width = self.members[numbers].ravel(), self.assets_per_unit
        columns = [self.catalog.column(name) for name in _ASSET_COLUMNS]
        values = [[None] * len(rows) if c is None else c.take(rows).to_pylist() for c in columns]
        assets = [_asset(*row) for row in zip(*values, strict=True)]
        metadata = pa.table(self.metadata(numbers)).to_pylist() if with_metadata else []
        return [
            Unit(
                number,
                tuple(assets[i * width : (i + 1) * width]),
                self._windows(number),
                metadata[i] if metadata else None,
            )
            for i, number in enumerate(numbers.tolist())
        ]

    def _windows(self, number: int) -> Rows | int | None:
        subset = int(self.subset[number])
        if self.pairing is None:
            return None if subset == ALL_WINDOWS else subset
        own = self.pairing.windows(self.members[number])
        if subset == ALL_WINDOWS:
            return own
        pending = self.subsets[subset]
        return own[pending[np.searchsorted(pending, own) % len(pending)] == own]


def _asset(
    uri: str, name: str | None, size: int | None, etag: str | None, sidecars: Any, *rest: Any
) -> Asset:
    beside = None if sidecars is None else tuple(sidecar["uri"] for sidecar in sidecars)
    return Asset(uri, name or "", size, etag, beside, *rest)


@dataclass(frozen=True, slots=True)
class Planned:
    work: WorkList
    gaps: list[ObjectError]
    unneeded: int
    """Objects that no window can touch, and that are therefore not opened."""


def plan_work(
    job: CheckedJob, catalog: Catalog, windows: Windows | None, shared: tuple[str, ...] = ()
) -> Planned:
    """Return this shard's units in the order of the job's seed."""
    catalog = _for_results(catalog, has_ids=windows is not None or job.grid is not None)
    members, gaps = scenes.group(catalog, job.task, job.selection.assets, shared)
    uris = _distinct_public_uris(catalog)
    keys = hashing.of_column(uris)[members[:, 0]]
    index, count = job.shard
    if count > 1:
        mine = keys % np.uint64(count) == index
        members, keys = members[mine], keys[mine]
        gaps = [gap for gap in gaps if hashing.of_text(gap.uri) % count == index]
    pairing = Pairing.of(catalog, windows)
    counts = _count_windows(catalog, members, windows, pairing)
    unneeded = int(members[counts == 0].size)
    members, keys, counts = members[counts > 0], keys[counts > 0], counts[counts > 0]
    in_place = len(members) == len(catalog) and catalog.column("asset") is None
    order, lanes, lane_names = deal(uris if in_place else uris.take(members[:, 0]), keys, job.seed)
    work = WorkList(
        catalog=catalog,
        members=members,
        keys=keys,
        lanes=lanes,
        window_counts=counts,
        subset=np.full(len(members), ALL_WINDOWS, np.int32),
        lane_names=lane_names,
        pairing=pairing,
    )
    return Planned(work.take(order), gaps, unneeded)


def _distinct_public_uris(catalog: Catalog) -> pa.ChunkedArray:
    given = catalog.objects["uri"]
    uris = hashing.public_uris(given)
    if uris.equals(given):
        return uris
    distinct = hashing.public_uris(given.unique())
    if len(counts := distinct.value_counts()) < len(distinct):
        shared = counts.field("values")[int(counts.field("counts").to_numpy().argmax())]
        raise InputError(
            f"several URLs are {shared} once their signatures are left out, "
            "so their results could not be told apart; name each object once, by its own path"
        )
    return uris


def _for_results(catalog: Catalog, *, has_ids: bool) -> Catalog:
    """Return the catalog ready to take rows from, with its `id` out of the way of the windows'."""
    renamed = {"id": "manifest_id"} if has_ids else {}
    # Taking rows from a column in many chunks would join the chunks every time.
    carried = {
        renamed.get(name, name): pa.chunked_array([column.combine_chunks()])
        for name, column in catalog.carried.items()
    }
    return Catalog(catalog.objects.combine_chunks(), carried)


def _count_windows(
    catalog: Catalog, members: Ints, windows: Windows | None, pairing: Pairing | None
) -> Ints:
    footprints = catalog.column("geometry")
    if windows and windows.geometries is not None and footprints is not None and len(members):
        from rasterbatch.planning import spatial

        if (fields := spatial.in_lonlat(windows.geometries, windows.crs)) is not None:
            first, *others = (footprints.take(rows) for rows in members.T)
            counts = [
                spatial.count_paired(outlines, fields, pairing, members[:, 0])
                if pairing
                else spatial.count_touching(outlines, fields)
                for outlines in (first, *(other for other in others if not other.equals(first)))
            ]
            return np.asarray(np.max(counts, axis=0))
    if pairing:
        return pairing.counts(members)
    return np.full(len(members), len(windows) if windows else 1)
