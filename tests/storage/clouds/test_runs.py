"""Runs on the scripted GCS and Azure: their requests, versions, refusals and locks."""

import asyncio

import pytest

import rasterbatch
from rasterbatch.output.folder import Folder
from rasterbatch.output.locks import Lease
from tests.inputs.loading import with_store
from tests.storage.clouds.samples import (
    MEANS,
    NODATA_9,
    READERS,
    content,
    failures,
    means,
    put_samples,
    stored,
)
from tests.support.clouds import counts
from tests.support.rasters import TILED, geotiff, large, noise


@READERS
def test_rasters_are_read_and_counted_as_the_server_counts(clouds, root, tmp_path, reader):
    put_samples(clouds, root)

    record = rasterbatch.run(source=root, out=tmp_path, reader=reader)

    assert means(tmp_path) == MEANS
    assert record["requests"] == clouds.take_counts()
    assert record["read"] == {"blocks" if reader == "auto" else "gdal": 2}
    assert record["objects"]["stale"] == 0
    assert "secret-" not in stored(tmp_path)


def test_a_small_object_costs_one_get_and_a_page_one_list(clouds, root, tmp_path):
    for number in range(6):
        clouds.put(f"{root}/{number}/small.tif", content("small.tif"))
    clouds.configure(page_size=2)

    rasterbatch.run(source=root, out=tmp_path)

    assert clouds.take_counts() == {"list": 3, "head": 0, "get": 6, "put": 0, "delete": 0}


@READERS
def test_a_sidecar_is_used(clouds, root, tmp_path, reader):
    pixels = large()
    pixels[:, :512] = 9
    clouds.put(f"{root}/a.tif", geotiff(pixels, **TILED))
    clouds.put(f"{root}/a.tif.aux.xml", NODATA_9)

    rasterbatch.run(source=root, out=tmp_path, reader=reader)

    assert means(tmp_path) == pytest.approx([pixels[pixels != 9].mean()])


@READERS
def test_an_overwrite_during_a_read_never_mixes_versions(clouds, root, tmp_path, reader):
    uri, new = f"{root}/a.tif", large(seed=1)
    clouds.put(uri, content("large.tif"))
    opening = 1 if root.startswith("gs") else 2  # GDAL opens a blob with a HEAD and a GET.
    clouds.fault("/a.tif", after=opening, times=1, overwrite={uri: geotiff(new, **TILED)})

    record = rasterbatch.run(source=root, out=tmp_path, reader=reader)

    assert means(tmp_path) == pytest.approx([new.mean()])
    assert (record["objects"]["stale"], record["retries"]) == (1, 1)
    assert "match" in str([r for r in clouds.take_log() if r["kind"] == "get"][1]).lower()


@READERS
def test_the_cache_and_reconcile_see_one_version_through_both_apis(clouds, root, tmp_path, reader):
    put_samples(clouds, root)
    job = {"source": root, "cache": tmp_path / "cache", "reader": reader}
    manifest = tmp_path / "index.parquet"
    rasterbatch.run(out=tmp_path / "first", **job)
    rasterbatch.build_manifest(source=root, out=manifest, level="index")

    again = rasterbatch.run(out=tmp_path / "second", **job)

    assert means(tmp_path / "second") == MEANS
    assert (again["read"], again["requests"]["get"]) == ({"cache": 2}, 0)
    assert rasterbatch.reconcile_manifest(source=root, manifest=manifest)["changed"] == []


def test_an_index_needs_no_open_and_verify_sees_a_change(clouds, root, tmp_path):
    put_samples(clouds, root)
    job = {"manifest": tmp_path / "index.parquet", "out": tmp_path / "out"}
    rasterbatch.build_manifest(source=root, out=job["manifest"], level="index")

    assert rasterbatch.run(**job)["opened"] == {"index": 1, "copy": 1}
    clouds.put(f"{root}/large.tif", geotiff(large(seed=1), **TILED))
    objects = rasterbatch.run(**job, verify=True)["objects"]

    assert (objects["ok"], objects["skipped"]) == (1, 1)
    assert means(job["out"])[0] == pytest.approx(large(seed=1).mean())


def test_a_manifest_with_the_etags_of_gcs_is_read_and_not_called_stale(clouds, tmp_path):
    manifest = [row | {"etag": "CKih16GjycICEAE="} for row in put_samples(clouds, "gs://box")]

    record = rasterbatch.run(manifest=manifest, out=tmp_path)

    assert (means(tmp_path), record["objects"]["stale"]) == (MEANS, 0)


@READERS
def test_a_403_of_gcs_is_denied_at_once_with_its_explanation(clouds, tmp_path, reader):
    put_samples(clouds, "gs://box")
    clouds.fault(".tif", 403, "AccessDenied", "me@example.org lacks storage.objects.get access.")

    failed = failures(tmp_path, source="gs://box", reader=reader)

    assert [row["reason"] for row in failed] == ["denied"] * 2
    assert all("lacks storage.objects.get" in row["message"] for row in failed)
    assert all("Storage Object Viewer" in row["message"] for row in failed)
    assert clouds.take_counts()["get"] == 2


@READERS
def test_throttling_is_retried_by_us_alone(clouds, root, tmp_path, reader):
    put_samples(clouds, root)
    clouds.fault("small.tif", 429, times=2)
    clouds.fault("large.tif", 503, times=2)

    record = rasterbatch.run(source=root, out=tmp_path, reader=reader)

    assert (means(tmp_path), record["throttles"]) == (MEANS, 4)
    assert record["requests"] == clouds.take_counts()


@pytest.mark.parametrize("folder", ["az://box", "https://ours.blob.core.windows.net/box"])
def test_a_blob_that_is_not_public_is_denied_at_once(clouds, tmp_path, folder):
    manifest = put_samples(clouds, folder)

    failed = failures(tmp_path, manifest=manifest, anonymous=True, probe_sidecars=False)

    assert [row["reason"] for row in failed] == ["denied"] * 2
    assert all("409 PublicAccessNotPermitted" in row["message"] for row in failed)
    assert all("not public" in row["message"] for row in failed)
    rasters = [request for request in clouds.take_log() if request["url"].endswith(".tif")]
    # A plain URL that is refused to our client is offered to GDAL, which may have a login.
    assert len(rasters) <= (4 if folder.startswith("https") else 2)


@READERS
def test_a_public_blob_with_an_unquoted_etag_is_read(clouds, tmp_path, reader):
    clouds.configure(public=True)
    manifest = put_samples(clouds, "https://ours.blob.core.windows.net/box")

    record = rasterbatch.run(manifest=manifest, out=tmp_path, reader=reader)

    assert (means(tmp_path), record["retries"]) == (MEANS, 0)
    assert all("planetarycomputer" not in request["url"] for request in clouds.take_log())


def test_the_budget_holds(clouds, root, tmp_path):
    for number in range(20):
        clouds.put(f"{root}/{number}.tif", geotiff(noise(number)))

    with pytest.raises(rasterbatch.BudgetSpent):
        rasterbatch.run(source=root, out=tmp_path, max_requests=10)

    assert sum(clouds.take_counts().values()) <= 10


def test_an_output_folder_is_written_by_worker_processes_and_resumed(clouds, root):
    put_samples(clouds, f"{root}/in")
    job = {"source": f"{root}/in", "out": f"{root}/out", "task": "chips", "grid": 1024}

    first = rasterbatch.run(**job, processes=1)
    log = clouds.take_log()

    assert first["objects"]["ok"] == rasterbatch.run(**job)["objects"]["skipped"] == 2
    assert first["requests"] == counts(log)


def test_a_missing_bucket_is_not_taken_for_a_busy_folder(clouds, root):
    put_samples(clouds, f"{root}/in")
    clouds.fault("out/", 404, "ContainerNotFound")

    with pytest.raises(rasterbatch.OutputError, match="404"):
        rasterbatch.run(source=f"{root}/in", out=f"{root}/out")


def test_two_runs_cannot_both_take_a_free_lock(clouds, root):
    async def race(store):
        folder = Folder(root, store)
        return await asyncio.gather(*(Lease(folder, f"{root}/lock").acquire() for _ in range(8)))

    assert sum(with_store(race)) == 1


def test_the_doctor_opens_with_our_credentials(clouds, root):
    put_samples(clouds, root)

    diagnosis = rasterbatch.check_environment(f"{root}/large.tif")

    assert diagnosis["structure"]["block_reader"]
    assert not diagnosis["opens"]["recommended"]["error"]
    assert "secret-" not in str(diagnosis)
