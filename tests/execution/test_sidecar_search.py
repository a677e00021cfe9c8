"""Under a plain list of keys, the objects whose result a sidecar could change are probed."""

import numpy as np
import pytest

import rasterbatch
from tests.pixels.test_scenes import item
from tests.storage.test_urls import NODATA_9
from tests.support.rasters import TILED, geotiff, large, rows

PIXELS = np.array([[[9, 9], [1, 3]]], "uint8")
SAMPLE = 10


def plain_list(bucket, data, count=12):
    """Return the objects' URIs, of which the last is beyond the sample."""
    keys = [f"{number}.tif" for number in range(count)]
    bucket.put_many(keys, data)
    return [unit["uri"] for unit in rasterbatch.list_units(manifest=[*map(bucket.uri, keys)])]


def add_sidecar(bucket, uri):
    bucket.put(uri.rpartition("/")[2] + ".aux.xml", NODATA_9)


def counts(out):
    return {row["uri"]: row["count"] for row in rows(out)}


@pytest.mark.parametrize("way", [{}, {"reader": "gdal"}, {"cache": True}, {"processes": 1}])
@pytest.mark.parametrize("size", ["small", "large"])
def test_a_sidecar_that_the_sample_misses_is_found(bucket, tmp_path, way, size):
    pixels = PIXELS if size == "small" else large()
    uris = plain_list(bucket, geotiff(pixels, **TILED), count=7)
    add_sidecar(bucket, uris[-1])
    options = {"cache": tmp_path / "cache"} if "cache" in way else way

    record = rasterbatch.run(manifest=uris, out=tmp_path / "out", **options)

    expected = dict.fromkeys(uris, pixels.size) | {uris[-1]: np.count_nonzero(pixels != 9)}
    assert counts(tmp_path / "out") == expected
    assert (record["requests"], bucket.counts()["list"]) == (bucket.counts(), 0)
    assert (record["with_sidecars"], sum(record["opened"].values())) == (1, 7)


def test_a_manifest_that_is_built_from_the_list_knows_that_sidecar(bucket, tmp_path):
    uris = plain_list(bucket, geotiff(PIXELS))
    add_sidecar(bucket, uris[-1])
    rasterbatch.build_manifest(manifest=uris, out=tmp_path / "index.parquet", level="index")

    rasterbatch.run(manifest=tmp_path / "index.parquet", out=tmp_path / "out")

    assert counts(tmp_path / "out") == dict.fromkeys(uris, 4) | {uris[-1]: 2}


@pytest.mark.parametrize(
    ("profile", "options", "heads"),
    [
        ({}, {}, SAMPLE + 2 * 12),
        ({"nodata": 0}, {}, SAMPLE),
        ({}, {"nodata": 0}, SAMPLE),
        ({}, {"probe_sidecars": False}, 0),
        ({"nodata": 0}, {"probe_sidecars": True}, 2 * 12),
    ],
)
def test_only_objects_without_nodata_cost_probes(bucket, tmp_path, profile, options, heads):
    uris = plain_list(bucket, geotiff(PIXELS, **profile))

    rasterbatch.run(manifest=uris, out=tmp_path, **options)

    assert bucket.counts() == {"list": 0, "head": heads, "get": 12, "put": 0, "delete": 0}


def test_an_asset_that_only_the_condition_uses_is_not_probed(bucket, tmp_path):
    keys = [f"{number}_{asset}.tif" for number in range(12) for asset in ("red", "scl")]
    uris = [bucket.put(key, geotiff(PIXELS, nodata=0 if "red" in key else None)) for key in keys]

    rasterbatch.run(manifest=uris, template="{n}_{asset}.tif", where="scl > 1", out=tmp_path)

    assert bucket.counts()["head"] == SAMPLE


def test_the_assets_of_stac_items_are_not_probed(bucket, tmp_path):
    uris = plain_list(bucket, geotiff(PIXELS))

    rasterbatch.run(manifest=[item({"a": uri}) for uri in uris], out=tmp_path)

    assert bucket.counts()["head"] == SAMPLE
