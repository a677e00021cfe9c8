"""Odd names, folders that change under a listing, and signals at the last moment."""

import asyncio
import contextlib
import os
import time

import pytest
from fsspec.implementations.memory import MemoryFileSystem

import rasterbatch
from rasterbatch.output import locks
from rasterbatch.output.writer import PartWriter
from rasterbatch.records.recorder import Recorder
from rasterbatch_workers.storage import local
from tests.support.rasters import geotiff, large, noise, records, rows


@pytest.mark.parametrize("reader", ["auto", "gdal"])
def test_keys_that_look_like_relative_paths_read_their_own_objects(bucket, tmp_path, reader):
    keys = ["a/b.tif", "a//b.tif", "/a/b.tif", "x/../a/b.tif", "a/./b.tif", "./a/b.tif"]
    expected = {bucket.put(key, geotiff(large() * 0 + n)): n for n, key in enumerate(keys)}

    record = rasterbatch.run(bucket.uri(), out=tmp_path, reader=reader)

    assert {row["uri"]: row["mean"] for row in rows(tmp_path)} == expected
    assert record["requests"] == bucket.counts()


def test_a_file_that_vanishes_during_a_listing_hides_no_other(tmp_path, monkeypatch):
    for name in ("kept.tif", "draft"):
        (tmp_path / name).touch()
    items = list(os.scandir(tmp_path))
    (tmp_path / "draft").unlink()

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", lambda _: contextlib.nullcontext(items))
        page = local.list_folder(str(tmp_path))

    assert [entry.uri for entry in page.entries] == [str(tmp_path / "kept.tif")]


def test_a_link_to_itself_does_not_stop_a_listing(tmp_path):
    (tmp_path / "a.tif").write_bytes(geotiff(noise()))
    (tmp_path / "loop").symlink_to("loop")

    assert rasterbatch.run(tmp_path, out=tmp_path / "out")["objects"]["ok"] == 1


def test_a_damaged_lease_lapses(bucket, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_S", 0.2)
    bucket.put("in/a.tif", geotiff(noise()))
    bucket.put("out/_state/locks/0-of-1", "")

    assert rasterbatch.run(bucket.uri("in"), out=bucket.uri("out"))["status"] == "ok"


def test_a_store_librarys_own_exception_is_retried(tmp_path, monkeypatch):
    uri = f"memory://{tmp_path.name}/a.tif"
    MemoryFileSystem().pipe_file(uri, geotiff(noise()))
    cat_file, faults = MemoryFileSystem.cat_file, [RuntimeError("HTTP 503")]

    def flaky(*arguments, **options):
        if faults:
            raise faults.pop()
        return cat_file(*arguments, **options)

    monkeypatch.setattr(MemoryFileSystem, "cat_file", flaky)

    record = rasterbatch.run(manifest=[uri], out=tmp_path)

    assert (record["objects"]["ok"], record["retries"]) == (1, 1)


@pytest.mark.parametrize("moment", ["commit", "record"])
def test_a_signal_while_finishing_keeps_the_work_and_the_record(tmp_path, monkeypatch, moment):
    (tmp_path / "a.tif").write_bytes(geotiff(noise()))
    out, append, save = tmp_path / "out", PartWriter._append, Recorder.save

    async def interrupted():
        task = asyncio.create_task(rasterbatch.arun(tmp_path, out=out))

        def slow_append(*arguments):
            task.get_loop().call_soon_threadsafe(task.cancel)
            time.sleep(0.1)
            append(*arguments)

        async def slow_save(self, folder):
            if self.record["status"] == "ok":
                task.cancel()
                await asyncio.sleep(0.1)
            await save(self, folder)

        if moment == "commit":
            monkeypatch.setattr(PartWriter, "_append", slow_append)
        else:
            monkeypatch.setattr(Recorder, "save", slow_save)
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(interrupted())

    assert len(rows(out)) == 1
    assert records(out)[0]["status"] == ("interrupted" if moment == "commit" else "ok")


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ({"out": "."}, "outside the output folder"),
        ({"cache": "in/a.tif"}, "--cache must be a local folder"),
        ({"scale": {1: 0.5}}, "no object is the asset 1"),
        ({"memory": "9" * 400}, "--memory must be a size"),
    ],
)
def test_a_mistaken_option_is_refused_with_its_cause(tmp_path, monkeypatch, option, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.tif").write_bytes(geotiff(noise()))

    with pytest.raises(rasterbatch.InputError, match=cause):
        rasterbatch.run("in", **{"out": "out"} | option)
