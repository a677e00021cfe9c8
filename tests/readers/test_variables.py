"""NetCDF, HDF5 and GRIB files, read by variable and step."""

import contextlib
import json
import re
import shlex
import warnings
from datetime import UTC, date, datetime
from pathlib import Path

import h5py
import numpy as np
import pyproj
import pytest
import rasterio
import shapely
from rasterio.transform import from_origin

import rasterbatch
from rasterbatch_workers.core.redaction import redact
from rasterbatch_workers.core.steps import Step
from rasterbatch_workers.readers.variables.chunk_cache import ChunkCache
from tests.support.rasters import cli, fields, rows, square

with warnings.catch_warnings():
    # NumPy itself ignores this warning of compiled modules, but pytest resets its filter.
    warnings.filterwarnings("ignore", "numpy.ndarray size changed")
    import netCDF4

# Rows 2 to 4 and columns 3 to 6 of a grid of quarter degrees whose corner is at 10° W, 50° N.
FIELD = fields(a=shapely.box(-9.25, 48.75, -8.25, 49.5)) | {"fields_crs": "EPSG:4326"}
INSIDE = np.s_[..., 2:5, 3:7]


def cube(steps=3, side=12, seed=0):
    return np.random.default_rng(seed).random((steps, side, side + 2), "float32")


def write(path, variables, *, kind="NETCDF4", time=None, edit=None, layout=(), **options):
    """Write arrays whose last axes run south and east. `layout` names ways to store them."""
    path.parent.mkdir(exist_ok=True)
    steps, *_, height, width = max((each.shape for each in variables.values()), key=len)
    lat, lon = 49.875 - np.arange(height) / 4, -9.875 + np.arange(width) / 4
    down, across = (-1 if name in layout else 1 for name in ("south", "east"))
    spatial = ("lon", "lat") if "transposed" in layout else ("lat", "lon")
    time = {"units": "days since 2024-01-01"} | (time or {})
    with netCDF4.Dataset(path, "w", format=kind) as file:
        for name, values, attributes in (
            ("time", time.pop("values", np.arange(steps)), time),
            ("lat", lat[::down], {"units": "degrees_north"}),
            ("lon", lon[::across] + 360 * ("360" in layout), {"units": "degrees_east"}),
        ):
            file.createDimension(
                name, None if name == "time" and "grows" in layout else len(values)
            )
            file.createVariable(name, "f8", (name,)).setncatts(attributes)
            file[name][:] = values
        file.createDimension("height", 2)
        for name, values in variables.items():
            dimensions = ("time", "height")[: values.ndim - 2] + spatial
            stored = values[..., ::down, ::across]
            variable = file.createVariable(name, values.dtype, dimensions, **options)
            variable[:] = stored.swapaxes(-1, -2) if "transposed" in layout else stored
        if edit:
            edit(file)
    return path


@pytest.fixture
def run(tmp_path):
    def run(source=None, **options):
        run.record = rasterbatch.run(source, out=tmp_path / "out", processes=0, **FIELD | options)
        return rows(tmp_path / "out")

    return run


def means(found):
    return pytest.approx([row["mean"] for row in found], rel=1e-5)


def expected(values):
    return values[INSIDE].mean(axis=(-2, -1)).ravel().tolist()


def test_the_recipe_of_the_manual_gives_the_rain_of_each_selected_day(tmp_path):
    rain = cube(366)
    write(tmp_path / "weather/2024.nc", {"rain": rain, "tmax": rain + 1}, zlib=True)
    small = fields(a=shapely.box(-9.99, 49.98, -9.98, 49.99))["fields"]
    collection = {"type": "FeatureCollection", "features": small}
    (tmp_path / "fields.geojson").write_text(json.dumps(collection))
    page = (Path(__file__).parents[2] / "docs/weather.md").read_text()
    recipe = re.search(r"(?s)```sh\nrasterbatch (.*?)```", page)[1].replace("\\\n", "")

    done = cli(*shlex.split(recipe), cwd=tmp_path)

    assert done.returncode == 0, done.stderr
    found = rows(tmp_path / "rain")
    assert (found[0]["date"], found[-1]["date"]) == (date(2024, 6, 1), date(2024, 8, 31))
    assert rain[152:244, 0, 0].tolist() == means(found)


@pytest.mark.parametrize(
    "options",
    [
        {"kind": "NETCDF3_CLASSIC", "layout": ["grows", "south"]},
        {"kind": "NETCDF3_64BIT_OFFSET", "layout": ["360"]},
        {"kind": "NETCDF3_64BIT_DATA", "layout": ["grows", "transposed"]},
        {"layout": ["east"]},
        {"zlib": True, "layout": ["grows", "360"]},
        {"zlib": True, "chunksizes": (3, 7, 4), "layout": ["south", "east", "transposed"]},
    ],
)
def test_every_layout_gives_the_same_pixels_from_disk_and_s3(run, bucket, tmp_path, options):
    rain = cube(4, 150)
    path = write(tmp_path / "a.nc", {"other": rain + 1, "rain": rain}, **options)

    found = run(manifest=[str(path), bucket.put("a.nc", path)], assets="rain")

    assert expected(rain) * 2 == means(found)
    assert [row["date"] for row in found] == [date(2024, 1, day) for day in (1, 2, 3, 4)] * 2
    assert (run.record["requests"], bucket.counts()["list"]) == (bucket.counts(), 0)


def test_only_the_selected_steps_are_fetched(run, bucket, tmp_path):
    rain = cube(100, 150)
    path = write(tmp_path / "a.nc", {"rain": rain}, zlib=True, layout=["grows"])

    found = run(bucket.put("a.nc", path), start="2024-03-01", end="2024-03-05")

    assert expected(rain[60:65]) == means(found)
    ranges = [request.range for request in bucket.log() if request.range]
    assert sum(stop - start for start, stop in ranges) < path.stat().st_size / 6
    assert (run.record["requests"], bucket.counts()["list"]) == (bucket.counts(), 0)


def test_metadata_and_chunks_of_many_steps_are_fetched_once(run, bucket, tmp_path):
    rain = cube(60, 100)
    path = write(tmp_path / "a.nc", {"rain": rain}, zlib=True, chunksizes=(30, 50, 51))

    assert expected(rain) == means(run(manifest=[bucket.put("a.nc", path)]))
    assert bucket.counts()["get"] <= 6


def test_a_failed_request_is_repeated_and_an_overwritten_file_is_read_afresh(run, bucket, tmp_path):
    chunked = {"zlib": True, "chunksizes": (1, 200, 202)}
    old, new = (write(tmp_path / f"{n}.nc", {"rain": cube(4, 200, n)}, **chunked) for n in (0, 1))
    uri = bucket.put("a.nc", old)
    bucket.fault("500")
    bucket.fault("overwrite", min_offset=100_000, data=new)

    found = run(manifest=[uri], start="2024-01-03")

    assert expected(cube(4, 200, 1)[2:]) == means(found)
    assert run.record["requests"] == bucket.counts()


def test_formulas_combine_variables_of_several_files_and_without_time(run, tmp_path):
    low, land = cube(), np.ones((12, 14), "int8")
    land[2] = 0
    write(tmp_path / "in/low.nc", {"tmin": low, "land": land})
    write(tmp_path / "in/high.nc", {"tmax": 3 * low})

    found = run(tmp_path / "in", glob="*.nc", expr="range=tmax - tmin", where="land == 1")

    assert (2 * low[:, 3:5, 3:7].mean(axis=(1, 2))).tolist() == means(found)


def test_a_template_names_assets_and_rules_out_years(run, tmp_path):
    write(tmp_path / "in/rain_2024.nc", {"pr": cube()})
    (tmp_path / "in/rain_2023.nc").write_bytes(b"never opened")

    found = run(tmp_path / "in", template="{asset}_{year}.nc", assets="rain", start="2024-01-02")

    assert expected(cube()[1:]) == means(found)


def test_an_extra_dimension_gives_bands_and_a_variable_without_time_one_row(run, tmp_path):
    wind = cube(6).reshape(3, 2, 12, 14)
    path = write(tmp_path / "a.nc", {"wind": wind, "ground": wind[0, 0]})

    assert expected(wind) == means(run(path))
    assert expected(wind[0, 0]) == means(run(path, assets="ground", overwrite=True))


def test_hourly_steps_have_their_times(run, tmp_path):
    time = {"units": "hours since 2024-01-01 23:00 +01:00"}

    found = run(write(tmp_path / "a.nc", {"rain": cube()}, time=time), end="2024-01-01")

    assert [row["datetime"] for row in found] == [
        datetime(2024, 1, 1, hour, tzinfo=UTC) for hour in (22, 23)
    ]


def test_a_calendar_without_leap_days_keeps_the_names_of_its_days(run, tmp_path):
    time = {"calendar": "noleap", "values": [57.5, 58.5, 59.5]}

    found = run(write(tmp_path / "a.nc", {"rain": cube()}, time=time))

    assert [str(row["date"]) for row in found] == ["2024-02-27", "2024-02-28", "2024-03-01"]


def test_packed_and_invalid_values_are_read_as_netcdf_reads_them(run, tmp_path):
    packed = (cube(1) * 100).astype("int16")
    packed[0, 2, 3:7] = -1, 7, -50, 500

    def edit(file):
        attributes = {"missing_value": np.int16(7), "valid_range": np.int16([-5, 200])}
        file["rain"].setncatts(attributes | {"scale_factor": 0.5, "add_offset": 10.0})

    (row,) = run(write(tmp_path / "a.nc", {"rain": packed}, fill_value=-1, edit=edit))

    with netCDF4.Dataset(tmp_path / "a.nc") as file:
        values = file["rain"][:][INSIDE]
    assert (row["count"], row["mean"]) == (values.count(), pytest.approx(values.mean()))
    assert row["count"] <= 8


def test_steps_that_were_never_written_have_no_data(run, tmp_path):
    def edit(file):
        file.createVariable("snow", "f4", ("time", "lat", "lon"))[1] = cube()[1]

    path = write(tmp_path / "a.nc", {"rain": cube()}, layout=["grows"], edit=edit)

    assert [row["count"] for row in run(path, assets="snow")] == [0, 12, 0]


def test_a_grid_mapping_gives_the_crs_of_axes_in_kilometres(run, tmp_path):
    def edit(file):
        mapping = pyproj.CRS(32633).to_cf()
        del mapping["crs_wkt"]
        file.createVariable("utm", "i4").setncatts(mapping)
        file["rain"].grid_mapping = "utm"
        file["lon"][:], file["lat"][:] = (
            500.005 + np.arange(14) / 100,
            4999.995 - np.arange(12) / 100,
        )
        file["lon"].units = file["lat"].units = "km"

    path = write(tmp_path / "a.nc", {"rain": cube()}, edit=edit)

    found = run(path, **fields(a=square(3, 2, 3)))
    assert cube()[:, 2:5, 3:6].mean(axis=(1, 2)).tolist() == means(found)


def uneven(file):
    file["lat"][0] = 51


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"edit": uneven}, "lat is not evenly spaced; regrid"),
        ({"time": {"calendar": "360_day", "values": [58, 59, 60]}}, "2024-02-30, which is no real"),
        ({"time": {"values": [0, 1, 1]}}, "two steps at 2024-01-02"),
        ({"time": {"units": "months since 2024-01-01"}}, "days or hours since"),
    ],
)
def test_what_has_no_regular_grid_or_real_dates_is_refused(run, tmp_path, options, message):
    with pytest.raises(rasterbatch.RunFailed, match=message):
        run(write(tmp_path / "a.nc", {"rain": cube()}, **options))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"assets": "snow"}, "no file has the variable snow; the variables are rain"),
        ({"start": "2025-01-01"}, "steps run from 2024-01-01 to 2024-01-03"),
    ],
)
def test_a_selection_of_nothing_says_what_there_is(run, tmp_path, options, message):
    with pytest.raises(rasterbatch.InputError, match=message):
        run(write(tmp_path / "a.nc", {"rain": cube()}), **options)


@pytest.mark.parametrize("kind", ["NETCDF4", "NETCDF3_CLASSIC"])
def test_a_truncated_file_fails_and_the_others_are_read(run, tmp_path, kind):
    path = write(tmp_path / "in/a.nc", {"rain": cube()}, kind=kind)
    (tmp_path / "in/b.nc").write_bytes(path.read_bytes()[:-2000])

    with pytest.raises(rasterbatch.RunFailed, match=r"b\.nc.*corrupt"):
        run(tmp_path / "in", glob="*.nc")

    assert expected(cube()) == means(rows(tmp_path / "out"))


def test_a_file_that_grows_has_each_step_once(run, tmp_path):
    job = {"manifest": [str(write(tmp_path / "a.nc", {"rain": cube(2)}))], "verify": True}
    run(**job)
    write(tmp_path / "a.nc", {"rain": cube(3, seed=1)})

    assert expected(cube(3, seed=1)) == means(run(**job))
    assert len(run(**job)) == run.record["objects"]["skipped"] == 3


def test_a_folder_that_has_a_file_by_bands_keeps_that_form(run, tmp_path, monkeypatch):
    def edit(file):
        file.createVariable("crs", "i4").setncatts(pyproj.CRS(4326).to_cf())
        file["rain"].grid_mapping = "crs"

    path = write(tmp_path / "a.nc", {"rain": cube()}, edit=edit)
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("rasterbatch.commands.variables._reads_bands", lambda *_: True)
        before = run(path)

    assert run(path) == before
    assert [(row["uri"], row["band"]) for row in before] == [(str(path), f"b{n}") for n in "123"]
    assert expected(cube()[1]) == means(run(path, bands="2", overwrite=True))


def test_rasters_among_files_of_variables_are_not_left_out_silently(run, tmp_path):
    write(tmp_path / "in/a.nc", {"rain": cube()})
    (tmp_path / "in/b.tif").touch()

    with pytest.raises(rasterbatch.InputError, match=r"b\.tif is read as one raster"):
        run(tmp_path / "in", glob="*")


def test_a_built_manifest_serves_a_plan_and_a_run(run, bucket, tmp_path):
    bucket.put("a.nc", write(tmp_path / "a.nc", {"rain": cube(3, 200), "snow": cube(3, 200)}))
    manifest = tmp_path / "manifest.parquet"
    rasterbatch.build_manifest(bucket.uri(), glob="*.nc", level="index", out=manifest)

    assert rasterbatch.plan(manifest=manifest, assets="snow", processes=0, **FIELD)
    assert expected(cube(3, 200)) == means(run(manifest=manifest, assets="snow"))


def test_plain_hdf5_is_located_by_the_axes_in_its_group(run, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["Grid/rain"], file["Grid/snow"] = cube()[0].T, cube()[1].T
        file["Grid/lat"], file["Grid/lon"] = 49.875 - np.arange(12) / 4, np.arange(14) / 4 - 9.875

    assert expected(cube()[:2]) == means(run(tmp_path / "a.h5"))


def test_grib_messages_are_variables_and_steps(run, bucket, tmp_path):
    profile = {
        "crs": "EPSG:4326",
        "transform": from_origin(-10, 50, 0.25, 0.25),
        "dtype": "float32",
    }
    messages = b""
    for day, values in enumerate(cube(), 1):
        for number in (1, 7):
            options = {
                "IDS": f"REF_TIME=2024-01-0{day}T00:00:00Z",
                "PDS_PDTN": 0,
                "PDS_TEMPLATE_ASSEMBLED_VALUES": f"1 {number} 2 0 96 0 0 1 0 1 0 0 255 0 0",
                "DATA_ENCODING": "IEEE_FLOATING_POINT",
            }
            with rasterio.open(
                tmp_path / "m", "w", "GRIB", 14, 12, 1, **profile, **options
            ) as file:
                file.write(values * number, 1)
            messages += (tmp_path / "m").read_bytes()

    found = run(bucket.put("a.grib2", messages), assets="PRATE", start="2024-01-02")

    assert expected(7 * cube()[1:]) == means(found)
    assert run.record["requests"] == bucket.counts()


def test_chunks_beyond_the_memory_are_still_kept():
    cache, chunks = ChunkCache(memory_bytes=3000), [cube(seed=n) for n in range(4)]
    with contextlib.closing(cache):
        for key, chunk in enumerate(chunks):
            cache.put(key, chunk)

        for key, chunk in enumerate(chunks):
            np.testing.assert_array_equal(cache.plane(key, (2,)), chunk[2])


def test_the_steps_of_a_signed_url_stay_distinct_without_the_signature():
    step = Step("https://example.org/a.nc?token=secret", "a/b c", "2024-01-01T06:00:00")

    assert Step.parse(step.uri) == step
    assert redact(step.uri) == "https://example.org/a.nc::a%2Fb%20c@2024-01-01T06:00:00"


def test_daily_rain_is_summed_by_month(run, tmp_path):
    file = write(tmp_path / "a.nc", {"rain": cube(60)})

    found = run(file, assets="rain", per="month", composite="sum")

    assert expected(np.stack([cube(60)[:31].sum(0), cube(60)[31:].sum(0)])) == means(found)


def test_steps_that_are_minutes_apart_all_count(run, tmp_path):
    time = {"units": "minutes since 2024-01-01 12:00", "values": [0, 5, 10]}
    file = write(tmp_path / "a.nc", {"rain": cube()}, time=time)

    assert expected(cube().sum(0)) == means(run(file, per="day", composite="sum"))


@pytest.mark.parametrize("layout", [(), ("360",)])
def test_a_stack_of_one_size_is_centred_and_may_leave_a_coarse_grid(tmp_path, layout):
    file = write(tmp_path / "a.nc", {"rain": cube()}, layout=layout)

    (stack,) = rasterbatch.iter_stacks(file, size=12, processes=0, **FIELD)

    np.testing.assert_array_equal(stack.values[:, 0, 3:, 1:], cube()[:, :9, :11])
    assert np.isnan(stack.values[:, 0, :3]).all()


def test_weights_are_a_named_variable(run, tmp_path):
    file = write(tmp_path / "a.nc", {"rain": cube(), "people": cube(seed=1)[0]})
    with pytest.raises(rasterbatch.RunFailed, match="variable"):
        run(file, assets="rain", weights=file, stats="weighted_sum")

    found = run(
        file, assets="rain", weights=f"{file}::people", stats="weighted_sum", overwrite=True
    )

    sums = (cube() * cube(seed=1)[0])[INSIDE].sum(axis=(1, 2))
    assert [row["weighted_sum"] for row in found] == pytest.approx(sums, rel=1e-5)
