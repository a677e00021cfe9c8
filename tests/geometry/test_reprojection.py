"""A field in any CRS claims the pixels whose centres, moved into that CRS, lie in the field."""

import functools
from contextlib import closing

import numpy as np
import pyarrow as pa
import pyproj
import pytest
import rasterio
import shapely
from affine import Affine
from rasterio.session import DummySession

import rasterbatch
from rasterbatch.catalog.footprints import footprints
from rasterbatch.inputs.fields import load_fields
from rasterbatch.planning import join
from rasterbatch.planning.buffering import shrunk
from rasterbatch_workers.core.errors import ObjectError
from rasterbatch_workers.core.grid import GeoBox
from rasterbatch_workers.core.packed import PackedGeometries
from rasterbatch_workers.core.windows import Windows
from rasterbatch_workers.geometry import projection
from rasterbatch_workers.geometry.conversion import Conversion
from rasterbatch_workers.masks.fields import Fields
from tests.inputs.loading import with_store
from tests.support.centres import ground, holds, transformer
from tests.support.oracle import folder, run
from tests.support.rasters import fields, geotiff

LONLAT = "EPSG:4326"
WORLD = shapely.box(-180, -90, 180, 90)
ROTATED_POLE = "+proj=ob_tran +o_proj=longlat +o_lat_p=39.25 +lon_0=18 +datum=WGS84"


def grid_of(crs, west, south, east, north, width=90):
    size = (east - west) / width
    return GeoBox(width, round((north - south) / size), (size, 0, west, 0, -size, north), crs)


def centred(crs, half_width, half_height):
    return grid_of(crs, -half_width, -half_height, half_width, half_height)


GRIDS = {
    "utm tile": grid_of("EPSG:32633", 499_980, 4_890_240, 609_780, 5_000_040),
    "utm far from its meridian": grid_of("EPSG:32633", -6e6, -3e6, 7e6, 1.1e7),
    "utm at the antimeridian": grid_of("EPSG:32760", 6e5, 7.9e6, 1.1e6, 8.3e6),
    "south polar": grid_of("EPSG:3031", -3.95e6, -3.95e6, 3.95e6, 4.35e6),
    "north polar, turned": GeoBox(80, 70, (4e4, 3e4, -2.6e6, 3e4, -4e4, 2e5), "EPSG:3413"),
    "laea, whole disc": centred("+proj=laea +lat_0=52 +lon_0=10 +datum=WGS84", 1.3e7, 1.3e7),
    "albers": grid_of("EPSG:5070", -1.5e7, -6e6, 1.5e7, 1.8e7),
    "lcc": centred("+proj=lcc +lat_1=33 +lat_2=45 +lat_0=90 +lon_0=-97 +datum=WGS84", 9e6, 9e6),
    "web mercator": centred("EPSG:3857", 20037508.34, 20037508.34),
    "mercator past its edge": grid_of("EPSG:3857", 1.8e7, -3e6, 2.3e7, 1e6),
    "plate carree past its edge": grid_of("EPSG:4087", -2.6e7, -4e6, -1.2e7, 9e6),
    "pacific mercator": centred("EPSG:3832", 20037508.34, 1.2e7),
    "sinusoidal": centred("+proj=sinu +R=6371007.181", 2.01e7, 1.01e7),
    "mollweide": centred("ESRI:54009", 1.81e7, 9.1e6),
    "robinson": centred("ESRI:54030", 1.71e7, 8.7e6),
    "pacific equal earth": centred("EPSG:8859", 1.73e7, 8.5e6),
    "geostationary": centred("+proj=geos +h=35785831 +lon_0=140.7 +datum=WGS84", 5.5e6, 5.5e6),
    "orthographic": centred("+proj=ortho +lat_0=60 +lon_0=-150 +R=6371000", 6.5e6, 6.5e6),
    "goode": centred("+proj=igh +datum=WGS84", 2.01e7, 8.7e6),
    "rotated pole": centred(ROTATED_POLE, 180, 90),
    "-180 to 180": centred(LONLAT, 180, 90),
    "0 to 360": grid_of(LONLAT, 0, -90, 360, 90),
    "grads from paris": grid_of("EPSG:4807", -8, 45, 10, 58),
    "british": grid_of("EPSG:27700", 1e5, 1e5, 5e5, 6e5),
}
FIELDS = {
    LONLAT: [
        WORLD,
        shapely.box(0, 35, 30, 44.6),
        shapely.box(-180, -90, 180, -70),
        shapely.box(-180, 61, 180, 90),
        shapely.box(-60, -80, 20, -60),
        shapely.box(-170, -33, 170, 47) - shapely.box(-101, -11, 15.7, 44.7),
        shapely.box(150, -41, 231, 73),
        shapely.box(171, -19, 180, 9) | shapely.box(-180, -17.9, -163, 21),
        shapely.Polygon([(-75, -50), (105, 3), (-10, 88)]),
    ],
    "EPSG:3031": [shapely.Point(1e5, 2e5).buffer(2.5e6), shapely.box(-9e5, -9e6, 7e5, -1e6)],
    "EPSG:3413": [shapely.box(-3e6, -5e6, 4e6, 2e6) - shapely.box(-5e5, -5e5, 6e5, 6e5)],
    "EPSG:32660": [shapely.box(1e5, -2.1e6, 2e6, 3e6)],
    "ESRI:54009": [shapely.box(-3e7, 1e6, 1.1e6, 2e7)],
}


def load(shapes, crs):
    return with_store(load_fields, shapes, id_column=None, crs=crs)


def place(grid, shapes, crs, rule="centre"):
    shapes = np.array(shapes, object)
    mask_cache = Fields(Windows(geometries=PackedGeometries.of([shapes]), crs=crs, rule=rule))
    try:
        with rasterio.Env(session=DummySession()):
            return mask_cache.place(grid, *mask_cache.near("a.tif", grid, None))
    finally:
        mask_cache.close(wait=True)


def claimed(window_masks, grid, count):
    """How much of each pixel each field has; a pixel that is claimed twice counts twice."""
    shares, runs = np.zeros((count, grid.height, grid.width)), window_masks.pixels(grid)
    weights = np.ones(len(runs.row)) if runs.weight is None else runs.weight
    for owner, row, start, stop, weight in zip(*runs[:4], weights, strict=True):
        shares[window_masks.windows[owner], row, start:stop] += weight
    return shares


@functools.lru_cache(maxsize=8)
def samples(grid, crs, offsets):
    """Points at the same offsets in every pixel, as 2 x rows x columns x points."""
    row, col, down, right = np.meshgrid(
        range(grid.height), range(grid.width), offsets, offsets, indexing="ij"
    )
    return ground(grid, crs, col + right, row + down).reshape(2, grid.height, grid.width, -1)


def assert_like_oracle(grid, shapes, crs):
    """Check the pixels of polygons, and that nothing rules the grid out for one that has any."""
    window_masks = place(grid, shapes, crs)
    for shape, found in zip(shapes, claimed(window_masks, grid, len(shapes)), strict=True):
        expected = holds(shape, crs, *samples(grid, crs, (0.5,)))[..., 0]
        row, col = np.nonzero(found != expected)
        down, right = np.mgrid[0.49:0.51:3j, 0.49:0.51:3j].reshape(2, 1, -1)
        around = holds(shape, crs, *ground(grid, crs, col[:, None] + right, row[:, None] + down))
        wrong = ~(around == found[row, col, None]).any(axis=1)
        assert not wrong.any(), (shape.wkt[:200], crs, row[wrong], col[wrong])
        if expected.any():
            assert_not_ruled_out(grid, shape, crs)
    counts = window_masks.pixels(grid).sizes(len(window_masks.windows))
    assert np.isfinite(window_masks.sizes).all()
    assert (window_masks.sizes >= counts).all()
    assert shapely.is_valid(window_masks.geometries).all()
    assert np.isfinite(shapely.bounds(window_masks.geometries)).all()


@functools.cache
def footprints_of(grid):
    """The footprint that a manifest is built with, and the one read from a tile index."""
    outline = shapely.box(*projection.native_extent(grid, margin_pixels=0))
    indexed = footprints(np.array([outline]), grid.crs)[0].as_py()
    return pa.chunked_array([[projection.footprint(grid).wkb, indexed]])


def assert_not_ruled_out(grid, shape, crs):
    assert join.fields_to_footprints(
        footprints_of(grid), join.in_lonlat(PackedGeometries.of([np.array([shape])]), crs)
    ).counts.all()
    index = projection.BoxIndex(
        projection.lonlat_bounds(shapely.bounds([shape]), crs), degrees=True
    )
    assert len(index.query(projection.lonlat_extent(grid)))


def scattered(grid, crs, count, seed):
    """Triangles from a tenth of a pixel to half of the grid across, around places on the grid."""
    rng = np.random.default_rng(seed)
    places = samples(grid, crs, (0.5,)).reshape(2, -1).T
    places = rng.choice(places[np.isfinite(places[:, 0])], count)
    pixel_m = projection.pixel_size(grid) * projection.axes(grid.crs).unit_m
    sizes = 10 ** rng.uniform(-1, 1.3, (count, 1, 1)) * pixel_m / projection.axes(crs).unit_m
    corners = places[:, None] + rng.uniform(-1, 1, (count, 3, 2)) * sizes
    if crs == LONLAT:
        corners = corners.clip((-360, -90), (360, 90))
    return [shape for shape in shapely.polygons(corners) if shape.is_valid]


@pytest.mark.parametrize("name", GRIDS)
def test_large_fields_get_the_pixels_whose_centres_they_hold(name):
    for crs, shapes in FIELDS.items():
        if crs != GRIDS[name].crs or crs == LONLAT:
            assert_like_oracle(GRIDS[name], shapes, crs)


@pytest.mark.parametrize("name", GRIDS)
def test_fields_of_every_size_get_the_pixels_whose_centres_they_hold(name):
    # On a finer grid, whole cells of pixels are settled without a look at their centres.
    width, height, (a, b, c, d, e, f), crs = GRIDS[name]
    grid = GeoBox(width * 3, height * 3, (a / 3, b / 3, c, d / 3, e / 3, f), crs)

    assert_like_oracle(grid, [FIELDS[LONLAT][5], *scattered(grid, LONLAT, 8, seed=1)], LONLAT)


@pytest.mark.parametrize(
    ("name", "crs"),
    [
        ("utm tile", LONLAT),
        ("south polar", LONLAT),
        ("mollweide", LONLAT),
        ("0 to 360", LONLAT),
        ("0 to 360", "EPSG:3031"),
    ],
)
def test_all_touched_and_coverage_agree_with_points_all_over_each_pixel(name, crs):
    grid, shapes = GRIDS[name], FIELDS[crs][1:] if crs == LONLAT else FIELDS[crs]
    touched = claimed(place(grid, shapes, crs, "all-touched"), grid, len(shapes))
    covered = claimed(place(grid, shapes, crs, "coverage"), grid, len(shapes))
    points = samples(grid, crs, tuple((np.arange(5) + 0.5) / 5))

    for shape, touches, shares in zip(shapes, touched, covered, strict=True):
        expected = holds(shape, crs, *points).mean(axis=-1)
        assert np.abs(shares - expected).max() < 0.2
        assert (touches[expected > 0.1] == 1).all()
        assert touches.max() <= 1
        # An edge along the border of a pixel may touch that pixel without covering any of it.
        padded = np.pad(shares > 0, 1, "wrap")
        beside = np.lib.stride_tricks.sliding_window_view(padded, (3, 3)).any(axis=(2, 3))
        assert beside[touches > 0].all()


def test_the_shares_of_a_polar_cap_add_up_to_its_area():
    grid, cap = centred("EPSG:6932", 3e6, 3e6), shapely.box(-180, -90, 180, -70)
    _, radius = transformer(LONLAT, grid.crs).transform(0, -70)

    window_masks = place(grid, [cap], LONLAT, "coverage")

    area = np.pi * (radius / grid.transform[0]) ** 2
    assert claimed(window_masks, grid, 1).sum() == pytest.approx(area, rel=1e-4)
    assert window_masks.sizes[0] == pytest.approx(area, rel=1e-4)


def test_the_edge_of_a_country_is_right_on_half_metre_pixels():
    x, y = transformer(LONLAT, "EPSG:32633").transform(16, 44.6)
    grid = grid_of("EPSG:32633", x - 100, y - 100, x + 100, y + 100, width=400)
    shapes = [
        shapely.box(0, 35, 30, 44.6),
        shapely.Polygon([(6, 34.6), (26, 54.6), (40, 0)]),
        WORLD,
    ]

    assert_like_oracle(grid, shapes, LONLAT)


@pytest.mark.parametrize("rule", ["centre", "all-touched", "coverage"])
@pytest.mark.parametrize("name", ["south polar", "pacific equal earth", "geostationary", "goode"])
def test_a_line_follows_its_course_and_never_jumps_across_the_map(name, rule):
    grid, line = GRIDS[name], shapely.LineString([(-179, -61), (-20, -70), (175, -33)])
    points = shapely.get_coordinates(shapely.segmentize(line, 0.02))
    moved = np.column_stack(transformer(LONLAT, grid.crs).transform(*points.T))
    course = shapely.multipoints(projection.to_pixels(moved[np.isfinite(moved[:, 0])], grid))

    (found,) = claimed(place(grid, [line], LONLAT, rule), grid, 1)

    centres = shapely.points(np.argwhere(found)[:, ::-1] + 0.5)
    on_grid = shapely.get_parts(course & shapely.box(1, 1, grid.width - 1, grid.height - 1))
    assert found.max() == 1
    assert shapely.distance(centres, course).max() < 1.5
    assert shapely.distance(on_grid, shapely.multipoints(centres)).max() < 1.5


@pytest.mark.parametrize("rule", ["centre", "all-touched", "coverage"])
def test_a_collection_counts_each_pixel_once_and_hidden_points_not_at_all(rule):
    grid, area = GRIDS["orthographic"], shapely.box(-180, 10, 180, 50)
    within, apart, hidden = shapely.points([(-150, 30), (-150.3, 70.3), (30, -60)])
    shapes = [area, shapely.GeometryCollection([area, within, apart, hidden]), hidden, apart]

    window_masks = place(grid, shapes, LONLAT, rule)

    alone, collected, _, point = claimed(window_masks, grid, 4)
    assert window_masks.windows.tolist() == [0, 1, 3]
    assert point.sum() == 1
    assert (collected == alone + point).all()


def test_the_valid_fractions_of_abutting_tiles_add_up_to_one(tmp_path):
    pixels, size = np.ones((1, 100, 100), "uint8"), 30_000
    tiles = {
        f"t{col}{row}": geotiff(
            pixels,
            crs="EPSG:3031",
            transform=Affine(size, 0, col * 3e6 - 2.5e6, 0, -size, row * 3e6),
        )
        for col in (0, 1)
        for row in (0, 1)
    }
    options = fields(cap=shapely.box(-180, -90, 180, -70)) | {"fields_crs": LONLAT}

    found = run(folder(tmp_path, **tiles), tmp_path / "out", **options)

    total = sum(row["count"] for row in found)
    assert len(found) == 4
    for row in found:
        assert row["valid_fraction"] == pytest.approx(row["count"] / total, rel=0.01)


def test_the_geometry_of_a_window_across_a_cut_holds_its_pixels(tmp_path):
    transform = Affine(2e4, 0, -2.004e7, 0, -2e4, 4e6)
    world = geotiff(np.ones((1, 400, 2004), "uint8"), crs="ESRI:54009", transform=transform)
    options = fields(a=shapely.box(170, -30, 195, 30)) | {"fields_crs": LONLAT}

    with closing(rasterbatch.iter_windows(folder(tmp_path, a=world), **options)) as stream:
        windows = list(stream)

    assert sorted(window.part for window in windows) == [0, 1]
    for window in windows:
        row, col = np.indices(window.inside.shape) + 0.5
        a, _, c, _, e, f = window.transform[:6]
        assert (
            shapely.contains_xy(window.geometry, a * col + c, e * row + f) == window.inside
        ).all()


def test_a_field_drawn_past_the_edge_of_a_web_map_is_whole():
    grid, drawn = GRIDS["utm at the antimeridian"], shapely.box(1.995e7, -2.1e6, 2.015e7, -1.9e6)
    west, south = transformer("EPSG:3857", LONLAT).transform(*drawn.bounds[:2])
    east, north = transformer("EPSG:3857", LONLAT).transform(*drawn.bounds[2:])

    (found,) = claimed(place(grid, [drawn], "EPSG:3857"), grid, 1)

    meant = shapely.box(west, south, east + 360, north)
    assert (found == holds(meant, LONLAT, *samples(grid, LONLAT, (0.5,)))[..., 0]).all()


def test_a_projection_without_an_inverse_is_refused():
    with pytest.raises(ObjectError, match="no transformation"):
        place(centred("+proj=wag7 +datum=WGS84", 1e7, 1e7), [WORLD], LONLAT)


def test_ordinary_fields_cost_one_transformation_for_each_vertex(monkeypatch):
    rng, way = np.random.default_rng(0), projection.conversion(LONLAT, "EPSG:32633")
    west, south = rng.uniform((15, 44), (16, 45), (2000, 2)).T
    shapes = shapely.box(west, south, west + 0.003, south + 0.003)
    counts, unchecked = [], Conversion.unchecked

    def counting(self, points, *direction):
        counts.append(points.size // 2)
        return unchecked(self, points, *direction)

    monkeypatch.setattr(Conversion, "unchecked", counting)

    moved = way.reproject(shapes, 0.04)

    assert (shapely.get_num_coordinates(moved) == 5).all()
    assert sum(counts) <= 5 * len(shapes) + 50


@pytest.mark.parametrize(
    ("crs", "shape"),
    [
        (LONLAT, shapely.box(0, 42, 12, 44.6)),
        (LONLAT, shapely.box(10, 60, 10.7, 60.3)),
        (LONLAT, shapely.box(-180, -90, 180, -84)),
        (LONLAT, shapely.box(178, 0, 180, 2) | shapely.box(-180, 0, -178, 2)),
        ("EPSG:3857", shapely.box(0, 6e6, 2e5, 9e6)),
        ("EPSG:3031", shapely.box(-1e5, -6e5, 1e5, 1e5)),
    ],
)
def test_an_inward_buffer_keeps_its_distance_along_long_edges(crs, shape):
    windows = Windows(
        ids=pa.array([0]),
        attributes=pa.table({}),
        geometries=PackedGeometries.of([np.array([shape])]),
        crs=crs,
    )

    (smaller,) = shrunk(windows, 500).geometries

    outline = shapely.get_exterior_ring(shapely.get_parts(smaller)[0])
    probes = shapely.line_interpolate_point(outline, np.linspace(0, 1, 41), normalized=True)
    lon, lat = transformer(crs, LONLAT).transform(*shapely.get_coordinates(probes).T)
    on_edge = (np.abs(lon) < 180) & (lat > -90)
    lon, lat, azimuth = np.broadcast_arrays(lon[on_edge, None], lat[on_edge, None], range(360))
    for metres, inside in ((497, True), (503, False)):
        circles = pyproj.Geod(ellps="WGS84").fwd(lon, lat, azimuth, np.full(lon.shape, metres))
        held = holds(shape, crs, *transformer(LONLAT, crs).transform(*circles[:2]))
        assert (held.all(axis=1) == inside).all()


@pytest.mark.parametrize(
    ("given", "bounds"),
    [
        (shapely.box(-170, 0, 170, 10), (-170, 0, 170, 10)),
        (shapely.box(-179, -10, 179, 10), (-179, -10, 179, 10)),
        (shapely.box(-180, 0, 180, 10, ccw=False), (-180, 0, 180, 10)),
        (shapely.box(-170, 0, 170, 10) - shapely.box(0, 2, 5, 5), (-170, 0, 170, 10)),
        (shapely.Polygon([(-170, 0), (170, 0), (0, 60)]), (-170, 0, 170, 60)),
        (shapely.box(177, -20, -178, -15), (177, -20, 182, -15)),
        (shapely.LineString([(-100, 0), (100, 0)]), (-100, 0, 100, 0)),
        (
            shapely.transform(
                shapely.segmentize(
                    shapely.Polygon([(150, 0), (211, 9), (170, 21), (220, 50), (150, 45)]), 4
                ),
                lambda x, y: ((x + 180) % 360 - 180, y),
                interleaved=False,
            ),
            (150, 0, 220, 50),
        ),
    ],
)
def test_an_edge_of_over_180_degrees_goes_the_way_that_was_meant(given, bounds):
    assert load([given], crs=LONLAT).geometries[0].bounds == pytest.approx(bounds)


@pytest.mark.parametrize(
    "given",
    [
        shapely.box(160, -40, -160, 10),
        shapely.box(-175, -5, 175, 5),
        shapely.LineString([(170, 0), (-170, 40)]),
        shapely.Polygon([(lon, -70 + np.cos(np.radians(lon))) for lon in range(-175, 180, 10)]),
    ],
    ids=["box", "band", "line", "ring around a pole"],
)
def test_an_edge_that_could_go_either_way_round_is_refused(given):
    with pytest.raises(rasterbatch.InputError, match=r"feature 2 .* either way round"):
        load([shapely.box(0, 0, 1, 1), given], crs=LONLAT)


@pytest.mark.parametrize("crs", [LONLAT, "EPSG:3857", "EPSG:32760"])
def test_small_fields_on_both_sides_of_a_maps_edge_get_their_pixels(crs):
    grid = grid_of("EPSG:3857", 19_937_508, -1_950_000, 20_137_508, -1_850_000, width=200)
    boxes = [shapely.box(179.4, -17, 179.6, -16.8), shapely.box(-179.6, -17, -179.4, -16.8)]
    shapes = shapely.transform(boxes, transformer(LONLAT, crs).transform, interleaved=False)

    counts = claimed(place(grid, shapes, crs), grid, 2).sum(axis=(1, 2))

    assert counts.tolist() == pytest.approx([506, 506], abs=3)
    for shape in shapes:
        assert_not_ruled_out(grid, shape, crs)


def test_a_field_across_a_maps_edge_lies_wholly_on_a_grid_that_reaches_past_it():
    grid = grid_of("EPSG:3857", 19_937_508, -1_950_000, 20_137_508, -1_850_000, width=200)

    found = place(grid, [shapely.box(179.9, -17, 180.1, -16.8)], LONLAT)

    assert claimed(found, grid, 1).sum() == found.sizes[0] == 506
