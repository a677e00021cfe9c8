"""Signals, kills, and the places that the API is called from."""

import asyncio
import json
import random
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pyarrow.parquet as pq
import pytest

import rasterbatch
from rasterbatch.running.resources import cores
from tests.support import chaos
from tests.support.rasters import TILED, cli, command, geotiff, large, noise, records, rows


def wait_until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def alive(processes):
    return [p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]


def start(*arguments, cpus=None):
    # A shell that runs the tests in the background ignores SIGINT, and children inherit that.
    former = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        confined = ["taskset", "-c", ",".join(map(str, cpus))] if cpus else []
        return subprocess.Popen([*confined, *command(*arguments)], **quiet)
    finally:
        signal.signal(signal.SIGINT, former)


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


@pytest.mark.skipif(not shutil.which("taskset"), reason="pinning needs Linux")
@pytest.mark.parametrize(("extra", "pinned"), [(0, True), (1, False)])
def test_workers_are_pinned_only_where_each_cpu_gets_one(bucket, tmp_path, extra, pinned):
    cpus = psutil.Process().cpu_affinity()[:2]
    count = len(cpus) + extra
    bucket.put_many([f"{index}.tif" for index in range(count)], geotiff(noise()))
    bucket.fault("stall", times=count)

    with start("run", bucket.uri(), "--out", tmp_path, "--processes", count, cpus=cpus) as process:
        wait_until(lambda: bucket.counts()["get"] == count)
        found = sorted(child.cpu_affinity() for child in psutil.Process(process.pid).children())
        process.terminate()

    assert found == ([[cpu] for cpu in cpus] if pinned else [cpus] * count)


def test_a_few_objects_get_processes_only_if_they_are_large(tmp_path):
    paths = [tmp_path / name for name in ("a.tif", "b.tif")]
    for path in paths:
        path.write_bytes(geotiff(noise()))

    def processes(size):
        manifest = [{"uri": str(path), "size": size} for path in paths]
        record = rasterbatch.run(manifest=manifest, out=tmp_path / str(size))
        return record["settings"]["processes"]

    assert (processes(10**6), processes(10**9)) == (0, min(2, cores()))


class TestCallers:
    @pytest.fixture
    def source(self, bucket):
        bucket.put_many([f"{index}.tif" for index in range(3)], geotiff(noise()))
        return bucket.uri()

    def run_script(self, folder, source, text):
        (script := folder / "script.py").write_text(
            f"import rasterbatch\nsource, out = {source!r}, '{folder}'\n{textwrap.dedent(text)}"
        )
        return subprocess.run(
            [sys.executable, script], capture_output=True, text=True, check=True
        ).stdout

    def test_a_script_needs_no_main_guard(self, source, tmp_path):
        text = """
            print("once")
            rasterbatch.run(source, out=out, processes=2, task=lambda w: {"n": w.pixels.size})
        """

        assert self.run_script(tmp_path, source, text) == "once\n"
        assert [row["n"] for row in rows(tmp_path)] == [1024] * 3

    def test_a_daemon_process_forked_after_a_run_can_run(self, source, tmp_path):
        text = """
            import multiprocessing

            def task():
                for n in (0, 1):
                    rasterbatch.run(source, out=f"{out}/{n}", processes=n, reader="gdal")

            rasterbatch.run(source, out=f"{out}/parent", reader="gdal")
            child = multiprocessing.get_context("fork").Process(target=task, daemon=True)
            child.start()
            child.join(60)
            raise SystemExit(child.exitcode != 0)
        """

        self.run_script(tmp_path, source, text)

        assert rows(tmp_path / "0") == rows(tmp_path / "1") == rows(tmp_path / "parent")

    def test_threads_can_run_side_by_side_on_the_same_objects(self, source, tmp_path):
        with ThreadPoolExecutor(3) as pool:
            done = list(
                pool.map(
                    lambda n: rasterbatch.run(source, out=tmp_path / str(n), reader="gdal"),
                    range(3),
                )
            )

        assert [record["objects"]["ok"] for record in done] == [3, 3, 3]

    def test_a_running_event_loop_can_call_either_form(self, source, tmp_path):
        async def notebook():
            return rasterbatch.run(source, out=tmp_path / "a"), await rasterbatch.arun(
                source, out=tmp_path / "b"
            )

        assert [record["rows"] for record in asyncio.run(notebook())] == [3, 3]

    def test_cancelling_keeps_the_finished_work(self, bucket, source, tmp_path):
        bucket.fault("stall", skip=2)

        async def impatient():
            task = asyncio.create_task(rasterbatch.arun(source, out=tmp_path, concurrency=1))
            await asyncio.to_thread(wait_until, lambda: bucket.counts()["get"] == 3)
            task.cancel()
            await asyncio.wait([task])
            return task.cancelled()

        assert asyncio.run(impatient())
        assert (len(rows(tmp_path)), records(tmp_path)[0]["status"]) == (2, "interrupted")

    def test_a_small_job_starts_no_process(self, source, tmp_path, monkeypatch):
        monkeypatch.setattr(subprocess, "Popen", None)

        assert rasterbatch.run(source, out=tmp_path)["settings"]["processes"] == 0


def test_a_raster_larger_than_memory_is_summarised_within_it(tmp_path):
    import numpy as np
    import rasterio

    side, memory = 12_288, 450 * 10**6
    block = np.arange(512 * 512, dtype="float32").reshape(1, 512, 512) % 7
    profile = {
        "width": side,
        "height": side,
        "count": 1,
        "dtype": "float32",
        "transform": rasterio.Affine.scale(10),
    }
    with rasterio.open(
        tmp_path / "a.tif",
        "w",
        tiled=True,
        blockxsize=512,
        blockysize=512,
        compress="zstd",
        zstd_level=1,
        **profile,
    ) as raster:
        for _, window in raster.block_windows():
            raster.write(block, window=window)

    for reader in ("auto", "gdal"):
        out = tmp_path / reader
        record = json.loads(
            cli(
                "run",
                tmp_path / "a.tif",
                "--out",
                out,
                "--memory",
                memory,
                "--reader",
                reader,
                "--json",
            ).stdout
        )

        assert record["peak_memory_bytes"] < memory < side * side * 4
        assert (rows(out)[0]["count"], rows(out)[0]["mean"]) == (
            side * side,
            pytest.approx(block.mean(dtype=float)),
        )


def test_too_little_memory_is_refused_with_the_amount_needed(bucket, tmp_path):
    bucket.put("a.tif", geotiff(noise()))

    with pytest.raises(rasterbatch.InputError, match=r"at least \d+MiB"):
        rasterbatch.run(bucket.uri(), out=tmp_path, memory="50MB")
