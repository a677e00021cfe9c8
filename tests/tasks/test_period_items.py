"""The traps of real catalogues under --per, on small rasters described by a real Item."""

import copy
import json

import numpy as np
import pyproj
import pytest
import shapely
from rasterio.transform import from_origin

import rasterbatch
from tests.support.oracle import run, summary, summary_of
from tests.support.rasters import NORTH, WEST, fields, geotiff, noise, square

SIDE = 60
NDVI = {"expr": "ndvi", "where": "clear", "per": "day"}


def to(source, target):
    return pyproj.Transformer.from_crs(source, target, always_xy=True).transform


@pytest.fixture
def item(shared_data, tmp_path):
    """A function that writes a scene's rasters, and returns a Sentinel-2 Item for them."""
    path = shared_data / "odc-stac" / "site2-2020_jun_jul-35MNM.geojson"
    real = json.loads(path.read_text())["features"][0]

    def make(name, red, scl=4, corner=(WEST, NORTH), epsg=32633, share=(0, 1), **properties):
        """`share` is the range of columns that have data, as shares of the width."""
        made, (x, y) = copy.deepcopy(real), corner
        bands = {"B04": red, "B08": 9000, "SCL": scl}
        for asset, values in bands.items():
            size = 20 if asset == "SCL" else 10
            side, transform = SIDE * 10 // size, from_origin(x, y, size, size)
            pixels = np.zeros((1, side, side), "uint8" if asset == "SCL" else "uint16")
            columns = ..., slice(*(round(each * side) for each in share))
            pixels[columns] = np.broadcast_to(values, pixels.shape)[columns]
            file = tmp_path / f"{name}_{asset}.tif"
            file.write_bytes(geotiff(pixels, crs=f"EPSG:{epsg}", transform=transform, nodata=0))
            del made["assets"][asset]["proj:bbox"]
            placed = {"proj:shape": [side, side], "proj:transform": list(transform)[:6]}
            made["assets"][asset] |= {"href": str(file), **placed}
        box = shapely.box(x + share[0] * SIDE * 10, y - SIDE * 10, x + share[1] * SIDE * 10, y)
        footprint = shapely.transform(box, to(epsg, 4326), interleaved=False)
        made["properties"] |= {"proj:epsg": epsg} | {f"s2:{k}": v for k, v in properties.items()}
        return made | {
            "id": name,
            "assets": {asset: made["assets"][asset] for asset in bands},
            "geometry": shapely.geometry.mapping(footprint),
            "bbox": footprint.bounds,
            "links": [],
        }

    return make


def manifest(tmp_path, *items):
    path = tmp_path / "items.json"
    path.write_text(json.dumps({"type": "FeatureCollection", "features": items}))
    return path


def ndvi(red):
    return (9000.0 - red) / (9000.0 + red)


def test_the_reprocessed_twin_wins_even_where_it_is_cloudy(tmp_path, item):
    scl = np.full((30, 30), 4)
    scl[:, :10] = 9
    old, new = item("z", 1000), item("a", 3000, scl, generation_time="2023-01-01T00:00:00Z")
    (tmp_path / "z_B04.tif").unlink()  # It must not even be opened.
    job = NDVI | fields(one=square(10, 10, 20))

    (row,) = run(None, tmp_path / "out", manifest=manifest(tmp_path, old, new), **job)

    assert (row["mean"], row["count"], row["scenes"]) == (pytest.approx(ndvi(3000)), 200, ["a"])


def test_split_datastrips_and_swath_edges_fill_only_each_others_gaps(tmp_path, item):
    halves = item("b", 1000, share=(0, 0.5)), item("a", 3000, share=(0.4, 0.8))
    job = NDVI | fields(split=square(20, 5, 20), edge=square(40, 5, 16), beyond=square(50, 5, 5))

    found = run(None, tmp_path / "out", manifest=manifest(tmp_path, *halves), **job)

    assert {row["id"]: (row["mean"], row["valid_fraction"], row["scenes"]) for row in found} == {
        "split": (pytest.approx((ndvi(1000) + ndvi(3000)) / 2), 1, ["b", "a"]),
        "edge": (pytest.approx(ndvi(3000)), 0.5, ["a"]),
        "beyond": (None, 0, []),
    }


@pytest.mark.parametrize(
    ("home", "other", "longitude"), [(32633, 32634, 18), (32660, 32601, 179.9995)]
)
def test_another_zone_is_warped_by_each_pixels_centre(tmp_path, item, home, other, longitude):
    x, y = np.round(to(4326, home)(longitude, 45), -1)
    left, top = np.round(to(home, other)(x + 60, y + 300), -1)
    reds = noise(0, (2, SIDE, SIDE))
    items = (
        item("home", reds[0], corner=(x - 700, y + 300), epsg=home, mgrs_tile="01AAA"),
        item("other", reds[1], corner=(left, top), epsg=other, mgrs_tile="02AAA"),
    )
    field = shapely.box(x - 200, y - 100, x + 300, y + 100)
    job = NDVI | fields(one=field) | {"fields_crs": f"EPSG:{home}", "per": "month"}
    centres = np.meshgrid(np.arange(x - 195, x + 300, 10), np.arange(y + 95, y - 100, -10))
    across, down = to(home, other)(*centres)
    cols, lines = ((across - left) // 10).astype(int), ((top - down) // 10).astype(int)
    expected = np.ma.array(reds[1][lines, cols], mask=cols < 0)
    expected[:, :10] = reds[0][20:40, 50:]

    (row,) = run(None, tmp_path / "out", manifest=manifest(tmp_path, *items), **job)

    assert summary_of(row) == summary(ndvi(expected))
    assert row["scenes"] == ["home", "other"]


@pytest.mark.filterwarnings("ignore")
def test_a_mosaic_agrees_with_odc_stac(tmp_path, item):
    odc_stac, pystac = pytest.importorskip("odc.stac"), pytest.importorskip("pystac")
    reds = noise(0, (2, SIDE, SIDE))
    items = (
        item("a", reds[0], share=(0, 0.8), mgrs_tile="33AAA"),
        item("b", reds[1], corner=(WEST + 400, NORTH - 100), mgrs_tile="33BAA"),
    )
    field = square(20, 4, 50)
    theirs = odc_stac.load(
        [pystac.Item.from_dict(each) for each in items],
        bands=["B04"],
        groupby="solar_day",
        crs="EPSG:32633",
        resolution=10,
        x=field.bounds[::2],
        y=field.bounds[1::2],
        dtype="uint16",
        nodata=0,
    )

    job = {"assets": "B04", "raw": True, "per": "day", **fields(one=field)}
    (ours,) = rasterbatch.iter_windows(manifest=manifest(tmp_path, *items), **job)

    assert np.array_equal(ours.pixels.filled(0), theirs["B04"].values)
