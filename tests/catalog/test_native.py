import json
from datetime import UTC, date, datetime
from pathlib import Path

import geopandas
import pyarrow as pa
import pytest
import shapely

from rasterbatch.catalog.discover import discover
from rasterbatch.catalog.manifests import native
from rasterbatch.catalog.manifests.manifest import MISSING_ASSET_SIZE
from rasterbatch.catalog.manifests.reader import read_manifest
from rasterbatch.catalog.model import COLUMNS, Catalog
from rasterbatch.catalog.selection import Selection
from rasterbatch_workers.core.errors import InputError
from tests.inputs.loading import saved, with_store

EXTENSIONS = pytest.mark.parametrize("extension", ["parquet", "json"])
MOMENT = datetime(2024, 6, 1, 10, 0, 0, 5000, UTC)
FULL = {
    "uri": 's3://b/p/é "1".tif',
    "size": 12,
    "etag": "abc",
    "modified": MOMENT,
    "sidecars": [{"uri": 's3://b/p/é "1".tif.msk', "etag": None}],
    "geometry": shapely.box(5, 52, 6, 53).wkb,
    "crs": "EPSG:32631",
    "layout": b"\0\xff",
    "scene": "one",
    "asset": "red",
    "field": "007",
    "time": MOMENT,
    "start": MOMENT,
    "end": MOMENT,
    "scale": [1e-4],
    "offset": [-0.1],
    "nodata": [float("-inf"), None, 0.1],
    "band_names": ["red", None],
    "offset_doubt": "why",
    "signer": "planetary-computer",
    "platform": "sentinel-2a",
    "tile": "MGRS-31UFT",
    "processed": MOMENT,
}
CARRIED = {"datetime": [MOMENT, None], "date": [date(2024, 6, 1), None], "size": ["S", "M"]}


def example():
    objects = pa.Table.from_pylist([FULL, {"uri": "s3://b/p/2.tif"}], pa.schema(COLUMNS))
    return Catalog(objects, {name: pa.chunked_array([v]) for name, v in CARRIED.items()})


def write(path, catalog, level="index", outputs=False):
    how = {"source": "s3://b/p", "glob": "*.tif", "template": None, "outputs": outputs}
    return saved(path, native.encode_manifest(catalog, uri=str(path), level=level, **how))


def read(path):
    return with_store(read_manifest, Selection(manifest=str(path)))


@EXTENSIONS
def test_every_column_survives_a_round_trip(tmp_path, extension):
    assert FULL.keys() == COLUMNS.keys()
    assert read(write(tmp_path / f"m.{extension}", example())).catalog == example()


@EXTENSIONS
def test_version_1_can_always_be_opened(extension):
    manifest = read(Path(__file__).with_name("golden") / f"version-1.{extension}")

    first = manifest.catalog.objects.to_pylist()[0]
    assert len(first) == 15
    assert first.items() <= FULL.items()
    assert pa.table(manifest.catalog.extra_columns).to_pydict() == CARRIED
    assert (manifest.level, manifest.source, manifest.glob) == ("index", "s3://b/p", "*.tif")


@EXTENSIONS
def test_level_keys_stores_only_what_values_and_access_depend_on(tmp_path, extension):
    catalog = read(write(tmp_path / f"m.{extension}", example(), "keys")).catalog

    declared = ["scale", "offset", "nodata", "band_names", "offset_doubt"]
    expected = ["uri", "sidecars", *declared, "signer", "platform", "tile", "processed"]
    assert (catalog.objects.column_names, catalog.extra_columns) == (expected, {})


@EXTENSIONS
@pytest.mark.parametrize("count", [0, 70_000])
def test_empty_and_long_manifests_round_trip(tmp_path, extension, count):
    objects = pa.table({"uri": pa.array([f"s3://b/{n}.tif" for n in range(count)], pa.string())})

    path = write(tmp_path / f"m.{extension}", Catalog(objects, {}))

    assert read(path).catalog.objects == objects


def test_reformatted_json_is_still_read(tmp_path):
    path = Path(write(tmp_path / "m.json", example()))

    saved(path, json.dumps(json.loads(path.read_bytes()), indent=2, sort_keys=True))

    assert read(path).catalog == example()


def test_footprints_make_it_geoparquet(tmp_path):
    frame = geopandas.read_parquet(write(tmp_path / "m.parquet", example()))

    assert (frame.crs, frame.geometry[0].bounds) == ("OGC:CRS84", (5, 52, 6, 53))


@EXTENSIONS
def test_a_later_version_is_refused(tmp_path, monkeypatch, extension):
    with monkeypatch.context() as later:
        later.setattr(native, "FORMAT_VERSION", 2)
        path = write(tmp_path / f"m.{extension}", example())

    with pytest.raises(InputError, match=r"format version 2 .* upgrade rasterbatch"):
        read(path)


def test_other_extensions_are_refused():
    with pytest.raises(InputError, match=r"\.parquet or \.json"):
        native.check_manifest_name("s3://b/m.csv")


def test_a_manifest_of_outputs_gives_a_job_only_its_rasters(tmp_path):
    objects = pa.table({"uri": ["s3://b/p/chip.tif", "s3://b/p/results/0.parquet"]})
    path = write(tmp_path / "m.parquet", Catalog(objects, {}), outputs=True)

    assert len(read(path).catalog) == 2
    assert len(with_store(discover, Selection(manifest=path)).catalog) == 1


def test_level_keys_leaves_out_the_assets_that_items_lack(tmp_path):
    objects = pa.table({"uri": ["s3://b/p/red.tif", "one#nir"], "size": [None, MISSING_ASSET_SIZE]})

    catalog = read(write(tmp_path / "m.json", Catalog(objects, {}), "keys")).catalog

    assert catalog.objects["uri"].to_pylist() == ["s3://b/p/red.tif"]
