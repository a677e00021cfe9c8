"""Reading the folders that real runs leave, at any moment of those runs."""

import asyncio
import itertools
import shutil
from pathlib import Path

import geopandas
import pandas as pd
import pytest

import rasterbatch
from rasterbatch_workers.storage.store import Store
from tests.support.kills import killed_after
from tests.support.rasters import CRS, fields, geotiff, noise, square

SHAPES = {"a": square(0, 0, 4), "b": square(8, 8, 4)}
GOLDEN = Path(__file__).parents[1] / "output" / "golden" / "output-v1"


def run_day(root, day, out="out", shapes=SHAPES):
    (root / "in").mkdir(exist_ok=True)
    if not (path := root / f"in/2025-04-{day:02}.tif").exists():
        path.write_bytes(geotiff(noise(day)))
    job = {"template": "{date}.tif", "processes": 0, **fields(**shapes)}
    return rasterbatch.run(root / "in", out=root / out, **job)


def keys_in(out):
    """Return the id and day of each row, on which `open_results` and `export` must agree."""
    opened = rasterbatch.open_results(out).to_pandas()
    rasterbatch.export(out, path := out.with_suffix(".parquet"))
    assert list(pd.read_parquet(path)["mean"]) == list(opened["mean"])
    return list(zip(opened["id"], opened["date"].dt.day, strict=True))


def days(count):
    return list(itertools.product(SHAPES, range(1, count + 1)))


@pytest.fixture(scope="module")
def earlier(tmp_path_factory):
    """A folder of eight small results files, which its next run merges."""
    root = tmp_path_factory.mktemp("earlier")
    for day in range(1, 9):
        run_day(root, day)
    return root


def test_each_row_is_seen_once_after_every_write_of_a_run_that_merges(earlier, monkeypatch):
    out, seen = shutil.copytree(earlier / "out", earlier / "watched"), []

    def watched(change):
        async def call(*arguments, **options):
            result = await change(*arguments, **options)
            async with one_at_a_time:
                seen.append(await asyncio.to_thread(keys_in, out))
            return result

        return call

    one_at_a_time = asyncio.Lock()
    monkeypatch.setattr(Store, "write", watched(Store.write))
    monkeypatch.setattr(Store, "delete", watched(Store.delete))

    run_day(earlier, 9, "watched")

    assert len(list(out.glob("results/*.parquet"))) < 8
    assert [keys for keys, _ in itertools.groupby(seen)] == [days(8), days(9)]


def test_each_row_is_seen_once_after_a_kill_at_any_write(earlier):
    # The redrawn field makes the run replace rows in every earlier file.
    redrawn = SHAPES | {"b": square(8, 8, 5)}
    for writes in itertools.count(step=3):
        out = shutil.copytree(earlier / "out", earlier / f"killed-{writes}")
        with killed_after(writes) as outcome:
            run_day(earlier, 9, out.name, redrawn)

        keys = keys_in(out)

        assert len(set(keys)) == len(keys)
        assert set(days(8)[:8]) <= set(keys)
        assert len(set(rasterbatch.open_results(out).to_pandas().query("id == 'b'")["count"])) < 2
        if not outcome.killed:
            break
    assert keys == days(9)


def test_each_row_is_seen_once_if_files_are_merged_while_they_are_read(earlier, monkeypatch):
    out, read = shutil.copytree(earlier / "out", earlier / "raced"), Store.read

    async def after_a_run(store, uri, *arguments, **options):
        if "/results/" in uri:
            monkeypatch.undo()
            await asyncio.to_thread(run_day, earlier, 9, "raced")
        return await read(store, uri, *arguments, **options)

    monkeypatch.setattr(Store, "read", after_a_run)

    assert keys_in(out) == days(9)


def test_a_folder_of_format_1_is_read_and_left_as_it_is(tmp_path):
    out = shutil.copytree(GOLDEN, tmp_path / "out")
    before = {path: path.read_bytes() for path in out.rglob("*.*")}

    rasterbatch.export(out, tmp_path / "rows.csv")

    for frame in (pd.read_csv(tmp_path / "rows.csv"), rasterbatch.open_results(out).to_pandas()):
        pairs = [(row.id, row.uri[-5:]) for row in frame.itertuples()]
        assert pairs == list(itertools.product(["one", "two"], ["a.tif", "b.tif"]))
    assert {path: path.read_bytes() for path in out.rglob("*.*")} == before


def test_a_geopackage_has_the_outlines_of_present_and_removed_fields(tmp_path):
    shapes = SHAPES | {"c": square(16, 16, 4)}
    for day, names in enumerate(["ab", "a", "ac"], 1):
        run_day(tmp_path, day, shapes={name: shapes[name] for name in names})

    rasterbatch.export(tmp_path / "out", tmp_path / "rows.gpkg")

    layer = geopandas.read_file(tmp_path / "rows.gpkg")
    assert "".join(layer["id"]) == "aaabccc"
    assert layer.crs == CRS
    assert all(row.geometry.equals(shapes[row.id]) for row in layer.itertuples())
