"""Shapes that are rasterised in stripes get the pixels of the whole shape, in linear time."""

import numpy as np
import pytest
import shapely
from affine import Affine
from rasterio.features import rasterize as gdal_rasterize

from rasterbatch_workers.core.grid import GeoBox
from rasterbatch_workers.masks import rasterize

SIDE = 96


def ring(radius, count, rng=None, centre=48):
    angles = np.linspace(0, 2 * np.pi, count, endpoint=False)
    radii = radius * (rng.uniform(0.7, 1, count) if rng else 1)
    return np.c_[centre + radii * np.cos(angles), centre + radii * np.sin(angles)]


def shapes(seed):
    rng = np.random.default_rng(seed)
    holes = [ring(2, 7, rng, centre) for centre in range(32, 64, 5)]
    yield shapely.Polygon(ring(55, 200, rng), holes)
    yield shapely.MultiPolygon([shapely.Polygon(hole) for hole in holes])
    yield shapely.LineString(rng.uniform(-9, 105, (20, 2)))
    yield shapely.MultiPoint(rng.uniform(0, SIDE, (20, 2)))
    yield shapely.GeometryCollection(
        [shapely.Polygon(ring(20, 30, rng)), shapely.LineString(ring(40, 9))]
    )
    yield shapely.Polygon(rng.uniform(0, SIDE, (12, 2)))
    # These have level edges through pixel centres, and the last has repeated vertices too.
    corners = rng.integers(1, 80, (25, 2)) + 0.5
    blocks = shapely.union_all(shapely.box(*corners.T, *(corners + 14).T))
    yield blocks
    outline = shapely.get_coordinates(shapely.get_parts(blocks)[0].exterior)
    yield shapely.Polygon(np.repeat(outline, 2, axis=0))


def burnt(shape, transform, rule):
    runs, _ = rasterize.burn(np.array([shape]), GeoBox(SIDE, SIDE, transform[:6], None), rule)
    image = np.zeros((SIDE, SIDE))
    weights = np.ones(len(runs.row)) if runs.weight is None else runs.weight
    for row, start, stop, weight in zip(runs.row, runs.start, runs.stop, weights, strict=True):
        image[row, start:stop] += weight
    return image


@pytest.mark.parametrize("y_sign", [1, -1])
@pytest.mark.parametrize("rule", ["centre", "all-touched", "coverage"])
def test_stripes_have_the_pixels_of_the_whole_shape(monkeypatch, rule, y_sign):
    transform = Affine.scale(2, 2 * y_sign)
    for number, shape in enumerate(each for seed in range(3) for each in shapes(seed)):
        if rule == "coverage":
            expected = burnt(shape, transform, rule)
        else:
            placed = shapely.transform(shape, lambda points: points * (2, 2 * y_sign))
            options = {"transform": transform, "all_touched": rule == "all-touched"}
            expected = gdal_rasterize([placed], (SIDE, SIDE), **options)
        with monkeypatch.context() as patch:
            patch.setattr(rasterize, "_LARGEST_CELL", 8)
            found = burnt(shape, transform, rule)
        if rule != "coverage" or shape.is_valid:
            np.testing.assert_allclose(found, expected, atol=1e-6, err_msg=str(number))


@pytest.mark.parametrize("rule", ["centre", "all-touched", "coverage"])
@pytest.mark.parametrize("kind", [shapely.Polygon, shapely.LineString])
def test_each_vertex_is_rasterised_about_once(monkeypatch, kind, rule):
    handed = []

    def canvas(shapes, *_):
        handed.append(shapely.get_num_coordinates(shapes).sum())
        return np.zeros((1, 1), np.uint8)

    monkeypatch.setattr(rasterize, "_canvas", canvas)
    shape = kind(ring(9000, 50_000, centre=10_000))

    rasterize.burn(np.array([shape]), GeoBox(20_000, 20_000, None, None), rule)

    assert 50_000 <= sum(handed) < 55_000
