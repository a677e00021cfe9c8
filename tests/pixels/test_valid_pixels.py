"""Which pixels are data: nodata, alpha and conditions."""

import numpy as np
import pytest
from rasterio.io import MemoryFile

import rasterbatch
from tests.support.oracle import folder, run
from tests.support.rasters import geotiff


def neighbours(value, dtype, steps):
    """The values of `dtype` that are `steps` representable values away from `value`."""
    bits = np.array([value], dtype).view(f"i{np.dtype(dtype).itemsize}")
    with np.errstate(over="ignore"):
        return (bits + np.array(steps, bits.dtype)).view(dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_float_nodata_hides_exactly_what_gdals_mask_hides(tmp_path, dtype):
    largest = float(np.finfo(dtype).max)
    tags = [-3.4e38, -3.40282e38, 3.4e38, -1e38, 9.96921e36, -largest, largest * 0.999, 1e20]
    tags += [-9999, -9999.9, 0.1, 0, 1e-30, 255]
    spread = [sign * largest * share for sign in (1, -1) for share in (1, 0.9, 0.1, 1e-3, 1e-9)]
    steps = [*range(-10, 11), *(sign * 2**power for sign in (1, -1) for power in range(4, 30, 2))]
    files = {}
    for number, tag in enumerate(tags):
        values = np.array([*neighbours(tag, dtype, steps), *spread, 0, 1, np.inf, -np.inf], dtype)
        files[f"t{number}"] = geotiff(values[~np.isnan(values)][None, None], nodata=tag)

    windows = list(rasterbatch.iter_windows(folder(tmp_path, **files)))

    assert len(windows) == len(tags)
    for window in windows:
        name = window.uri.rpartition("/")[2].removesuffix(".tif")
        with MemoryFile(files[name]) as file, file.open() as raster:
            assert window.pixels.mask.tolist() == (raster.read_masks() == 0).tolist(), raster.nodata


@pytest.mark.parametrize(
    ("condition", "in_numpy"),
    [
        ("b1 != -9999.9", lambda b1: b1 != -9999.9),
        ("b1 == 0.1", lambda b1: b1 == 0.1),
        ("0.7 <= b1", lambda b1: b1 >= 0.7),
        ("0.1 < b1 <= 0.3", lambda b1: (b1 > 0.1) & (b1 <= 0.3)),
        ("b1 in (0.1, 0.7)", lambda b1: (b1 == 0.1) | (b1 == 0.7)),
        ("b1 not in (-9999.9,)", lambda b1: b1 != -9999.9),
        ("abs(b1) == 9999.9", lambda b1: abs(b1) == 9999.9),
        ("b1 * 3 >= 2.1", lambda b1: b1 * 3 >= 2.1),
        ("b1 + 0.2 > 0.3", lambda b1: b1 + 0.2 > 0.3),
        ("b1 == 1 / 3", lambda b1: b1 == 1 / 3),
        ("where(b1 == 0.3, 1, 0)", lambda b1: b1 == 0.3),
    ],
)
def test_a_test_against_a_float32_band_compares_as_numpy_does(tmp_path, condition, in_numpy):
    values = np.array([[[-9999.9, 0.1, 0.3, 1 / 3, 0.7, 2]]], "float32")

    (window,) = rasterbatch.iter_windows(folder(tmp_path, a=geotiff(values)), where=condition)

    assert (~window.pixels.mask).tolist() == in_numpy(values).tolist()


@pytest.mark.parametrize(
    ("job", "count", "mean"),
    [
        ({"expr": "ndvi=(b4-b1)/(b4+b1)"}, 4, -0.25),
        ({"bands": [1], "where": "b4 < 50"}, 2, 20),
        ({"expr": "red=b1"}, 2, 60),
    ],
)
def test_a_band_that_a_formula_uses_is_not_an_alpha_mask(tmp_path, job, count, mean):
    pixels = np.array([[[20, 20, 60, 60]], [[1] * 4], [[1] * 4], [[0, 0, 180, 180]]], "uint8")

    (row,) = run(folder(tmp_path, a=geotiff(pixels)), tmp_path / "out", **job)

    assert (row["count"], row["mean"]) == (count, pytest.approx(mean))
