"""Signals, kills, and the places that the API is called from."""

import asyncio
import json
import shutil
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import rasterbatch
from rasterbatch.execution.resources import cores
from tests.support.children import start, wait_until
from tests.support.rasters import cli, geotiff, noise, records, rows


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
