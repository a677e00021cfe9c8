"""Statistics at the edges of what numbers can hold."""

import numpy as np
import pytest

from tests.support.oracle import folder, run
from tests.support.rasters import fields, geotiff, square


@pytest.mark.parametrize("windows", [{}, fields(a=square(2, 2, 11))], ids=["whole", "field"])
def test_equal_values_are_their_own_mean_and_have_no_spread(tmp_path, windows):
    source = folder(tmp_path, a=geotiff(np.full((1, 700, 900), 1234, "uint16")))
    options = {"scale": 1e-4, "offset": -0.1, "stats": "mean,std,variance"}

    (row,) = run(source, tmp_path / "out", **options, **windows)

    assert (row["mean"], row["std"], row["variance"]) == (1234 * 1e-4 - 0.1, 0, 0)


def test_a_percentile_among_infinities_is_infinite(tmp_path):
    pixels = np.array([[[-np.inf, -np.inf, 1, 2, np.inf, np.inf]]], "float32")

    (row,) = run(folder(tmp_path, a=geotiff(pixels)), tmp_path / "out", stats="p10,p30,p50,p70,p90")

    found = [row[f"p{rank}"] for rank in (10, 30, 50, 70, 90)]
    assert found == [-np.inf, -np.inf, 1.5, np.inf, np.inf]


def test_a_percentile_keeps_its_digits(tmp_path):
    pixels, names = np.array([[[0, 5, 5, 9]]], "uint8"), ["p0", "p0.00001", "p99.99999", "p100"]

    (row,) = run(folder(tmp_path, a=geotiff(pixels)), tmp_path / "out", stats=",".join(names))

    expected = np.percentile(pixels, [float(name[1:]) for name in names])
    assert [row[name] for name in names] == pytest.approx(expected, rel=1e-9)
