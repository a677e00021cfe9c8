import json
import tomllib

import pytest

import rasterbatch
from rasterbatch.commands.trials import doubt_about
from tests.support.fixtures import invoke  # noqa: F401
from tests.support.rasters import cli, geotiff, noise


@pytest.fixture
def source(bucket):
    bucket.put_many([f"in/{number % 5}/{number}.tif" for number in range(100)], geotiff(noise()))
    return bucket.uri("in")


def reads(bucket):
    return [request.key for request in bucket.log() if request.key.endswith(".tif")]


def test_tuning_reads_the_start_of_the_seeded_order_once_and_writes_nothing(bucket, source):
    order = [unit["uri"] for unit in rasterbatch.list_units(source, seed=3)]

    tuning = rasterbatch.tune(source, seed=3, sample=30, processes=0, out=bucket.uri("out"))

    assert 0 < tuning["sampled_units"] <= 30
    assert sorted(map(bucket.uri, reads(bucket))) == sorted(order[: tuning["sampled_units"]])
    assert sum(tuning["requests"].values()) == len(bucket.log()) - 1
    assert not bucket.keys("out")


def test_a_slow_store_is_named_as_latency(bucket, source):
    bucket.configure(latency_s=0.5)

    tuning = rasterbatch.tune(source, sample=20, processes=0)

    assert tuning["bottleneck"] == "latency"


def test_slowdown_answers_are_named_as_throttling(bucket, source):
    bucket.fault("slowdown", skip=6, times=2)

    assert rasterbatch.tune(source, sample=24, processes=0)["bottleneck"] == "throttling"


def test_a_sample_that_cannot_be_read_says_why(bucket, source):
    bucket.fault("denied", times=None)

    with pytest.raises(rasterbatch.RunFailed, match="denied"):
        rasterbatch.tune(source, sample=3, processes=0)


def test_saving_keeps_the_rest_of_the_job_file(source, tmp_path):
    job = tmp_path / "job.toml"
    job.write_text(f'# Ours.\nsource = "{source}"\n')

    result = cli("tune", "--job", job, "--save", job, "--sample", 40, "--json")

    recommended = json.loads(result.stdout)["recommended"]
    assert tomllib.loads(job.read_text()) == {"source": source, **recommended}
    assert recommended.keys() == {"processes", "concurrency"}
    assert job.read_text().startswith("# Ours.")


@pytest.mark.parametrize(
    ("options", "remedy"),
    [(["--sample", 3], "--sample 100"), (["--glob", "0/1*.tif"], "keep the default settings")],
)
def test_a_sample_that_is_too_small_is_named_with_a_remedy(source, invoke, options, remedy):  # noqa: F811
    text = invoke("tune", source, "--processes", 0, *options).stdout

    assert "the sample was too small" in text
    assert remedy in text


def test_only_long_trials_that_found_the_limit_are_trusted():
    steady = {"processes": 1, "concurrency": 8, "units": 400, "units_per_s": 200}
    steady |= {"requests": 400, "throttles": 0}

    assert doubt_about([steady], cut_short={2}) is None
    assert "ran out" in doubt_about([steady], cut_short={1})
    assert "too short" in doubt_about([steady | {"units": 20}], cut_short=())
