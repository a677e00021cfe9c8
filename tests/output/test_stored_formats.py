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
