"""Options and patterns that are very long, deep or large end with a short message."""

import numpy as np
import pytest

import rasterbatch
from rasterbatch.execution import resources
from rasterbatch.job import Capacity
from rasterbatch_workers.core.errors import InputError
from tests.inputs.loading import saved
from tests.support.rasters import geotiff

FOLDER = "a" * 100


@pytest.fixture
def source(tmp_path):
    (tmp_path / FOLDER).mkdir()
    saved(tmp_path / FOLDER / "2024-06-01.tif", geotiff(np.ones((1, 4, 4), "uint8")))
    return tmp_path


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"glob": "{a," * 600 + "*" + "}" * 600}, "nest deeper than the limit of 10"),
        ({"glob": "?" * 60_000}, "more than the limit of 16,384"),
        ({"glob": "a" * 2000}, "longer than the limit of 1,024"),
        ({"glob": "*a" * 65}, "limit of 64 wildcards"),
        ({"glob": "{a,b}" * 10 + "c" * 500}, "pass the limit of 200,000"),
        ({"template": "{p}{q}{r}{s}{t}{p}{q}{r}{s}{t}b/*.tif"}, "in too many ways"),
        ({"stats": "p" + "9" * 5000}, "unknown statistic"),
        ({"expr": "x=" + "(" * 900 + "b1" + ")" * 900}, "--expr"),
        ({"assets": "a" * 9000}, "limit of 255 characters"),
        ({"bands": range(1, 10**12)}, "limit of 4,096 items"),
        ({"bands": [[1]]}, "no list or table inside another"),
        ({"bands": [2**40]}, "at most 65,535"),
        ({"seed": 10**5000}, "more than 300 digits"),
        ({"grid": 2**63 - 1}, "at most 2,147,483,647"),
        ({"processes": 10**6}, "at most 1,024"),
        ({"cache_size": "9999999999TB"}, "--cache-size must be at most"),
        ({"prices": "get=1e308"}, "--prices must be at most"),
        ({"cache": "c" * 300}, "too long for a path"),
        ({"glob": "\udcff.tif"}, "not UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_an_oversized_value_is_refused_briefly(source, options, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        list(rasterbatch.list_units(source, **options))

    assert len(str(refusal.value)) < 1000


@pytest.mark.parametrize(
    "options",
    [
        {"glob": "**/" * 500 + "*.tif"},
        {"glob": "{" + ",".join([*(f"T{n:05}" for n in range(1500)), FOLDER]) + "}/*.tif"},
        {"template": "".join(f"{{c{n}}}a" for n in range(40)) + "/*.tif"},
        {"template": "*/{date}.tif", "start": "0001-01-01", "end": "9999-12-30"},
    ],
    ids=["folders", "alternatives", "captures", "dates"],
)
def test_a_large_value_within_the_limits_selects_its_objects(source, options):
    assert len(list(rasterbatch.list_units(source, **options))) == 1


def test_more_processes_than_the_machine_can_hold_are_refused(monkeypatch):
    monkeypatch.setattr(resources, "default_memory_bytes", lambda: 2**32)
    capacity = Capacity(concurrency=None, processes=200, memory_bytes=None, dask=None)

    with pytest.raises(InputError, match="use fewer --processes"):
        resources.divide(capacity, wanted_processes=1, cores=2, used_bytes=0)
