import functools

import numpy as np
import pytest

import rasterbatch
from rasterbatch_workers.core.meter import Prices
from tests.support.fixtures import invoke  # noqa: F401
from tests.support.rasters import TILED, cli, fields, geotiff, large, noise, square

CORNERS = np.random.default_rng(0).integers(0, 980, (6, 2))
FIELDS = fields(**{f"f{n}": square(col, row, 40) for n, (col, row) in enumerate(CORNERS)})
PROFILES = {"tiled": TILED, "striped": {"compress": "deflate"}, "other": {"compress": "packbits"}}
JOBS = {
    "fields": ("tiled", FIELDS),
    "whole": ("tiled", {}),
    "strips": ("striped", FIELDS),
    "partial": ("tiled", {**FIELDS, "partial_blocks": True}),
    "scenes": ("tiled", {**FIELDS, "template": "{n}/{asset}.tif", "expr": "d=red-nir"}),
    "chips": ("tiled", {**FIELDS, "task": "chips"}),
}
BY_GDAL = {
    "gdal": ("tiled", {**FIELDS, "reader": "gdal"}),
    "gdal whole": ("tiled", {"reader": "gdal"}),
    "other codec": ("other", FIELDS),
}


@functools.cache
def raster(profile):
    return geotiff(large(), **PROFILES[profile])


def fill(bucket, profile):
    keys = [f"in/{number}/{asset}.tif" for number in range(3) for asset in ("red", "nir")]
    bucket.put_many(keys, raster(profile))
    return bucket.uri("in")


def errors(bucket, *source, sample=None, **job):
    """Return a plan's basis, and by how much it misses what the server sees of the run."""
    plan = rasterbatch.plan(*source, sample=sample, **job)
    bucket.clear_log()
    rasterbatch.run(*source, **job)
    log = bucket.log()
    size_bytes = sum(request.bytes_sent for request in log if request.kind == "get")
    found = {
        "requests": sum(plan["requests"].values()) / len(log),
        "bytes": plan["bytes_read"] / size_bytes,
        "usd": plan["cost_usd"] / sum(Prices().of_request(request.kind) for request in log),
    }
    return plan["basis"], {name: ratio - 1 for name, ratio in found.items()}


@pytest.mark.parametrize("name", JOBS)
def test_with_an_index_a_plan_is_within_5_percent(bucket, tmp_path, name):
    profile, job = JOBS[name]
    source, manifest = fill(bucket, profile), tmp_path / "manifest.parquet"
    rasterbatch.build_manifest(source, out=manifest, level="index")

    basis, missed = errors(bucket, source, manifest=manifest, out=tmp_path / "out", **job)

    assert basis == "index"
    assert missed == pytest.approx(dict.fromkeys(missed, 0), abs=0.05)


@pytest.mark.parametrize("name", JOBS | BY_GDAL)
def test_from_a_sample_a_plan_is_within_25_percent(bucket, tmp_path, name):
    profile, job = (JOBS | BY_GDAL)[name]

    basis, missed = errors(bucket, fill(bucket, profile), sample=2, out=tmp_path, **job)

    assert basis == "sample"
    assert missed == pytest.approx(dict.fromkeys(missed, 0), abs=0.25)


def test_a_plan_covers_mixed_sizes_and_a_remote_output_folder(bucket):
    source = fill(bucket, "tiled")
    for number in range(30):
        bucket.put(f"in/small/{number}.tif", geotiff(noise(number, (1, 16 + 8 * number, 64))))

    _, missed = errors(bucket, source, sample=8, out=bucket.uri("out"))

    assert missed == pytest.approx(dict.fromkeys(missed, 0), abs=0.25)


@pytest.mark.parametrize("sample", [0, 1, 3])
def test_a_plan_opens_no_more_than_its_sample_and_writes_nothing(bucket, sample):
    source = fill(bucket, "tiled")
    bucket.put("in/small.tif", geotiff(noise()))

    plan = rasterbatch.plan(source, sample=sample, out=bucket.uri("out"))

    assert len({r.key for r in bucket.log() if r.key.endswith(".tif")}) == sample
    assert plan["requests"]["get"] >= plan["objects"] == plan["windows"] == 7
    assert plan["default_gdal"]["requests"]["list"] == 7
    assert not bucket.keys("out")


def test_a_plan_leaves_out_what_is_done(bucket, tmp_path):
    bucket.put("a.tif", geotiff(noise()))
    rasterbatch.run(bucket.uri(), out=tmp_path)
    assert rasterbatch.plan(bucket.uri(), out=tmp_path)["units"] == 0
    bucket.put("b.tif", geotiff(noise()))

    plan = rasterbatch.plan(bucket.uri(), out=tmp_path)

    assert (plan["units"], plan["skipped"], plan["requests"]["get"]) == (1, 1, 1)


def test_a_plan_names_the_sampled_objects_that_a_run_would_fail_on(tmp_path):
    (tmp_path / "a.tif").write_bytes(geotiff(noise()))
    (tmp_path / "bad.tif").write_bytes(b"no raster")

    [failure] = rasterbatch.plan(tmp_path)["failures"]

    assert failure["uri"] == str(tmp_path / "bad.tif")
    assert "1 of 2 sampled units, such as" in cli("plan", tmp_path).stdout


def test_a_plan_warns_when_no_window_touches_its_sample(tmp_path):
    (tmp_path / "a.tif").write_bytes(geotiff(noise()))
    (windows := tmp_path / "windows.csv").write_text("col_off,row_off,width,height\n9000,0,1,1")

    assert "no window touches" in cli("plan", tmp_path, "--windows", windows).stdout


def test_local_files_cost_nothing(tmp_path):
    (tmp_path / "a.tif").write_bytes(geotiff(noise()))

    plan = rasterbatch.plan(tmp_path)

    assert (plan["windows"], plan["bytes_read"], plan["cost_usd"]) == (1, 0, 0)


@pytest.mark.parametrize("job", [{}, fields(a=square(1, 1, 3))])
def test_a_plan_counts_the_output_folder_of_a_first_a_daily_and_an_idle_run(bucket, job):
    job = {"out": bucket.uri("out"), "processes": 0, **job}
    for name in ("first", "second", None):
        if name:
            bucket.put(f"in/{name}.tif", geotiff(noise()))
        plan = rasterbatch.plan(bucket.uri("in"), **job)
        bucket.clear_log()

        rasterbatch.run(bucket.uri("in"), **job)

        assert plan["requests"] == bucket.counts()


def test_a_plan_tells_its_own_cost_from_that_of_the_run(bucket, invoke):  # noqa: F811
    bucket.put_many([f"{number}.tif" for number in range(9)], geotiff(noise()))

    text = invoke("plan", bucket.uri(), "--sample", 1, "--processes", 0).stdout

    _, forecast, own = text.split("\n\n")
    assert forecast.startswith("The run would take:")
    assert "9 GET" in forecast
    assert own.startswith("Making this plan has cost")
    assert f"{bucket.counts()['get']} GET" in own
