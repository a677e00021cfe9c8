"""near() equals a Euclidean distance transform, in metres on the ground."""

import numpy as np
import pyproj
import pytest
import rasterio
from affine import Affine
from rasterio.crs import CRS
from scipy.ndimage import distance_transform_edt

import rasterbatch
from rasterbatch_workers.core.errors import InputError, ObjectError
from rasterbatch_workers.core.grid import GeoBox, PixelWindow
from rasterbatch_workers.pixels.proximity import Proximity
from rasterbatch_workers.readers.tiff import codecs
from tests.support.oracle import folder, run, summary, summary_of
from tests.support.rasters import NORTH, TILED, WEST, fields, geotiff, large, noise, square

SMALL_BLOCKS = TILED | {"blockxsize": 16, "blockysize": 16}
US_FOOT_M = 1200 / 3937


def clouds(shape, seed=0, share=0.004):
    return np.random.default_rng(seed).random(shape) < share


def within(passes, metres, sampling=10):
    return distance_transform_edt(~passes, sampling=sampling) <= metres + 1e-6


def piecewise(passes, transform, crs, metres, side):
    """Compute near() square by square, each from only the pixels that it asks for."""
    grid = GeoBox(*passes.shape[::-1], tuple(transform)[:6], CRS.from_user_input(crs).to_wkt())
    proximity, found = Proximity("x", grid), np.zeros(passes.shape, bool)
    for top in range(0, grid.height, side):
        for left in range(0, grid.width, side):
            rect = PixelWindow(left, top, side, side).intersection(grid.rect)
            wide = proximity.reach(rect, metres).around(rect).intersection(grid.rect)
            part = passes[wide.within(grid.rect)]
            found[rect.within(grid.rect)] = proximity.within(part, wide, rect, metres)
    return found


@pytest.mark.parametrize("metres", [0, 9, 50, 60, 137.5, 2000])
@pytest.mark.parametrize(
    ("crs", "transform", "sampling"),
    [
        ("EPSG:32633", Affine(10, 0, WEST, 0, -10, NORTH), 10),
        ("EPSG:32633", Affine(10, 0, 170_000, 0, -25, NORTH), (25, 10)),
        ("EPSG:32633", Affine(8, 6, WEST, 6, -8, NORTH), 10),
        ("EPSG:2263", Affine(30, 0, 1e6, 0, -30, 2e5), 30 * US_FOOT_M),
    ],
)
def test_any_cutting_gives_the_distance_transform(crs, transform, sampling, metres):
    passes = clouds((70, 90))

    for side in (23, 90):
        found = piecewise(passes, transform, crs, metres, side)
        assert np.array_equal(found, within(passes, metres, sampling))


@pytest.mark.parametrize(
    ("crs", "transform", "metres"),
    [
        ("EPSG:4326", Affine(1e-4, 0, 10, 0, -1e-4, 60), 75),
        ("EPSG:4326", Affine(0.02, 0, 179, 0, -0.02, 70), 9000),
        ("EPSG:3857", Affine(20, 0, 1e6, 0, -20, 8.4e6), 75),
        ("EPSG:3857", Affine(20, 0, 1e6, 0, -20, 1e4), 99.8),
        ("+proj=sinu +R=6371007.181", Affine(30, 0, 7e6, 0, -30, 5e6), 200),
    ],
)
def test_distorted_grids_are_measured_on_the_ground(crs, transform, metres):
    passes, system = clouds((70, 70), share=0.002), pyproj.CRS(crs)
    rows, cols = np.indices(passes.shape) + 0.5
    to_degrees = pyproj.Transformer.from_crs(system, system.geodetic_crs, always_xy=True)
    lon, lat = to_degrees.transform(
        transform.c + transform.a * cols, transform.f + transform.e * rows
    )
    distance = np.min(
        [
            system.get_geod().inv(lon, lat, np.full_like(lon, x), np.full_like(lat, y))[2]
            for x, y in zip(lon[passes], lat[passes], strict=True)
        ],
        axis=0,
    )

    found = piecewise(passes, transform, crs, metres, 70)

    decided = np.abs(distance / metres - 1) > 0.003
    assert np.array_equal(found[decided], (distance <= metres)[decided])
    assert np.array_equal(found, piecewise(passes, transform, crs, metres, 17))


@pytest.fixture
def scene(tmp_path):
    """A red band, a coarser SCL with nodata, and the red pixels that are far from clouds."""
    red, classes = noise(1, (1, 96, 96)), np.where(clouds((48, 48), share=0.01), 9, 4)
    classes[:, :3] = 0
    coarse = {"transform": Affine(20, 0, WEST, 0, -20, NORTH), "nodata": 0}
    scl = geotiff(classes[None].astype("uint8"), **coarse, **SMALL_BLOCKS)
    source = folder(tmp_path, s_red=geotiff(red, **SMALL_BLOCKS), s_SCL=scl)
    fine = classes.repeat(2, axis=0).repeat(2, axis=1)
    job = {"template": "{n}_{asset}.tif", "where": "clear and not near(not clear, 60)"}
    return source, job, np.ma.masked_array(red[0], (fine != 4) | within(fine == 9, 60))


@pytest.mark.parametrize("reader", ["auto", "gdal"])
def test_statistics_see_clouds_outside_the_field(scene, tmp_path, reader):
    source, job, expected = scene
    corners = {"a": (0, 0), "b": (30, 41), "c": (76, 76)}
    shapes = {name: square(*corner, 20) for name, corner in corners.items()}

    found = run(source, tmp_path / "out", reader=reader, **job, **fields(**shapes))

    assert [summary_of(row) for row in found] == [
        summary(expected[row : row + 20, col : col + 20]) for col, row in corners.values()
    ]


def test_chips_and_streams_agree_across_window_edges(scene, tmp_path):
    source, job, expected = scene
    padded = np.pad(expected.filled(0), (0, 24))

    chips = run(source, tmp_path / "out", task="chips", grid=40, **job)
    windows = list(rasterbatch.iter_windows(source, grid=40, **job))

    assert len(chips) == len(windows) == 9
    for row in chips:
        with rasterio.open(row["chip"]) as chip:
            wanted = padded[row["row_off"] :, row["col_off"] :][:40, :40]
            assert np.array_equal(chip.read(1, masked=True).filled(0), wanted)
    for window in windows:
        assert np.array_equal(window.pixels[0].filled(0), padded[window.window.toslices()])


def test_each_block_is_decoded_once(scene, tmp_path, monkeypatch):
    (source, job, _), decoded, decompress = scene, [], codecs.decompress
    monkeypatch.setattr(codecs, "decompress", lambda *a: decoded.append(1) or decompress(*a))

    run(source, tmp_path / "out", grid=16, **job)

    assert len(decoded) == 6 * 6 + 3 * 3


def test_several_nears_can_be_outputs_and_a_bare_scale_spares_their_mask(tmp_path):
    passes = clouds((32, 32), share=0.01)
    source = folder(tmp_path, s_red=geotiff(noise()), s_cloud=geotiff(passes[None].astype("uint8")))
    formula = "x=red * (near(cloud == 1, 50) - near(cloud == 1, 20))"

    (row,) = run(source, tmp_path / "out", template="{n}_{asset}.tif", expr=formula, scale=2)

    assert summary_of(row) == summary(2 * noise()[0] * (within(passes, 50) & ~within(passes, 20)))


def test_the_plan_counts_the_wider_reads(bucket, tmp_path):
    bucket.put("a.tif", geotiff(large(), **TILED))
    job = {"processes": 0, **fields(a=square(300, 300, 40))}
    narrow, wide = (
        rasterbatch.plan(bucket.uri(), where=f"near(b1 > 5, {metres})", **job)
        for metres in (10, 900)
    )
    bucket.clear_log()

    rasterbatch.run(bucket.uri(), out=tmp_path, where="near(b1 > 5, 900)", **job)

    gets = [request.bytes_sent for request in bucket.log() if request.kind == "get"]
    assert wide["requests"]["get"] == len(gets) > narrow["requests"]["get"]
    assert wide["bytes_read"] == pytest.approx(sum(gets), rel=0.01)


@pytest.mark.parametrize(
    "text",
    [
        *("near(b1)", "near(b1, b2)", "near(b1, -1)", "near(b1, 10001)", "near(b1, 1e999)"),
        *("near(1, 5)", "near(near(b1, 5), 5)", "near(b1, metres=5)"),
    ],
)
def test_a_bad_near_is_refused_before_any_read(tmp_path, text):
    with pytest.raises(InputError, match=r"near\(\) (takes|cannot|uses)"):
        run(tmp_path, tmp_path / "out", where=text)


@pytest.mark.parametrize(
    ("profile", "message"),
    [({"crs": None}, "no CRS"), ({"transform": Affine(1, 0, WEST, 0, -1, NORTH)}, "at most 2,000")],
)
def test_a_raster_that_cannot_be_measured_fails(tmp_path, profile, message):
    source = folder(tmp_path, a=geotiff(noise(), **profile))

    with pytest.raises(ObjectError, match=message):
        list(rasterbatch.iter_windows(source, where="near(b1 > 5, 5000)"))
