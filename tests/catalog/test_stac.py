import json
from datetime import UTC, datetime

import numpy as np
import pytest
import shapely

import rasterbatch
from rasterbatch.catalog.discover import discover
from rasterbatch.catalog.selection import Selection
from rasterbatch_workers.core.errors import InputError
from tests.inputs.loading import saved, with_store
from tests.support import rasters

CORRECTED = "earthsearch:boa_offset_applied"
ITEM_TIME = datetime(2024, 6, 1, 10, tzinfo=UTC)


def item(name="one", assets=None, collection="c", outline=None, **properties):
    return {
        "type": "Feature",
        "id": name,
        "collection": collection,
        "geometry": outline and outline.__geo_interface__,
        "properties": {"datetime": "2024-06-01T10:00:00Z", **properties},
        "assets": assets or {"red": {"href": f"s3://b/{collection}/{name}/red.tif"}},
    }


def found(manifest, *assets, **filters):
    return with_store(discover, Selection(manifest=manifest, assets=assets, **filters)).catalog


def rows(manifest, *assets, **filters):
    return found(manifest, *assets, **filters).objects.to_pylist()


@pytest.mark.parametrize(
    ("name", "scenes", "objects"),
    [
        ("stac-geoparquet/sentinel-2-l2a-pc.json", 4, 64),
        ("stac-geoparquet/naip.parquet", 5, 5),
        ("odc-stac/site1-20200606-tall-strip-africa.geojson", 9, 144),
        ("odc-stac/S2A_28QCH_20200714_0_L2A.json", 1, 16),
        ("pystac/sample-item-collection.json", 10, 150),
    ],
)
def test_real_catalogues_give_their_rasters_with_footprints_and_times(
    shared_data, name, scenes, objects
):
    catalog = found(str(shared_data / name))

    assert (len(catalog.objects["scene"].unique()), len(catalog)) == (scenes, objects)
    assert (
        catalog.objects["geometry"].null_count == catalog.extra_columns["datetime"].null_count == 0
    )


@pytest.mark.parametrize(
    ("name", "endings", "scale", "offset"),
    [
        ("stac-geoparquet/sentinel-2-l2a-pc.json", ("B08_10m.tif", "B04_10m.tif"), 1e-4, -0.1),
        ("odc-stac/site2-2020_jun_jul-35MNM.geojson", ("B08_10m.tif", "B04_10m.tif"), 1e-4, 0),
        ("stac-geoparquet/landsat-c2-l2-pc.json", ("SR_B5.TIF", "SR_B4.TIF"), 2.75e-5, -0.2),
    ],
)
def test_common_names_find_bands_and_their_physical_values(
    shared_data, name, endings, scale, offset
):
    nir, red = rows(str(shared_data / name), "nir", "RED")[:2]

    for row, asset, ending in zip((nir, red), ("nir", "RED"), endings, strict=True):
        assert (row["asset"], row["uri"].endswith(ending)) == (asset, True)
        assert (row["scale"], row["offset"], row["nodata"]) == ([scale], [offset], [0])


def test_quality_bands_of_sentinel_2_are_never_scaled(shared_data):
    path = str(shared_data / "stac-geoparquet/sentinel-2-l2a-pc.json")

    catalog = found(path, "SCL", "AOT", "WVP", "visual")

    assert catalog.column("scale") is catalog.column("offset") is None


@pytest.mark.parametrize(
    ("collection", "href", "baseline", "corrected", "declared", "offset"),
    [
        ("sentinel-2-l2a", "s3://sentinel-cogs/B04.tif", "05.11", True, -0.1, 0),
        ("sentinel-2-l2a", "s3://sentinel-cogs/B04.tif", "05.11", False, -0.1, None),
        ("sentinel-2-l2a", "s3://sentinel-cogs/B04.tif", "03.01", False, 0, 0),
        ("sentinel-2-l2a", "s3://sentinel-s2-l2a/B04.jp2", "05.11", True, -0.1, -0.1),
        ("sentinel-2-c1-l2a", "s3://b/B04.tif", "05.00", None, -0.1, -0.1),
        ("sentinel-s2-l2a-cogs", "s3://b/B04.tif", "04.00", None, None, None),
        ("sentinel-2-l2a", "s3://b/B04.tif", "04.00", None, None, -0.1),
        ("sentinel-2-l2a", "s3://b/B04.tif", "04.00", None, 0, None),
        ("sentinel-2-l2a", "s3://b/B04.tif", None, None, None, None),
    ],
)
def test_the_sentinel_2_offset_is_right_or_in_doubt(
    collection, href, baseline, corrected, declared, offset
):
    asset = {"href": href, "raster:bands": [{"scale": 1e-4, "offset": declared}]}
    properties = {"s2:processing_baseline": baseline, CORRECTED: corrected}

    (row,) = rows([item("S2B", {"red": asset}, collection, **properties)])

    assert row.get("offset") == (None if offset is None else [offset])
    assert ("offset_doubt" in row) == (offset is None)


def test_bands_of_stac_1_1_inherit_from_their_asset():
    bands = [{"eo:common_name": "red", "raster:scale": 2}]
    asset = {"href": "s3://b/a.tif", "bands": bands, "raster:offset": 3, "nodata": "-inf"}

    (row,) = rows([item(assets={"a": asset})], "red")

    assert (row["scale"], row["offset"], row["nodata"]) == ([2], [3], [float("-inf")])


def test_hrefs_resolve_beside_the_item_and_alternates_only_fill_gaps(bucket):
    alternate = {"alternate": {"s3": {"href": "s3://b/alternate.tif"}}}
    main = "https://b.s3.amazonaws.com/main.tif"
    assets = {"a": {"href": "../up/a.tif"}, "b": {"href": main, **alternate}, "c": alternate}

    found_rows = rows(bucket.put("items/one.json", json.dumps(item(assets=assets))))

    expected = [bucket.uri("up/a.tif"), main, "s3://b/alternate.tif"]
    assert [row["uri"] for row in found_rows] == expected


def test_requester_pays_reads_an_asset_at_its_s3_alternate(bucket, tmp_path):
    uri = bucket.put("scene/red.tif", rasters.geotiff(np.full((1, 8, 8), 7, "uint8")))
    behind_a_login = "http://127.0.0.1:9/scene/red.tif"
    assets = {"red": {"href": behind_a_login, "alternate": {"s3": {"href": uri}}}}
    manifest = saved(tmp_path / "item.json", json.dumps(item(assets=assets)))

    rasterbatch.run(manifest=manifest, requester_pays=True, out=tmp_path / "out")

    assert [(row["uri"], row["mean"]) for row in rasters.rows(tmp_path / "out")] == [(uri, 7)]


def test_scenes_are_unique_across_collections_and_repeats_count_once(tmp_path):
    items = [item(), item(), item(collection="d"), item("two")]

    path = saved(tmp_path / "items.jsonl", "\n".join(map(json.dumps, items)))

    assert [row["scene"] for row in rows(path)] == ["c/one", "d/one", "two"]


@pytest.mark.parametrize("filters", [{}, {"glob": "c/**", "source": "s3://b"}])
def test_an_item_that_lacks_an_asset_is_kept_to_be_reported(filters):
    both = {name: {"href": f"s3://b/c/{name}.tif"} for name in ("red", "nir")}

    last = rows([item(assets=both), item("two")], "red", "nir", **filters)[-1]

    assert last == {"uri": "two#nir", "size": -1, "asset": "nir", "scene": "two", "time": ITEM_TIME}


def test_an_asset_that_no_item_has_is_refused_with_those_there_are(shared_data):
    path = str(shared_data / "stac-geoparquet/sentinel-2-l2a-pc.json")

    with pytest.raises(InputError, match=r"no Item has the asset ndvi; .*B04 \(red\)"):
        found(path, "ndvi")
    with pytest.raises(InputError, match="rededge could be any of the assets B05, B06"):
        found(path, "rededge")


def test_a_footprint_across_the_antimeridian_is_split_or_unknown():
    small, vast = shapely.box(179, 0, -179, 1), shapely.box(120, 0, -120, 1)

    split, unknown = rows([item(outline=small), item("two", outline=vast)])

    halves = shapely.box(179, 0, 180, 1) | shapely.box(-180, 0, -179, 1)
    assert shapely.from_wkb(split["geometry"]).equals(halves)
    assert unknown["geometry"] is None


def test_a_malformed_item_is_named():
    with pytest.raises(InputError, match="Item two is not valid STAC"):
        found([item(), item("two", {"red": "a.tif"})])


@pytest.mark.parametrize("form", ["items", "table", "native"])
def test_a_range_of_time_is_selected_if_it_overlaps(tmp_path, form):
    ranges = {
        "before": ("2024-05-08", "2024-05-31"),
        "into": ("2024-05-24", "2024-06-01"),
        "around": ("2024-01-01", "2024-12-31"),
        "out-of": ("2024-06-30", "2024-07-15"),
        "after": ("2024-07-01", "2024-07-16"),
    }
    manifest = [
        item(
            name,
            start_datetime=f"{first}T00:00:00Z",
            end_datetime=f"{last}T23:59:59Z",
            datetime=None if name == "into" else f"{last}T00:00:00Z",
        )
        for name, (first, last) in ranges.items()
    ]
    if form == "table":
        manifest = [
            {"uri": f"s3://b/c/{name}/red.tif", "start_datetime": first, "end_datetime": last}
            for name, (first, last) in ranges.items()
        ]
    elif form == "native":
        manifest = rasterbatch.build_manifest(manifest=manifest, out=tmp_path / "m.json")["uri"]

    units = rasterbatch.list_units(manifest=manifest, start="2024-06-01", end="2024-06-30")

    assert {unit["uri"].split("/")[-2] for unit in units} == {"into", "around", "out-of"}


def test_the_chips_of_an_item_with_a_range_are_selected_by_that_range(tmp_path):
    (tmp_path / "a.tif").write_bytes(rasters.geotiff(rasters.noise()))
    span = {"start_datetime": "2024-05-24T00:00:00Z", "end_datetime": "2024-06-08T00:00:00Z"}
    composite = item(assets={"a": {"href": str(tmp_path / "a.tif")}}, datetime=None, **span)
    manifest = saved(tmp_path / "item.json", json.dumps(composite))
    rasterbatch.run(manifest=manifest, task="chips", grid=32, out=tmp_path / "out")

    chips = tmp_path / "out" / "_manifests" / "outputs.parquet"

    assert len(list(rasterbatch.list_units(manifest=chips, start="2024-06-01"))) == 1
