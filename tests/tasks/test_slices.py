"""Units that are too large or too slow for one result, computed in slices."""

import asyncio
import threading

import numpy as np
import pytest
import shapely

import rasterbatch
from rasterbatch.commands.collector import Collector
from rasterbatch.execution.queue import UnitQueue
from rasterbatch_workers.core.units import Asset, Unit
from rasterbatch_workers.masks import batches, cache
from rasterbatch_workers.runtime.messages import WorkerConfig
from rasterbatch_workers.runtime.worker import Worker
from rasterbatch_workers.tasks import progress, ranking, spill, stats, unit
from tests.support.oracle import folder, run
from tests.support.rasters import fields, geotiff, noise, square

TILED = {"tiled": True, "blockxsize": 32, "blockysize": 32}
RANKED = "p0,p10,median,p99.9,p100,majority,minority,variety,histogram"


def scattered():
    """Fields on a raster of 128 pixels, one beside it, and a triangle that misses its corner."""
    named = {f"f{n}": square(n % 8 * 17 - 3, n // 8 * 17 - 3, 9) for n in range(64)}
    corners = [square(col, row, 1).centroid for col, row in ((-20, 5), (-20, -20), (5, -20))]
    return fields(**named, beside=square(500, 0, 4), near=shapely.Polygon(corners))


WINDOWS = {
    "fields": scattered(),
    "grid": {"grid": 24},
    "rectangles": {
        "windows": [
            {"col_off": n * 37 % 140, "row_off": n * 4, "width": 9, "height": 9} for n in range(36)
        ]
    },
}


@pytest.fixture
def source(tmp_path):
    return folder(tmp_path, a=geotiff(noise(0, (2, 128, 128)), **TILED))


@pytest.fixture
def outputs(monkeypatch):
    """The output of each slice that reaches a run's sink."""
    seen, add = [], Collector.add
    monkeypatch.setattr(
        Collector, "add", lambda *given: (seen.append(given[2].output), add(*given))
    )
    return seen


@pytest.fixture
def shrink_slices(monkeypatch):
    """A function that makes later runs hold only a few windows' rows in a slice."""
    return lambda: monkeypatch.setattr(unit, "_SLICE_ROWS_BYTES", 2000)


def covered(outputs):
    return sorted(np.concatenate([each.windows for each in outputs]).tolist())


def numbers(outputs):
    """The statistics of each window, from the outputs of the stats task."""
    tables = [table for each in outputs for table in each.rows or ()]
    return {
        window: values.tolist()
        for table in tables
        for window, values in zip(
            table.windows.tolist(), np.split(table.numbers, len(table.windows)), strict=True
        )
    }


@pytest.mark.parametrize("kind", WINDOWS)
def test_slices_cover_each_window_once_with_the_same_numbers(
    source, tmp_path, outputs, shrink_slices, kind
):
    run(source, tmp_path / "whole", stats="min,median", **WINDOWS[kind])
    (whole,) = outputs
    shrink_slices()

    run(source, tmp_path / "sliced", stats="min,median", **WINDOWS[kind])

    slices = outputs[1:]
    assert len(slices) > 3
    assert [each.more for each in slices] == [True] * (len(slices) - 1) + [False]
    assert (covered(slices), numbers(slices)) == (covered([whole]), numbers([whole]))


@pytest.mark.parametrize("kind", WINDOWS)
@pytest.mark.parametrize("left", [0, 5])
def test_finished_windows_are_left_out(source, tmp_path, outputs, monkeypatch, kind, left):
    run(source, tmp_path / "whole", **WINDOWS[kind])
    windows, next_of = np.random.default_rng(0).permutation(outputs[0].windows), UnitQueue._next_of
    monkeypatch.setattr(
        UnitQueue, "_next_of", lambda *given: next_of(*given)._replace(finished=windows[left:])
    )

    rasterbatch.run(source, out=tmp_path / "rest", processes=0, **WINDOWS[kind])

    (rest,) = outputs[1:]
    assert (covered([rest]), rest.more, rest.grid) == (sorted(windows[:left]), False, None)


def test_a_stream_and_a_plan_see_every_slice(source, shrink_slices):
    shrink_slices()

    assert sorted(window.id for window in rasterbatch.iter_windows(source, grid=16)) == [*range(64)]
    assert rasterbatch.plan(source, grid=16, processes=0)["windows"] == 64


def test_a_slow_function_ends_slices_only_between_whole_fields(tmp_path, outputs, monkeypatch):
    monkeypatch.setattr(progress, "SLICE_S", -1)
    monkeypatch.setattr(progress, "_LONGEST_SLICE_S", -1)
    source = folder(tmp_path, a=geotiff(np.ones((1, 640, 640), "uint8"), **TILED))
    apart = square(0, 0, 2).union(square(630, 630, 2))
    named, calls = fields(apart=apart, b=square(0, 100, 2), c=square(0, 200, 2)), []

    def function(window):
        calls.append((window.id, window.part))
        return {"part": window.part}

    run(source, tmp_path / "out", task=function, **named)

    assert sorted(calls) == [("apart", 0), ("apart", 1), ("b", 0), ("c", 0)]
    assert [each.rows.windows for each in outputs] == [[0, 0], [1], [2]]


def test_chips_of_one_id_get_different_files_in_different_slices(
    source, tmp_path, shrink_slices, outputs
):
    shrink_slices()
    windows = [{**each, "name": "same"} for each in WINDOWS["rectangles"]["windows"]]

    run(source, tmp_path / "out", task="chips", windows=windows, id_column="name")

    chips = [uri for each in outputs if each.rows for uri in each.rows.columns["chip"].to_pylist()]
    assert len(outputs) > 1
    assert len(set(chips)) == len(covered(outputs))


def test_a_stop_returns_the_finished_windows_while_the_function_still_runs(
    source, tmp_path, outputs
):
    reached, released = threading.Event(), threading.Event()

    def function(window):
        if window.id == 3:
            reached.set()
            released.wait(10)
        return {"n": window.id}

    async def stop_early():
        job = {"out": tmp_path / "out", "task": function, "grid": 32, "processes": 0}
        running = asyncio.create_task(rasterbatch.arun(source, **job))
        await asyncio.to_thread(reached.wait, 10)
        running.cancel()
        asyncio.get_running_loop().call_later(0.3, released.set)
        await asyncio.wait([running])

    asyncio.run(stop_early())

    (output,) = outputs
    assert (output.rows.columns["n"].to_pylist(), output.more) == ([0, 1, 2], True)


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize("rule", ["centre", "coverage"])
def test_spilled_values_give_the_same_statistics(tmp_path, monkeypatch, dtype, rule):
    pixels = noise(1, (2, 128, 128), dtype)
    source = folder(tmp_path, a=geotiff(pixels, nodata=7, **TILED))
    named = fields(all=square(0, 0, 128), round=square(40, 40, 40).buffer(301), one=square(3, 3, 1))
    expected = run(source, tmp_path / "held", stats=RANKED, rule=rule, **named)
    spills, add = [], spill.Spill.add
    monkeypatch.setattr(spill.Spill, "add", lambda *given: spills.append(add(*given)))
    monkeypatch.setattr(spill, "_PAGE_VALUES", 16)
    monkeypatch.setattr(spill, "_UNWRITTEN_BYTES", 100)
    monkeypatch.setattr(stats, "_PATCH_VALUES", 2048)
    monkeypatch.setattr(stats, "_MOST_RANKED_VALUES", 3000)

    found = run(source, tmp_path / "spilled", stats=RANKED, rule=rule, **named)

    assert len(spills) > 3
    for row, other in zip(found, expected, strict=True):
        assert row.pop("histogram") == [pytest.approx(entry) for entry in other.pop("histogram")]
        assert row == pytest.approx(other)
    if rule == "centre":
        assert found[0]["p10"] == pytest.approx(np.percentile(pixels[0][pixels[0] != 7], 10))


def test_small_fields_are_finished_as_reading_passes_them(tmp_path, monkeypatch):
    pixels = noise(2, (1, 256, 64), "float32")
    source = folder(tmp_path, a=geotiff(pixels, **TILED))
    monkeypatch.setattr(stats, "_PATCH_VALUES", 1024)
    monkeypatch.setattr(stats, "_MOST_RANKED_VALUES", 3000)
    monkeypatch.setattr(ranking, "Spill", lambda: pytest.fail("spilled"))

    found = sorted(run(source, tmp_path / "out", stats="median", grid=7), key=lambda row: row["id"])

    corners = [(top, left) for top in range(0, 256, 7) for left in range(0, 64, 7)]
    expected = [np.median(pixels[0, top : top + 7, left : left + 7]) for top, left in corners]
    assert [row["median"] for row in found] == expected


def test_a_grid_of_too_many_squares_is_refused_with_the_memory_that_it_needs(tmp_path):
    source = folder(tmp_path, a=geotiff(np.zeros((1, 8192, 8192), "uint8"), sparse_ok=True))

    with pytest.raises(rasterbatch.RunFailed, match="67,108,864 squares needs 4097MiB"):
        run(source, tmp_path / "out", grid=1, memory="3GB")


def test_a_wide_field_is_batched_in_stripes_with_the_same_result(source, tmp_path, monkeypatch):
    job = {"stats": "mean,median", **fields(wide=square(64, 64, 1).buffer(600))}
    expected = run(source, tmp_path / "whole", **job)
    stripes, batch_runs = [], batches.batch_runs
    monkeypatch.setattr(cache, "_MOST_CACHE_BYTES", 20_000)
    monkeypatch.setattr(
        batches, "batch_runs", lambda *given: stripes.append(1) or batch_runs(*given)
    )

    found = run(source, tmp_path / "striped", **job)

    assert len(stripes) > 1
    assert found == [pytest.approx(row) for row in expected]


def test_no_slice_begins_while_the_scheduler_holds_the_worker(source):
    uri, task = str(source / "a.tif"), stats.StatisticsTask(statistics=("count",), weighted=False)

    async def hold_and_release():
        async with Worker(WorkerConfig(task=task), lambda number: None) as worker:
            worker.hold(True)
            running = asyncio.create_task(worker.run(Unit(0, uri, (Asset(uri),))))
            early, _ = await asyncio.wait([running], timeout=0.3)
            worker.hold(False)
            return early, await running

    early, result = asyncio.run(hold_and_release())

    assert (early, result.output.results) == (set(), 2)
