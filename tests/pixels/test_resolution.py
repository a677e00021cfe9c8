"""`--resolution` reads overviews, keeps classes apart, and leaves nodata out of averages."""

import numpy as np
import pytest
import rasterio
from affine import Affine
from rasterio.enums import Resampling

import rasterbatch
from rasterbatch_workers.core.errors import InputError

PIXELS = np.random.default_rng(0).integers(1, 60000, (1024, 1024), dtype="uint16")
CLASSES = (PIXELS[:64, :64] % 2 * 8 + 1).astype("uint8")
ORIGIN = Affine(10, 0, 480000, 0, -10, 4800000)


def write(path, pixels, overviews=None, transform=ORIGIN, crs="EPSG:32633", **profile):
    path.parent.mkdir(exist_ok=True)
    height, width = pixels.shape
    profile |= {"dtype": pixels.dtype, "tiled": True, "compress": "deflate", "predictor": 2}
    with rasterio.open(path, "w", "GTiff", width, height, 1, crs, transform, **profile) as file:
        file.write(pixels, 1)
        if overviews:
            file.build_overviews([2, 4, 8], Resampling[overviews])
    return path


def table(out, *source, **job):
    rasterbatch.run(*source, out=out, processes=0, **job)
    return rasterbatch.open_results(out).to_arrow().to_pylist()


@pytest.mark.parametrize("way", ["blocks", "gdal", "index", "ovr", "cache"])
def test_a_coarse_job_reads_only_an_overview_as_planned(way, bucket, tmp_path):
    pixels = PIXELS
    path = write(tmp_path / "a.tif", pixels, None if way == "ovr" else "average", nodata=0)
    if way == "ovr":
        with rasterio.Env(TIFF_USE_OVR=True), rasterio.open(path, "r+") as file:
            file.build_overviews([2, 4, 8], Resampling.average)
    for file in tmp_path.glob("a.tif*"):
        bucket.put_many([f"in/{file.name}"], file.read_bytes())
    job = {
        "source": bucket.uri("in"),
        "resolution": 80,
        "reader": "gdal" if way == "gdal" else "auto",
    }
    if way == "index":
        job["manifest"] = str(tmp_path / "m.parquet")
        rasterbatch.build_manifest(job["source"], out=job["manifest"], level="index")
    planned = rasterbatch.plan(**job)["bytes_read"]
    if way == "cache":
        job["cache"] = tmp_path / "cache"
        table(tmp_path / "finer", **job | {"resolution": 40})
    bucket.clear_log()
    (row,) = table(tmp_path / "out", **job)
    sent = [request.bytes_sent for request in bucket.log() if request.kind == "get"]
    with rasterio.open(path, overview_level=2) as file:
        assert (row["count"], row["mean"]) == (128**2, pytest.approx(file.read().mean()))
    assert sum(sent) < 0.1 * path.stat().st_size
    assert planned == pytest.approx(sum(sent), rel=0.2)
    assert way != "index" or len(sent) == 1


@pytest.mark.parametrize("overviews", [None, "average", "mode", "nearest"])
def test_classes_are_never_blended(overviews, tmp_path):
    path = write(tmp_path / "a.tif", CLASSES, overviews)
    job = {"resolution": 40, "resampling": "average", "stats": "histogram"}
    (row,) = table(tmp_path / "out", path, **job)
    with rasterio.open(path) as file:
        expected = (
            file.read(out_shape=(16, 16))
            if overviews in ("mode", "nearest")
            else CLASSES[2::4, 2::4]
        )
    found = {entry["value"]: entry["count"] for entry in row["histogram"]}
    assert found == {value: (expected == value).sum() for value in (1, 9)}


@pytest.mark.parametrize("stated", ["file", "option"])
def test_nodata_is_left_out_of_averages(stated, tmp_path):
    own, job = (
        ({"nodata": 1}, {}) if stated == "file" else ({"overviews": "average"}, {"nodata": 1})
    )
    path = write(tmp_path / "a.tif", CLASSES, **own)
    (row,) = table(tmp_path / "out", path, resolution=25, resampling="average", **job)
    assert row["min"] == row["max"] == 9


def test_an_average_equals_that_of_gdal(tmp_path):
    path = write(tmp_path / "a.tif", PIXELS[:600, :600].astype("float32"))
    (row,) = table(tmp_path / "out", path, resolution=25, resampling="average", task="chips")
    with rasterio.open(path) as file, rasterio.open(row["chip"]) as chip:
        expected = file.read(out_shape=(240, 240), resampling=Resampling.average)
        np.testing.assert_allclose(chip.read(), expected, rtol=1e-5)
        assert chip.transform == Affine(25, 0, 480000, 0, -25, 4800000)


@pytest.mark.parametrize("metres", [4, 30, 40])
def test_tiles_give_the_statistics_of_the_whole(metres, tmp_path):
    write(tmp_path / "whole/a.tif", PIXELS[:100, :100])
    for left, right in (0, 47), (47, 100):
        moved = Affine(10, 0, 480000 + 10 * left, 0, -10, 4800000)
        write(tmp_path / f"tiles/{left}.tif", PIXELS[:100, left:right], transform=moved)
    (tmp_path / "f.csv").write_text(
        'id,wkt\na,"POLYGON((480101 4799101,480901 4799101,480901 4799901,480101 4799101))"\n'
    )
    job = {"fields": tmp_path / "f.csv", "fields_crs": "EPSG:32633", "resolution": metres}
    (whole,) = table(tmp_path / "one", tmp_path / "whole", stats="sum", **job)
    (tiles,) = table(tmp_path / "two", tmp_path / "tiles", stats="sum", per="all", **job)
    assert (tiles["count"], tiles["sum"]) == (whole["count"], whole["sum"])
    assert whole["count"] == pytest.approx(320000 / metres**2, rel=0.15)


@pytest.mark.parametrize(
    ("crs", "transform", "area"),
    [
        ("EPSG:2263", Affine(10, 0, 1e6, 0, -10, 2e5), 3.048**2),
        ("EPSG:4326", Affine(1e-4, 0, 15, 0, -1e-4, 60), 5.58 * 11.14),
        ("EPSG:3857", Affine(10, 0, 0, 0, -10, 8399738), 25),
    ],
)
def test_metres_are_true_in_any_unit(crs, transform, area, tmp_path):
    path = write(tmp_path / "a.tif", PIXELS, transform=transform, crs=crs)
    (row,) = table(tmp_path / "out", path, resolution=30)
    assert row["count"] == pytest.approx(PIXELS.size * area / 900, rel=0.03)


@pytest.mark.parametrize(
    "job", [{"resolution": 0}, {"resampling": "average"}, {"resolution": 5, "resampling": "cubic"}]
)
def test_bad_options_are_refused(job, tmp_path):
    with pytest.raises(InputError, match="--res"):
        rasterbatch.run(tmp_path, **job)


def test_a_mask_takes_the_nearest_pixel_while_values_are_averaged(tmp_path):
    values, scl = PIXELS[:64, :64].astype("float32"), np.where(CLASSES == 9, 9, 4).astype("uint8")
    write(tmp_path / "in/a_red.tif", values, "average")
    write(tmp_path / "in/a_SCL.tif", scl, "average")
    job = {
        "template": "*_{asset}.tif",
        "assets": "red",
        "where": "clear and not near(SCL == 3, 80)",
    }
    (row,) = table(tmp_path / "out", tmp_path / "in", resolution=40, resampling="average", **job)
    expected = values.reshape(16, 4, 16, 4).mean(axis=(1, 3))[scl[2::4, 2::4] == 4]
    assert (row["count"], row["mean"]) == (expected.size, pytest.approx(expected.mean()))


def test_the_overviews_of_a_single_object_are_found_beside_it(bucket, tmp_path):
    path = write(tmp_path / "a.tif", PIXELS)
    with rasterio.Env(TIFF_USE_OVR=True), rasterio.open(path, "r+") as file:
        file.build_overviews([8], Resampling.average)
    for file in tmp_path.glob("a.tif*"):
        bucket.put_many([file.name], file.read_bytes())
    with rasterio.open(path, overview_level=0) as file:
        mean = pytest.approx(file.read().mean())
    for number, source in enumerate([path, bucket.uri("a.tif")]):
        assert table(tmp_path / str(number), source, resolution=80)[0]["mean"] == mean
