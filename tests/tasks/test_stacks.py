"""A stack holds a field's pixels over time on one grid, and --size fixes its shape."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import rasterio
import shapely
import xarray
from click.testing import CliRunner
from rasterio.transform import from_origin

import rasterbatch
from rasterbatch import cli
from tests.support.oracle import folder, run
from tests.support.rasters import NORTH, TILED, WEST, fields, geotiff, noise, rows, square
from tests.tasks.test_period_items import SIDE, item, manifest, to  # noqa: F401
from tests.tasks.test_periods import DATED, same, tile

DAYS = ["2024-05-01", "2024-05-02", "2024-05-20", "2024-06-03"]
STORED = noise(1, (4, 2, 80, 80)) % 9
VALUES = np.where(STORED == 0, np.nan, STORED)
JOB = DATED | fields(wide=square(5, 5, 70), small=square(2, 2, 9))


@pytest.fixture
def source(tmp_path):
    files = {f"{day}_west": tile(STORED[n], right=50) for n, day in enumerate(DAYS)}
    files |= {f"{day}_east": tile(STORED[n], left=40) for n, day in enumerate(DAYS)}
    return folder(tmp_path, **files)


def stacks(source, **options):
    return {stack.attrs["id"]: stack for stack in rasterbatch.iter_stacks(source, **options)}


def days(stack):
    return stack.time.values.astype("datetime64[D]").astype(str).tolist()


@pytest.mark.parametrize("spilled", [False, True])
def test_a_stack_has_a_step_for_each_pass_across_tiles(source, monkeypatch, spilled):
    if spilled:
        monkeypatch.setattr("rasterbatch_workers.tasks.series._WAITING_PART", 2**40)
        monkeypatch.setattr("rasterbatch_workers.tasks.period_reader._STACK_FILE_BYTES", 1)

    found = stacks(source, **JOB)

    assert found["wide"].dims == ("time", "band", "y", "x")
    assert days(found["wide"]) == DAYS
    assert same(found["wide"].values, VALUES[..., 5:75, 5:75])
    assert same(found["small"].values, VALUES[..., 2:11, 2:11])


def test_periods_are_composited_and_count_from_the_start(source):
    found = stacks(source, **JOB, per="30d", start="2024-04-25", composite="max")["wide"]

    assert days(found) == ["2024-04-25", "2024-05-25"]
    assert same(found.values, np.array([np.fmax.reduce(VALUES[:3]), VALUES[3]])[..., 5:75, 5:75])


def test_files_open_in_xarray_and_gdal(source, tmp_path, caplog):
    row = run(source, tmp_path / "out", task="stacks", margin=20, **JOB)[0]
    streamed = stacks(source, margin=20, **JOB)[row["id"]]

    with xarray.open_dataset(row["stack"]) as file:
        xarray.testing.assert_equal(file["pixels"], streamed)
    with rasterio.open(row["stack"]) as file:
        assert file.crs.to_epsg() == 32633
        assert file.transform == from_origin(
            WEST + 10 * row["col_off"], NORTH - 10 * row["row_off"], 10, 10
        )
        assert same(file.read().reshape(streamed.shape), streamed.values)
    assert streamed.inside[2:-2, 2:-2].all()
    assert not streamed.inside[:2].any()
    assert not [each.getMessage() for each in caplog.records if each.name.startswith("rasterio")]


def test_a_late_scene_redoes_only_the_fields_that_it_reaches(source, tmp_path):
    job, out = JOB | {"task": "stacks"}, tmp_path / "out"
    before = {row["id"]: Path(row["stack"]).stat().st_mtime_ns for row in run(source, out, **job)}
    Path(source, "2024-07-01_east.tif").write_bytes(tile(STORED[0], left=60))

    after = {row["id"]: row for row in run(source, out, start="2024-07-01", **job)}

    assert {name: row["steps"] for name, row in after.items()} == {"wide": 5, "small": 4}
    assert Path(after["small"]["stack"]).stat().st_mtime_ns == before["small"]
    assert {str(path) for path in (out / "stacks").iterdir()} == {
        row["stack"] for row in after.values()
    }


def test_size_centres_stacks_and_pads_them(source):
    found = stacks(source, size=21, **JOB)

    assert same(found["wide"].values, VALUES[..., 29:50, 29:50])
    assert found["wide"].inside.all()
    assert same(found["small"].values[..., 4:, 4:], VALUES[..., :17, :17])
    assert np.isnan(found["small"].values[..., :4, :]).all()
    assert found["small"].inside.sum() == 81


@pytest.mark.parametrize("per", ["scene", "all"])
def test_size_centres_chips_on_the_whole_field(tmp_path, per):
    (path := tmp_path / "a.tif").write_bytes(tile(STORED[0]))
    job = fields(edge=square(74, 10, 10), off=square(78, 40, 30)) | {"size": 8, "per": per}

    edge, off = sorted(run(path, tmp_path / "out", task="chips", **job), key=lambda row: row["id"])

    assert (edge["col_off"], edge["row_off"], off["col_off"], off["count"]) == (75, 11, 89, 0)
    with rasterio.open(edge["chip"]) as chip:
        assert np.array_equal(
            chip.read(), np.pad(STORED[0, :, 11:19, 75:], [(0, 0), (0, 0), (0, 3)])
        )


def test_size_on_coarse_pixels_never_leaves_out_a_neighbour_silently(tmp_path):
    tiles = {
        name: geotiff(
            STORED[0, ..., left : left + 40],
            transform=from_origin(WEST + 500 * left, NORTH, 500, 500),
            nodata=0,
        )
        for name, left in (("a", 0), ("b", 40))
    }
    source, job = folder(tmp_path, **tiles), fields(one=square(1500, 1500, 100)) | {"size": 30}

    assert same(stacks(source, **job)["one"].values[0], VALUES[0, :, 16:46, 16:46])


@pytest.mark.filterwarnings("ignore")
def test_a_stack_equals_that_of_odc_stac(tmp_path, item):  # noqa: F811
    odc_stac, pystac = pytest.importorskip("odc.stac"), pytest.importorskip("pystac")
    reds, field = noise(0, (3, SIDE, SIDE)), square(20, 4, 50)
    items = [
        item("a", reds[0], share=(0, 0.8), mgrs_tile="33AAA"),
        item("b", reds[1], corner=(WEST + 400, NORTH - 100), mgrs_tile="33BAA"),
        item("c", reds[2], mgrs_tile="33AAA"),
    ]
    items[2]["properties"]["datetime"] = "2021-01-05T10:00:00Z"
    grid = {"crs": "EPSG:32633", "resolution": 10, "x": field.bounds[::2], "y": field.bounds[1::2]}
    theirs = odc_stac.load(
        map(pystac.Item.from_dict, items),
        ["B04"],
        groupby="solar_day",
        dtype="uint16",
        nodata=0,
        **grid,
    )["B04"]

    job = {"assets": "B04", "raw": True, **fields(one=field)}
    ours = stacks(None, manifest=manifest(tmp_path, *items), **job)["one"]

    assert np.array_equal(ours.fillna(0)[:, 0], theirs)
    assert all(np.array_equal(ours[name], theirs[name]) for name in ("time", "y", "x"))


def test_the_recipe_in_the_manual_runs(tmp_path, item, monkeypatch):  # noqa: F811
    page = (Path(__file__).parents[2] / "docs" / "stacks.md").read_text()
    command, program = (
        re.search(f"```{kind}\n(.*?)```", page, re.S)[1] for kind in ("sh", "python")
    )
    monkeypatch.chdir(tmp_path)
    Path(manifest(tmp_path, item("a", 3000))).rename("items.json")
    geopandas = pytest.importorskip("geopandas")
    geopandas.GeoDataFrame({"name": ["one"]}, geometry=[square(20, 20, 9)], crs=32633).to_file(
        "fields.gpkg"
    )

    result = CliRunner().invoke(
        cli.cli, [*shlex.split(command.replace("\\\n", ""))[1:], "--processes", "0"]
    )
    exec(program, names := {})

    assert result.exit_code == 0, result.output
    with xarray.open_dataset(rows(tmp_path / "training")[0]["stack"]) as file:
        assert same(file["pixels"].values, names["pixels"])
    assert names["pixels"].shape == (1, 1, 64, 64)
    assert names["mask"].sum() == 81


def test_neighbours_share_blocks_in_a_planned_run_on_s3(bucket):
    for number, day in enumerate(DAYS):
        bucket.put(f"in/{day}_a.tif", geotiff(noise(number, (1, 600, 600)), **TILED))
    requests = []
    for count in (1, 8):
        job = DATED | fields(**{f"f{n}": square(300 + n, 300, 9) for n in range(count)})
        job |= {"task": "stacks", "processes": 0, "out": bucket.uri(f"out{count}")}
        planned = rasterbatch.plan(bucket.uri("in"), **job)
        bucket.clear_log()
        rasterbatch.run(bucket.uri("in"), **job)
        requests.append(bucket.counts()["get"])
        assert len(bucket.keys(f"out{count}/stacks/")) == count
        assert (planned["units"], planned["windows"]) == (1, count)

    assert requests[0] == requests[1]


def test_another_zone_is_a_step_on_the_same_grid(tmp_path, item):  # noqa: F811
    x, y = np.round(to(4326, 32633)(18, 45), -1)
    left, top = np.round(to(32633, 32634)(x - 200, y + 300), -1)
    reds = noise(0, (2, SIDE, SIDE))
    home = item("home", reds[0], corner=(x - 200, y + 300), mgrs_tile="01AAA")
    other = item("other", reds[1], corner=(left, top), epsg=32634, mgrs_tile="02AAA")
    other["properties"]["datetime"] = "2021-01-05T10:00:00Z"
    job = {"assets": "B04", "raw": True, **fields(one=shapely.box(x, y - 100, x + 100, y))}

    stack = stacks(None, manifest=manifest(tmp_path, home, other), **job)["one"]

    across, down = to(32633, 32634)(*np.meshgrid(stack.x, stack.y))
    warped = reds[1][((top - down) // 10).astype(int), ((across - left) // 10).astype(int)]
    assert same(stack.values[:, 0], [reds[0][30:40, 20:30], warped])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "stacks", "composite": "max"}, "--composite goes with --per"),
        ({"task": "stacks", "per": "10d"}, "counts from --start"),
        ({"task": "stacks", "size": 0}, "--size"),
        ({"size": 8}, "not statistics"),
    ],
)
def test_options_that_cannot_apply_are_refused(source, tmp_path, options, message):
    with pytest.raises(rasterbatch.InputError, match=message):
        run(source, tmp_path / "out", **JOB, **options)


def test_a_field_that_ends_on_pixel_edges_in_degrees_fills_a_window_of_its_size(tmp_path):
    grid = {"crs": "EPSG:4326", "transform": from_origin(10, 50, 0.05, 0.05)}
    source = folder(tmp_path, a=geotiff(STORED[0], **grid))
    job = fields(one=shapely.box(10.4, 49.2, 10.8, 49.6)) | {"fields_crs": "EPSG:4326"}

    assert stacks(source, size=8, **job)["one"].inside.all()


def test_a_window_that_leaves_an_unexpectedly_coarse_scene_asks_for_a_margin(tmp_path):
    coarse = geotiff(STORED[0], transform=from_origin(WEST, NORTH, 500, 500))
    source = folder(tmp_path, **{"2024-05-01_a": geotiff(STORED[0]), "2024-05-02_a": coarse})

    with pytest.raises(rasterbatch.ObjectError, match="add a --margin"):
        list(rasterbatch.iter_windows(source, per="day", size=30, **JOB))
