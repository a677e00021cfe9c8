"""Whole jobs against Azurite and gcp-storage-emulator."""

import asyncio
import io
import shutil
import uuid

import pytest
from pyarrow import parquet

import rasterbatch
from rasterbatch.output.folder import Folder
from rasterbatch.output.locks import Lease
from tests.inputs.loading import with_store
from tests.storage.clouds.samples import MEANS, PIXELS, READERS, content, means
from tests.support.emulators import azurite, gcs_emulator
from tests.support.rasters import geotiff, noise


@pytest.fixture(scope="module")
def azure(tmp_path_factory):
    if not shutil.which("azurite-blob"):
        pytest.skip("azurite-blob is not on PATH")
    from azure.storage.blob import ContainerClient

    with azurite(tmp_path_factory.mktemp("azurite")) as connection:
        with ContainerClient.from_connection_string(connection, "box") as container:
            container.create_container()
        yield (
            "AZURE_STORAGE_CONNECTION_STRING",
            connection,
            "abfss://box@emulated.dfs.core.windows.net",
        )


@pytest.fixture(scope="module")
def gcs(tmp_path_factory):
    pytest.importorskip("gcp_storage_emulator")
    with gcs_emulator(tmp_path_factory.mktemp("gcs"), "box") as endpoint:
        yield "STORAGE_EMULATOR_HOST", endpoint, "gs://box"


@pytest.fixture(params=["azure", "gcs"])
def folder(request, monkeypatch):
    """A new folder on an emulator, with the sample rasters under `in/`."""
    variable, value, root = request.getfixturevalue(request.param)
    monkeypatch.setenv(variable, value)
    folder = f"{root}/{uuid.uuid4().hex}"
    for name in PIXELS:
        put(f"{folder}/in/a b+é/{name}", content(name))
    return folder


def put(uri, data):
    with_store(lambda store: store.write(uri, data))


def remote_means(out):
    async def results(store):
        return [await store.read(entry.uri) for entry in await store.descendants(f"{out}/results/")]

    tables = [parquet.read_table(io.BytesIO(body.data)) for body in with_store(results)]
    rows = sorted((row["uri"], row["mean"]) for table in tables for row in table.to_pylist())
    return [mean for _, mean in rows]


@READERS
def test_a_listing_is_read_and_then_served_from_the_cache(folder, tmp_path, reader):
    job = {"source": f"{folder}/in", "cache": tmp_path / "cache", "reader": reader}

    first = rasterbatch.run(out=tmp_path / "first", **job)
    second = rasterbatch.run(out=tmp_path / "second", **job)

    assert means(tmp_path / "first") == MEANS
    assert means(tmp_path / "second") == MEANS
    assert first["read"] == {"blocks" if reader == "auto" else "gdal": 2}
    assert (second["read"], second["requests"]["get"]) == ({"cache": 2}, 0)


def test_an_output_folder_resumes_and_replaces_the_rows_of_a_changed_object(folder):
    job, new = {"source": f"{folder}/in", "out": f"{folder}/out"}, noise(seed=1)

    assert rasterbatch.run(**job)["objects"]["ok"] == 2
    assert rasterbatch.run(**job)["objects"]["skipped"] == 2
    put(f"{folder}/in/a b+é/small.tif", geotiff(new))
    assert rasterbatch.run(**job)["objects"]["ok"] == 1

    assert remote_means(job["out"]) == pytest.approx([PIXELS["large.tif"].mean(), new.mean()])
    assert len(rasterbatch.list_runs(job["out"])) == 3


def test_a_manifest_on_the_store_is_run_and_reconciled(folder, tmp_path):
    source, manifest = f"{folder}/in", f"{folder}/index.parquet"
    rasterbatch.build_manifest(source=source, out=manifest, level="index")

    record = rasterbatch.run(manifest=manifest, out=tmp_path)

    assert means(tmp_path) == MEANS
    assert (record["opened"], record["objects"]["stale"]) == ({"index": 1, "copy": 1}, 0)
    assert not any(
        rasterbatch.reconcile_manifest(source=source, manifest=manifest)["counts"].values()
    )
    put(changed := f"{source}/a b+é/small.tif", content("small.tif"))
    assert rasterbatch.reconcile_manifest(source=source, manifest=manifest)["changed"] == [changed]


# The GCS emulator ignores preconditions, so the scripted server plays this case for GCS.
@pytest.mark.parametrize("folder", ["azure"], indirect=True)
def test_two_runs_cannot_both_take_a_lock(folder):
    async def race(store):
        leases = [Lease(Folder(folder, store), f"{folder}/lock") for _ in range(8)]
        return await asyncio.gather(*(lease.acquire() for lease in leases))

    assert sum(with_store(race)) == 1
