"""The covered share of a pixel is the area that GEOS finds for it."""

import numpy as np
import pytest
import shapely

from rasterbatch_workers.core.grid import GeoBox
from rasterbatch_workers.masks.coverage import coverage
from rasterbatch_workers.masks.rasterize import burn

ROWS, COLUMNS = np.mgrid[:12, :15]
PIXELS = shapely.box(COLUMNS, ROWS, COLUMNS + 1, ROWS + 1)


@pytest.mark.parametrize("step", [1, 0.5, 0.1, 1e-9])
def test_shares_equal_the_areas_of_intersections(step):
    random = np.random.default_rng(7)
    for _ in range(60):
        corners = np.round(random.uniform(-4, 19, (2, 6, 2)) / step) * step
        outer, hole = shapely.convex_hull(shapely.multipoints(corners))
        shape = outer.difference(hole.intersection(shapely.box(3, 3, 8, 8)))
        parts = shapely.get_parts(shape.reverse() if random.random() < 0.5 else shape)
        expected = shapely.area(shapely.intersection(PIXELS, shape))
        shares = coverage(parts, PIXELS.shape)
        np.testing.assert_allclose(shares, expected, atol=1e-7)
        assert not shares[~shapely.dwithin(PIXELS, shape, 1e-9)].any()
        assert step != 1 or ((shares > 0) == (expected > 1e-12)).all()


def test_a_square_metre_in_a_pixel_of_a_degree_keeps_its_share():
    shares = coverage(np.array([shapely.box(3.5, 2.5, 3.50001, 2.50001)]), (4, 5))
    assert np.count_nonzero(shares) == 1
    assert shares[2, 3] == pytest.approx(1e-10, rel=1e-4)


@pytest.mark.parametrize(
    ("shape", "area"),
    [
        (shapely.Polygon([(1, 1), (9, 9), (9, 1), (1, 9)]), 32),
        (shapely.MultiPolygon([shapely.box(1, 1, 4.5, 3), shapely.box(2, 1, 4.5, 5)]), 12),
    ],
)
def test_an_invalid_outline_covers_its_ground_once(shape, area):
    _, sizes = burn(np.array([shape]), GeoBox(15, 12, None, None), "coverage")
    assert sizes[0] == pytest.approx(area)
