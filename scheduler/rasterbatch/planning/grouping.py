"""Grouping a catalog's objects into units."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rasterbatch.catalog.manifests.keys import repeats
from rasterbatch.catalog.manifests.manifest import missing_assets
from rasterbatch.catalog.model import Catalog
from rasterbatch.catalog.scene_assets import by_common_name, scene_numbers
from rasterbatch_workers.core.arrays import Ints
from rasterbatch_workers.core.errors import InputError, ObjectError, Reason
from rasterbatch_workers.core.ragged import Ragged
from rasterbatch_workers.core.redaction import redact
from rasterbatch_workers.pixels import band_names
from rasterbatch_workers.pixels.selection import ALL_ASSETS
from rasterbatch_workers.tasks.base import WindowTask


class Grouping(NamedTuple):
    sources: Ragged
    """The catalog rows of each unit. The first gives the unit its name."""
    incomplete_scenes: list[ObjectError]
    """An error for each asset that a scene lacks."""


def group(
    catalog: Catalog, task: WindowTask[Any], wanted: Sequence[str], shared: Sequence[str]
) -> Grouping:
    """Return the units: whole scenes where the task combines assets, else single objects.

    `shared` is the objects that also belong to scenes which the catalog leaves out.
    """
    if not len(catalog):
        return Grouping(Ragged.of_matrix(np.zeros((0, 1))), [])
    assets = catalog.column("asset")
    available = [] if assets is None else sorted(assets.unique().drop_null().to_pylist())
    in_formulas = task.band_selection.formula_assets
    common = _by_common_name(catalog, in_formulas)
    # Where there are no assets, a name is a band's description, which only the worker can see.
    # The name b0 is a mistake for a band's number.
    described = [] if available else [name for name in in_formulas if name.lower() != "b0"]
    _check_names(task, wanted, available, [*common, *described])
    if assets is None or catalog.column("scene") is None:
        members, incomplete_scenes = np.arange(len(catalog))[:, None], []
    else:
        names = list(wanted) or _all_names(assets, available, in_formulas, common)
        rows, scenes = _rows_by_scene(catalog, names)
        for name, found_rows in common.items():
            slot = names.index(name)
            rows[:, slot] = np.maximum(rows[:, slot], found_rows)
        found = rows >= 0
        incomplete_scenes = [
            _gap(scenes[int(i)].as_py(), names[slot], is_own_name=names[slot] not in common)
            for i, slot in np.argwhere(~found)
        ]
        members = rows[found.all(axis=1)] if task.reads_scenes else np.sort(rows[found])[:, None]
        members = _distinct(catalog, members, shared)
    _check_offsets(catalog, members, task)
    return Grouping(_each_row_once(members), incomplete_scenes)


def _by_common_name(catalog: Catalog, names: Sequence[str]) -> dict[str, Ints]:
    """Return each scene's row, or -1, for the names that some scene has only as a common name."""
    if not names or catalog.column("asset") is None:
        return {}
    columns = zip(names, by_common_name(catalog, names).T, strict=True)
    return {name: rows for name, rows in columns if (rows >= 0).any()}


def _all_names(
    assets: pa.ChunkedArray,
    available: Sequence[str],
    in_formulas: Sequence[str],
    common: Mapping[str, Ints],
) -> list[str]:
    """Return the names that each scene must have in a job that reads all assets."""
    # An asset that stands for a common name, such as SCL for `clear`, may be one product's only.
    standing_in = {
        asset for rows in common.values() for asset in assets.take(rows[rows >= 0]).to_pylist()
    }
    own = [name for name in available if name in in_formulas or name not in standing_in]
    # An asset that only --where uses comes last, because the first asset names the unit.
    return sorted(dict.fromkeys([*own, *common]), key=lambda name: name in in_formulas)


def _each_row_once(members: Ints) -> Ragged:
    """Return the rows of each unit. Several names can stand for the bands of one object."""
    is_first = np.ones(members.shape, bool)
    for slot in range(1, members.shape[1]):
        is_first[:, slot] = (members[:, :slot] != members[:, slot, None]).all(axis=1)
    if is_first.all():
        return Ragged.of_matrix(members)
    return Ragged.of_sizes(members[is_first], np.count_nonzero(is_first, axis=1))


def _rows_by_scene(catalog: Catalog, names: list[str]) -> tuple[Ints, pa.Array]:
    """Return catalog rows as scenes x `names`, with -1 for a gap, and the scenes' names."""
    objects = catalog.objects
    numbers, scenes = scene_numbers(catalog)
    slots = pc.index_in(objects["asset"], pa.array(names)).fill_null(-1).to_numpy()
    rows = np.flatnonzero((slots >= 0) & ~missing_assets(catalog))
    places = numbers[rows], slots[rows]
    table = np.full((len(scenes), len(names)), -1)
    table[places] = rows
    displaced = table[places] != rows
    if pair := _first_difference(catalog, rows[displaced], table[places][displaced]):
        clash = "{} and {} are the same asset of one scene; select only one of them"
        raise InputError(redact(clash.format(*pair)))
    return table, scenes


def _distinct(catalog: Catalog, members: Ints, shared: Sequence[str]) -> Ints:
    """Return each unit once. Scenes may share any asset but the first, whose URI names the unit."""
    uris = catalog.objects["uri"].take(members[:, 0])
    repeated = repeats(uris)
    clash = members.shape[1] > 1 and pc.any(pc.is_in(uris, pa.array(shared, pa.string()))).as_py()
    if repeated.any() and not clash:
        first = members[pc.index_in(uris.filter(repeated), uris).to_numpy()]
        clash = _first_difference(catalog, members[repeated].ravel(), first.ravel())
    if clash:
        asset = catalog.objects["asset"][int(members[0, 0])]
        raise InputError(
            f"several scenes share the object of their first asset, {asset}, so their results "
            "could not be told apart; begin --assets with one that is each scene's own"
        )
    return members[~repeated]


def _first_difference(catalog: Catalog, rows: Ints, others: Ints) -> tuple[str, str] | None:
    """Return the URIs of the first pair of rows that are not the same object."""
    if not len(rows):
        return None
    ours, theirs = (catalog.objects["uri"].take(side) for side in (rows, others))
    at = pc.index(pc.equal(ours, theirs), False).as_py()
    return None if at < 0 else (ours[at].as_py(), theirs[at].as_py())


def _gap(scene: str, asset: str, *, is_own_name: bool) -> ObjectError:
    uri = scene.replace("*", asset) if "*" in scene and is_own_name else f"{scene}#{asset}"
    detail = f"the scene {scene} lacks the asset {asset}{band_names.advice([asset], [])}"
    return ObjectError(uri, Reason.MISSING, detail)


def _check_names(
    task: WindowTask[Any], wanted: Sequence[str], available: Sequence[str], common: Sequence[str]
) -> None:
    band_selection = task.band_selection
    named = {
        *{*wanted, *band_selection.formula_assets}.difference(common),
        *set(band_selection.assets).intersection(wanted),
        *band_selection.scale,
        *band_selection.offset,
        *band_selection.nodata,
    }
    if unknown := sorted(named - {ALL_ASSETS, *available}):
        known = (
            f"the job's assets are {', '.join(available)}"
            if available
            else "write b1, b2, ... for bands, or get assets from STAC or a --template with {asset}"
        )
        advice = band_names.advice(unknown, available)
        raise InputError(f"no object is the asset {', '.join(unknown)}; {known}{advice}")


def _check_offsets(catalog: Catalog, members: Ints, task: WindowTask[Any]) -> None:
    conflicts, band_selection = catalog.column("offset_doubt"), task.band_selection
    if conflicts is None or band_selection.raw or task.access != "pixels":
        return
    conflicting = catalog.objects.take(members.ravel()).select(["uri", "asset", "offset_doubt"])
    names = conflicting["asset"].unique().to_pylist()
    with_stated_offset = [
        name
        for name in names
        if band_selection.override_for(band_selection.offset, name) is not None
    ]
    stated = pc.is_in(conflicting["asset"], pa.array(with_stated_offset, pa.string()))
    conflicting = conflicting.filter(
        pc.and_(conflicting["offset_doubt"].is_valid(), pc.invert(stated))
    )
    if conflicting.num_rows:
        first = conflicting.slice(0, 1).to_pylist()[0]
        flags = " ".join(
            f"--offset {name}=VALUE" for name in conflicting["asset"].unique().to_pylist()
        )
        raise InputError(
            f"the offset of {redact(first['uri'])} cannot be told: {first['offset_doubt']}; "
            f"state it with {flags}, or use --raw"
        )
