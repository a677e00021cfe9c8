import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

import rasterbatch
from tests.support.processes import accepts_connections, free_port, running
from tests.support.rasters import TILED, fields, geotiff, large, noise, rows, square

distributed = pytest.importorskip("distributed")
LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
OBJECTS = 40


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """The address of a scheduler, and the processes of its two workers."""
    folder, port = tmp_path_factory.mktemp("dask"), free_port()
    address = f"tcp://127.0.0.1:{port}"
    env = {**os.environ, "DASK_TEMPORARY_DIRECTORY": str(folder)}

    def start(name, program, *arguments, is_ready=lambda: True):
        command = [sys.executable, "-m", f"distributed.cli.dask_{program}", *arguments, *LOOPBACK]
        return running(command, log=folder / f"{name}.log", is_ready=is_ready, env=env)

    with ExitStack() as stack:
        listens = lambda: accepts_connections(port)  # noqa: E731
        stack.enter_context(start("scheduler", "scheduler", f"--port={port}", is_ready=listens))
        workers = [
            stack.enter_context(start(name, "worker", address, "--no-nanny", "--nthreads=1"))
            for name in ("first", "second")
        ]
        with distributed.Client(address, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=90)
        yield address, workers


@pytest.fixture
def job(bucket, cluster, tmp_path):
    bucket.put_many([f"{number}.tif" for number in range(OBJECTS - 1)], geotiff(noise()))
    bucket.put("large.tif", geotiff(large(), **TILED))
    windows = fields(a=square(0, 0, 8))
    return {"source": bucket.uri(), "out": tmp_path / "out", "dask": cluster[0], **windows}


def is_complete(job):
    uris = [row["uri"] for row in rows(job["out"])]
    return len(uris) == len(set(uris)) == OBJECTS


def test_a_cluster_gives_the_rows_of_a_local_run_and_exact_counts(bucket, job, tmp_path):
    record = rasterbatch.run(**job)

    assert sum(record["requests"].values()) == len(bucket.log())
    assert not record["requests_are_lower_bound"]
    rasterbatch.run(**job | {"dask": None, "out": tmp_path / "local"})
    assert rows(job["out"]) == rows(tmp_path / "local")


def test_a_client_runs_a_function_on_its_workers(job, cluster):
    with distributed.Client(job["dask"], set_as_default=False) as client:
        record = rasterbatch.run(**job | {"dask": client}, task=lambda _: {"pid": os.getpid()})
        assert client.submit(abs, -1).result() == 1

    assert {row["pid"] for row in rows(job["out"])} <= {worker.pid for worker in cluster[1]}
    assert "dask" in json.dumps(record["in_memory"])


def test_workers_share_one_budget_and_the_next_run_resumes(bucket, job):
    with pytest.raises(rasterbatch.BudgetSpent) as stopped:
        rasterbatch.run(**job, max_requests=20)
    assert sum(stopped.value.record["requests"].values()) == len(bucket.log()) <= 20

    record = rasterbatch.run(**job)

    assert record["objects"]["skipped"] == stopped.value.record["objects"]["ok"] > 0
    assert is_complete(job)


def test_killing_a_worker_leaves_each_row_exactly_once(bucket, job, cluster):
    bucket.configure(latency_s=0.3)

    with ThreadPoolExecutor() as pool:
        run = pool.submit(rasterbatch.run, **job, concurrency=8)
        while len(bucket.log()) < 15 and not run.done():
            time.sleep(0.02)
        cluster[1][0].kill()

    assert run.result()["status"] == "ok"
    assert is_complete(job)


def test_a_mosaic_is_the_same_on_the_cluster(job, tmp_path):
    job |= {"per": "all", "glob": "1*.tif"}

    rasterbatch.run(**job)
    rasterbatch.run(**job | {"dask": None, "out": tmp_path / "here"})

    assert len(rows(job["out"])) == 1
    assert rows(job["out"]) == rows(tmp_path / "here")
