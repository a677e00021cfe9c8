"""Each output band is computed on the finest grid of the assets that it names."""

import numpy as np
import pytest
from affine import Affine

import rasterbatch
from tests.support.oracle import folder, run
from tests.support.rasters import NORTH, WEST, fields, geotiff, noise, square

PEOPLE, HEIGHT = noise(1, (1, 6, 6)), noise(2, (1, 24, 24))
TEMPLATE = {"template": "{tile}_{asset}.tif"}


@pytest.fixture
def source(tmp_path):
    coarse = geotiff(PEOPLE, transform=Affine(40, 0, WEST, 0, -40, NORTH))
    return folder(tmp_path, s_pop=coarse, s_dem=geotiff(HEIGHT))


@pytest.mark.parametrize(
    "windows", [{}, {"grid": 4}, fields(a=square(3, 2, 13), b=square(9, 9, 30))]
)
@pytest.mark.parametrize("where", [None, "dem > 5000"])
def test_a_band_has_the_same_rows_alone_and_beside_others(source, tmp_path, windows, where):
    formulas = {"people": "pop", "height": "dem", "both": "pop * dem"}
    job = {"stats": "sum,median,histogram", "where": where, **TEMPLATE, **windows}

    def summaries(name, expr):
        found = run(source, tmp_path / name, expr=expr, **job)
        names = ("band", "id", "count", "sum", "median", "histogram", "valid_fraction")
        return [[row[name] for name in names] for row in found]

    alone = [row for name in formulas for row in summaries(name, {name: formulas[name]})]

    assert sorted(summaries("all", formulas), key=str) == sorted(alone, key=str)


@pytest.mark.parametrize("job", [{"expr": "people=pop"}, {}])
def test_a_finer_condition_is_taken_at_the_centres_of_the_bands_pixels(source, tmp_path, job):
    (row,) = run(source, tmp_path / "out", stats="sum", where="dem > 5000", **TEMPLATE, **job)

    assert row["sum"] == PEOPLE[HEIGHT[:, 2::4, 2::4] > 5000].sum()


def test_a_window_is_on_the_grid_of_its_outputs_and_not_of_its_condition(source):
    (window,) = rasterbatch.iter_windows(source, where="dem > 5000", **TEMPLATE)

    assert np.array_equal(window.pixels.mask, HEIGHT[:, 2::4, 2::4] <= 5000)


def test_an_asset_that_serves_two_grids_counts_once_in_the_record(source, tmp_path):
    job = {"expr": ["people=pop", "height=dem"], "where": "dem > 0", **TEMPLATE}

    record = rasterbatch.run(source, out=tmp_path / "out", **job)

    assert (record["read"], sum(record["values"].values())) == ({"blocks": 2}, 2)
