"""Grouping a catalog's objects into units."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rasterbatch.discovery.catalog import Catalog
from rasterbatch.job import Task
from rasterbatch.manifests.manifest import lacking_rows
from rasterbatch_workers.errors import InputError, ObjectError, Reason
from rasterbatch_workers.geometry.runs import Ints
from rasterbatch_workers.messages import ALL_ASSETS


class Grouping(NamedTuple):
    members: Ints
    """Catalog rows, as units x assets. The first asset gives a unit its URI."""
    gaps: list[ObjectError]
    """An error for each asset that a scene lacks."""


def group(catalog: Catalog, task: Task, wanted: Sequence[str]) -> Grouping:
    """Return the units: whole scenes where the task combines assets, else single objects."""
    assets, scenes = catalog.column("asset"), catalog.column("scene")
    available = [] if assets is None else sorted(assets.unique().drop_null().to_pylist())
    _check_names(task, wanted, available)
    if assets is None or scenes is None:
        members = np.arange(len(catalog))[:, None]
        _check_offsets(catalog, members, task)
        return Grouping(members, [])
    names = list(wanted) or sorted(available, key=lambda name: name in task.formula_assets)
    encoded = pc.dictionary_encode(pc.coalesce(scenes, catalog.objects["uri"])).combine_chunks()
    scene = encoded.indices.to_numpy()
    slot = pc.index_in(assets, pa.array(names)).fill_null(-1).to_numpy()
    rows = np.flatnonzero((slot >= 0) & ~lacking_rows(catalog))
    members = np.full((len(encoded.dictionary), len(names)), -1)
    members[scene[rows], slot[rows]] = rows
    if len(twice := rows[members[scene[rows], slot[rows]] != rows]):
        one, other = catalog.objects["uri"].take(
            [twice[0], members[scene[twice[0]], slot[twice[0]]]]
        )
        raise InputError(
            f"{one} and {other} are the same asset of one scene; select only one of them"
        )
    gaps = [
        _gap(encoded.dictionary[int(number)].as_py(), names[position])
        for number, position in np.argwhere(members < 0)
    ]
    whole = members[(members >= 0).all(axis=1)] if task.reads_scenes else rows[:, None]
    _check_offsets(catalog, whole, task)
    return Grouping(whole, gaps)


def _gap(scene: str, asset: str) -> ObjectError:
    uri = scene.replace("*", asset) if "*" in scene else f"{scene}#{asset}"
    return ObjectError(uri, Reason.MISSING, f"the scene {scene} lacks the asset {asset}")


def _check_names(task: Task, wanted: Sequence[str], available: Sequence[str]) -> None:
    recipe = task.recipe
    named = {*wanted, *task.formula_assets, *recipe.scale, *recipe.offset, *recipe.nodata}
    if unknown := sorted(named - {ALL_ASSETS, *available}):
        known = (
            f"the job's assets are {', '.join(available)}"
            if available
            else "write b1, b2, ... for bands, or get assets from STAC or a --template with {asset}"
        )
        raise InputError(f"no object is the asset {', '.join(unknown)}; {known}")


def _check_offsets(catalog: Catalog, members: Ints, task: Task) -> None:
    doubts, recipe = catalog.column("offset_doubt"), task.recipe
    if doubts is None or recipe.raw or ALL_ASSETS in recipe.offset or task.kind == "dataset":
        return
    doubted = catalog.objects.take(members.ravel()).select(["uri", "asset", "offset_doubt"])
    stated = pc.is_in(doubted["asset"], pa.array(list(recipe.offset), pa.string()))
    doubted = doubted.filter(pc.and_(doubted["offset_doubt"].is_valid(), pc.invert(stated)))
    if doubted.num_rows:
        first = doubted.slice(0, 1).to_pylist()[0]
        flags = " ".join(f"--offset {name}=VALUE" for name in doubted["asset"].unique().to_pylist())
        raise InputError(
            f"the offset of {first['uri']} cannot be told: {first['offset_doubt']}; "
            f"state it with {flags}, or use --raw"
        )
