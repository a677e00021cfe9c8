import csv
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.isolation import closed_address
from tests.support.rasters import rows

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_example(name, folder):
    """Return what an example prints, given settings that would each break it if they were used."""
    nowhere = f"http://{closed_address()}"
    settings = {"AWS_PROFILE": "absent", "AWS_ENDPOINT_URL_S3": nowhere, "http_proxy": nowhere}
    command, env = [sys.executable, EXAMPLES / name], os.environ | settings
    result = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def season(out):
    columns = ("id", "date", "crop", "count", "valid_fraction", "mean", "median", "std")
    return sorted(tuple(row[column] for column in columns) for row in rows(out))


def test_crop_monitoring_gives_the_same_season_by_search_listing_and_manifest(tmp_path):
    folder = tmp_path / "example-output/crop_monitoring"
    folder.mkdir(parents=True)
    (folder / "manifest.parquet").write_text("left by an earlier run")

    _, by_search, by_listing, by_manifest = run_example("crop_monitoring.py", tmp_path).split("By ")

    assert by_search.startswith("search: ok")
    assert " 0 LIST" in by_search
    assert " 0 LIST" in by_manifest
    assert " 0 LIST" not in by_listing
    assert season(folder / "by-search") == season(folder / "by-listing")
    assert season(folder / "by-search") == season(folder / "by-manifest")
    found = rows(folder / "by-search")
    assert len(found) == len({(row["id"], row["date"]) for row in found}) == 4 * 19
    assert any(row["valid_fraction"] < 0.5 for row in found)
    assert min(row["mean"] for row in found if row["count"]) > 0.1  # A cloud has an NDVI of 0.
    assert max(row["count"] for row in found if row["id"] == "Long Acre") == 30 * 100
    twins = {scene for row in found for scene in row["scenes"] if "33UUT_20250620" in scene}
    assert twins == {"S2A_33UUT_20250620_1_L2A"}
    table = list(csv.DictReader((folder / "ndvi.csv").read_text().splitlines()))
    assert sorted(row["crop"] for row in table) == ["barley", "beet", "maize", "wheat"]
    assert all(float(row["ndvi_mean_2025-06-20"]) > 0.3 for row in table)
    assert (folder / "ndvi.png").read_bytes().startswith(b"\x89PNG")


def test_productivity_zones_add_up_to_the_fields(tmp_path):
    _, *lines = run_example("productivity_zones.py", tmp_path).splitlines()

    hectares = [sum(map(float, line.split()[1:])) for line in lines]
    assert hectares == pytest.approx([5.3] * 4, abs=0.2)
