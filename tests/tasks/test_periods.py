"""--per mosaics the scenes of a pass and composites the passes, as NumPy would."""

import datetime
import itertools
import warnings

import numpy as np
import psutil
import pyproj
import pytest
import rasterio
import shapely
from rasterio.transform import from_origin
from scipy.ndimage import distance_transform_edt

import rasterbatch
from rasterbatch_workers.tasks import period, period_reader
from tests.support.oracle import folder, run, summary, summary_of
from tests.support.rasters import NORTH, TILED, WEST, fields, geotiff, noise, rows, square

SMALL_BLOCKS = TILED | {"blockxsize": 16, "blockysize": 16}
EVERY_STATISTIC = "mean,min,max,std,sum,p10,median,p99,majority,variety,nodata,nan,histogram"
DATED = {"template": "{date}_{tile}.tif"}


def tile(pixels, left=0, top=0, right=None, bottom=None, **profile):
    transform = from_origin(WEST + 10 * left, NORTH - 10 * top, 10, 10)
    part = pixels[:, top:bottom, left:right]
    return geotiff(part, transform=transform, **SMALL_BLOCKS | {"nodata": 0} | profile)


def cutting(pixels, rng):
    """Tiles that abut or overlap, and together cover the pixels."""
    cols, lines = ([0, *sorted(rng.choice(range(5, 75), 2, replace=False)), 80] for _ in "xy")
    return {
        f"t{left}x{top}": tile(pixels, left, top, *np.add((right, bottom), rng.choice([0, 9], 2)))
        for left, right in itertools.pairwise(cols)
        for top, bottom in itertools.pairwise(lines)
    }


def blobs(rng, count=12):
    centres = shapely.points((WEST, NORTH) + rng.random((count, 2)) * (800, -800))
    shapes = shapely.buffer(centres, rng.uniform(10, 250, count))
    return fields(all=square(-3, -3, 90), **{f"f{n}": shape for n, shape in enumerate(shapes)})


def windows(source, **options):
    return {window.id: window for window in rasterbatch.iter_windows(source, **options)}


def same(found, expected):
    return np.array_equal(
        *(np.ma.filled(np.ma.asarray(each).astype(float), np.nan) for each in (found, expected)),
        equal_nan=True,
    )


@pytest.fixture
def little_room(monkeypatch):
    """Make a few hundred pixels fill a section, the stack's memory and the room for gaps."""
    reader = period_reader.PeriodReader

    def cramped(target, *arguments, method, section_bytes):
        target = target._replace(waiting_bytes=2000)
        return reader(target, *arguments, method=method, section_bytes=6000)

    monkeypatch.setattr(period, "PeriodReader", cramped)
    monkeypatch.setattr("rasterbatch_workers.tasks.stats._PATCH_VALUES", 2**10)


@pytest.mark.parametrize("seed", range(6))
def test_any_cutting_into_tiles_gives_the_statistics_of_the_whole(tmp_path, request, seed):
    rng = np.random.default_rng(seed)
    pixels = noise(seed, (2, 80, 80)) % 50
    (tmp_path / "whole.tif").write_bytes(tile(pixels))
    rule = ("centre", "all-touched", "coverage")[seed % 3]
    job = {"stats": EVERY_STATISTIC, "rule": rule, **blobs(rng)}
    whole = run(tmp_path / "whole.tif", tmp_path / "a", **job)
    if seed >= 3:
        request.getfixturevalue("little_room")

    tiled = run(folder(tmp_path, **cutting(pixels, rng)), tmp_path / "b", per="all", **job)

    tiled.sort(key=lambda row: (row["id"], row["band"]))
    for found, expected in zip(tiled, whole, strict=True):
        for name in ("id", "band", "min", "max", "p10", "median", "p99", "variety"):
            assert found[name] == expected[name]
        for name in ("count", "valid_fraction", "mean", "std", "sum", "nodata", "nan"):
            assert found[name] == pytest.approx(expected[name], rel=1e-6)
        if rule != "coverage":
            assert found["histogram"] == expected["histogram"]


def first_valid(stack, axis):
    return np.take_along_axis(stack, np.isnan(stack).argmin(axis)[None], axis)[0]


@pytest.mark.parametrize(
    ("composite", "oracle"),
    [
        ("median", np.nanmedian),
        ("mean", np.nanmean),
        ("min", np.nanmin),
        ("max", np.nanmax),
        ("sum", np.nansum),
        ("first", first_valid),
        ("last", lambda stack, axis: first_valid(stack[::-1], axis)),
    ],
)
def test_composites_equal_numpy_over_the_stack(tmp_path, little_room, composite, oracle):
    stack = noise(1, (4, 1, 80, 80)) % 7
    files = {f"2024-05-0{day + 1}_west": tile(stack[day], right=50) for day in range(4)}
    files |= {f"2024-05-0{day + 1}_east": tile(stack[day], left=40) for day in range(4)}
    job = DATED | {"per": "month", "composite": composite, "where": "b1 != 3"}
    job |= fields(wide=square(5, 5, 70), small=square(2, 2, 9))
    values = np.where((stack == 0) | (stack == 3), np.nan, stack)
    with warnings.catch_warnings(action="ignore"):
        expected = np.ma.array(oracle(values, axis=0), mask=np.isnan(values).all(axis=0))

    streamed = windows(source := folder(tmp_path, **files), **job)
    found = {row["id"]: row for row in run(source, tmp_path / "out", **job)}

    assert same(streamed["wide"].pixels, expected[:, 5:75, 5:75])
    assert summary_of(found["wide"]) == summary(expected[:, 5:75, 5:75])
    assert summary_of(found["small"]) == summary(expected[:, 2:11, 2:11])
    assert (len(found["wide"]["scenes"]), len(found["small"]["scenes"])) == (8, 4)
    assert streamed["wide"].metadata["scenes"] == found["wide"]["scenes"]
    assert streamed["wide"].metadata["date"] == datetime.date(2024, 5, 1)


@pytest.mark.parametrize("seed", range(2))
def test_near_is_a_distance_transform_across_tile_edges(tmp_path, seed):
    rng = np.random.default_rng(seed)
    cloud = rng.random((80, 80)) < 0.004
    pixels = np.where(cloud, 9, noise(seed, (1, 80, 80)) + 10).astype("uint16")
    expected = np.ma.array(pixels, mask=distance_transform_edt(~cloud, sampling=10) <= 70)
    corners = rng.integers(0, 60, (12, 2)).tolist()
    job = fields(**{f"f{n}": square(*corner, 20) for n, corner in enumerate(corners)})
    job |= {"per": "all", "where": "not near(b1 == 9, 70)"}

    streamed = windows(source := folder(tmp_path, **cutting(pixels, rng)), **job)
    found = {row["id"]: row for row in run(source, tmp_path / "out", **job)}

    for number, (col, row) in enumerate(corners):
        part = expected[:, row : row + 20, col : col + 20]
        assert same(streamed[f"f{number}"].pixels, part)
        assert summary_of(found[f"f{number}"]) == summary(part)


def test_overlapping_fields_each_prefer_the_scene_that_holds_them(tmp_path):
    ones = np.ones((1, 80, 80), "uint16")
    source = folder(tmp_path, west=tile(ones, right=50), east=tile(2 * ones, left=30))
    shapes = {"a": square(25, 5, 20), "b": square(35, 5, 20), "c": square(20, 5, 40)}

    found = run(source, tmp_path / "out", per="all", **fields(**shapes, off=square(83, 5, 4)))

    assert {row["id"]: row["mean"] for row in found} == {"a": 1, "b": 2, "c": 1.25}


def test_a_pixel_takes_all_its_bands_from_a_scene_that_has_them_all(tmp_path):
    best, other = np.full((2, 8, 8), 1, "uint16"), np.full((2, 8, 9), 2, "uint16")
    best[0, 1, 1:3] = other[1, 1, 2] = 0
    source = folder(tmp_path, best=tile(best), other=tile(np.tile(other, (1, 2, 1)), top=1))

    window = windows(source, per="all", **fields(one=square(0.5, 0.5, 6).buffer(1)))["one"]

    assert window.pixels[:, 1, :4].tolist() == [[1, 2, None, 1], [1, 2, 1, 1]]


def test_tiles_on_both_sides_of_the_date_line_are_joined(tmp_path):
    pixels = noise(0, (1, 20, 40))
    west, east = (
        geotiff(part, crs="EPSG:4326", transform=from_origin(x, -16, 0.05, 0.05))
        for part, x in ((pixels[..., :20], 179), (pixels[..., 20:], -180))
    )
    halves = shapely.box(179.5, -16.8, 180, -16.2) | shapely.box(-180, -16.8, -179.25, -16.2)
    job = fields(fiji=halves) | {"fields_crs": "EPSG:4326", "per": "all"}

    (row,) = run(folder(tmp_path, west=west, east=east), tmp_path / "out", **job)

    assert summary_of(row) == summary(pixels[:, 4:16, 10:35])
    assert (row["valid_fraction"], len(row["scenes"])) == (1, 2)


def test_other_scenes_are_not_opened_without_a_gap_and_none_twice(tmp_path, bucket):
    pixels = noise(0, (1, 1024, 1024))
    for day, (name, left) in itertools.product((1, 2), {"west": 0, "east": 100}.items()):
        bucket.put(f"2024-05-0{day}_{name}.tif", tile(pixels, left, **TILED))
    manifest = tmp_path / "manifest.parquet"
    rasterbatch.build_manifest(bucket.uri(), out=manifest, level="bounds", processes=0, **DATED)
    job = fields(**{f"f{n}": square(150 + 70 * n, 80 * n + 20, 40) for n in range(11)})
    logs = {}
    for per in ("scene", "month"):
        bucket.clear_log()
        rasterbatch.run(manifest=manifest, out=tmp_path / per, per=per, processes=0, **job)
        logs[per] = [(request.key, request.range) for request in bucket.log()]

    assert sorted(logs["month"]) == sorted(each for each in logs["scene"] if "east" in each[0])
    planned = rasterbatch.plan(manifest=manifest, per="month", processes=0, **job)
    assert planned["requests"]["get"] == len(logs["month"])


def test_a_scene_that_is_needed_and_fails_is_never_a_gap(tmp_path):
    pixels = noise(0, (1, 80, 80))
    east = tile(pixels, left=40)
    source = folder(tmp_path, west=tile(pixels, right=40), east=east[:-2000] + bytes(2000))

    with pytest.raises(rasterbatch.RunFailed):
        run(source, tmp_path / "out", per="all", **fields(wide=square(5, 5, 74)))

    assert [row["reason"] for row in rows(tmp_path / "out", "failures")] == ["corrupt"]


def test_many_passes_need_few_open_files(tmp_path):
    stack = noise(0, (60, 1, 8, 8))
    days = np.arange("2024-01-01", "2024-03-01", dtype="datetime64[D]")
    source = folder(tmp_path, **{f"{d}_a": tile(p) for d, p in zip(days, stack, strict=True)})

    def describe(window):
        files = [each for each in psutil.Process().open_files() if each.path.endswith(".tif")]
        return {"open": len(files), "total": window.pixels.sum()}

    job = DATED | fields(one=square(0, 0, 8)) | {"per": "year", "reader": "gdal"}
    (row,) = run(source, tmp_path / "out", task=describe, **job)

    assert (row["open"], row["total"]) == (24, np.median(stack, axis=0).sum())


def test_chips_of_one_pass_keep_their_type_and_differ_by_date(tmp_path):
    pixels = noise(0, (1, 80, 80))
    files = {f"2024-05-0{day}_west": tile(pixels, right=40) for day in (1, 2)}
    source = folder(tmp_path, **files, **{"2024-05-01_east": tile(pixels, left=40)})
    job = DATED | fields(one=square(30, 0, 20)) | {"task": "chips", "margin": 15, "scale": 0.1}

    daily = sorted(run(source, tmp_path / "day", per="day", **job), key=lambda row: row["date"])
    (monthly,) = run(source, tmp_path / "month", per="month", **job)

    assert [(row["count"], row["valid_fraction"]) for row in daily] == [(400, 1), (200, 0.5)]
    assert all(f"one_{row['date']}_" in row["chip"] for row in daily)
    with rasterio.open(daily[0]["chip"]) as chip, rasterio.open(monthly["chip"]) as composite:
        assert (chip.dtypes, chip.scales, composite.dtypes) == (("uint16",), (0.1,), ("float32",))
        assert chip.transform == from_origin(WEST + 280, NORTH + 20, 10, 10)
        assert np.array_equal(chip.read(), np.pad(pixels[:, :22, 28:52], [(0, 0), (2, 0), (0, 0)]))


def test_a_margin_shows_the_surroundings_and_counts_only_the_field(tmp_path):
    source = folder(tmp_path, a=geotiff(pixels := noise()))
    job = fields(one=square(1, 10, 4)) | {"margin": 30}

    window = windows(source, **job)["one"]
    (chip,) = run(source, tmp_path / "out", task="chips", **job)

    assert same(window.pixels, pixels[:, 7:17, :8])
    assert np.array_equal(window.inside, np.pad(np.ones((4, 4), bool), [(3, 3), (1, 3)]))
    assert (chip["count"], chip["valid_fraction"], chip["width"]) == (16, 1, 8)


@pytest.mark.parametrize("per", ["scene", "all"])
@pytest.mark.parametrize(("crs", "step"), [("EPSG:4326", 0.0002), ("EPSG:3857", 20)])
def test_a_margin_is_in_metres_on_the_ground(tmp_path, crs, step, per):
    x, y = pyproj.Transformer.from_crs(4326, crs, always_xy=True).transform(10, 60)
    transform = from_origin(x - 50.5 * step, y + 50.5 * step, step, step)
    source = folder(tmp_path, a=geotiff(noise(0, (1, 100, 100)), crs=crs, transform=transform))
    job = fields(one=shapely.Point(10, 60)) | {"fields_crs": "EPSG:4326", "margin": 205}

    window = windows(source, per=per, **job)["one"]

    # At 60 degrees, these pixels are 11.2 m by 22.3 m, and 10.0 m by 10.0 m.
    assert window.inside.shape == ((21, 39) if crs == "EPSG:4326" else (43, 43))


def test_a_unit_that_ends_early_still_gives_each_field_once_with_its_scenes(tmp_path, monkeypatch):
    monkeypatch.setattr("rasterbatch_workers.tasks.progress.FrameLog.has_enough", after_two_frames)
    pixels = noise(0, (1, 80, 80))
    source = folder(tmp_path, a=tile(pixels, right=40), b=tile(pixels, left=40))
    job = fields(**{f"f{n}": square(8 * n, 8 * n, 7 + n) for n in range(7)}) | {"per": "all"}

    found = run(source, tmp_path / "out", task=lambda window: {"sum": window.pixels.sum()}, **job)

    assert sorted((row["id"], row["sum"], len(row["scenes"])) for row in found) == [
        (f"f{n}", pixels[0, 8 * n : 9 * n + 7, 8 * n : 9 * n + 7].sum(), 1 + (n == 4))
        for n in range(7)
    ]


def after_two_frames(log):
    return len(log._entries) >= 2


def test_deliveries_for_one_field_prefer_the_raster_that_holds_it(tmp_path):
    ones = np.ones((1, 40, 40), "uint16")
    files = {"a": tile(ones, right=20), "b": tile(2 * ones), "c": tile(3 * ones, left=15)}
    source = folder(tmp_path, **{f"one_2024-05-01_{name}": data for name, data in files.items()})
    job = fields(one=square(10, 10, 20)) | {"template": "{id}_{date}_{strip}.tif", "per": "day"}

    (row,) = run(source, tmp_path / "out", **job)

    assert (row["min"], row["max"], len(row["scenes"])) == (2, 2, 1)


def test_a_period_can_mix_sensors(tmp_path):
    def bands(prefix, size, **values):
        transform, shape = from_origin(WEST, NORTH, size, size), (1, 600 // size, 600 // size)
        return {
            f"{prefix}_{name}": geotiff(np.full(shape, value, "uint16"), transform=transform)
            for name, value in values.items()
        }

    source = folder(
        tmp_path,
        **bands("2024-05-01_S2A_MSIL2A_20240501T100031_N0509", 10, B04=2000, B08=4000, SCL=4),
        **bands("2024-05-02_LC08_L2SP_190028_20240502_02_T1", 30, SR_B4=1e4, SR_B5=2e4, QA_PIXEL=0),
    )
    job = {"template": "{date}_{product}_{asset}.tif", "expr": "ndvi", "where": "clear"}

    (row,) = run(source, tmp_path / "out", per="week", **job, **fields(one=square(3, 3, 9)))

    assert (row["mean"], len(row["scenes"])) == (pytest.approx((0.5 + 0.275 / 0.425) / 2), 2)


def test_a_remembered_scene_that_is_gone_is_left_out(tmp_path):
    ones = np.ones((1, 8, 8), "uint16")
    source = folder(tmp_path, **{f"2024-05-0{day}_a": tile(day * ones) for day in (1, 2, 6)})
    job = DATED | fields(one=square(1, 1, 4)) | {"per": "month", "composite": "sum"}
    run(source, tmp_path / "out", end="2024-05-03", **job)
    (source / "2024-05-01_a.tif").unlink()

    with warnings.catch_warnings(action="ignore"):
        (row,) = run(source, tmp_path / "out", start="2024-05-04", **job)

    assert (row["mean"], len(row["scenes"])) == (8, 2)
