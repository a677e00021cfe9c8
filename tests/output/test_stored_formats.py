"""Output folders of released format versions, which every later release must resume."""

import shutil
from pathlib import Path

import pytest

import rasterbatch
from tests.support.rasters import fields, rows, square

GOLDEN = Path(__file__).parent / "golden"
JOB = fields(one=square(0, 0, 2), two=square(4, 4, 2))


@pytest.fixture
def source(make_bucket):
    bucket = make_bucket("golden")
    bucket.put_many(["a.tif", "b.tif"], GOLDEN / "raster.tif")
    return bucket.uri()


def test_a_version_1_folder_is_resumed(source, tmp_path):
    out = shutil.copytree(GOLDEN / "output-v1", tmp_path / "out")
    redrawn = fields(one=square(0, 0, 2), two=square(4, 4, 3))

    unchanged = rasterbatch.run(source, out=out, **JOB)
    changed = rasterbatch.run(source, out=out, **redrawn)

    assert (unchanged["objects"]["skipped"], changed["rows"]) == (2, 2)
    assert [(row["id"], row["count"]) for row in rows(out)] == [("one", 4), ("two", 9)] * 2


def test_a_folder_of_a_later_release_is_left_alone(source, tmp_path):
    out = shutil.copytree(GOLDEN / "output-v1", tmp_path / "out")
    (out / "_state" / "job.json").write_text('{"format_version": 3}')

    with pytest.raises(rasterbatch.InputError, match="later release"):
        rasterbatch.run(source, out=out, **JOB)

    assert rows(out) == rows(GOLDEN / "output-v1")


SCENES = {"template": "{date}_{asset}.tif", "expr": "twice=red+nir", "stats": "mean"}


@pytest.fixture
def scenes(make_bucket):
    bucket = make_bucket("golden")
    bucket.put_many(
        [f"2024-06-0{d}_{a}.tif" for d in (1, 2) for a in ("nir", "red")], GOLDEN / "raster.tif"
    )
    return bucket


def test_a_killed_version_1_folder_is_migrated_without_reading_a_raster(scenes, tmp_path):
    """Its second run had redrawn a field, and was killed before it dropped the old rows."""
    out = shutil.copytree(GOLDEN / "output-v1-killed", tmp_path / "out")
    job = SCENES | fields(one=square(0, 0, 2), two=square(4, 4, 3))
    assert (len(rows(out)), len(rasterbatch.open_results(out).to_arrow())) == (6, 4)

    record = rasterbatch.run(scenes.uri(), out=out, **job)

    assert (record["objects"]["skipped"], scenes.counts()["get"]) == (4, 0)
    assert not list(out.glob("_state/*/*.parquet"))
    # Having been selected, the scenes are now remembered in full.
    job |= fields(one=square(1, 1, 4), two=square(4, 4, 3))
    rasterbatch.run(scenes.uri(), out=out, start="2024-06-02", **job)
    rasterbatch.run(scenes.uri(), out=tmp_path / "clean", **job)
    assert rows(out) == rows(tmp_path / "clean")
