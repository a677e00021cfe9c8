"""A run that succeeds with little to show says why, and what to try."""

import pytest
from rasterio.transform import from_origin

import rasterbatch
from rasterbatch.commands import repeats
from tests.support.oracle import folder
from tests.support.rasters import NORTH, PIXEL, WEST, fields, geotiff, noise, square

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


def tile(col):
    return geotiff(noise(), transform=from_origin(WEST + col * PIXEL, NORTH, PIXEL, PIXEL))


def advice_for(tmp_path, columns, **job):
    """Return the warnings of a run on tiles that begin at these columns of pixels."""
    for name, col in columns.items():
        (path := tmp_path / "in" / f"{name}.tif").parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(tile(col))
    job = fields(inner=square(2, 2, 4), edge=square(30, 2, 4)) | job
    return rasterbatch.run(tmp_path / "in", out=tmp_path / "out", processes=0, **job)["warnings"]


@pytest.mark.parametrize(
    ("template", "columns"),
    [
        ("{tile}/{date}.tif", {"a/2025-04-01": 0, "b/2025-04-01": 32, "a/2025-04-02": 0}),
        ("{tile}/{date}/{asset}.tif", {"a/2025-04-01/red": 0, "b/2025-04-01/red": 32}),
        (
            "{id}/{date}_{n}.tif",
            {"edge/2025-04-01_a": 0, "edge/2025-04-01_b": 0, "inner/2025-04-01_a": 0},
        ),
    ],
)
def test_several_rows_for_a_field_and_day_point_to_per_day(tmp_path, template, columns):
    (warning,) = advice_for(tmp_path, columns, template=template)

    assert warning.startswith("at least 1 field(s), such as 'edge', got several rows")
    assert "--per day" in warning


def test_dates_in_a_manifest_show_repeated_rows_with_room_for_one_day(tmp_path, monkeypatch):
    monkeypatch.setattr(repeats, "_MOST_FLAGS", 1)
    times = {"a": "01T10:00", "b": "01T10:01", "c": "02T10:00", "d": "02T10:01"}
    manifest = [
        {"uri": str(tmp_path / f"in/{name}.tif"), "acquired": f"2025-04-{time}:00Z"}
        for name, time in times.items()
    ]

    (warning,) = advice_for(tmp_path, dict.fromkeys(times, 0), manifest=manifest)

    assert warning.startswith("at least 2 field(s)")


@pytest.mark.parametrize(
    ("template", "columns"),
    [
        ("{date}.tif", {"2025-04-01": 0, "2025-04-02": 32}),
        ("{tile}/{date}.tif", {"a/2025-04-01": -10, "b/2025-04-01": 25}),
        ("{date}/{asset}.tif", {"2025-04-01/red": 0, "2025-04-01/nir": 0}),
        ("{id}/{date}.tif", {"edge/2025-04-01": 0, "inner/2025-04-01": 0}),
        (None, {"april": 0, "may": 1}),
        (None, {"a/april": 0, "b/april": 32, "a/may": 0, "b/may": 32}),
    ],
)
def test_other_days_fields_assets_and_undated_series_get_no_advice(tmp_path, template, columns):
    assert advice_for(tmp_path, columns, template=template) == []


def test_a_field_on_several_undated_tiles_points_to_per_all(tmp_path):
    (warning,) = advice_for(tmp_path, {"west": 0, "east": 32})

    assert warning.startswith("1 field(s), such as 'edge',")
    assert "--per all" in warning
