"""What a later run does to the rows of earlier ones, case by case."""

import json
from datetime import date

import pytest

import rasterbatch
from rasterbatch.commands import reading
from rasterbatch.output import writer
from rasterbatch_workers.storage import retry
from rasterbatch_workers.tasks import progress
from tests.support.kills import killed_after
from tests.support.rasters import cli, fields, geotiff, noise, rows, square
from tests.support.website import SECRET, website

A, B, C = square(0, 0, 4), square(8, 8, 4), square(16, 16, 4)
SCENES = {"template": "{date}_{asset}.tif", "processes": 0}


@pytest.fixture
def source(tmp_path):
    """Two days of scenes with three assets."""
    (folder := tmp_path / "in").mkdir()
    for seed, name in enumerate(
        f"2024-06-0{day}_{a}" for day in (1, 2) for a in ("blue", "nir", "red")
    ):
        (folder / f"{name}.tif").write_bytes(geotiff(noise(seed)))
    return folder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def clean(source, **job):
    rasterbatch.run(source, out=source.parent / "clean", overwrite=True, **job)
    return rows(source.parent / "clean")


def without_uri(found):
    return sorted(str(row | {"uri": None}) for row in found)


def test_a_new_formula_is_computed_without_the_others(source, out):
    job = SCENES | fields(a=A, b=B)
    rasterbatch.run(source, out=out, expr="d=nir-red", **job)
    both = {"expr": ["d=nir-red", "s=blue+red"]}

    added, again = (rasterbatch.run(source, out=out, **both, **job) for _ in range(2))

    assert (added["rows"], again["rows"]) == (4, 0)
    assert rows(out) == clean(source, **both, **job)


def test_a_formula_cannot_change_its_meaning(source, out):
    rasterbatch.run(source, out=out, expr="d=nir-red", **SCENES)

    with pytest.raises(rasterbatch.InputError, match="expr was"):
        rasterbatch.run(source, out=out, expr="d=red-nir", **SCENES)


def test_a_changed_scene_loses_the_rows_of_formulas_that_are_not_asked_for(source, out):
    rasterbatch.run(source, out=out, expr=["d=nir-red", "s=blue+red"], **SCENES)
    (source / "2024-06-01_red.tif").write_bytes(geotiff(noise(99)))

    rasterbatch.run(source, out=out, expr="d=nir-red", **SCENES)

    assert sorted((row["date"].day, row["band"]) for row in rows(out)) == [
        (1, "d"),
        (2, "d"),
        (2, "s"),
    ]


def test_a_redrawn_field_gets_the_formulas_that_each_remembered_scene_had(source, out):
    rasterbatch.run(source, out=out, expr="d=nir-red", end="2024-06-01", **SCENES, **fields(a=A))
    job = SCENES | fields(a=B) | {"expr": ["d=nir-red", "s=blue+red"]}

    record = rasterbatch.run(source, out=out, start="2024-06-02", **job)

    expected = [row for row in clean(source, **job) if (row["date"].day, row["band"]) != (1, "s")]
    assert without_uri(rows(out)) == without_uri(expected)
    assert record["unselected"]["recomputed_objects"] == 2


def test_a_new_field_is_computed_only_on_the_selected_scenes(source, out):
    job = SCENES | {"expr": "d=nir-red"}
    rasterbatch.run(source, out=out, end="2024-06-01", **job, **fields(a=A))

    rasterbatch.run(source, out=out, start="2024-06-02", **job, **fields(a=A, b=B))

    assert [(row["date"].day, row["id"]) for row in rows(out)] == [(1, "a"), (2, "a"), (2, "b")]


def test_a_withdrawn_object_is_no_failure_when_a_field_is_redrawn(source, out):
    job = SCENES | {"expr": "d=nir-red"}
    rasterbatch.run(source, out=out, **job, **fields(a=A, b=B))
    for path in source.glob("2024-06-01*"):
        path.unlink()

    first, second = (rasterbatch.run(source, out=out, **job, **fields(a=A, b=C)) for _ in range(2))

    assert [(row["date"].day, row["id"]) for row in rows(out)] == [(1, "a"), (2, "a"), (2, "b")]
    assert ("are gone" in str(first["warnings"]), second["warnings"]) == (True, [])


def test_unselected_rows_stay_are_counted_and_go_with_prune(source, out):
    rasterbatch.run(source, out=out, **SCENES, **fields(a=A, b=B, c=C))
    job = SCENES | fields(a=A, b=C) | {"start": "2024-06-02"}

    kept = rasterbatch.run(source, out=out, **job)
    assert len(rows(out)) == 18
    assert "3 object(s) and 1 field(s)" in cli("runs", "show", out).stdout
    pruned = rasterbatch.run(source, out=out, prune=True, **job | fields(a=A, b=B))

    assert (kept["unselected"]["pruned"], pruned["unselected"]["pruned"]) == (False, True)
    assert rows(out) == clean(source, **job | fields(a=A, b=B))


def test_a_day_without_scenes_is_ok_only_if_allowed_and_prunes_nothing(source, out):
    job = SCENES | fields(a=A) | {"start": "2024-07-01"}
    rasterbatch.run(source, out=out, allow_empty=True, **job)
    assert rows(out) == []
    rasterbatch.run(source, out=out, **SCENES, **fields(a=A))

    with pytest.raises(rasterbatch.InputError):
        rasterbatch.run(source, out=out, **job)
    record = rasterbatch.run(source, out=out, allow_empty=True, prune=True, **job)

    assert (record["status"], len(rows(out))) == ("ok", 6)


def test_with_row_numbers_for_ids_every_scene_follows_the_present_file(source, out):
    def numbered(**named):
        return SCENES | fields(**named) | {"id_column": None}

    rasterbatch.run(source, out=out, **numbered(a=A, b=B, c=C))

    for named in ({"c": C, "a": A}, {"b": B, "c": C, "a": A}):
        rasterbatch.run(source, out=out, start="2024-06-02", **numbered(**named))
        assert rows(out) == clean(source, **numbered(**named))


def test_fields_that_touch_nothing_replace_no_row(source, out):
    rasterbatch.run(source, out=out, **SCENES, **fields(a=A))
    before = rows(out)

    with pytest.raises(rasterbatch.InputError, match="no field touches"):
        rasterbatch.run(source, out=out, **SCENES, **fields(a=square(9000, 0, 4)))

    assert rows(out) == before
    assert rasterbatch.run(source, out=out, **SCENES, **fields(a=A))["rows"] == 0


def test_a_source_behind_a_link_is_the_same_source(source, out):
    job = SCENES | {"expr": "d=nir-red"}
    rasterbatch.run(source, out=out, **job)
    (link := source.parent / "link").symlink_to(source)

    record = rasterbatch.run(link, out=out, **job)

    assert (record["objects"]["skipped"], record["objects"]["ok"]) == (4, 0)
    assert rows(out) == clean(link, **job)


def test_a_late_asset_that_renames_its_scene_replaces_the_scenes_rows(source, out):
    job = SCENES | {"where": "red > 0"}
    rasterbatch.run(source, out=out, glob="*_{nir,red}.tif", **job)

    rasterbatch.run(source, out=out, **job)

    assert rows(out) == clean(source, **job)


def test_daily_manifests_may_reuse_the_name_of_a_scene(source, out):
    for day in (1, 2):
        assets = [
            {"uri": str(source / f"2024-06-0{day}_{asset}.tif"), "scene": "T33", "asset": asset}
            for asset in ("nir", "red")
        ]
        rasterbatch.run(manifest=assets, out=out, expr="d=nir-red")

    assert len(rows(out)) == 2


def test_a_column_becomes_text_when_a_later_manifest_needs_it(source, out):
    for day, tile in ((1, "12"), (2, "7A")):
        (manifest := source / "today.csv").write_text(
            f"uri,zone\n{source}/2024-06-0{day}_red.tif,{tile}\n"
        )
        rasterbatch.run(manifest=manifest, out=out)

    assert [row["zone"] for row in rows(out)] == ["12", "7A"]


def test_kept_columns_of_the_fields_follow_the_file(source, out):
    def with_crop(crop):
        job = fields(a=A)
        job["fields"][0]["properties"] |= {"Crop": crop, "date": "sown"}
        return SCENES | job | {"keep": "crop,date", "assets": "red"}

    rasterbatch.run(source, out=out, **with_crop("oats"))
    rasterbatch.run(source, out=out, start="2024-06-02", **with_crop("rye"))

    assert [(row["crop"], row["field_date"], row["date"]) for row in rows(out)] == [
        ("rye", "sown", date(2024, 6, day)) for day in (1, 2)
    ]


def test_a_signed_url_is_not_stored_and_is_not_read_again_unselected(source, out):
    with website(source) as site:
        names = (site.url("plain", f"2024-06-0{day}_red.tif") for day in (1, 2))
        urls = [f"{name}?X-Amz-Signature={SECRET}" for name in names]
        rasterbatch.run(manifest=urls[:1], out=out, **fields(a=A, b=B))
        record = rasterbatch.run(manifest=urls[1:], out=out, **fields(a=A, b=C))

    assert "not fully remembered" in str(record["warnings"])
    assert [row["id"] for row in rows(out)] == ["a", "a", "b"]
    for path in out.glob("_state/*.parquet"):
        assert SECRET not in str(rows(out, path))


def peak(window):
    return {"peak": float(window.pixels.max())}


@pytest.mark.parametrize("overwritten", [False, True])
def test_a_killed_unit_goes_on_from_its_last_slice_unless_its_object_changed(
    source, out, monkeypatch, overwritten
):
    monkeypatch.setattr(progress, "_LONGEST_SLICE_S", 0)
    monkeypatch.setattr(progress, "SLICE_S", 0)
    monkeypatch.setattr(reading, "_COMMIT_S", 0)
    monkeypatch.setattr(writer, "_WAITING_BYTES", 1)
    raster = source / "2024-06-01_red.tif"
    job = {"manifest": [str(raster)], "task": peak, "processes": 0}
    job |= fields(**{f"f{n}": square(n, n, 2) for n in range(8)})
    with killed_after(10):
        rasterbatch.run(out=out, **job)
    committed = len(rows(out))
    if overwritten:
        raster.write_bytes(geotiff(noise(99)))

    record = rasterbatch.run(out=out, **job)

    assert 0 < committed < 8
    assert record["rows"] == (8 if overwritten else 8 - committed)
    rasterbatch.run(out=source / "clean", **job)
    assert rows(out) == rows(source / "clean")


def test_a_put_that_lands_late_loses_no_row(bucket, monkeypatch):
    monkeypatch.setattr(retry, "STALL_TIMEOUT_S", 0.3)
    monkeypatch.setattr(writer, "_WAITING_BYTES", 1000)
    bucket.put_many([f"in/{number}.tif" for number in range(12)], geotiff(noise()))
    bucket.fault("stall", kind="put", key="out/results/*")
    job = {"source": bucket.uri("in"), "out": bucket.uri("out"), "concurrency": 1}
    rasterbatch.run(**job)
    puts = [r for r in bucket.log() if r.kind == "put" and r.key.startswith("out/results/")]

    # The file is still there, so the condition of the first attempt would fail if it landed now.
    assert puts[0].key in bucket.keys("out/results/")
    assert all("if-none-match" in map(str.lower, request.headers) for request in puts)
    assert len(rasterbatch.open_results(job["out"]).to_arrow()) == 12


def test_a_daily_run_costs_the_same_after_many_days(bucket):
    costs = []
    for day in range(24):
        bucket.put(f"in/{day}.tif", geotiff(noise(day)))
        job = fields(a=A, **{f"new{day}": square(day, 8, 2)})
        record = rasterbatch.run(
            manifest=[bucket.uri(f"in/{day}.tif")], out=bucket.uri("out"), **job
        )
        costs.append(sum(record["requests"].values()))

    assert sorted(costs[-8:])[-2] <= costs[1] + 1
    assert len(bucket.keys("out/results/")) <= 9
    assert len(bucket.keys("out/_state/")) <= 4
    assert json.loads(bucket.get("out/_state/job.json"))["format_version"] == 2
