"""Adding a task or a reader takes its own code and one line in a table."""

from dataclasses import dataclass

import numpy as np

import rasterbatch
from rasterbatch_workers.core.grid import GeoBox
from rasterbatch_workers.core.raster import Pixels, RasterMetadata, ReadCost, Version
from rasterbatch_workers.readers import registry as readers
from rasterbatch_workers.tasks import registry as tasks
from rasterbatch_workers.tasks.rows import RowCollector, RowTask
from tests.support.rasters import cli, fields, geotiff, noise, rows, square


@dataclass(frozen=True, kw_only=True)
class SpreadTask(RowTask):
    name = "spread"
    columns = ("part", "spread")

    def compute(self, unit, placed):
        collected, has_data = RowCollector(unit.unit.name), []
        with unit.windows(placed[0]) as windows:
            for row, window in windows:
                spread = window.pixels.max() - window.pixels.min()
                collected.add(row, {"part": window.part, "spread": spread})
                has_data.append(window.pixels.count() > 0)
        return collected.batch(), has_data


def test_a_new_task_is_run_resumed_and_planned(tmp_path, monkeypatch):
    monkeypatch.setitem(tasks.TASKS, SpreadTask.name, SpreadTask)
    pixels = noise()
    (tmp_path / "a.tif").write_bytes(geotiff(pixels))
    job = {"task": "spread", "processes": 0, **fields(one=square(2, 3, 4))}

    planned = rasterbatch.plan(tmp_path / "a.tif", **job)
    _, again = (rasterbatch.run(tmp_path / "a.tif", out=tmp_path / "out", **job) for _ in range(2))

    found = [(row["id"], row["spread"]) for row in rows(tmp_path / "out")]
    assert found == [("one", np.ptp(pixels[0, 3:7, 2:6]))]
    assert (planned["windows"], again["objects"]["skipped"]) == (1, 1)


def test_the_help_of_the_task_option_names_every_task():
    words = cli("run", "--help").stdout.partition("--task TASK")[2].partition("--bands")[0]

    assert all(name in words for name in tasks.TASKS)


class NumpyRaster:
    def __init__(self, path):
        self._values = np.load(path)
        _, height, width = self._values.shape
        grid, dtype = GeoBox(width, height, None, None), self._values.dtype.name
        self.info = RasterMetadata(grid, dtype, (height, width), (None,), (1,), (0,), None, False)
        self.version = Version(self._values.nbytes, None)

    def read(self, rects, bands):
        return (Pixels(self._values[rect.within(self.info.grid.rect)]) for rect in rects)

    def cost(self, rects, bands):
        return ReadCost(0, 0)


def test_a_new_reader_serves_its_format_and_leaves_the_others(tmp_path, monkeypatch):
    def open_numpy(source):
        uri = source.fetched.asset.uri
        return NumpyRaster(uri) if uri.endswith(".npy") else None

    monkeypatch.setattr(readers, "READERS", (open_numpy, *readers.READERS))
    np.save(tmp_path / "a.npy", noise(1))
    (tmp_path / "b.tif").write_bytes(geotiff(noise(2)))

    rasterbatch.run(tmp_path, glob="*.*", out=tmp_path / "out", stats="max", processes=0)

    assert [row["max"] for row in rows(tmp_path / "out")] == [noise(1).max(), noise(2).max()]
