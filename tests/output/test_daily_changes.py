"""Any series of changes, kills and shard counts leaves the rows of a clean run."""

import os
import random

import pytest

import rasterbatch
from rasterbatch.commands import reading
from rasterbatch.output import merging
from tests.output.archives import Archive
from tests.support.kills import killed_after
from tests.support.rasters import rows

FORMULAS = [{"d": "nir-red"}, {"d": "nir-red", "s": "blue+red"}]
SEEDS = range(int(os.environ.get("RASTERBATCH_TEST_SEEDS", "6")))
DAYS = 6


@pytest.fixture(autouse=True)
def frequent_merges(monkeypatch):
    monkeypatch.setattr(merging, "_FILES_PER_MERGE", 2)
    monkeypatch.setattr(reading, "_COMMIT_S", 0)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def run_with_kills_and_shards(chance, out, job):
    """Run the job to its end, perhaps after a killed attempt with another number of shards."""
    if chance.random() < 0.5:
        count = chance.choice([1, 1, 2, 3])
        with killed_after(chance.randrange(2, 14)):
            rasterbatch.run(out=out, shard=(chance.randrange(count), count), **job)
        if (out / "_state" / "job.json").exists():
            shown = rasterbatch.open_results(out).to_arrow()
            names = [name for name in ("scene", "date", "id", "band") if name in shown.column_names]
            assert len(shown.group_by(names).aggregate([])) == len(shown) or not names
    count = chance.choice([1, 1, 2, 3])
    for index in chance.sample(range(count), count):
        rasterbatch.run(out=out, shard=(index, count), **job)


def clean_rows(folder, job):
    rasterbatch.run(out=folder, overwrite=True, **job)
    return rows(folder)


def by_place(found, *, scenes=None, ids=None):
    """Return the rows by scene, field and band, each of which must have only one."""
    chosen = [r for r in found if r["scene"] in (scenes or [r["scene"]]) and r["id"] in ids]
    places = {(row["scene"], row["id"], row["band"]): row for row in chosen}
    assert len(places) == len(chosen)
    return places


@pytest.mark.parametrize("seed", SEEDS)
def test_every_run_leaves_a_clean_runs_rows_and_no_old_outline(tmp_path, seed):
    chance, out, clean = random.Random(seed), tmp_path / "out", tmp_path / "clean"
    archive = Archive(tmp_path, chance, with_footprints=seed % 2 == 0)
    archive.start()
    second_formula_from, remembered, before = chance.randrange(DAYS), set(), {}
    for day in range(DAYS):
        task = {"expr": FORMULAS[day >= second_formula_from], "stats": "mean", "keep": "cloud"}
        selected = chance.choice([set(archive.scenes), {"s0"}, set()]) | archive.changed
        selected, archive.changed = selected or {"s0"}, set()
        prune = chance.random() < 0.15
        remembered = selected if prune else remembered | selected

        run_with_kills_and_shards(chance, out, archive.job(selected) | task | {"prune": prune})

        present, expected = archive.outlines, clean_rows(clean, archive.job(selected) | task)
        found = rows(out)
        assert by_place(found, scenes=selected, ids=present) == by_place(expected, ids=present)
        if prune:
            assert found == expected
        now = by_place(found, ids=[*present, *archive.removed])
        with_footprints, possible = (
            by_place(
                clean_rows(clean, archive.job(remembered, with_footprints=on) | task), ids=present
            )
            for on in (True, False)
        )
        for place, row in by_place(found, ids=present).items():
            # A unit is named by its first asset, which depends on the formulas that selected it.
            assert row | {"uri": None} == possible[place] | {"uri": None}
        kept = {place for place in before if place in with_footprints}
        assert kept <= now.keys()
        before = now
        archive.change()


@pytest.mark.parametrize("seed", SEEDS)
def test_daily_runs_by_period_equal_one_clean_run(tmp_path, seed):
    chance, out, clean = random.Random(seed), tmp_path / "out", tmp_path / "clean"
    archive = Archive(tmp_path, chance, with_footprints=seed % 2 == 0)
    archive.start()
    task = {"expr": FORMULAS[0], "stats": "mean,median", "keep": "cloud", "start": "2024-06-01"}
    task["per"], remembered, before = ("day", "2d", "all")[seed % 3], set(), {}

    def by_period(found):
        places = {(row["id"], row["date"]): row for row in found}
        assert len(places) == len(found)
        return {place: row for place, row in places.items() if row["id"] in archive.outlines}

    for _ in range(DAYS):
        selected = chance.choice([set(archive.scenes), set(), set()]) | archive.changed or {"s0"}
        prune, archive.changed = chance.random() < 0.15, set()
        remembered = selected if prune else remembered | selected

        run_with_kills_and_shards(chance, out, archive.job(selected) | task | {"prune": prune})

        now, expected = (
            by_period(rows(out)),
            by_period(clean_rows(clean, archive.job(remembered) | task)),
        )
        assert now == {place: expected.get(place) for place in now}
        # Only a new field may lack rows, and only in the periods that the run did not select.
        periods = {row["date"] for row in clean_rows(clean, archive.job(selected) | task)}
        assert {place for place in expected if place[1] in periods or place in before} <= now.keys()
        assert not prune or len(rows(out)) == len(expected)
        before = now
        archive.change()
