"""Under --per, scenes fall in the right period, and later runs redo only what they must."""

from datetime import date
from functools import partial

import numpy as np
import pytest
import shapely
from rasterio.transform import from_origin

import rasterbatch
from rasterbatch_workers.core.periods import Periods
from tests.support.rasters import (
    NORTH,
    PIXEL,
    WEST,
    edited,
    fields,
    geotiff,
    large,
    noise,
    rows,
    square,
)

TILES = {"a": 0, "b": 32}
FIELDS = fields(west=square(2, 2, 4), across=square(30, 8, 4), east=square(50, 2, 4))


def tile(left, seed=0, pixels=None, shift=0.0):
    transform = from_origin(WEST + (left + shift) * PIXEL, NORTH, PIXEL, PIXEL)
    return geotiff(noise(seed) if pixels is None else pixels, transform=transform)


def put_day(bucket, day):
    for name, left in TILES.items():
        bucket.put(f"in/2024-06-{day:02}_{name}.tif", tile(left, seed=day * 100 + left))


def job(bucket, **options):
    return {"source": bucket.uri("in"), "template": "{date}_{tile}.tif", **FIELDS, **options}


def values(out):
    return sorted(
        (row["id"], row["date"], row["count"], round(row["mean"], 6), row["scenes"])
        for row in rows(out)
    )


def clean(tmp_path, options):
    rasterbatch.run(out=tmp_path / "clean", overwrite=True, **options)
    return values(tmp_path / "clean")


def read_keys(bucket):
    return {r.key for r in bucket.log() if r.kind == "get" and r.key.startswith("in/")}


@pytest.mark.parametrize(
    ("name", "firsts"),
    [
        ("day", ["2024-02-29", "2024-03-10", "2024-12-31"]),
        ("week", ["2024-02-26", "2024-03-04", "2024-12-30"]),
        ("dekad", ["2024-02-21", "2024-03-01", "2024-12-21"]),
        ("month", ["2024-02-01", "2024-03-01", "2024-12-01"]),
        ("year", ["2024-01-01"] * 3),
        ("10D", ["2024-02-20", "2024-03-01", "2024-12-26"]),
        ("all", ["2024-03-01"] * 3),
    ],
)
def test_each_day_has_its_periods_first_day(name, firsts):
    days = np.array(["2024-02-29", "2024-03-10", "2024-12-31"], "datetime64[D]")

    assert Periods.parse(name, date(2024, 3, 1)).first_days(days).astype(str).tolist() == firsts


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"per": "fortnight"}, "must be scene, day"),
        ({"per": "0d"}, "must be scene, day"),
        ({"per": "10d"}, "counts from --start"),
        ({"composite": "max"}, "goes with --per"),
        ({"per": "day", "template": None}, "needs dates"),
        (
            {"per": "day", "fields": None, "fields_crs": None, "id_column": None},
            "goes with --fields",
        ),
    ],
)
def test_a_period_that_cannot_be_formed_is_refused(bucket, tmp_path, options, message):
    put_day(bucket, 1)

    with pytest.raises(rasterbatch.InputError, match=message):
        rasterbatch.run(out=tmp_path, **job(bucket) | options)


@pytest.mark.parametrize(("longitude", "day"), [(175, 2), (15, 1), (-175, 1)])
def test_a_day_is_the_local_solar_day(tmp_path, longitude, day):
    transform = from_origin(longitude, 1, 0.01, 0.01)
    (tmp_path / "20240601T223000.tif").write_bytes(
        geotiff(noise(), crs="EPSG:4326", transform=transform)
    )
    field = fields(a=shapely.box(longitude + 0.1, 0.8, longitude + 0.2, 0.9)) | {
        "fields_crs": "EPSG:4326"
    }

    rasterbatch.run(tmp_path, template="{date}.tif", per="day", out=tmp_path / "out", **field)

    assert [row["date"] for row in rows(tmp_path / "out")] == [date(2024, 6, day)]


def test_the_hours_of_a_world_map_count_to_each_fields_own_day(tmp_path):
    for hour in (0, 6, 12, 18):
        ones = np.ones((1, 18, 36), "uint8")
        data = geotiff(ones, crs="EPSG:4326", transform=from_origin(-180, 90, 10, 10))
        (tmp_path / f"20240602T{hour:02}0000.tif").write_bytes(data)
    places = {"peru": -75, "ghana": 5, "java": 105}
    named = fields(**{name: shapely.box(x - 4, 1, x + 4, 9) for name, x in places.items()})

    rasterbatch.run(
        tmp_path,
        template="{date}.tif",
        per="day",
        composite="sum",
        out=tmp_path / "out",
        **named | {"fields_crs": "EPSG:4326"},
    )

    sums = {(row["id"], row["date"].day): row["mean"] for row in rows(tmp_path / "out")}
    assert sums == {("peru", 1): 1, ("peru", 2): 3, ("ghana", 2): 4, ("java", 2): 3, ("java", 3): 1}


def test_a_late_scene_named_alone_redoes_only_its_period_and_its_fields(bucket, tmp_path):
    for day in (1, 2, 20):
        put_day(bucket, day)
    options = job(bucket, per="dekad")
    rasterbatch.run(out=tmp_path / "out", **options)
    bucket.put("in/2024-06-03_b.tif", tile(32, seed=7))
    bucket.clear_log()

    record = rasterbatch.run(out=tmp_path / "out", manifest=["2024-06-03_b.tif"], **options)

    assert record["rows"] == 2
    assert not any("06-20" in key for key in read_keys(bucket))
    assert values(tmp_path / "out") == clean(tmp_path, options)


def test_a_second_run_opens_nothing_even_without_footprints(bucket, tmp_path):
    put_day(bucket, 1)
    rasterbatch.run(out=tmp_path, **job(bucket, per="day"))
    bucket.clear_log()

    record = rasterbatch.run(out=tmp_path, **job(bucket, per="day"))

    assert (read_keys(bucket), record["objects"]["skipped"]) == (set(), 2)


def test_periods_of_some_days_count_from_the_first_runs_start(bucket, tmp_path):
    for day in (2, 3, 4):
        put_day(bucket, day)

    for day in (2, 3, 4):
        rasterbatch.run(
            out=tmp_path, **job(bucket, per="2d", start=f"2024-06-0{day}", end=f"2024-06-0{day}")
        )

    assert [(row[1].day, len(row[4])) for row in values(tmp_path) if row[0] == "west"] == [
        (2, 2),
        (4, 1),
    ]


def test_a_tile_that_cannot_be_placed_holds_back_only_its_period(bucket, tmp_path):
    put_day(bucket, 1)
    put_day(bucket, 2)
    bucket.put("in/2024-06-02_b.tif", b"not a raster")
    options = job(bucket, per="day")

    with pytest.raises(rasterbatch.RunFailed):
        rasterbatch.run(out=tmp_path / "out", **options)
    assert {row["date"].day for row in rows(tmp_path / "out")} == {1}
    put_day(bucket, 2)
    rasterbatch.run(out=tmp_path / "out", **options)

    assert values(tmp_path / "out") == clean(tmp_path, options)
    assert rows(tmp_path / "out", "failures") == []


def test_runs_that_a_budget_stops_add_up_to_a_clean_run(bucket, tmp_path):
    for day in range(1, 7):
        put_day(bucket, day)
    rasterbatch.build_manifest(bucket.uri("in"), out=tmp_path / "m.parquet", level="bounds")
    options, stops = job(bucket, per="day", manifest=tmp_path / "m.parquet", concurrency=1), 0

    for _ in range(10):
        try:
            rasterbatch.run(out=tmp_path / "out", max_requests=5, **options)
            break
        except rasterbatch.BudgetSpent:
            stops += 1

    assert 1 < stops < 9
    assert values(tmp_path / "out") == clean(tmp_path, options)


@pytest.mark.parametrize("side", [32, 1024], ids=["fetched-whole", "by-blocks"])
def test_fields_across_abutting_tiles_cost_no_more_requests_than_a_run_per_scene(
    bucket, tmp_path, side
):
    for number in range(3):
        pixels = noise(number) if side == 32 else large(number)
        transform = from_origin(WEST + number * side * PIXEL, NORTH, PIXEL, PIXEL)
        blocks = {"tiled": True, "blockxsize": 256, "blockysize": 256} if side > 32 else {}
        bucket.put(f"in/{number}.tif", geotiff(pixels, transform=transform, **blocks))
    corners = [
        (col, row) for col in range(side // 2 - 2, 3 * side - 4, side // 2) for row in (1, side - 9)
    ]
    options = fields(**{f"f{col}-{row}": square(col, row, 4) for col, row in corners})
    rasterbatch.build_manifest(bucket.uri("in"), out=tmp_path / "m.parquet", level="bounds")
    options |= {"manifest": tmp_path / "m.parquet"}

    by_scene, whole = (
        rasterbatch.run(out=tmp_path / per, per=per, **options) for per in ("scene", "all")
    )

    assert whole["requests"]["get"] <= 1.15 * by_scene["requests"]["get"]
    assert [row["count"] for row in rows(tmp_path / "all")] == [16] * len(corners)


def test_joined_units_keep_each_field_on_its_own_lattice(bucket, tmp_path):
    for number, shift in enumerate((0, 0.5, 0)):
        data = tile(number * 30, seed=number, shift=shift)
        bucket.put(f"in/{number}.tif", data)
        (tmp_path / f"{number}.tif").write_bytes(data)
    options = fields(**{f"f{col}": square(col + 0.3, 3, 4.4) for col in range(1, 86, 3)}) | {
        "per": "all"
    }

    rasterbatch.run(bucket.uri("in"), out=tmp_path / "joined", **options)
    rasterbatch.run(tmp_path, glob="?.tif", out=tmp_path / "apart", **options)

    assert [row[:4] for row in values(tmp_path / "joined")] == [
        row[:4] for row in values(tmp_path / "apart")
    ]


def test_a_missing_scene_holds_back_only_its_fields_until_it_is_back(tmp_path):
    items = []
    for day in (1, 6, 11):
        for name, left in {"a": 0, "b": 200}.items():
            path = tmp_path / f"2024-06-{day:02}_{name}.tif"
            path.write_bytes(tile(left, seed=day))
            items.append(path)
    manifest = tmp_path / "scenes.parquet"
    template = "{date}_{tile}.tif"
    rasterbatch.build_manifest(str(tmp_path), out=manifest, template=template, level="bounds")
    options = {"manifest": manifest, "per": "month"}
    options |= fields(west=square(2, 2, 4), east=square(210, 2, 4))
    items[2].rename(tmp_path / "away")
    for missing in (3, 1):
        record = rasterbatch.run(out=tmp_path / "out", **options)
        assert (record["status"], record["objects"]["missing"]) == ("ok", missing)
        assert [row["id"] for row in rows(tmp_path / "out")] == ["east"]
        assert any("gets no new row for that period" in each for each in record["warnings"])
    (tmp_path / "away").rename(items[2])
    rasterbatch.run(out=tmp_path / "out", **options)
    assert values(tmp_path / "out") == clean(tmp_path, options)


def test_version_ten_of_a_scene_is_preferred_to_version_nine(tmp_path):
    for version in (9, 10):
        pixels = np.full_like(noise(0), version)
        (tmp_path / f"2024-06-01_a_{version}.tif").write_bytes(tile(0, pixels=pixels))
    options = {"template": "{date}_{tile}_{version}.tif", **fields(west=square(2, 2, 4))}
    rasterbatch.run(str(tmp_path), out=tmp_path / "out", per="day", **options)
    assert {row["mean"] for row in rows(tmp_path / "out")} == {10}


def test_areas_of_several_dates_are_those_of_the_latest_classes(tmp_path):
    for day, value in ((1, 10), (2, 30)):
        pixels = np.full_like(noise(0), value)
        (tmp_path / f"2024-06-0{day}_a.tif").write_bytes(tile(0, pixels=pixels))
    options = {"template": "{date}_{tile}.tif", **fields(west=square(2, 2, 4))}
    rasterbatch.run(str(tmp_path), out=tmp_path / "out", per="all", stats="class_area", **options)
    assert [each["value"] for each in rows(tmp_path / "out")[0]["class_area"]] == [30]


def test_bands_described_in_another_order_are_not_blended(tmp_path):
    for day, names in ((1, ("red", "nir")), (2, ("nir", "red"))):
        describe = partial(lambda own, raster: setattr(raster, "descriptions", own), names)
        data = edited(geotiff(noise(0, (2, 16, 16))), describe)
        (tmp_path / f"2024-06-0{day}_a.tif").write_bytes(data)
    options = {"template": "{date}_{tile}.tif", **fields(west=square(2, 2, 4))}
    with pytest.raises(rasterbatch.RunFailed, match="name the bands by their descriptions"):
        rasterbatch.run(str(tmp_path), out=tmp_path / "out", per="month", **options)
