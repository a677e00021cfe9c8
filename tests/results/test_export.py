import csv
import json
import sys
from datetime import UTC, datetime

import geopandas
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pyogrio
import pytest
import shapely
import xarray

import rasterbatch
from rasterbatch import InputError
from rasterbatch.commands import results as command
from rasterbatch.results import geopackage
from rasterbatch.results.spill import sorted_tables
from tests.results.folders import day, folder_of, store_outlines
from tests.support.rasters import CRS, cli, fields, geotiff, noise, square

ENDINGS = (".csv", ".parquet", ".gpkg", ".nc")
READERS = {
    ".csv": pd.read_csv,
    ".parquet": pd.read_parquet,
    ".gpkg": geopandas.read_file,
    ".nc": xarray.load_dataset,
}


def exported(folder, ending, **options):
    path = folder.with_suffix(ending)
    rasterbatch.export(folder, path, **options)
    return READERS[ending](path)


def with_ids(tmp_path, ids, **columns):
    folder = folder_of(tmp_path / "out", [{"id": ids, "mean": [-0.3] * len(ids), **columns}])
    store_outlines(folder, ids, [square(n, 0, 1) for n in range(len(ids))])
    return folder


def run_on_two_dates(tmp_path, template="{date}.tif", **options):
    (tmp_path / "in").mkdir()
    for seed, name in enumerate(("2025-04-01", "2025-04-06")):
        (tmp_path / f"in/{name}.tif").write_bytes(geotiff(noise(seed)))
    shapes = {"b": square(0, 0, 4), "a": square(8, 8, 4)}
    options = fields(**shapes) | options
    rasterbatch.run(
        tmp_path / "in", out=tmp_path / "out", template=template, processes=0, **options
    )
    store_outlines(tmp_path / "out", list(shapes), shapes.values())
    return tmp_path / "out"


@pytest.mark.parametrize("ending", ENDINGS[:3])
def test_long_rows_are_ordered_and_min_valid_blanks_values_but_not_counts(season, ending):
    frame = exported(season, ending, min_valid=0.8)

    assert list(frame["id"]) == ["north", "north", "south"]
    assert list(pd.to_datetime(frame["date"]).dt.date) == [day(0), day(5), day(0)]
    np.testing.assert_equal(frame["mean"].to_numpy(), [0.25, 0.75, np.nan])
    assert list(frame["histogram"].isna()) == [False, False, True]
    assert list(frame["count"]) == [10, 10, 5]
    assert list(frame["valid_fraction"]) == [1, 1, 0.5]
    assert frame["eo:cloud_cover"][2] == 1


@pytest.mark.parametrize("ending", ENDINGS[:3])
def test_a_wide_table_has_a_row_per_field_and_a_column_per_date_and_class(season, ending):
    frame = exported(season, ending, wide=True)

    assert frame[["id", "crop"]].to_numpy().tolist() == [["north", "wheat"], ["south", "maize"]]
    expected = {
        "ndvi_mean_2025-04-01": [0.25, -0.3],
        "ndvi_mean_2025-04-06": [0.75, np.nan],
        "ndvi_histogram_5_2025-04-01": [7, 0],
        "ndvi_histogram_4_2025-04-06": [3, np.nan],
        "ndvi_eo_cloud_cover_2025-04-06": [9, np.nan],
    }
    np.testing.assert_equal({name: frame[name].to_numpy() for name in expected}, expected)


def test_lists_are_text_in_csv(season):
    frame = exported(season, ".csv")

    assert frame["scenes"][0] == "A,B"
    assert json.loads(frame["histogram"][0]) == [{"value": 4, "count": 3}, {"value": 5, "count": 7}]


def test_netcdf_holds_what_to_xarray_returns(season):
    dataset = rasterbatch.open_results(season).to_xarray()

    assert dataset["mean"].dims == ("id", "date", "band")
    np.testing.assert_equal(dataset["mean"].values[..., 0], [[0.25, 0.75], [-0.3, np.nan]])
    assert dataset["histogram"].sel(id="north", date="2025-04-06", histogram_value=5).item() == 7
    assert list(dataset["crop"].values) == ["wheat", "maize"]
    xarray.testing.assert_equal(exported(season, ".nc"), dataset)


def test_every_format_agrees_with_pandas_when_the_rows_exceed_the_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(command, "_table_bytes", lambda _: 40_000)
    rng = np.random.default_rng(0)
    keys = pd.MultiIndex.from_product([range(400), map(day, range(6)), ["b1", "b2"]])
    rows = keys.to_frame(index=False, name=["id", "date", "band"]).sample(frac=0.9, random_state=0)
    rows["mean"] = rng.random(len(rows))
    parts = [pa.Table.from_pandas(rows[n::7], preserve_index=False) for n in range(7)]
    folder = folder_of(tmp_path / "out", parts)
    means = rows.set_index(["id", "date", "band"])["mean"].sort_index()

    assert list(exported(folder, ".parquet")["mean"]) == list(means)
    np.testing.assert_equal(exported(folder, ".nc")["mean"].values, means.to_xarray().values)
    wide = exported(folder, ".parquet", wide=True)
    for (when, band), values in means.unstack(["date", "band"]).items():
        np.testing.assert_equal(wide[f"{band}_mean_{when}"].to_numpy(), values.to_numpy())


@pytest.mark.parametrize("keys", [["a", "b", None], [None]])
def test_sorting_on_disk_keeps_equal_rows_in_order_and_tables_small(keys):
    column = pa.array(np.random.default_rng(0).choice(keys, 60_000), pa.string())
    table = pa.table({"key": column, "n": np.arange(60_000)})

    found = list(sorted_tables([table], ["key"], total_bytes=table.nbytes, table_bytes=200_000))

    assert pa.concat_tables(found).equals(table.sort_by("key"))
    assert max(map(len, found)) < 20_000


class TestDates:
    @pytest.mark.parametrize(
        "columns",
        [
            {"acquired": ["13/04/2025", "02/04/2025"]},
            {"datetime": [datetime(2025, 4, n, 10, 3, tzinfo=UTC) for n in (13, 2)]},
            {"year": ["2025", "2025"], "month": ["04", "04"], "day": ["13", "02"]},
        ],
    )
    def test_time_is_called_date_whatever_the_source_called_it(self, tmp_path, columns):
        table = pa.table({"id": [1, 1], "mean": [2.0, 1.0], **columns})
        results = rasterbatch.open_results(folder_of(tmp_path, [table[:1], table[1:]]))

        assert list(results.to_pandas()["date"].dt.date) == [day(1), day(12)]
        assert results.to_xarray()["mean"].sel(date="2025-04-13").item() == 2

    @pytest.mark.parametrize(("ending", "wide"), [(".csv", True), (".nc", False)])
    def test_two_scenes_of_one_day_are_never_picked_from(self, tmp_path, ending, wide):
        times = [datetime(2025, 4, 1, 10, 3, n, tzinfo=UTC) for n in (1, 15)]
        folder = with_ids(tmp_path, ["a", "a"], datetime=times)

        with pytest.raises(InputError, match=r"'a' has several rows for date 2025-04-01.*per day"):
            exported(folder, ending, wide=wide)
        with pytest.raises(InputError, match="--per day"):
            rasterbatch.open_results(folder).to_xarray()
        assert list(tmp_path.iterdir()) == [folder]

    def test_the_hourly_steps_of_a_model_stay_apart(self, tmp_path):
        times = [datetime(2025, 4, 1, n, tzinfo=UTC) for n in (0, 6)]

        frame = exported(with_ids(tmp_path, ["a", "a"], date=times), ".csv", wide=True)

        assert list(frame) == ["id", "mean_2025-04-01T0000", "mean_2025-04-01T0600"]

    def test_undated_rows_have_no_date_in_their_names(self, tmp_path):
        folder = with_ids(tmp_path, ["a"], band=["b1"], date=pa.nulls(1, pa.date32()))

        assert list(exported(folder, ".csv", wide=True)) == ["id", "b1_mean"]
        assert exported(folder, ".nc")["mean"].dims == ("id", "band")


class TestText:
    def test_no_text_becomes_a_formula_and_numbers_stay_numbers(self, tmp_path):
        ids = sorted(["=1+1", "'=1+1", "+a", "-a", "@a", " =a", "\t=a", "\r=a", '=H("a","b")'])
        folder = with_ids(tmp_path, ids, **{"=name": [["=x", "y"]] * len(ids)})

        exported(folder, ".csv")

        with folder.with_suffix(".csv").open(newline="") as file:
            header, *rows = csv.reader(file)
        assert header == ["id", "mean", "'=name"]
        assert rows == [[f"'{each}", "-0.3", "'=x,y"] for each in ids]

    def test_ordinary_ids_read_back_unchanged_and_are_marked_as_utf8(self, tmp_path):
        ids = sorted(["a-1", "Müller", "北田", 'a,"b"', "two\nlines", "'t Veld"])

        assert list(exported(with_ids(tmp_path, ids), ".csv")["id"]) == ids
        assert (tmp_path / "out.csv").read_bytes().startswith(b"\xef\xbb\xbf")

    def test_leading_zeros_are_written_with_a_warning(self, tmp_path, caplog):
        exported(with_ids(tmp_path, ["007"]), ".csv")

        assert (tmp_path / "out.csv").read_text() == '"id","mean"\n"007",-0.3\n'
        assert "import the column id as text" in caplog.text

    @pytest.mark.parametrize("ending", ENDINGS[1:])
    @pytest.mark.parametrize("ids", [["007", "=é"], [7, 2**62 + 1]])
    def test_ids_keep_their_type_in_the_other_formats(self, tmp_path, ending, ids):
        assert exported(with_ids(tmp_path, ids), ending)["id"].values.tolist() == ids


class TestGeoPackage:
    def test_each_row_has_its_outline_and_the_layer_is_indexed(self, season):
        frame = exported(season, ".gpkg")

        assert list(frame.geometry) == [square(0, 0, 4), square(0, 0, 4), square(0, 8, 4)]
        assert frame.crs == CRS
        info = pyogrio.read_info(season.with_suffix(".gpkg"))
        assert info["geometry_type"] == "Polygon"
        assert info["capabilities"]["fast_spatial_filter"]

    def test_columns_with_reserved_or_like_names_are_all_kept(self, tmp_path):
        columns = {"fid": ["x"], "geom": ["y"], "ID": ["z"], 'a"b': ["q"]}

        frame = exported(with_ids(tmp_path, ["a"], **columns), ".gpkg")

        assert list(frame.loc[0, ["id", "fid", "geom", "ID_2", 'a"b']]) == list("axyzq")

    def test_fields_that_share_an_id_share_their_outlines(self, tmp_path):
        frame = exported(with_ids(tmp_path, ["a", "b", "a"]), ".gpkg")

        assert frame.geometry[0].equals(shapely.union(square(0, 0, 1), square(2, 0, 1)))

    def test_the_limit_of_columns_is_the_real_one(self, tmp_path):
        dates = [*map(day, range(geopackage.MAX_COLUMNS - 1))]
        rows = {"id": [1] * len(dates), "date": dates, "mean": [1.0] * len(dates)}
        folder = folder_of(tmp_path / "out", [rows | {"std": rows["mean"]}])
        store_outlines(folder, [1], [square(0, 0, 1)])

        with pytest.raises(InputError, match=r"3,995 columns.*1,998 for GeoPackage.*--stats"):
            exported(folder, ".gpkg", wide=True)
        done = rasterbatch.export(folder, tmp_path / "a.gpkg", wide=True, stats="mean")
        assert done["columns"] == geopackage.MAX_COLUMNS

    @pytest.mark.parametrize(
        ("windows", "message"), [("fields", "run its job again"), ("whole rasters", "no --fields")]
    )
    def test_missing_outlines_are_explained(self, tmp_path, windows, message):
        with pytest.raises(InputError, match=message):
            exported(folder_of(tmp_path / "out", [{"id": [1]}], windows=windows), ".gpkg")

    def test_an_interrupt_leaves_the_earlier_file(self, season, monkeypatch):
        exported(season, ".gpkg")
        before = season.with_suffix(".gpkg").read_bytes()

        def interrupt(*_):
            raise KeyboardInterrupt

        monkeypatch.setattr(geopackage, "_with_outlines", interrupt)
        with pytest.raises(KeyboardInterrupt):
            exported(season, ".gpkg", wide=True)

        assert season.with_suffix(".gpkg").read_bytes() == before
        assert {path.name for path in season.parent.iterdir()} == {"season", "season.gpkg"}


def odd_values(window):
    return {
        "top": float(window.pixels.max()),
        "label": f"{window.pixels.max()} at most",
        "bright": True,
        "detail": {"a/b": [1, None], "text": 'say "x"'},
        "raw": b"\0\1",
        "nothing": None,
    }


@pytest.mark.parametrize(
    ("task", "column"), [("stats", "mean"), ("chips", "chip"), (odd_values, "label")]
)
def test_the_results_of_every_task_export_in_every_format(tmp_path, task, column):
    folder = run_on_two_dates(tmp_path, task=task)
    stored = pq.read_table(folder / "results").sort_by([("id", "ascending"), ("uri", "ascending")])
    expected = pytest.approx(stored[column].to_pylist())

    for ending in ENDINGS:
        assert list(exported(folder, ending)[column].values.ravel()) == expected
    for ending in ENDINGS[:3]:
        wide = exported(folder, ending, wide=True).filter(like=f"{column}_2025")
        assert list(wide.to_numpy().ravel()) == expected


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("wide", [False, True])
def test_a_folder_without_rows_gives_an_empty_file(tmp_path, ending, wide):
    folder = folder_of(tmp_path / "out", [])
    store_outlines(folder, [1], [square(0, 0, 1)])

    assert len(exported(folder, ending, wide=wide, min_valid=0.5)["id"]) == 0


@pytest.mark.parametrize(
    ("out", "options", "message"),
    [
        ("a.xlsx", {}, "must end in one of .csv"),
        ("season/results/a.parquet", {}, "files that runs keep"),
        ("link/_state/outlines.parquet", {}, "files that runs keep"),
        ("a.csv", {"min_valid": 80}, "from 0 to 1"),
        ("a.csv", {"stats": "p90"}, "they have count, mean"),
        ("a.csv", {"memory": "10MB"}, "give at least"),
    ],
)
def test_a_bad_request_is_refused(season, tmp_path, out, options, message):
    (tmp_path / "link").symlink_to(season)

    with pytest.raises(InputError, match=message):
        rasterbatch.export(season, tmp_path / out, **options)


@pytest.mark.parametrize("name", ["fields.parquet", "other.gpkg"])
def test_neither_an_input_nor_another_layer_is_replaced(tmp_path, name):
    frame = geopandas.GeoDataFrame({"name": ["a"]}, geometry=[square(0, 0, 4)], crs=CRS)
    frame.to_parquet(tmp_path / "fields.parquet")
    frame.to_file(tmp_path / "other.gpkg")
    folder = run_on_two_dates(tmp_path, fields=tmp_path / "fields.parquet")
    before = (tmp_path / name).read_bytes()

    with pytest.raises(InputError, match="would be lost"):
        rasterbatch.export(folder, tmp_path / name)

    assert (tmp_path / name).read_bytes() == before


def test_a_missing_extra_is_named(season, monkeypatch):
    for module in ("netCDF4", "xarray", "matplotlib"):
        monkeypatch.setitem(sys.modules, module, None)

    with pytest.raises(InputError, match=r"rasterbatch\[xarray\]"):
        exported(season, ".nc")
    with pytest.raises(InputError, match=r"rasterbatch\[xarray\]"):
        rasterbatch.open_results(season).to_xarray()
    with pytest.raises(InputError, match=r"rasterbatch\[plot\]"):
        rasterbatch.plot(season, season / "a.png")


def test_the_command_line_exports_from_a_store_to_a_store(season, bucket):
    for path in season.rglob("*.*"):
        bucket.put(f"out/{path.relative_to(season)}", path.read_bytes())
    bucket.clear_log()
    flags = "--wide", "--min-valid", "0.8", "--stats", "mean", "--json"

    done = cli("export", bucket.uri("out"), "--out", bucket.uri("a.csv"), *flags)

    assert json.loads(done.stdout)["rows"] == 2
    assert bucket.counts()["put"] == 1
    assert bucket.get("a.csv").splitlines()[1:] == [
        b'"north","wheat",0.25,0.75,1,9',
        b'"south","maize",,,1,',
    ]
