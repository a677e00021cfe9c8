"""A run that succeeds with little to show says why, and what to try."""

import pytest

import rasterbatch
from tests.support.oracle import folder
from tests.support.rasters import fields, geotiff, noise, square

TINY = fields(a=square(1, 1, 0.3), b=square(5, 5, 0.3), c=square(9, 9, 4))


def warnings_of(tmp_path, **job):
    source = folder(tmp_path, a=geotiff(noise()))
    return rasterbatch.run(source, out=tmp_path / "out", processes=0, **job)["warnings"]


@pytest.mark.parametrize("task", ["stats", "chips", lambda window: None])
@pytest.mark.parametrize(
    ("job", "advice"), [(TINY, "--rule all-touched"), ({"where": "b1 < 0"}, "--where 'b1 < 0'")]
)
def test_results_that_are_mostly_empty_are_explained(tmp_path, task, job, advice):
    (warning,) = warnings_of(tmp_path, task=task, **job)

    assert advice in warning


def test_results_that_mostly_have_pixels_get_no_warning(tmp_path):
    assert warnings_of(tmp_path, rule="all-touched", **TINY) == []


def test_ids_that_repeat_are_named(tmp_path):
    job = fields(a=square(1, 1, 3), b=square(5, 5, 3))
    job["fields"].append(job["fields"][1])

    (warning,) = warnings_of(tmp_path, **job)

    assert warning.startswith("1 id(s) repeat, such as 'b'")
    assert "--id-column" in warning
