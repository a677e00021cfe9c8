"""Results with several assets, and those of --per, can be exported, drawn and reported."""

import csv

import pytest

import rasterbatch
from tests.support.fixtures import invoke  # noqa: F401
from tests.support.oracle import folder, run
from tests.support.rasters import fields, geotiff, noise, square

SEEDS = {"rain": 1, "heat": 2}


@pytest.mark.parametrize("per", ["scene", "month", "all"])
def test_each_asset_has_a_series_of_its_own(tmp_path, monkeypatch, invoke, per):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    files = {f"2024-01-01_{name}": geotiff(noise(seed)) for name, seed in SEEDS.items()}
    options = fields(a=square(0, 0, 32)) | {"template": "{date}_{asset}.tif", "per": per}
    run(folder(tmp_path, **files), tmp_path / "out", stats="mean", **options)
    invoke("export", "out", "--wide", "--out", "wide.csv")
    invoke("plot", "out", "--out", "plot.svg")
    invoke("runs", "report", "out", "--out", "report.html")
    (wide,) = csv.DictReader((tmp_path / "wide.csv").read_text().splitlines())
    means = rasterbatch.open_results("out").to_xarray()["mean"]
    for name, seed in SEEDS.items():
        (band,) = (each for each in means["band"].values if each.startswith(name))
        (column,) = (each for each in wide if each.startswith(f"{name}_b1_mean"))
        assert means.sel(band=band).item() == float(wide[column]) == noise(seed).mean()
        assert f"{band} mean" in (tmp_path / "plot.svg").read_text()
    assert "<html" in (tmp_path / "report.html").read_text()
