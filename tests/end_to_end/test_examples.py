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


def test_crop_monitoring_plots_the_same_season_by_listing_and_by_manifest(tmp_path):
    folder = tmp_path / "example-output/crop_monitoring"
    folder.mkdir(parents=True)
    (folder / "manifest.parquet").write_text("left by an earlier run")

    by_listing, by_manifest = run_example("crop_monitoring.py", tmp_path).split("By manifest")

    assert " 0 LIST" in by_manifest
    assert " 0 LIST" not in by_listing
    found = rows(folder / "by-manifest")
    assert found == rows(folder / "by-listing")
    assert any(row["valid_fraction"] < 0.5 for row in found)
    assert min(row["p10"] for row in found if row["count"]) > 0.1  # A cloud has an NDVI of 0.
    assert (folder / "ndvi.png").read_bytes().startswith(b"\x89PNG")


def test_productivity_zones_add_up_to_the_fields(tmp_path):
    _, *lines = run_example("productivity_zones.py", tmp_path).splitlines()

    hectares = [sum(map(float, line.split()[1:])) for line in lines]
    assert hectares == pytest.approx([5.3] * 4, abs=0.2)
