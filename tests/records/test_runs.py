import json
import subprocess
import sys

import numpy as np
import pytest

import rasterbatch
from rasterbatch import InputError
from tests.support.isolation import closed_address
from tests.support.rasters import geotiff, noise


@pytest.fixture
def source(bucket):
    bucket.put_many([f"ndvi/{day:02}.tif" for day in range(12)], geotiff(noise()))
    return bucket.uri("ndvi")


def test_a_version_1_record_opens_in_every_command(golden, invoke, tmp_path):
    shown = invoke("runs", "show", golden, "--json")

    assert json.loads(shown.stdout) == json.loads(golden.read_text())
    for words in (["show"], ["list"], ["metrics"], ["compare", golden]):
        assert invoke("runs", *words, golden).stdout
        assert json.loads(invoke("runs", *words, golden, "--json").stdout)
    assert invoke("runs", "report", golden, "--out", tmp_path / "r.html").exit_code == 0


def test_the_latest_of_many_records_costs_one_list_and_one_get(bucket, source):
    for _ in range(2):
        record = rasterbatch.run(source, out=bucket.uri("out"))
    bucket.clear_log()

    assert rasterbatch.show_run(bucket.uri("out")) == record
    assert [request.kind for request in bucket.log()] == ["list", "get"]


def test_the_s3_flags_say_where_the_records_are(bucket, golden, invoke, monkeypatch):
    bucket.put("out/_runs/1.json", golden)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{closed_address()}")

    shown = invoke("runs", "show", bucket.uri("out"), "--endpoint-url", bucket.endpoint)

    assert shown.exit_code == 0


def test_shards_add_up_to_what_the_server_counted(bucket, source, invoke, tmp_path):
    rasterbatch.run(source, out=tmp_path, shard=(0, 3))
    rasterbatch.run(source, out=tmp_path, shard=(2, 3))
    partial = rasterbatch.show_run(tmp_path)
    text = invoke("runs", "show", tmp_path).stdout
    rasterbatch.run(source, out=tmp_path, shard=(1, 3))
    total = rasterbatch.show_run(tmp_path)

    assert (partial["status"], partial["shards"]["absent"]) == ("unfinished", [1])
    assert ["1", "absent"] in [line.split() for line in text.splitlines()]
    assert (total["status"], total["rows"], total["objects"]["ok"]) == ("ok", 12, 12)
    assert total["requests"] == bucket.counts()
    assert total["timeline"][-1]["objects"] == 12


def test_only_the_latest_record_of_a_shard_counts(store_record, tmp_path):
    store_record(tmp_path, "2026-06-01T10:00:00+00:00", shard=[0, 2], status="ok", rows=1)
    store_record(tmp_path, "2026-06-01T10:00:04+00:00", shard=[1, 2], status="failed", rows=10)
    store_record(tmp_path, "2026-06-02T10:00:00+00:00", shard=[1, 2], status="ok", rows=100)

    total = rasterbatch.show_run(tmp_path)

    assert (total["status"], total["rows"]) == ("ok", 101)
    assert total["timings"]["wall_s"] == 20  # The night between them is not running time.


@pytest.mark.parametrize(
    ("filters", "days"),
    [
        ({}, "123"),
        ({"discovery": "manifest"}, "23"),
        ({"status": "ok"}, "13"),
        ({"since": "2026-06-02"}, "23"),
        ({"until": "2026-06-02"}, "12"),
        ({"discovery": "listing", "since": "2026-06-02"}, ""),
    ],
)
def test_list_filters_across_folders(store_record, tmp_path, filters, days):
    store_record(tmp_path / "b", "2026-06-01T12:00:00+00:00", "listing", status="ok")
    store_record(tmp_path / "a", "2026-06-02T12:00:00+00:00", "manifest", status="failed")
    store_record(tmp_path / "b", "2026-06-03T12:00:00+00:00", "manifest", status="ok")

    listed = rasterbatch.list_runs(tmp_path / "a", tmp_path / "b", **filters)

    assert "".join(run["run_id"][9] for run in listed) == days


def test_compare_shows_the_lists_that_a_manifest_saved(bucket, source, tmp_path):
    bucket.configure(page_size=4)
    first = rasterbatch.run(source, out=tmp_path / "a")
    before = bucket.counts()
    bucket.clear_log()
    rasterbatch.run(source, manifest=first["discovery"]["saved_listing"], out=tmp_path / "b")
    after = bucket.counts()

    saved = rasterbatch.compare_runs(tmp_path / "a", tmp_path / "b")["whole_run"]["saved"]

    assert saved["requests"] == {kind: before[kind] - after[kind] for kind in before}
    assert saved["requests"]["list"] >= 3
    assert saved["cost_usd"] > 0


def test_work_that_a_run_skipped_is_not_counted_as_saved(source, tmp_path):
    first = rasterbatch.run(source, out=tmp_path)
    rasterbatch.run(source, manifest=first["discovery"]["saved_listing"], out=tmp_path)

    comparison = rasterbatch.compare_runs(tmp_path)

    assert (comparison["same_work"], comparison["whole_run"]) == (False, None)
    assert comparison["discovery"]["saved"]["requests"]["get"] == 0
    assert "12 and 0 objects" in comparison["notes"][0]


def test_a_later_format_asks_for_an_upgrade(store_record, invoke, tmp_path):
    shown = invoke("runs", "show", store_record(tmp_path, format_version=2, requests=None))

    assert shown.exit_code == 2
    assert "upgrade rasterbatch" in shown.stderr


def test_keys_that_a_later_release_adds_are_kept(store_record, tmp_path):
    assert rasterbatch.show_run(store_record(tmp_path, novelty=1))["novelty"] == 1


@pytest.mark.parametrize(
    "changes",
    [{"requests": {}}, {"rows": "9"}, {"shard": [2, 2]}, {"status": []}, {"cost_usd": 1e999}],
)
def test_a_damaged_record_is_named_with_its_flaw(store_record, tmp_path, changes):
    file = store_record(tmp_path, **changes)

    with pytest.raises(InputError, match=rf"{file.name} is damaged.*record\.{next(iter(changes))}"):
        rasterbatch.show_run(tmp_path)


@pytest.mark.parametrize("data", [b"", b'{"format_version": 1, "run', b"[]", b"\xff\xfe\xfd"])
def test_one_damaged_record_does_not_hide_the_others(store_record, invoke, tmp_path, data):
    store_record(tmp_path).with_name("torn.json").write_bytes(data)

    listed = invoke("runs", "list", tmp_path, "--json")

    assert len(json.loads(listed.stdout)) == 1
    assert "torn.json is damaged" in listed.stderr


def test_a_folder_without_records_is_bad_input(tmp_path):
    with pytest.raises(InputError, match="holds no run record"):
        rasterbatch.list_runs(tmp_path)


def test_metrics_escape_their_labels_and_declare_each_name_once(store_record, tmp_path):
    folders = tmp_path / 'a"b\\c\nd', tmp_path / "plain"
    for folder in folders:
        store_record(folder, rows=7)

    lines = rasterbatch.run_metrics(*folders).splitlines()

    at = lines.index("# TYPE rasterbatch_run_rows gauge")
    assert lines[at + 1 : at + 3] == [
        rf'rasterbatch_run_rows{{folder="{tmp_path}/a\"b\\c\nd"}} 7',
        f'rasterbatch_run_rows{{folder="{tmp_path}/plain"}} 7',
    ]
    assert len(set(lines)) == len(lines)


def test_help_loads_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "rasterbatch", "runs", "show", "--help"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr

    loaded = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert not loaded & {"numpy", "pyarrow", "rasterio", "botocore", "jinja2"}


def test_a_record_replays_options_given_as_numpy_values_or_none(source, invoke, tmp_path):
    options = {"bands": np.array([1]), "seed": np.int64(3), "concurrency": None, "processes": 0}
    record = rasterbatch.run(source, out=tmp_path, **options)

    again = invoke("run", "--job", tmp_path / "_runs" / f"{record['run_id']}.json", "--json")

    assert again.exit_code == 0
    assert json.loads(again.stdout)["objects"]["skipped"] == 12


@pytest.mark.parametrize(
    ("paths", "days"),
    [
        (["manifest", "manifest", "manifest"], "23"),
        (["listing", "search", "search"], "23"),
        (["listing", "manifest", "manifest"], "13"),
        (["manifest", "search", "search"], "31"),
    ],
)
def test_one_folder_compares_its_pair_or_else_its_last_two_runs(
    store_record, tmp_path, paths, days
):
    for day, path in enumerate(paths, 1):
        store_record(tmp_path, f"2026-06-0{day}T12:00:00+00:00", path)

    comparison = rasterbatch.compare_runs(tmp_path)

    assert comparison["before"]["run_id"][9] + comparison["after"]["run_id"][9] == days


def test_different_shards_are_not_compared_with_each_other(store_record, tmp_path):
    for index in range(2):
        store_record(tmp_path, f"2026-06-0{index + 1}T12:00:00+00:00", shard=[index, 2])

    with pytest.raises(rasterbatch.InputError, match="does not hold two runs"):
        rasterbatch.compare_runs(tmp_path)


def test_the_unselected_objects_of_shards_add_up_but_their_windows_do_not(store_record, tmp_path):
    each = {"objects": 3, "windows": 2, "recomputed_objects": 1, "pruned": True}
    for index in range(2):
        started_at = f"2026-06-0{index + 1}T12:00:00+00:00"
        store_record(tmp_path, started_at, shard=[index, 2], unselected=each)

    total = rasterbatch.show_run(tmp_path)["unselected"]

    assert total == each | {"objects": 6, "recomputed_objects": 2}
