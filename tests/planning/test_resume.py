"""The same command on the same folder does only what is missing, failed, new or changed."""

import errno
import os
import shutil

import duckdb
import pandas as pd
import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

import rasterbatch
from rasterbatch.output import locks, writer
from tests.support.kills import killed_after
from tests.support.rasters import fields, geotiff, noise, records, rows, square

A, B, MOVED_B = square(0, 0, 4), square(8, 8, 4), square(16, 16, 4)
ELSEWHERE = square(5000, 0, 4)


@pytest.fixture
def archive(bucket):
    for number in range(4):
        bucket.put(f"in/2024-06-0{number + 1}.tif", geotiff(noise(number)))
    return bucket.uri("in")


def gets(bucket):
    return sorted(r.key for r in bucket.log() if r.kind == "get" and r.key.startswith("in/"))


def same_as_a_clean_run(out, source, **options):
    rasterbatch.run(source, out=out.parent / f"{out.name}-clean", overwrite=True, **options)
    return rows(out) == rows(out.parent / f"{out.name}-clean")


@pytest.mark.parametrize("remote", [False, True], ids=["local", "s3"])
def test_a_rerun_reads_only_new_changed_and_failed_objects(bucket, archive, tmp_path, remote):
    out = bucket.uri("out") if remote else tmp_path
    bucket.fault("denied", key="in/2024-06-02.tif")
    with pytest.raises(rasterbatch.RunFailed):
        rasterbatch.run(archive, out=out)
    bucket.put("in/2024-06-03.tif", geotiff(noise(30)))
    bucket.put("in/2024-06-05.tif", geotiff(noise(4)))
    bucket.clear_log()

    record = rasterbatch.run(archive, out=out)

    assert gets(bucket) == ["in/2024-06-02.tif", "in/2024-06-03.tif", "in/2024-06-05.tif"]
    assert (record["objects"]["ok"], record["objects"]["skipped"]) == (3, 2)
    for key in bucket.keys("out/"):
        (copy := tmp_path / key.removeprefix("out/")).parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(bucket.get(key))
    assert same_as_a_clean_run(tmp_path, archive)
    assert rows(tmp_path, "failures") == []


def test_which_inputs_are_selected_is_not_part_of_the_job(bucket, archive, tmp_path):
    dated = {"out": tmp_path, "template": "{date}.tif"}
    rasterbatch.run(archive, end="2024-06-02", **dated)
    bucket.clear_log()

    rasterbatch.run(archive, start="2024-06-02", end="2024-06-03", seed=7, reader="gdal", **dated)
    rasterbatch.run(archive, manifest=["2024-06-03.tif", "2024-06-04.tif"], **dated)

    assert gets(bucket) == ["in/2024-06-03.tif", "in/2024-06-04.tif"]
    assert [row["date"].day for row in rows(tmp_path)] == [1, 2, 3, 4]


def test_added_and_redrawn_fields_replace_only_their_own_rows(archive, tmp_path):
    rasterbatch.run(archive, out=tmp_path, **fields(a=A, b=B))

    record = rasterbatch.run(archive, out=tmp_path, **fields(a=A, b=MOVED_B, c=B))

    assert record["rows"] == 8
    assert same_as_a_clean_run(tmp_path, archive, **fields(a=A, b=MOVED_B, c=B))


def test_a_new_field_elsewhere_opens_nothing(bucket, archive, tmp_path):
    rasterbatch.run(archive, out=tmp_path, **fields(a=A, b=B))
    bucket.clear_log()

    record = rasterbatch.run(
        archive, out=tmp_path, **fields(a=A, b=square(5000, 0, 4), c=square(0, 5000, 4))
    )

    assert gets(bucket) == []
    assert {row["id"] for row in rows(tmp_path)} == {"a"}
    assert record["windows"]["untouched"] == 2
    assert [row["id"] for row in rows(tmp_path, "untouched_fields.parquet")] == ["b", "c"]


def test_a_field_whose_raster_failed_is_not_said_to_touch_none(bucket, tmp_path):
    bucket.put("a.tif", "not a raster")

    with pytest.raises(rasterbatch.RunFailed) as failure:
        rasterbatch.run(bucket.uri(), out=tmp_path, **fields(a=A))

    assert "touch no raster that could be read" in str(failure.value.record["warnings"])


# Shrinking a series of runs takes minutes.
@settings(
    max_examples=12,
    deadline=None,
    derandomize=True,
    database=None,
    phases=[Phase.explicit, Phase.generate],
)
@example([({"a": 0, "b": 0}, {"x": 1}), ({"a": 0}, {"x": 0}), ({"a": 0, "b": 0}, {"x": 0})])
@given(
    st.lists(
        st.tuples(
            st.dictionaries(st.sampled_from("abc"), st.integers(0, 2), min_size=1),
            st.dictionaries(st.sampled_from("xyz"), st.integers(0, 1), min_size=1),
        ),
        min_size=2,
        max_size=5,
    )
)
def test_any_series_of_runs_leaves_the_latest_row_of_each_pair_once(tmp_path_factory, series):
    folder, expected, versions = tmp_path_factory.mktemp("series"), {}, {}
    outlines, redrawn = {}, set()
    for places, objects in series:
        for name, version in objects.items():
            if versions.get(name) != version:
                (folder / f"{name}.tif").write_bytes(geotiff(noise(version)))
                versions[name] = version
        for field, place in places.items():
            is_redrawn = outlines.setdefault(field, place) != place
            outlines[field], redrawn = place, redrawn | ({field} if is_redrawn else set())
            for name in versions if field in redrawn else objects:
                pixels = noise(versions[name])[0, :4, place : place + 4]
                expected[str(folder / f"{name}.tif"), field] = pixels.mean()
        selected = fields(**{field: square(place, 0, 4) for field, place in places.items()})

        rasterbatch.run(folder, glob=f"[{''.join(objects)}].tif", out=folder / "out", **selected)

        found = [((row["uri"], row["id"]), row["mean"]) for row in rows(folder / "out")]
        assert found == sorted(expected.items())


def test_the_same_id_on_many_objects_is_replaced_per_object(archive, tmp_path):
    def windows(first_col, second_col):
        places = [("01", "a", first_col), ("01", "b", 0), ("02", "a", 0), ("02", "b", second_col)]
        return [
            {
                "uri": f"2024-06-{day}.tif",
                "id": name,
                "col_off": col,
                "row_off": 0,
                "width": 2,
                "height": 2,
            }
            for day, name, col in places
        ]

    rasterbatch.run(archive, out=tmp_path, windows=windows(0, 0))
    record = rasterbatch.run(archive, out=tmp_path, windows=windows(5, 9))

    assert (record["rows"], record["objects"]["unneeded"]) == (2, 2)
    assert same_as_a_clean_run(tmp_path, archive, windows=windows(5, 9))


def test_a_manifest_of_keys_cannot_show_change_until_verified(bucket, archive, tmp_path):
    keys = {"manifest": ["2024-06-01.tif", "2024-06-02.tif"]}
    rasterbatch.run(archive, out=tmp_path, **keys)
    bucket.put("in/2024-06-01.tif", geotiff(noise(10)))

    blind = rasterbatch.run(archive, out=tmp_path, **keys)
    checked = rasterbatch.run(archive, out=tmp_path, verify=True, **keys)

    assert (blind["objects"]["unchecked"], blind["requests"]["get"]) == (2, 0)
    assert [checked["objects"][name] for name in ("ok", "skipped", "unchecked")] == [1, 1, 0]
    assert same_as_a_clean_run(tmp_path, archive, **keys)


def test_a_different_job_is_refused_and_overwrite_removes_only_our_files(archive, tmp_path):
    rasterbatch.run(archive, out=tmp_path, stats="mean")
    theirs = [tmp_path / "notes.txt", tmp_path / "results" / "_mine.txt"]
    for path in theirs:
        path.write_text("keep")
    before = rows(tmp_path)

    with pytest.raises(rasterbatch.InputError, match=r"stats was .*--overwrite"):
        rasterbatch.run(archive, out=tmp_path, stats="max")
    with pytest.raises(rasterbatch.InputError, match="found no"):
        rasterbatch.run(f"{archive}/mistyped", out=tmp_path, stats="max", overwrite=True)
    assert rows(tmp_path) == before
    rasterbatch.run(archive, out=tmp_path, stats="max", overwrite=True)

    assert all(path.exists() for path in theirs)
    assert [list(row)[3:] for row in rows(tmp_path)] == [["count", "max", "valid_fraction"]] * 4
    assert [record["status"] for record in records(tmp_path)] == ["ok", "error", "error", "ok"]


def test_a_deleted_results_file_is_computed_again(archive, tmp_path):
    rasterbatch.run(archive, out=tmp_path)
    next((tmp_path / "results").iterdir()).unlink()

    assert rasterbatch.run(archive, out=tmp_path)["objects"]["ok"] == 4
    assert len(rows(tmp_path)) == 4


def test_results_of_runs_with_different_columns_read_as_one_dataset(archive, tmp_path):
    rasterbatch.run(archive, out=tmp_path, manifest=["2024-06-01.tif"])
    rasterbatch.run(archive, out=tmp_path, manifest=[{"uri": "2024-06-02.tif", "cloud": 0.5}])

    by_duckdb = duckdb.sql(
        f"select cloud from '{tmp_path}/results/*.parquet' order by uri"
    ).fetchall()
    assert by_duckdb == [(None,), (0.5,)]
    assert pd.read_parquet(tmp_path / "results")["cloud"].count() == 1


def test_many_commits_leave_few_files_and_replace_none(bucket, monkeypatch):
    monkeypatch.setattr(writer, "_WAITING_BYTES", 1000)
    bucket.put_many([f"in/{number}.tif" for number in range(60)], geotiff(noise()))

    record = rasterbatch.run(bucket.uri("in"), out=bucket.uri("out"), concurrency=2)

    written = [r.key for r in bucket.log() if r.kind == "put" and r.key.startswith("out/results/")]
    assert len(set(written)) == len(written) >= 30
    assert len(bucket.keys("out/results/")) < 10  # The last commits are merged by the next run.
    assert record["rows"] == 60


@pytest.mark.parametrize("task", ["stats", "chips"])
def test_a_kill_before_any_one_write_is_made_good_by_the_next_run(archive, tmp_path, task):
    start, out, job = tmp_path / "start", tmp_path / "out", fields(a=A, b=ELSEWHERE, c=MOVED_B)
    rasterbatch.run(archive, out=out, task=task, glob="*0[12].tif", **fields(a=A, b=B, c=B))
    shutil.copytree(out, start)
    rasterbatch.run(archive, out=out, task=task, overwrite=True, **job)
    expected = rows(out), sorted(out.glob("chips/*"))

    for writes in range(100):
        shutil.rmtree(out)
        shutil.copytree(start, out)
        with killed_after(writes) as outcome:
            rasterbatch.run(archive, out=out, task=task, **job)
        if not outcome.killed:
            break
        rasterbatch.run(archive, out=out, task=task, **job)
        assert (rows(out), sorted(out.glob("chips/*"))) == expected, writes
    assert 8 < writes < 99


def test_a_full_disk_is_a_clear_error_and_loses_nothing(archive, tmp_path, monkeypatch):
    rasterbatch.run(archive, out=tmp_path, glob="*01.tif")
    before, sync = rows(tmp_path), os.fsync

    def full_under_results(descriptor):
        if any(
            os.path.samestat(os.fstat(descriptor), f.stat())
            for f in (tmp_path / "results").iterdir()
        ):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full_under_results)
        with pytest.raises(rasterbatch.OutputError, match="No space left"):
            rasterbatch.run(archive, out=tmp_path)

    assert rows(tmp_path) == before
    rasterbatch.run(archive, out=tmp_path)
    assert same_as_a_clean_run(tmp_path, archive)


@pytest.mark.parametrize("remote", [False, True], ids=["local", "s3"])
@pytest.mark.parametrize(("first", "second"), [(None, None), ("0/2", "0/2"), ("0/2", None)])
def test_a_second_run_on_a_busy_folder_is_refused(bucket, archive, tmp_path, remote, first, second):
    out, refusals = bucket.uri("out") if remote else tmp_path, []
    bucket.put_many([f"in/{number}.tif" for number in range(8)], geotiff(noise()))

    def start_another(window):
        if not refusals:
            with pytest.raises(rasterbatch.InputError) as refusal:
                rasterbatch.run(archive, out=out, shard=second)
            refusals.append(str(refusal.value))
        return {"one": 1}

    rasterbatch.run(archive, out=out, task=start_another, processes=0, concurrency=1, shard=first)

    assert "another run is writing" in refusals[0]


def test_the_lease_of_a_silent_machine_is_taken_over(bucket, archive, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_S", 0.3)
    bucket.put("out/_state/locks/0-of-1", '{"machine": "elsewhere", "pid": 1, "started_at": 1}')

    assert rasterbatch.run(archive, out=bucket.uri("out"))["objects"]["ok"] == 4
    assert bucket.keys("out/_state/locks") == []


def test_a_run_that_has_lost_its_lease_commits_nothing_more(bucket, archive, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_S", 0.0)

    def usurp(window):
        bucket.put("out/_state/locks/0-of-1", "{}")
        return {"one": 1}

    with pytest.raises(rasterbatch.OutputError, match="taken over"):
        rasterbatch.run(archive, out=bucket.uri("out"), task=usurp, processes=0)

    assert bucket.keys("out/results") == []
    assert bucket.get("out/_state/locks/0-of-1") == b"{}"


@pytest.mark.parametrize("remote", [False, True], ids=["local", "s3"])
def test_shards_share_a_folder_even_when_their_number_changes(bucket, tmp_path, remote):
    from concurrent.futures import ThreadPoolExecutor

    out = bucket.uri("out") if remote else tmp_path

    def run_all(count):
        def run_one(index):
            return rasterbatch.run(bucket.uri("in"), out=out, shard=(index, count))["objects"]["ok"]

        with ThreadPoolExecutor(count) as pool:
            return sum(pool.map(run_one, range(count)))

    bucket.put_many([f"in/{number}.tif" for number in range(24)], geotiff(noise(1)))
    assert run_all(3) == 24
    bucket.put_many([f"in/{number}.tif" for number in range(12)], geotiff(noise(2)))
    assert run_all(2) == 12

    for key in bucket.keys("out/results"):
        (copy := tmp_path / key.removeprefix("out/")).parent.mkdir(exist_ok=True)
        copy.write_bytes(bucket.get(key))
    assert same_as_a_clean_run(tmp_path, bucket.uri("in"))


def test_only_a_completed_run_leaves_a_manifest_of_its_outputs(bucket, archive, tmp_path):
    manifest = tmp_path / "_manifests" / "outputs.parquet"
    rasterbatch.run(archive, out=tmp_path)
    assert manifest.exists()
    bucket.put("in/bad.tif", b"not a raster")

    with pytest.raises(rasterbatch.RunFailed):
        rasterbatch.run(archive, out=tmp_path)

    assert not manifest.exists()


def test_rows_come_back_after_a_run_whose_fields_touched_nothing(bucket, archive, tmp_path):
    rasterbatch.run(archive, out=tmp_path, **fields(a=A))
    bucket.put("in/2024-06-05.tif", geotiff(noise(4)))
    with pytest.raises(rasterbatch.InputError, match="no field touches"):
        rasterbatch.run(archive, out=tmp_path, **fields(a=square(5000, 0, 4)))

    rasterbatch.run(archive, out=tmp_path, **fields(a=A))

    assert same_as_a_clean_run(tmp_path, archive, **fields(a=A))


@pytest.mark.parametrize("asset", ["nir", "red"])
def test_a_window_is_replaced_whichever_asset_of_its_scene_it_names(bucket, tmp_path, asset):
    def job(**widths):
        rectangle = {"id": "w", "col_off": 0, "row_off": 0, "height": 4}
        windows = [rectangle | {"uri": f"{s}_{asset}.tif", "width": w} for s, w in widths.items()]
        return {"template": "{name}_{asset}.tif", "expr": "d=nir-red", "windows": windows}

    for seed, name in enumerate(f"{s}_{band}" for s in "abcd" for band in ("nir", "red")):
        bucket.put(f"in/{name}.tif", geotiff(noise(seed)))
    rasterbatch.run(bucket.uri("in"), out=tmp_path, **job(a=4, b=4, c=4, d=4))
    bucket.put("in/b_red.tif", geotiff(noise(30)))

    rasterbatch.run(bucket.uri("in"), out=tmp_path, **job(a=5, b=4, c=4))

    assert same_as_a_clean_run(tmp_path, bucket.uri("in"), **job(a=5, b=4, c=4, d=4))


@pytest.mark.parametrize("name", ["entries-*", "job.json"])
def test_results_whose_ledger_is_gone_are_not_repeated(archive, tmp_path, name):
    rasterbatch.run(archive, out=tmp_path)
    (lost,) = tmp_path.glob(f"_state/{name}")
    lost.unlink()

    with pytest.raises(rasterbatch.InputError, match=r"would be repeated.*--overwrite"):
        rasterbatch.run(archive, out=tmp_path)
    rasterbatch.run(archive, out=tmp_path, overwrite=True)

    assert same_as_a_clean_run(tmp_path, archive)


def test_rows_whose_set_of_windows_is_gone_are_replaced(archive, tmp_path):
    rasterbatch.run(archive, out=tmp_path, **fields(a=A))
    rasterbatch.run(archive, out=tmp_path, **fields(a=A, b=B))
    (tmp_path / "_state" / "windows.parquet").unlink()

    rasterbatch.run(archive, out=tmp_path, **fields(a=A, b=B))

    assert same_as_a_clean_run(tmp_path, archive, **fields(a=A, b=B))
