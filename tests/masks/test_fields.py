"""Fields claim the pixels that rasterio.features gives them."""

import tracemalloc

import numpy as np
import pyarrow as pa
import pyproj
import pytest
import rasterio
import shapely
from affine import Affine

import rasterbatch
from rasterbatch_workers.core.grid import GeoBox
from tests.support.centres import ground, holds
from tests.support.oracle import folder, inside, run, summary, summary_of
from tests.support.rasters import CRS, NORTH, TILED, WEST, fields, geotiff, noise, rows, square

NORTH_UP = Affine(10, 0, WEST, 0, -10, NORTH)
SOUTH_UP = Affine(10, 0, WEST, 0, 10, NORTH - 2000)
ROTATED = Affine(8, 6, WEST, 6, -8, NORTH)
PIXELS = noise(shape=(1, 200, 200))


def on_ground(shape, transform):
    a, b, c, d, e, f = transform[:6]
    return shapely.affinity.affine_transform(shape, [a, b, d, e, c, f])


def moved(shape, source, target):
    way = pyproj.Transformer.from_crs(source, target, always_xy=True)
    return shapely.transform(shape, way.transform, interleaved=False)


def random_shapes(count, side, reach, *, ties=False):
    """Overlapping shapes of every kind, in pixels, some of them over the edge."""
    rng = np.random.default_rng(count)
    for number in range(count):
        points = rng.uniform(0, side, 2) + rng.normal(0, rng.uniform(0.1, reach), (6, 2))
        hull = shapely.MultiPoint(np.round(points * 2) / 2 if ties else points).convex_hull
        if ties:
            box = shapely.box(*hull.bounds, ccw=bool(number % 2))
            yield from [box] if box.area else []
            continue
        yield [
            hull,
            hull.difference(hull.centroid.buffer(hull.area**0.5 / 4)),
            shapely.LineString(points),
            shapely.MultiPoint(points),
            shapely.Point(points[0]),
            shapely.MultiPoint(points).buffer(reach / 8),
        ][number % 6]


def assert_like_rasterio(tmp_path, shapes, transform, rule="centre", pixels=PIXELS):
    shapes = {f"f{n}": on_ground(shape, transform) for n, shape in enumerate(shapes)}
    source = folder(tmp_path, a=geotiff(pixels, transform=transform, **TILED))

    found = {row["id"]: row for row in run(source, tmp_path / "out", rule=rule, **fields(**shapes))}

    for name, shape in shapes.items():
        mask = inside(shape, pixels.shape[1:], transform, all_touched=rule == "all-touched")
        if name in found or mask.any():
            assert summary_of(found[name]) == summary(pixels[0][mask]), shape.wkt[:300]


@pytest.mark.parametrize("rule", ["centre", "all-touched"])
@pytest.mark.parametrize(
    "transform", [NORTH_UP, SOUTH_UP, ROTATED], ids=["north", "south", "turned"]
)
def test_overlapping_shapes_of_every_kind_get_rasterios_pixels(tmp_path, transform, rule):
    assert_like_rasterio(tmp_path, random_shapes(180, 200, 25), transform, rule)


@pytest.mark.parametrize("rule", ["centre", "all-touched"])
@pytest.mark.parametrize("y_size", [-8, 8])
def test_edges_on_pixel_centres_and_borders_tie_as_in_rasterio(tmp_path, y_size, rule):
    # With a power of two for a pixel's size, rasterio's own arithmetic is exact.
    transform = Affine(8, 0, WEST, 0, y_size, NORTH)
    assert_like_rasterio(tmp_path, random_shapes(100, 200, 9, ties=True), transform, rule)


@pytest.mark.parametrize("rule", ["centre", "all-touched"])
def test_fields_of_millions_of_pixels_get_rasterios_pixels(tmp_path, rule):
    shapes = [*random_shapes(12, 2300, 1200), shapely.Point(1100, 1100).buffer(1300)]
    assert_like_rasterio(tmp_path, shapes, NORTH_UP, rule, noise(0, (1, 2300, 2300), "uint8"))


@pytest.mark.parametrize("crs", ["EPSG:4326", "EPSG:3857", "EPSG:32632", "EPSG:3035"])
def test_fields_in_another_crs_are_reprojected(tmp_path, crs):
    shape = on_ground(shapely.Point(80.2, 90.1).buffer(40.3), NORTH_UP)
    options = fields(a=moved(shape, CRS, crs)) | {"fields_crs": crs}

    (row,) = run(folder(tmp_path, a=geotiff(PIXELS)), tmp_path / "out", **options)

    assert summary_of(row) == summary(PIXELS[0][inside(shape, (200, 200), NORTH_UP)])


@pytest.mark.parametrize("rule", ["centre", "coverage"])
def test_valid_fraction_is_of_the_whole_field(tmp_path, rule):
    pixels = PIXELS.copy()
    pixels[:, :5, :10] = 0
    shapes = {"half": square(0, 0, 10), "edge": square(195, 195, 10)}
    shapes |= {"huge": square(100, 100, 2000), "off": square(200, 0, 10)}
    shapes["parts"] = shapely.union(square(50, 50, 10), square(5000, 5000, 10))
    shapes["cluster"] = shapely.union(shapes["parts"], square(61, 50, 10))
    shapes["points"] = shapely.MultiPoint([square(col, 70, 1).centroid for col in (5, 3000)])
    source = folder(tmp_path, a=geotiff(pixels, nodata=0))

    found = run(source, tmp_path / "out", rule=rule, **fields(**shapes))

    fractions = {row["id"]: row["valid_fraction"] for row in found}
    assert fractions == pytest.approx(
        {"half": 0.5, "edge": 0.25, "huge": 0.0025, "parts": 0.5, "cluster": 2 / 3, "points": 0.5}
    )


def test_coverage_weights_each_pixel_by_its_share_of_the_field(tmp_path):
    shapes = [shape for shape in random_shapes(24, 20, 4) if shape.area]
    col, row = np.meshgrid(np.arange(20), np.arange(20))
    cells, pixels = shapely.box(col, row, col + 1, row + 1), PIXELS[:, :20, :20]
    source = folder(tmp_path, a=geotiff(pixels, transform=ROTATED))
    named = {str(n): on_ground(shape, ROTATED) for n, shape in enumerate(shapes)}

    found = run(source, tmp_path / "out", rule="coverage", **fields(**named))

    assert len(found) == len(shapes)
    for row in found:
        shares = shapely.area(shapely.intersection(cells, shapes[int(row["id"])]))
        expected = shares.sum(), np.average(pixels[0], weights=shares)
        assert (row["count"], row["mean"]) == pytest.approx(expected, rel=1e-5)


def test_tiny_invalid_and_empty_fields_are_never_fatal(tmp_path):
    bow_tie = on_ground(shapely.Polygon([(0, 0), (20, 21), (20, 0), (0, 21)]), NORTH_UP)
    mixed = shapely.GeometryCollection([square(3, 3, 4), square(50, 50, 1).centroid])
    options = fields(bow=bow_tie, empty=shapely.Polygon(), mixed=mixed, tiny=square(5.1, 5.1, 0.2))
    source = folder(tmp_path, a=geotiff(PIXELS))

    record = rasterbatch.run(source, out=tmp_path / "out", processes=0, **options)

    counts = {row["id"]: row["count"] for row in rows(tmp_path / "out")}
    assert counts.pop("mixed") in (16, 17)
    assert counts == {"bow": inside(bow_tie, (200, 200), NORTH_UP).sum(), "tiny": 0}
    assert {"bow", "empty"} <= {problem["id"] for problem in record["windows"]["problems"]}


@pytest.mark.parametrize("drawn", ["split", "jumping", "past 180", "projected"])
def test_a_field_across_the_antimeridian_is_whole_on_every_grid(tmp_path, drawn):
    field = shapely.box(179.903, -17.097, 180.097, -16.903)
    ground = moved(field, "EPSG:4326", "EPSG:32760")
    halves = [shapely.box(179.903, -17.097, 180, -16.903)]
    halves.append(shapely.box(-180, -17.097, -179.903, -16.903))
    shape, crs = {
        "split": (shapely.MultiPolygon(halves), "EPSG:4326"),
        "jumping": (shapely.box(179.903, -17.097, -179.903, -16.903), "EPSG:4326"),
        "past 180": (field, "EPSG:4326"),
        "projected": (ground, "EPSG:32760"),
    }[drawn]
    utm = Affine(200, 0, 800_000, 0, -200, 8_140_000)
    world = np.ones((1, 10, 7200), "uint8")
    source = folder(
        tmp_path,
        utm=geotiff(PIXELS, crs="EPSG:32760", transform=utm),
        west=geotiff(world, crs="EPSG:4326", transform=Affine(0.05, 0, -180, 0, -0.05, -16.75)),
        zero=geotiff(world, crs="EPSG:4326", transform=Affine(0.05, 0, 0, 0, -0.05, -16.75)),
    )

    found = run(source, tmp_path / "out", **fields(a=shape) | {"fields_crs": crs})

    on_utm = pytest.approx(inside(ground, (200, 200), utm).sum(), rel=0.002)
    assert [(row["count"], row["valid_fraction"]) for row in found] == [
        (on_utm, 1),
        (16, 1),
        (16, 1),
    ]


def test_a_windows_geometry_counts_longitude_as_its_grid_does(tmp_path):
    world = geotiff(PIXELS, crs="EPSG:4326", transform=Affine(1.8, 0, 0, 0, -0.9, 90))
    options = fields(a=shapely.box(-100, 0, -90, 10)) | {"fields_crs": "EPSG:4326"}

    (window,) = rasterbatch.iter_windows(folder(tmp_path, a=world), **options)

    assert window.geometry.bounds == (260, 0, 270, 10)


@pytest.mark.parametrize("task", ["stats", "function"])
def test_memory_follows_the_parts_of_a_scattered_field(tmp_path, task):
    (tmp_path / "in").mkdir()
    profile = {"width": 40_000, "height": 40_000, "count": 1, "dtype": "uint8", "crs": CRS}
    profile |= {"transform": NORTH_UP, "tiled": True, "sparse_ok": True}
    with rasterio.open(tmp_path / "in/a.tif", "w", **profile):
        pass
    parts = [square(5, 5, 10), square(16, 5, 10), square(39_000, 39_000, 10)]
    chosen = "stats" if task == "stats" else lambda window: {"count": window.pixels.count()}
    options = fields(a=shapely.MultiPolygon(parts))

    tracemalloc.start()
    try:
        found = run(tmp_path / "in", tmp_path / "out", task=chosen, **options)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert sorted(row["count"] for row in found) == ([300] if task == "stats" else [100, 200])
    assert peak_bytes < 200 * 2**20


@pytest.mark.parametrize("crs", [CRS, "EPSG:4326", "EPSG:3857", "raster"])
def test_an_inward_buffer_is_in_metres_on_the_ground(tmp_path, crs):
    shapes = {"kept": square(10, 10, 20), "gone": square(50, 50, 3)}
    shapes["point"] = square(70, 70, 1).centroid
    if crs != "raster":
        shapes = {name: moved(shape, CRS, crs) for name, shape in shapes.items()}
    options = fields(**shapes) | {"fields_crs": crs, "inward_buffer": 20}

    kept, point = run(folder(tmp_path, a=geotiff(PIXELS)), tmp_path / "out", **options)

    assert summary_of(kept) == summary(PIXELS[0, 12:28, 12:28])
    assert point["mean"] == PIXELS[0, 70, 70]


def test_a_field_with_no_place_on_earth_does_not_stop_the_buffering_of_others(tmp_path):
    options = fields(kept=square(10, 10, 20), lost=shapely.box(1e9, 1e9, 1e9 + 99, 1e9 + 99))

    (kept,) = run(
        folder(tmp_path, a=geotiff(PIXELS)), tmp_path / "out", inward_buffer=20, **options
    )

    assert kept["count"] == 16 * 16


def test_a_missing_crs_on_either_side_is_never_guessed(tmp_path):
    source = folder(tmp_path, bare=geotiff(PIXELS, crs=None), placed=geotiff(PIXELS))
    unstated = pa.table({"geometry": [square(0, 0, 4).wkb]})

    with pytest.raises(rasterbatch.InputError, match="fields-crs"):
        run(source, tmp_path / "fields", fields=unstated)
    with pytest.raises(rasterbatch.RunFailed):
        run(source, tmp_path / "raster", fields=unstated, fields_crs=CRS)
    found = run(source, tmp_path / "stated", fields=unstated, fields_crs="raster")

    assert [row["reason"] for row in rows(tmp_path / "raster", "failures")] == ["unsuitable"]
    assert [row["count"] for row in found] == [16, 16]


def test_a_grid_covers_the_raster_row_by_row(tmp_path):
    pixels = PIXELS[:, :70, :100]

    found = run(folder(tmp_path, a=geotiff(pixels)), tmp_path / "out", grid=48, overlap=8)

    squares = [
        pixels[0, top : top + 48, left : left + 48] for top in (0, 40) for left in (0, 40, 80)
    ]
    assert [summary_of(row) for row in found] == [summary(part) for part in squares]
    assert [row["valid_fraction"] for row in found] == [part.size / 48**2 for part in squares]


@pytest.mark.parametrize("dtype", ["int16", "float32"])
def test_distributions_match_numpy_across_many_batches(tmp_path, dtype):
    pixels = (noise(0, (2, 900, 900), "int16") % 300 - 150).astype(dtype)
    source = folder(tmp_path, a=geotiff(pixels, nodata=-3, **TILED))
    stats = "sum,range,median,p0,p2.5,p100,majority,minority,variety,nodata"
    sizes = {"all": 900, "few": 2}
    options = fields(**{name: square(0, 0, size) for name, size in sizes.items()})

    found = run(source, tmp_path / "out", stats=stats, **options)

    assert len(found) == 4
    for row in found:
        size = sizes[row["id"]]
        part = pixels[int(row["band"][1]) - 1, :size, :size].astype(float)
        values = part[part != -3]
        classes, counts = np.unique(values, return_counts=True)
        expected = [values.sum(), np.ptp(values), *np.percentile(values, [50, 0, 2.5, 100])]
        expected += [classes[counts.argmax()], classes[counts.argmin()], len(classes)]
        expected.append(part.size - values.size)
        assert [row[name] for name in stats.split(",")] == pytest.approx(expected)


def test_coverage_counts_each_pixel_of_a_collection_once(tmp_path):
    overlapping = [square(0, 0, 2.5), square(1, 1, 1.5)]
    points = shapely.MultiPoint([square(0, 0, 1).centroid, square(9, 9, 1).centroid])
    options = fields(
        areas=shapely.GeometryCollection(overlapping),
        mixed=shapely.GeometryCollection([shapely.GeometryCollection(overlapping), points]),
        points=shapely.GeometryCollection([points]),
    )

    found = run(folder(tmp_path, a=geotiff(PIXELS)), tmp_path / "out", rule="coverage", **options)

    assert [row["count"] for row in found] == [6.25, 7.25, 2]


@pytest.mark.parametrize(
    ("crs", "edge", "fields_crs"),
    [
        ("EPSG:3857", 180, "EPSG:32660"),
        ("EPSG:3832", -30, "EPSG:32625"),
        ("EPSG:3832", -30, "EPSG:4326"),
    ],
)
def test_a_field_across_the_edge_of_a_world_map_is_whole(tmp_path, crs, edge, fields_crs):
    half, pixels = 20037508.34, noise(shape=(1, 200, 2000))
    transform = Affine(half / 1000, 0, -half, 0, -half / 1000, 2e6)
    source = folder(tmp_path, a=geotiff(pixels, crs=crs, transform=transform))
    field = moved(shapely.box(edge - 2, 8, edge + 2, 12), "EPSG:4326", fields_crs)

    (row,) = run(source, tmp_path / "out", **fields(a=field) | {"fields_crs": fields_crs})

    col, line = np.meshgrid(np.arange(2000) + 0.5, np.arange(200) + 0.5)
    x, y = ground(GeoBox(2000, 200, transform[:6], crs), fields_crs, col, line)
    mask = holds(field, fields_crs, x, y)
    assert summary_of(row) == summary(pixels[0][mask])


def test_a_wide_field_around_the_pole_is_not_cut(tmp_path):
    pixels, transform = noise(shape=(1, 200, 200)), Affine(2e4, 0, -2e6, 0, -2e4, 2e6)
    source = folder(tmp_path, a=geotiff(pixels, crs="EPSG:6932", transform=transform))
    field = shapely.Point(1e5, 0).buffer(1e6)

    (row,) = run(source, tmp_path / "out", **fields(a=field) | {"fields_crs": "EPSG:3031"})

    mask = inside(moved(field, "EPSG:3031", "EPSG:6932"), (200, 200), transform)
    assert summary_of(row) == summary(pixels[0][mask])
