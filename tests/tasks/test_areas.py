"""Areas equal pyproj's, and weighted statistics equal NumPy's and exactextract's."""

import csv
import json
import re
import shlex
from pathlib import Path

import numpy as np
import pyproj
import pytest
import rasterio
import shapely
from rasterio.transform import Affine, from_origin

import rasterbatch
from tests.support.fixtures import invoke  # noqa: F401
from tests.support.oracle import folder, run
from tests.support.rasters import NORTH, WEST, edited, fields, geotiff, noise, rows, square
from tests.support.website import _SIGNATURE, SECRET, website

BOTH = "weighted_mean,weighted_sum"
BLOCKS = {"tiled": True, "blockxsize": 16, "blockysize": 16}
VALUES = noise(1, (1, 48, 48))


def geodesic(shape, crs):
    points = shapely.get_coordinates(shapely.segmentize(shape, shape.length / 4000))
    lonlat = pyproj.Transformer.from_crs(crs, 4326, always_xy=True).transform(*points.T)
    return abs(pyproj.Geod(ellps="WGS84").polygon_area_perimeter(*lonlat)[0])


def weights_file(parent, pixels, size, **profile):
    data = geotiff(pixels, **{"transform": from_origin(WEST, NORTH, size, size)} | BLOCKS | profile)
    (parent / "weights.tif").write_bytes(data)
    return parent / "weights.tif"


@pytest.mark.parametrize(
    ("crs", "transform"),
    [
        ("EPSG:4326", from_origin(170, 80, 0.5, 0.5)),
        ("EPSG:4326", Affine(0.008, 0.006, 10, 0.006, -0.008, 60)),
        ("EPSG:3857", from_origin(1e6, 9e6, 900, 900)),
        ("EPSG:3857", from_origin(1e6, 12e6, 2e5, 2e5)),
        ("EPSG:32633", Affine(8, 6, 2e5, 6, -8, 5e6)),
        ("EPSG:2263", from_origin(1e6, 2e5, 100, 100)),
        ("EPSG:3413", from_origin(-1e5, 1e5, 4000, 4000)),
        ("+proj=sinu +R=6371007.181", from_origin(1e6, 7e6, 463, 463)),
    ],
)
def test_areas_equal_geodesic_ones_on_any_crs(tmp_path, crs, transform):
    pixels = np.full((1, 48, 48), 7, "uint8")
    pixels[:, 20:], pixels[:, 40:] = 9, 0
    source = folder(tmp_path, a=geotiff(pixels, crs=crs, transform=transform, nodata=0))
    (row,) = run(source, tmp_path / "out", stats="area,class_area,weighted_sum", weights="area")
    boxes = shapely.box(0, 0, 48, 20), shapely.box(0, 20, 48, 40)
    shapes = (shapely.affinity.affine_transform(box, transform.to_shapely()) for box in boxes)
    upper, lower = (geodesic(shape, crs) for shape in shapes)
    found = {each["value"]: each["area"] for each in row["class_area"]}
    assert found == pytest.approx({7: upper, 9: lower}, rel=2e-5)
    assert row["area"] == pytest.approx(upper + lower, rel=2e-5)
    assert row["weighted_sum"] == pytest.approx(7 * upper + 9 * lower, rel=2e-5)


def test_a_raster_without_a_crs_has_no_area(tmp_path, invoke):  # noqa: F811
    source = folder(tmp_path, a=geotiff(VALUES, crs=None))
    invoke("run", str(source), "--stats", "area", "--processes", "0", "--out", str(tmp_path / "o"))
    assert "no ground area" in str(rows(tmp_path / "o", "failures"))


@pytest.mark.parametrize("per", ["scene", "all"])
@pytest.mark.parametrize("size", [5, 10, 40])
def test_weighted_and_class_statistics_equal_exactextract(tmp_path, size, per):
    exactextract = pytest.importorskip("exactextract")
    source = folder(tmp_path, a=geotiff(noise(1, (2, 48, 48)) % 5, nodata=0, **BLOCKS))
    weights = weights_file(tmp_path, noise(2, (1, 480 // size, 480 // size)), size)
    circles = {f"f{n}": square(9 * n + 5, 20, 1).centroid.buffer(3 + 25 * n) for n in range(4)}
    options = fields(**circles) | {"rule": "coverage", "per": per}
    found = run(
        source, tmp_path / "w", stats=f"{BOTH},median,class_area", weights=weights, **options
    )
    plain = run(source, tmp_path / "p", stats="median,histogram", **options)
    for row, before in zip(found, plain, strict=True):
        feature = next(f for f in options["fields"] if f["properties"]["name"] == row["id"])
        with rasterio.open(source / "a.tif") as values, rasterio.open(weights) as by:
            (theirs,) = exactextract.exact_extract(values, feature, BOTH.split(","), weights=by)
            (classes,) = exactextract.exact_extract(values, feature, ["unique", "frac"])
        band, classes = f"band_{row['band'][1]}", classes["properties"]
        if row["count"]:
            for name in BOTH.split(","):
                expected = theirs["properties"][f"{band}_weight_{name}"]
                assert row[name] == pytest.approx(expected, rel=1e-5)
        total = sum(each["area"] for each in row["class_area"])
        shares = dict(zip(classes[f"{band}_unique"], classes[f"{band}_frac"], strict=True))
        ours = {each["value"]: each["area"] / total for each in row["class_area"]}
        assert ours == pytest.approx(shares, abs=1e-5)
        assert (row["count"], row["median"]) == (before["count"], before["median"])


@pytest.mark.parametrize("windows", [{}, {"grid": 20}, fields(a=square(0, 0, 48))])
@pytest.mark.parametrize("size", [5, 20])
def test_pixels_without_a_value_or_a_weight_are_in_neither_sum(tmp_path, size, windows):
    stored = noise(3, (1, 480 // size, 240 // size)) % 4
    # The same projection with another false easting is another CRS.
    moved = {
        "crs": "+proj=tmerc +lon_0=15 +k=0.9996 +x_0=0 +datum=WGS84",
        "transform": from_origin(0, NORTH, size, size),
    }
    path = weights_file(tmp_path, stored, size, nodata=3, **moved)
    path.write_bytes(edited(path.read_bytes(), lambda file: setattr(file, "scales", [0.5])))
    options = {"expr": "twice=b1*2", "where": "b1 > 3000", "stats": BOTH, "weights": path}
    found = run(folder(tmp_path, a=geotiff(VALUES)), tmp_path / "out", **options, **windows)
    fine = min(size, 10)
    values = np.kron(VALUES[0, :, :24], np.ones((10 // fine,) * 2))
    weights = np.kron(np.where(stored == 3, 0, stored / 2)[0], np.ones((size // fine,) * 2))
    weights *= values > 3000
    total = (2 * values * weights).sum()
    assert sum(row["weighted_sum"] or 0 for row in found) == pytest.approx(total)
    if len(found) == 1:
        assert found[0]["weighted_mean"] == pytest.approx(total / weights.sum())
    else:
        assert sum(row["weighted_sum"] is None for row in found) == 3


@pytest.mark.parametrize("per", ["scene", "day"])
@pytest.mark.parametrize("size", [5, 20])
def test_remote_weights_are_fetched_once_and_a_change_redoes_the_rows(tmp_path, bucket, size, per):
    source = folder(tmp_path, **{f"2024-01-0{day}": geotiff(VALUES) for day in range(1, 9)})
    options = fields(a=square(0, 0, 8)) | {"template": "{date}.tif", "per": per, "stats": BOTH}
    gets = []
    for weight in (1, 1, 3):
        path = weights_file(tmp_path, np.full((1, 32, 32), weight, "uint8"), size, nodata=0)
        uri = bucket.put("weights.tif", path.read_bytes())
        bucket.clear_log()
        found = run(source, tmp_path / "out", weights=uri, **options)
        expected = VALUES[0, :8, :8].sum() * weight * (4 if size == 5 else 1)
        assert [row["weighted_sum"] for row in found] == [expected] * 8
        gets.append(bucket.counts()["get"])
    # One date may read the header and another the pixels.
    assert gets[1] == 0 < min(gets[::2]) <= max(gets) <= 2
    with pytest.raises(rasterbatch.InputError, match="weights was"):
        run(source, tmp_path / "out", weights="area", **options)


def test_signed_weights_leave_no_secret_and_a_new_signature_redoes_nothing(tmp_path):
    source = folder(tmp_path, a=geotiff(VALUES))
    weights_file(tmp_path, np.ones((1, 48, 48), "uint8"), 10)
    with website(tmp_path) as site:
        written = []
        for attempt in range(2):
            url = f"{site.url('signed', 'weights.tif')}?{_SIGNATURE}&attempt={attempt}"
            (row,) = run(source, tmp_path / "out", weights=url)
            assert row["weighted_mean"] == pytest.approx(row["mean"])
            written.append(sorted((tmp_path / "out" / "results").iterdir()))
    assert written[0] == written[1]
    files = [path for path in (tmp_path / "out").rglob("*") if path.is_file()]
    assert not any(SECRET.encode() in path.read_bytes() for path in files)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stats": "weighted_mean"}, "needs --weights"),
        ({"stats": "mean", "weights": "area"}, "needs weighted_mean"),
        ({"weights": "absent.tif"}, "does not exist"),
    ],
)
def test_weights_that_cannot_be_used_are_refused(tmp_path, options, message):
    with pytest.raises(rasterbatch.InputError, match=message):
        run(folder(tmp_path, a=geotiff(VALUES)), tmp_path / "out", **options)


def test_the_recipes_of_the_manual_work(tmp_path, monkeypatch, invoke):  # noqa: F811
    manual = (Path(__file__).parents[2] / "docs" / "areas.md").read_text()
    monkeypatch.chdir(tmp_path)
    people = noise(4, (1, 40, 80))
    for name, pixels, west, size in [
        ("landcover/west", np.full((1, 40, 40), 10, "uint8"), 10, 0.01),
        ("landcover/east", np.full((1, 40, 40), 20, "uint8"), 10.4, 0.01),
        ("pm25/2024", np.array([[[5, 15]]], "uint8"), 10, 0.4),
        ("population", people, 10, 0.01),
    ]:
        Path(name).parent.mkdir(exist_ok=True)
        data = geotiff(pixels, crs="EPSG:4326", transform=from_origin(west, 50, size, size))
        Path(f"{name}.tif").write_bytes(data)
    features = fields(town=shapely.box(10.1, 49.7, 10.5, 49.9))["fields"]
    collection = {"type": "FeatureCollection", "features": features}
    Path("municipalities.geojson").write_text(json.dumps(collection))
    for line in re.findall(r"^rasterbatch (.*)", manual, re.MULTILINE):
        invoke(*shlex.split(line), *["--processes", "0"] * line.startswith("run"))
    (cover,), (exposure,) = (
        csv.DictReader(Path(name).read_text().splitlines())
        for name in ("cover.csv", "exposure.csv")
    )
    for name, west, east in (("10", 10.1, 10.4), ("20", 10.4, 10.5)):
        expected = geodesic(shapely.box(west, 49.7, east, 49.9), 4326)
        assert float(cover[f"b1_class_area_{name}"]) == pytest.approx(expected, rel=1e-6)
    shares = people[0, 10:30, 10:40].sum(), people[0, 10:30, 40:50].sum()
    assert float(exposure["weighted_mean"]) == pytest.approx(np.average([5, 15], weights=shares))
