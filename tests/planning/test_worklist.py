import pyarrow as pa
import pytest
import shapely

import rasterbatch
from rasterbatch.planning import join
from rasterbatch_workers.core.packed import PackedGeometries
from tests.support.rasters import CRS, fields, geotiff, noise, rows, square

RECT = {"col_off": 0, "row_off": 0, "width": 4, "height": 4}


def listed(*source, **options):
    return {unit["uri"]: unit["windows"] for unit in rasterbatch.list_units(*source, **options)}


def write(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(geotiff(noise()))


def test_shards_are_a_partition_that_seeds_and_new_objects_do_not_move():
    uris = [f"/archive/{number % 7}/{number}.tif" for number in range(300)]

    shards = [listed(manifest=uris, shard=(index, 3)) for index in range(3)]

    assert sorted(uri for shard in shards for uri in shard) == sorted(uris)
    assert min(map(len, shards)) > 70
    fewer = listed(manifest=uris[:150], shard="1/3", seed=5)
    assert fewer.keys() == shards[1].keys() & set(uris[:150])


def test_a_shard_with_nothing_to_do_succeeds(tmp_path):
    write(tmp_path, "in/a.tif")

    done = [rasterbatch.run(tmp_path / "in", out=tmp_path / "out", shard=(i, 2)) for i in (0, 1)]

    assert sorted(record["objects"]["ok"] for record in done) == [0, 1]


def test_a_scene_that_lacks_an_asset_is_reported_and_the_rest_are_done(tmp_path):
    write(tmp_path / "in", "s1_red.tif", "s1_nir.tif", "s2_red.tif")
    job = {"template": "{name}_{asset}.tif", "expr": "d=nir-red"}

    record = rasterbatch.run(tmp_path / "in", out=tmp_path / "out", **job)

    assert (record["objects"]["ok"], record["objects"]["missing"]) == (2, 1)
    assert [row["name"] for row in rows(tmp_path / "out")] == ["s1"]
    assert [row["uri"] for row in rows(tmp_path / "out", "failures")] == [
        str(tmp_path / "in/s2_nir.tif")
    ]


def test_a_window_with_a_uri_goes_to_that_object_and_one_without_to_all(tmp_path):
    write(tmp_path, "a.tif", "b.tif", "c.tif")
    named = [{**RECT, "uri": uri} for uri in ("a.tif", "a.tif", str(tmp_path / "b.tif"))]
    a, b, c = (str(tmp_path / name) for name in ("a.tif", "b.tif", "c.tif"))

    assert listed(tmp_path, windows=named) == {a: 2, b: 1}
    assert listed(tmp_path, windows=[*named, {**RECT, "uri": None}]) == {a: 3, b: 2, c: 1}


def test_an_id_in_the_template_pairs_each_object_with_its_own_field(tmp_path):
    write(tmp_path / "in", "east/1.tif", "west/1.tif", "sold/1.tif")
    job = fields(east=square(8, 0, 3), west=square(0, 0, 2))

    rasterbatch.run(tmp_path / "in", out=tmp_path / "out", template="{id}/*.tif", **job)

    found = [(row["uri"].split("/")[-2], row["id"], row["count"]) for row in rows(tmp_path / "out")]
    assert found == [("east", "east", 9), ("west", "west", 4)]


def test_40_wanted_of_10000_means_40_opens(bucket, tmp_path):
    keys = [f"{number}.tif" for number in range(10_000)]
    wanted = keys[::250]
    bucket.put_many(wanted, geotiff(noise()))
    here, elsewhere = shapely.box(14, 45, 16, 46), shapely.box(20, 45, 21, 46)
    features = [
        {
            "type": "Feature",
            "properties": {"uri": bucket.uri(key)},
            "geometry": shapely.geometry.mapping(elsewhere if number % 250 else here),
        }
        for number, key in enumerate(keys)
    ]

    record = rasterbatch.run(manifest=features, out=tmp_path, **fields(a=square(0, 0, 4)))

    assert sorted(r.key for r in bucket.log() if r.kind == "get") == sorted(wanted)
    assert (record["objects"]["ok"], record["objects"]["unneeded"]) == (40, 9960)


@pytest.mark.parametrize("footprints", [True, False])
def test_fields_that_touch_nothing_are_an_error_naming_both_extents(tmp_path, footprints):
    write(tmp_path, "in/a.tif")
    manifest = tmp_path / "manifest.parquet"
    rasterbatch.build_manifest(
        tmp_path / "in", out=manifest, level="bounds" if footprints else "stat"
    )

    with pytest.raises(rasterbatch.InputError) as raised:
        rasterbatch.run(manifest=manifest, out=tmp_path / "out", **fields(a=square(9000, 0, 4)))

    ours, theirs = str(raised.value).split("rasters span")
    assert "590000" in ours
    assert CRS in ours
    assert all(word in theirs for word in (("15", "EPSG:4326") if footprints else ("500000", CRS)))


def test_counting_on_a_sample_of_the_fields_never_drops_a_touched_footprint(monkeypatch):
    monkeypatch.setattr(join, "MAX_EXACT_PAIRS", 10)
    points = PackedGeometries.of([shapely.points([(0.5, 0.5)] * 500 + [(2.5, 0.5)])])
    boxes = [shapely.box(left, 0, left + 1, 1).wkb for left in (0, 2, 4)]

    counts = join.fields_to_footprints(pa.chunked_array([[*boxes, None]]), points).counts

    assert (counts > 0).tolist() == [True, True, False, True]


def test_a_stream_counts_a_lacking_asset_as_missing(tmp_path):
    write(tmp_path, "s1_red.tif", "s1_nir.tif", "s2_red.tif")
    job = {"template": "{name}_{asset}.tif", "expr": "d=nir-red"}

    assert len(list(rasterbatch.iter_windows(tmp_path, **job))) == 1
    with pytest.raises(rasterbatch.ObjectError, match="lacks the asset nir"):
        list(rasterbatch.iter_windows(tmp_path, max_missing=0, **job))


@pytest.fixture
def items_with_one_dem(tmp_path):
    write(tmp_path / "in", "s1_red.tif", "s2_red.tif", "all_dem.tif")
    return [
        {
            "type": "Feature",
            "id": name,
            "geometry": None,
            "properties": {"datetime": "2024-06-01T00:00:00Z"},
            "assets": {
                "red": {"href": str(tmp_path / f"in/{name}_red.tif")},
                "dem": {"href": str(tmp_path / "in/all_dem.tif")},
            },
        }
        for name in ("s1", "s2", "s2")
    ]


@pytest.mark.parametrize("job", [{"where": "dem>0"}, {"expr": "d=red-dem", "assets": "red"}])
def test_an_object_that_scenes_share_is_read_with_each(items_with_one_dem, tmp_path, job):
    record = rasterbatch.run(manifest=items_with_one_dem, out=tmp_path / "out", **job)
    again = rasterbatch.run(manifest=items_with_one_dem, out=tmp_path / "out", **job)

    assert [row["scene"] for row in rows(tmp_path / "out")] == ["s1", "s2"]
    assert (record["objects"]["missing"], again["objects"]["ok"]) == (0, 0)


@pytest.mark.parametrize(
    "job", [{}, {"template": "{name}_{asset}.tif"}, {"template": "{name}.tif"}]
)
def test_an_object_that_scenes_share_is_one_unit_on_its_own(items_with_one_dem, tmp_path, job):
    units = rasterbatch.list_units(manifest=items_with_one_dem, **job)

    assert sorted(unit["uri"] for unit in units) == sorted(map(str, tmp_path.glob("in/*")))


def test_a_shared_object_is_not_ruled_out_by_the_outline_of_one_item(items_with_one_dem, tmp_path):
    for item, west in zip(items_with_one_dem, (100, 14, 14), strict=True):
        item["geometry"] = shapely.box(west, 44, west + 2, 46).__geo_interface__

    units = listed(manifest=items_with_one_dem, **fields(a=square(0, 0, 4)))

    assert units.keys() == {str(tmp_path / "in" / name) for name in ("all_dem.tif", "s2_red.tif")}


@pytest.mark.parametrize("end", [None, "2024-05-31"])
def test_a_shared_object_cannot_name_its_scenes(items_with_one_dem, end):
    items_with_one_dem[0]["properties"]["datetime"] = "2024-05-01T00:00:00Z"

    with pytest.raises(rasterbatch.InputError, match=r"first asset, dem, .* begin --assets"):
        listed(manifest=items_with_one_dem, expr="d=red-dem", end=end)


def test_a_shared_object_stays_in_its_scenes_when_built_or_reconciled(items_with_one_dem, tmp_path):
    source, built, corrected = (tmp_path / name for name in ("in", "a.parquet", "b.parquet"))
    rasterbatch.build_manifest(manifest=items_with_one_dem, out=built, level="index")

    found = rasterbatch.reconcile_manifest(source, manifest=built, out=corrected)

    assert not any(found["counts"].values())
    for manifest in (built, corrected):
        assert len(listed(manifest=manifest, where="dem>0")) == 2


def test_scenes_that_all_lack_an_asset_fail_the_run(tmp_path):
    write(tmp_path / "in", "s1_red.tif", "s2_nir.tif")
    job = {"template": "{name}_{asset}.tif", "expr": "d=nir-red"}

    with pytest.raises(rasterbatch.RunFailed, match="2 of 2 object"):
        rasterbatch.run(tmp_path / "in", out=tmp_path / "out", **job)
