import json
from pathlib import Path

import pytest
import structlog
from click.testing import CliRunner

from rasterbatch.cli import cli as program
from rasterbatch.cli import flags
from tests.support.isolation import closed_address
from tests.support.rasters import cli, geotiff, noise, records, rows

BAD_FLAGS = """
--seed -1; --seed x; --start soon; --end 9999-12-31; --start 2024-02-01 --end 2024-01-01; --grid 0
--grid 8 --overlap 8; --overlap 2; --id-column x; --fields a --windows b; --inward-buffer 5
--rule middle; --task sum; --bands 0; --bands x; --stats average; --expr b1+1; --expr a=b1+
--where b1>; --scale nan; --nodata x; --concurrency 0; --processes -1; --memory lots; --memory 0
--reader fast; --cache s3://b/c; --cache-size -1; --max-requests 1.5; --max-cost -1; --prices x=1
--shard 2/2; --shard 1; --max-missing x; --task chips --stats mean; --require-manifest --bogus
"""
BAD_FILES = {
    'overwrite = "no"': "--overwrite",
    "glob = 5": "--glob",
    "shard = 3": "--shard",
    "task = 5": "--task",
    'manifest = ""': "--manifest",
    "concurency = 4": "did you mean concurrency",
    "seed = ": "job.toml",
    '{"seed": 1}': "no run record",
}


@pytest.fixture
def invoke(tmp_path, monkeypatch):
    """Run the command line in this process, in a folder with two rasters under `in`."""
    monkeypatch.chdir(tmp_path)
    # Both would change how the tests that follow import libraries.
    monkeypatch.setattr(flags, "import_arrow", lambda: None)
    monkeypatch.setattr(flags, "lean_imports", flags.contextlib.nullcontext)
    Path("in").mkdir()
    for name in "ab":
        Path(f"in/{name}.tif").write_bytes(geotiff(noise(shape=(2, 8, 8))))
    yield lambda line, **env: CliRunner().invoke(program, line, env=env, catch_exceptions=False)
    structlog.reset_defaults()


@pytest.mark.parametrize("bad", BAD_FLAGS.strip().replace("\n", "; ").split("; "))
def test_a_bad_option_exits_with_2_and_is_named(invoke, bad):
    result = invoke(f"run in --out out {bad}")

    assert result.exit_code == 2
    assert [word for word in bad.split() if word.startswith("--")][-1] in result.stderr
    assert not Path("out").exists()


@pytest.mark.parametrize("text", BAD_FILES)
def test_a_bad_job_file_exits_with_2_and_says_what_is_wrong(invoke, text):
    Path("job.toml").write_text(text)

    result = invoke("run in --out out --job job.toml")

    assert result.exit_code == 2
    assert BAD_FILES[text] in result.stderr


def test_flags_win_over_variables_and_variables_over_the_job_file(invoke):
    Path("jobs").mkdir()
    Path("jobs/job.toml").write_text(
        'source = "../in"\nout = "out"\nseed = 1\nbands = [1]\nstats = ["min"]\nraw = true'
    )

    invoke("run --job jobs/job.toml --seed 3 --no-raw", RASTERBATCH_SEED="2", RASTERBATCH_BANDS="2")

    [record] = records("jobs/out")
    assert record["seed"] == 3
    assert "raw" not in record["job"]
    assert {(row["band"], "min" in row, "max" in row) for row in rows("jobs/out")} == {
        ("b2", True, False)
    }


def test_a_record_launches_its_job_again(invoke):
    invoke("run in --out first --expr 'd=b1 - b2' --where 'b1 > 99' --grid 4 --scale 2 --seed 4")
    [record] = Path("first/_runs").glob("*.json")

    assert invoke(f"run --job {record} --out second").exit_code == 0
    assert rows("second") == rows("first") != []


def test_a_job_file_on_s3_is_read_from_the_endpoint_of_the_flag(invoke, bucket):
    job = bucket.put("job.toml", f'source = "{Path("in").resolve()}"')
    line = f"plan --list --job {job} --endpoint-url {bucket.endpoint}"

    result = invoke(line, AWS_ENDPOINT_URL=f"http://{closed_address()}")

    assert [json.loads(line)["windows"] for line in result.stdout.splitlines()] == [1, 1]


def test_the_results_folder_of_a_job_is_not_taken_for_a_manifest_to_write(invoke):
    invoke("manifest build in --out m.json")

    assert invoke("manifest reconcile --manifest m.json", RASTERBATCH_OUT="out").exit_code == 0


@pytest.mark.parametrize(
    ("line", "word"),
    [
        ("run in --out out", "2 ok"),
        ("plan in", "2 units"),
        ("plan in --list", "a.tif"),
        ("tune in --processes 0", "recommended"),
        ("manifest build in --out m.json", "level stat"),
    ],
)
def test_a_command_prints_text_or_one_json_document(invoke, line, word):
    assert word in invoke(line).stdout
    assert json.loads(invoke(f"{line} --json").stdout)


def test_off_a_terminal_a_failed_run_prints_its_record_and_logs_json_lines(tmp_path):
    (tmp_path / "a.tif").write_bytes(b"no raster")

    result = cli("run", tmp_path, "--out", tmp_path / "out", "--json")

    assert (result.returncode, json.loads(result.stdout)["status"]) == (1, "failed")
    events = [json.loads(line)["event"] for line in result.stderr.splitlines()]
    assert (events[0], events[-1]) == ("run_started", "command_failed")
