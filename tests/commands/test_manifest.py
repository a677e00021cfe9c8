import json

import pyarrow.parquet as pq
import pytest

import rasterbatch
from tests.support.rasters import TILED, cli, fields, geotiff, large, noise, rows, square

NO_DIFFERENCES = {"only_in_listing": 0, "only_in_manifest": 0, "changed": 0}
COLUMNS = {"keys": {"uri", "sidecars"}}
COLUMNS["stat"] = COLUMNS["keys"] | {"size", "etag", "modified"}
COLUMNS["bounds"] = COLUMNS["stat"] | {"geometry", "crs"}
COLUMNS["index"] = COLUMNS["bounds"] | {"layout"}


@pytest.fixture
def source(bucket):
    bucket.put_many(["in/a.tif", "in/b.tif", "in/c.tif"], geotiff(noise()))
    return bucket.uri("in")


def rasters_read(bucket):
    return sorted({r.key for r in bucket.log() if r.kind == "get" and r.key.endswith(".tif")})


def change(bucket):
    bucket.delete("in/a.tif")
    bucket.put("in/b.tif", geotiff(noise(1)))
    bucket.put("in/d.tif", geotiff(noise()))
    bucket.clear_log()


@pytest.mark.parametrize("ending", ["parquet", "json"])
@pytest.mark.parametrize("level", COLUMNS)
def test_each_level_stores_its_columns_and_spares_a_run_the_listing(
    bucket, source, tmp_path, level, ending
):
    path = tmp_path / f"manifest.{ending}"

    built = rasterbatch.build_manifest(source, out=path, level=level)

    assert built["opened"] == len(rasters_read(bucket)) == (3 if "crs" in COLUMNS[level] else 0)
    is_json = ending == "json"
    stored = json.loads(path.read_text())["objects"] if is_json else pq.read_table(path).to_pylist()
    assert stored[0].keys() == COLUMNS[level]
    record = rasterbatch.run(manifest=path, out=tmp_path / "out")
    assert {kind: n for kind, n in record["requests"].items() if n} == {"get": 3}


@pytest.mark.parametrize("name", ["manifest.parquet", "manifest.json"])
def test_a_rebuild_opens_only_new_and_changed_objects(bucket, source, name):
    job = {"out": bucket.uri(name), "level": "index"}
    rasterbatch.build_manifest(source, **job)
    change(bucket)

    built = rasterbatch.build_manifest(source, **job)

    assert rasters_read(bucket) == ["in/b.tif", "in/d.tif"]
    assert {kind: n for kind, n in built["requests"].items() if n} == {
        kind: n for kind, n in bucket.counts().items() if n
    }
    assert rasterbatch.build_manifest(source, **job)["opened"] == 0


def test_a_local_rebuild_notices_a_new_sidecar(tmp_path):
    for name in ("a.tif", "b.tif"):
        (tmp_path / name).write_bytes(geotiff(noise()))
    job = {"out": tmp_path / "manifest.parquet", "level": "bounds"}
    rasterbatch.build_manifest(tmp_path, **job)
    (tmp_path / "a.tif.aux.xml").write_text("<PAMDataset><SRS>EPSG:32634</SRS></PAMDataset>")

    assert rasterbatch.build_manifest(tmp_path, **job)["opened"] == 1
    assert sorted(pq.read_table(job["out"])["crs"].to_pylist()) == ["EPSG:32633", "EPSG:32634"]


def test_rebuilding_the_manifest_that_a_job_names_lists_again(bucket, source, tmp_path):
    path = tmp_path / "manifest.parquet"
    rasterbatch.build_manifest(source, out=path)
    bucket.put("in/d.tif", geotiff(noise()))

    assert rasterbatch.build_manifest(source, manifest=path, out=path)["objects"] == 4


def test_a_survey_does_not_replace_a_file_that_is_no_manifest(source, tmp_path):
    (path := tmp_path / "notes.json").write_text('[{"crop": "rye"}]')

    with pytest.raises(rasterbatch.InputError, match="--out exists"):
        rasterbatch.build_manifest(source, out=path, level="bounds")

    assert path.read_text() == '[{"crop": "rye"}]'


def test_chosen_assets_can_be_surveyed(source, tmp_path):
    scene = [{"uri": f"{source}/{name}.tif", "scene": "s", "asset": name} for name in "abc"]
    job = {"manifest": scene, "assets": "a,b", "level": "bounds"}

    assert rasterbatch.build_manifest(source, out=tmp_path / "m.json", **job)["opened"] == 2


def test_a_corrupt_object_fails_the_build_but_stays_in_the_manifest(bucket, source, tmp_path):
    bucket.put("in/bad.tif", b"no raster")

    with pytest.raises(rasterbatch.RunFailed, match=r"bad\.tif"):
        rasterbatch.build_manifest(source, out=tmp_path / "m.parquet", level="bounds")

    stored = pq.read_table(tmp_path / "m.parquet")
    assert (len(stored), stored["geometry"].null_count) == (4, 1)


def test_a_build_that_its_budget_stopped_goes_on_from_there(source, tmp_path):
    job = {"out": tmp_path / "m.parquet", "level": "bounds", "concurrency": 1}
    with pytest.raises(rasterbatch.BudgetSpent):
        rasterbatch.build_manifest(source, max_requests=3, **job)

    assert rasterbatch.build_manifest(source, **job)["opened"] == 1


def test_an_index_spares_the_header_until_the_object_changes(bucket, tmp_path):
    bucket.put("a.tif", geotiff(large(), **TILED))
    rasterbatch.build_manifest(bucket.uri(), out=tmp_path / "m.parquet", level="index")
    job = {"manifest": tmp_path / "m.parquet", **fields(a=square(600, 600, 8))}
    bucket.clear_log()

    rasterbatch.run(out=tmp_path / "before", **job)
    [request] = bucket.log()
    bucket.put("a.tif", geotiff(large(1), **TILED))
    record = rasterbatch.run(out=tmp_path / "after", **job)

    assert request.range[0] > 0
    assert rows(tmp_path / "after")[0]["mean"] == large(1)[0, 600:608, 600:608].mean()
    assert record["stale"] == [bucket.uri("a.tif")]


def test_reconcile_names_each_difference_and_writes_a_correct_manifest(bucket, source, tmp_path):
    old, new = tmp_path / "old.parquet", tmp_path / "new.json"
    rasterbatch.build_manifest(source, out=old, level="bounds")
    change(bucket)

    result = cli("manifest", "reconcile", source, "--manifest", old, "--out", new, "--json")

    found = json.loads(result.stdout)
    assert result.returncode == 1
    assert [found[kind] for kind in NO_DIFFERENCES] == [[f"{source}/{n}.tif"] for n in "dab"]
    assert [request.kind for request in bucket.log()] == ["list"]
    assert rasterbatch.reconcile_manifest(manifest=new)["counts"] == NO_DIFFERENCES
    assert rasterbatch.build_manifest(source, out=new, level="bounds")["opened"] == 2


def test_a_run_can_reconcile_into_its_record(bucket, source, tmp_path):
    manifest = ["b.tif", "c.tif"]

    record = rasterbatch.run(source, manifest=manifest, reconcile=True, out=tmp_path)

    assert record["reconcile"]["only_in_listing"] == [f"{source}/a.tif"]
    assert record["objects"]["ok"] == 2


def test_a_saved_listing_serves_the_next_run(bucket, source, tmp_path):
    saved = rasterbatch.run(source, out=tmp_path / "first")["discovery"]["saved_listing"]
    bucket.clear_log()

    rasterbatch.run(source, manifest=saved, out=tmp_path / "second")

    assert {request.kind for request in bucket.log()} == {"get"}
    assert rows(tmp_path / "first") == rows(tmp_path / "second")


@pytest.mark.parametrize("task", ["stats", "chips"])
def test_the_manifest_of_outputs_shows_a_lost_file(bucket, source, task):
    rasterbatch.run(source, out=bucket.uri("out"), task=task)
    job = {"manifest": bucket.uri("out/_manifests/outputs.parquet")}
    assert rasterbatch.reconcile_manifest(bucket.uri("out"), **job)["counts"] == NO_DIFFERENCES

    lost = bucket.keys("out/chips/" if task == "chips" else "out/results/part")[-1]
    bucket.delete(lost)

    assert rasterbatch.reconcile_manifest(**job)["only_in_manifest"] == [bucket.uri(lost)]
