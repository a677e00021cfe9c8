"""A user's function gets true windows, and whatever it does is recorded."""

import dataclasses
import functools
import os
import sys
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pytest
import rasterio

import rasterbatch
from rasterbatch_workers.gdal import capi, settings
from rasterbatch_workers.tasks.revision import revision_of
from tests.support.oracle import folder, inside, run
from tests.support.rasters import CRS, fields, geotiff, noise, rows, square

PIXELS = noise(shape=(2, 32, 32))


@pytest.fixture
def source(tmp_path):
    return folder(tmp_path, a=geotiff(PIXELS))


def total(window):
    return {"total": window.pixels.sum()}


def test_a_window_carries_its_pixels_place_and_attributes(tmp_path):
    mask = noise(1, dtype="uint8") % 2
    source = folder(tmp_path, **{"2024-05-01_sr": geotiff(PIXELS), "2024-05-01_qa": geotiff(mask)})
    shape, seen = square(8, 6, 13).centroid.buffer(58), []
    options = fields(plot=shape) | {"template": "{date}_{asset}.tif", "where": "qa == 1"}
    options["fields"][0]["properties"]["crop"] = "rye"

    assert run(source, tmp_path / "out", task=seen.append, **options) == []

    (window,) = seen
    part = (..., *window.window.toslices())
    claimed = inside(shape, window.inside.shape, window.transform)
    assert (window.id, window.crs, window.bands) == ("plot", CRS, ("sr.b1", "sr.b2"))
    assert (window.attributes["crop"], str(window.metadata["date"])) == ("rye", "2024-05-01")
    assert window.geometry.equals(shape)
    assert np.array_equal(window.inside, claimed)
    assert np.array_equal(window.pixels.data, PIXELS[part])
    assert np.array_equal(~window.pixels.mask[1], claimed & (mask[part][0] == 1))
    assert window.assets.keys() == {"sr", "qa"}


def test_changing_a_windows_pixels_leaves_other_windows_alone(source, tmp_path):
    def spoil(window):
        row = total(window)
        window.pixels[:] = 0
        return row

    found = run(
        source, tmp_path / "out", task=spoil, **fields(a=square(0, 0, 9), b=square(0, 0, 9))
    )

    assert [row["total"] for row in found] == [PIXELS[:, :9, :9].sum()] * 2


@pytest.mark.parametrize("cached", [False, True])
def test_a_dataset_function_gets_the_open_raster_and_all_windows(bucket, tmp_path, cached):
    def totals(dataset, windows):
        for frame in windows:
            yield {"id": frame.id, "total": dataset.read(window=frame.window).sum()}

    bucket.put("a.tif", geotiff(PIXELS))
    options = fields(a=square(0, 0, 9), b=square(20, 20, 9))
    options["cache"] = tmp_path / "cache" if cached else None

    found = run(bucket.uri(), tmp_path / "out", task=totals, **options)

    assert {row["id"]: row["total"] for row in found} == {
        "a": PIXELS[:, :9, :9].sum(),
        "b": PIXELS[:, 20:29, 20:29].sum(),
    }


def test_a_closure_runs_in_a_worker_process(source, tmp_path):
    factor = 3

    rasterbatch.run(
        source,
        out=tmp_path / "out",
        task=lambda window: {"scaled": window.pixels.sum() * factor, "pid": os.getpid()},
        processes=1,
    )

    (row,) = rows(tmp_path / "out")
    assert row["scaled"] == PIXELS.sum() * 3
    assert row["pid"] != os.getpid()


def test_a_function_is_found_by_name(source, tmp_path):
    (row,) = run(source, tmp_path / "out", task=f"{__name__}:total")

    assert row["total"] == PIXELS.sum()


def test_a_functions_own_rasterio_env_leaves_our_gdal_options(tmp_path):
    def meddle(window):
        before = {name: capi.option(name) for name in settings.THREAD_OPTIONS}
        with rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN="NO", GDAL_HTTP_MAX_RETRY=9):
            return {"intact": before == settings.THREAD_OPTIONS}

    source = folder(tmp_path, **dict.fromkeys("abc", geotiff(PIXELS)))

    found = run(source, tmp_path / "out", task=meddle, concurrency=1)

    assert [row["intact"] for row in found] == [True] * 3


def test_an_exception_fails_its_object_with_a_traceback(tmp_path):
    def fussy(window):
        return {"share": 1 / window.uri.endswith("good.tif")}

    source = folder(tmp_path, good=geotiff(PIXELS), bad=geotiff(PIXELS))

    with pytest.raises(rasterbatch.RunFailed):
        run(source, tmp_path / "out", task=fussy, **fields(plot=square(0, 0, 4)))

    (failure,) = rows(tmp_path / "out", "failures")
    assert failure["reason"] == "task_error"
    assert all(word in failure["message"] for word in ("'plot'", "ZeroDivisionError", "in fussy"))
    assert len(rows(tmp_path / "out")) == 1


class Pair(NamedTuple):
    x: float


@dataclasses.dataclass
class Score:
    x: float


def test_rows_may_come_in_many_forms(source, tmp_path):
    returned = [
        None,
        {},
        {"x": np.uint8(1), "text": np.str_("a"), "vector": np.ma.masked_equal([1, 2], 2)},
        [{"x": 2.5}, {"x": np.ma.masked}],
        iter([{"x": np.float32(3)}]),
        pa.table({"x": [4]}),
        Pair(5),
        [Score(6)],
    ]
    options = fields(**{str(number): square(0, 0, 2) for number in range(len(returned))})

    found = run(source, tmp_path / "out", task=lambda window: returned[int(window.id)], **options)

    assert [row["x"] for row in found] == [None, 1, 2.5, None, 3, 4, 5, 6]
    assert [row["id"] for row in found] == list("12334567")
    assert (found[1]["text"], found[1]["vector"]) == ("a", [1, None])


def test_what_cannot_be_a_row_fails_its_object_alone(tmp_path):
    returned = {"good": {"x": 1}, "number": 5, "text": "abc", "blank": "", "array": np.ones(3)}
    returned |= {"thing": {"x": object()}, "mixed": [{"x": 1}, {"x": "a"}], "hollow": {"y": {}}}
    source = folder(tmp_path, **dict.fromkeys(returned, geotiff(PIXELS)))

    with pytest.raises(rasterbatch.RunFailed) as raised:
        run(source, tmp_path / "out", task=lambda w: returned[w.uri.rpartition("/")[2][:-4]])

    assert raised.value.record["failure_reasons"] == {"task_error": len(returned) - 1}
    assert [row["x"] for row in rows(tmp_path / "out")] == [1]


@pytest.mark.parametrize("task", ["median", "nowhere:f", "os:sep", lambda: 1, lambda a, b, c: 1])
def test_an_unusable_task_is_refused(source, tmp_path, task):
    with pytest.raises(rasterbatch.InputError):
        run(source, tmp_path / "out", task=task)


def test_editing_a_function_redoes_its_work(source, tmp_path):
    first, edited = lambda window: {"x": 1}, lambda window: {"x": 2}

    records = [
        rasterbatch.run(source, out=tmp_path / "out", task=task, processes=0)
        for task in (first, first, edited)
    ]

    assert [record["objects"]["ok"] for record in records] == [1, 0, 1]
    assert [row["x"] for row in rows(tmp_path / "out")] == [2]


def test_a_revision_follows_helpers_constants_and_arguments_but_not_comments():
    def revision(text):
        module = {"__name__": "notebook"}
        exec(text, module)
        return revision_of(module["task"])

    text = "LIMITS = [1, 2]\ndef helper(w): return [v + 3 for v in LIMITS]\n"
    text += "def task(w, bands=(4, 5)): return helper(w) or task(w)\n"

    edits = {revision(text.replace(digit, "9")) for digit in "134"}
    assert len(edits | {revision(text)}) == 4
    assert revision(f"# A comment.\n{text}") == revision(text)
    assert len({revision_of(functools.partial(total, a=[n])) for n in (1, 2)}) == 2


def test_what_a_function_prints_is_not_lost(tmp_path, capfd, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    source = folder(tmp_path, a=geotiff(noise()))

    def talkative(window):
        sys.stdout.write(f"line {window.id}\nunfinished {window.id}.")

    rasterbatch.run(source, out=tmp_path / "out", grid=16, task=talkative, processes=1)

    printed = capfd.readouterr().err
    assert [n for n in range(4) if f"line {n}\nunfinished {n}." not in printed] == []


def test_a_run_in_the_callers_process_leaves_its_gdal_cache_alone(tmp_path):
    source = folder(tmp_path, a=geotiff(noise()))

    def cache_size(window):
        return {"bytes": rasterio.env.get_gdal_config("GDAL_CACHEMAX")}

    rasterbatch.run(source, out=tmp_path / "out", task=cache_size, processes=0)

    assert [row["bytes"] for row in rows(tmp_path / "out")] == [cache_size(None)["bytes"]]


def test_a_function_in_a_worker_process_can_use_rasterios_aws_session(tmp_path):
    def region(window):
        from rasterio.session import AWSSession

        session = AWSSession(aws_access_key_id="a", aws_secret_access_key="b", region_name="here")
        return {"region": session.credentials["aws_region"]}

    (tmp_path / "a.tif").write_bytes(geotiff(noise()))

    rasterbatch.run(tmp_path / "a.tif", task=region, out=tmp_path / "out", processes=1)

    assert [row["region"] for row in rows(tmp_path / "out")] == ["here"]
