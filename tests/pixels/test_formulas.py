"""Formulas do arithmetic without surprises, and nothing else."""

import numpy as np
import pytest

import rasterbatch
from tests.support.oracle import folder, run, summary, summary_of
from tests.support.rasters import geotiff, noise


def test_formulas_give_what_numpy_gives_in_float64(tmp_path):
    pixels = noise(shape=(3, 32, 32)) * 6
    pixels[2] %= 16
    pixels[0, :3] = 1
    a, b, q = np.ma.masked_equal(pixels.astype(float), 1)
    bits = q.astype(int)
    expected = {
        "b1 - b2": a - b,
        "b1 * b2 + b2 ** 2": a * b + b**2,
        "-b2 // 7 % 5": -b // 7 % 5,
        "b2 / b3": b / q,
        "1 / (b2 / b3)": 1 / (b / q),
        "b2 / b3 > 0": b / q > 0,
        "log(b3) + sqrt(b1 - b2)": np.ma.log(q) + np.ma.sqrt(a - b),
        "max(b1, b2) - abs(min(-b1, 5))": np.maximum(a, b) - a,
        "(b3 >> 1) & 3 == 2": (bits >> 1) & 3 == 2,
        "b3 in (2, 4) or b3 not in [0, 2, 4, 6]": (q != 0) & (q != 6),
        "2 < b3 <= 8 and not b3 & 4": (q > 2) & (q <= 8) & (bits & 4 == 0),
        "where(b3 > 0, b2 / b3, -1)": np.ma.where(q > 0, b / q, -1),
    }
    source = folder(tmp_path, a=geotiff(pixels, nodata=1))
    formulas = {f"f{number:02}": text for number, text in enumerate(expected)}

    found = run(source, tmp_path / "out", expr=formulas)

    assert {formulas[row["band"]]: summary_of(row) for row in found} == {
        text: summary(values) for text, values in expected.items()
    }


def test_where_drops_pixels_that_fail_or_cannot_be_judged(tmp_path):
    pixels = noise(shape=(2, 32, 32))
    pixels[1, :8] = 0
    source = folder(tmp_path, a=geotiff(pixels, nodata=0))

    (row,) = run(source, tmp_path / "out", bands=[1], where="b2 < 5000")

    kept = (pixels[1] < 5000) & (pixels[1] > 0)
    assert summary_of(row) == summary(pixels[0][kept])
    assert row["valid_fraction"] == kept.mean()


@pytest.mark.parametrize(
    "text",
    [
        *("open('x')", "b1.real", "b1[0]", "lambda: b1", "[b1]", "'a' + b1", "b1 if b2 else b3"),
        *(
            "b1 ^ 2",
            "~b1",
            "b1 @ b2",
            "b1 is b2",
            "b1 in b2",
            "b1 in (b2,)",
            "(x := b1)",
            "1j * b1",
        ),
        *("sqrt(b1, b2)", "sqrt(x=b1)", "b1 > 1 & b2 > 1", "1 + 1", "b1 +", "b0", "b1 + nir"),
        pytest.param("-" * 500 + "b1", id="deep"),
        pytest.param("b1+" * 1000 + "b1", id="long"),
        pytest.param("b1 + " + "9" * 400, id="huge"),
        pytest.param("(0<" * 40 + "b1" + "<2)" * 40, id="doubling"),
    ],
)
def test_anything_but_arithmetic_is_refused_before_any_read(bucket, tmp_path, text):
    bucket.put("a.tif", geotiff(noise()))

    with pytest.raises(rasterbatch.InputError):
        run(bucket.uri(), tmp_path, expr={"x": text})

    assert bucket.counts()["get"] == 0


def test_a_band_that_a_raster_lacks_fails_that_raster_alone(tmp_path):
    source = folder(tmp_path, one=geotiff(noise()), two=geotiff(noise(shape=(2, 8, 8))))

    with pytest.raises(rasterbatch.RunFailed) as raised:
        run(source, tmp_path / "out", expr="x=b2")

    assert raised.value.record["failure_reasons"] == {"unsuitable": 1}
    assert raised.value.record["objects"]["ok"] == 1
