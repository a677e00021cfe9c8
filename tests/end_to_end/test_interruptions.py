import asyncio
import json
import random
import signal
import time

import psutil
import pyarrow.parquet as pq
import pytest

import rasterbatch
from rasterbatch.output.writer import PartWriter
from rasterbatch.records.recorder import Recorder
from tests.support import chaos
from tests.support.children import alive, start, wait_until
from tests.support.rasters import TILED, geotiff, large, noise, records, rows


@pytest.mark.parametrize(
    ("number", "processes", "reader"),
    [(signal.SIGTERM, 2, "auto"), (signal.SIGINT, 0, "gdal"), (signal.SIGINT, 1, "gdal")],
)
def test_a_signal_stops_the_run_and_keeps_its_work(bucket, tmp_path, number, processes, reader):
    bucket.put_many([f"{index:02}.tif" for index in range(20)], geotiff(noise()))
    bucket.fault("stall", skip=12, times=None)
    job = ("run", bucket.uri(), "--out", tmp_path, "--processes", processes, "--reader", reader)
    with start(*job, "--concurrency", 2) as process:
        wait_until(lambda: bucket.counts()["get"] == 14)
        workers = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(number)
        # The stalled requests would hold it for longer than this.
        assert process.wait(timeout=12) == 128 + number

    [record] = records(tmp_path)
    assert (record["status"], record["objects"]["ok"], len(rows(tmp_path))) == (
        "interrupted",
        12,
        12,
    )
    assert record["requests"] == bucket.counts()
    assert len(workers) == processes
    assert not alive(workers)
    bucket.clear_faults()
    assert rasterbatch.run(bucket.uri(), out=tmp_path)["objects"]["ok"] == 8


@pytest.mark.parametrize("remote", [False, True], ids=["local", "s3"])
def test_a_killed_run_leaves_its_work_a_true_record_and_no_process(bucket, tmp_path, remote):
    bucket.put_many([f"in/{index:02}.tif" for index in range(20)], geotiff(noise()))
    bucket.fault("stall", key="in/*", skip=12, times=None)
    out = bucket.uri("out") if remote else tmp_path
    with start(
        "run", bucket.uri("in"), "--out", out, "--processes", 1, "--concurrency", 1
    ) as process:
        wait_until(
            lambda: (
                any(
                    request.status == 0 for request in bucket.log() if request.key.startswith("in/")
                )
                and bucket.counts()["get"] > 12
            )
        )
        time.sleep(5)  # The most finished work that a kill may lose.
        workers = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    wait_until(lambda: not alive(workers))
    [killed] = [json.loads(bucket.get(key)) for key in bucket.keys("out/_runs")] or records(
        tmp_path
    )
    bucket.clear_faults()

    assert (killed["status"], killed["requests_are_lower_bound"]) == ("unfinished", True)
    assert rasterbatch.run(bucket.uri("in"), out=out)["objects"]["skipped"] == 12


@pytest.mark.timeout(300)
@pytest.mark.parametrize("reader", ["auto", "gdal"])
def test_twenty_kills_under_faults_give_a_clean_runs_output(bucket, tmp_path, reader):
    chance, out = random.Random(0), tmp_path / "chaos"
    versions = [geotiff(noise(1)), geotiff(noise(2)), geotiff(large(), **TILED)]
    for index in range(240):
        bucket.put(f"{index % 5}/{index}.tif", versions[2 if index % 10 == 0 else 0])
    bucket.configure(latency_s=0.01)
    bucket.fault(["slowdown", "500", "reset", "cut"], kind=None, share=0.1)
    arguments = (bucket.uri(), out, reader, bucket.endpoint)

    for _ in range(20):
        bucket.put_many(
            [f"{index % 5}/{index}.tif" for index in chance.sample(range(240), 15)],
            chance.choice(versions[:2]),
        )
        bucket.clear_log()
        wanted = chance.randint(1, 30)
        process = chaos.start(*arguments)
        wait_until(lambda: bucket.counts()["get"] >= wanted or not process.is_alive())  # noqa: B023
        process.kill()
        process.join()
        for part in out.glob("results/[!.]*"):
            assert "mean" in pq.ParquetFile(part).read().column_names
    (last := chaos.start(*arguments)).join()
    assert last.exitcode == 0
    bucket.clear_faults()
    rasterbatch.run(bucket.uri(), out=tmp_path / "clean", grid=500, processes=0)

    assert rows(out) == rows(tmp_path / "clean")
    assert [record["status"] for record in records(out)].count("unfinished") >= 18
    assert all(path.name.startswith("part-") for path in (out / "results").iterdir())


def test_a_worker_that_is_killed_costs_only_a_retry(bucket, tmp_path):
    bucket.put_many([f"{index:02}.tif" for index in range(30)], geotiff(noise()))
    bucket.fault("stall", skip=10, times=4)
    with start(
        "run", bucket.uri(), "--out", tmp_path, "--processes", 1, "--concurrency", 4
    ) as process:
        wait_until(lambda: bucket.counts()["get"] == 14)
        psutil.Process(process.pid).children()[0].kill()
        assert process.wait() == 0

    assert (len(rows(tmp_path)), bucket.counts()["get"]) == (30, 34)
    assert records(tmp_path)[0]["requests_are_lower_bound"]


@pytest.mark.parametrize("moment", ["commit", "record"])
def test_a_signal_while_finishing_keeps_the_work_and_the_record(tmp_path, monkeypatch, moment):
    (tmp_path / "a.tif").write_bytes(geotiff(noise()))
    out, append, save = tmp_path / "out", PartWriter._encode, Recorder.save

    async def interrupted():
        task = asyncio.create_task(rasterbatch.arun(tmp_path, out=out))

        def slow_append(*arguments):
            task.get_loop().call_soon_threadsafe(task.cancel)
            time.sleep(0.1)
            return append(*arguments)

        async def slow_save(self, folder):
            if self.record["status"] == "ok":
                task.cancel()
                await asyncio.sleep(0.1)
            await save(self, folder)

        if moment == "commit":
            monkeypatch.setattr(PartWriter, "_encode", slow_append)
        else:
            monkeypatch.setattr(Recorder, "save", slow_save)
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(interrupted())

    assert len(rows(out)) == 1
    assert records(out)[0]["status"] == ("interrupted" if moment == "commit" else "ok")
