"""Finding the object of each scene that a name in a formula stands for."""

import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rasterbatch.catalog.manifests.manifest import missing_assets
from rasterbatch.catalog.model import Catalog
from rasterbatch_workers.core.arrays import Ints
from rasterbatch_workers.core.errors import InputError
from rasterbatch_workers.pixels import band_names
from rasterbatch_workers.pixels.band_names import BandNames

_BATCH_ROWS = 2**16


def scene_numbers(catalog: Catalog) -> tuple[Ints, pa.Array]:
    """Return the number of each row's scene, and the scenes' names."""
    scenes, uris = catalog.column("scene"), catalog.objects["uri"]
    encoded = pc.dictionary_encode(uris if scenes is None else pc.coalesce(scenes, uris))
    encoded = encoded.combine_chunks()
    return encoded.indices.to_numpy(), encoded.dictionary


def by_common_name(catalog: Catalog, names: Sequence[str]) -> Ints:
    """Return, as scenes x `names`, the row that has a name as a common name or as `clear`.

    The entry is -1 where no row has, and where the scene has an asset of that very name.
    """
    numbers, scenes = scene_numbers(catalog)
    table = np.full((len(scenes), len(names)), -1)
    if (assets := catalog.column("asset")) is None:
        return table
    real = ~missing_assets(catalog) & assets.is_valid().to_numpy()
    slots = pc.index_in(assets, pa.array(names, pa.string())).fill_null(-1).to_numpy()
    literal, lacking = real & (slots >= 0), np.ones(table.shape, bool)
    lacking[numbers[literal], slots[literal]] = False
    rows = np.flatnonzero(real & lacking.any(axis=1)[numbers])
    rows = rows[np.argsort(numbers[rows], kind="stable")]
    # Most scenes of a job have the same assets, so each distinct set is searched once.
    find = functools.lru_cache(maxsize=1024)(band_names.find)
    described = zip(numbers[rows].tolist(), rows.tolist(), _named(catalog, rows), strict=True)
    for scene, group in itertools.groupby(described, lambda each: each[0]):
        own = [(row, named) for _, row, named in group if named[1]]
        candidates = tuple(named for _, named in own)
        for slot, name in enumerate(names):
            if lacking[scene, slot] and (found := find(name, candidates)):
                table[scene, slot] = own[found.position][0]
    return table


def _named(catalog: Catalog, rows: Ints) -> Iterator[tuple[str, BandNames]]:
    """Yield the asset's name and the band names of each of these rows."""
    columns = [name for name in ("asset", "uri", "band_names") if catalog.column(name) is not None]
    for batch in catalog.objects.select(columns).take(rows).to_batches(_BATCH_ROWS):
        for row in batch.to_pylist():
            asset = row["asset"]
            yield asset, band_names.of_asset(asset, row["uri"], row.get("band_names"))


def with_assets(catalog: Catalog, wanted: Sequence[str]) -> Catalog:
    """Return the rows that the wanted names stand for, or raise InputError if one has none."""
    if (assets := catalog.column("asset")) is None:
        return catalog
    available = assets.unique().drop_null().to_pylist()
    common = by_common_name(catalog, wanted)
    found = {*available, *itertools.compress(wanted, (common >= 0).any(axis=0))}
    if absent := [name for name in wanted if name not in found]:
        raise InputError(
            f"no selected object is the asset {', '.join(absent)}; "
            f"the assets are {', '.join(available)}{band_names.advice(absent, available)}"
        )
    keep = np.array(pc.is_in(assets, pa.array(wanted)), bool)
    keep[common[common >= 0]] = True
    return catalog.filter(keep)
