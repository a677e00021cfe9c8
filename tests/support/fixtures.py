"""Fixtures that several folders of tests use. Each conftest.py imports those that it wants."""

import json
from pathlib import Path

import pytest
import structlog
from click.testing import CliRunner

from rasterbatch.cli import cli
from rasterbatch_workers.storage import retry


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    """Shorten the retry policy's waits for workers in this process; attempts stay as they are."""
    monkeypatch.setattr(retry, "_FIRST_DELAY_S", 0.002)
    monkeypatch.setattr(retry, "_MAX_DELAY_S", 0.02)


@pytest.fixture(autouse=True)
def no_boto3_sessions(monkeypatch):
    """Spare the oracle the session that rasterio builds in nearly every call."""
    monkeypatch.setattr("rasterio.session.boto3", None)


@pytest.fixture
def golden():
    """The path of a real run's record, which every later release must open. Never rewrite it."""
    return Path(__file__).parents[1] / "records" / "golden" / "version-1.json"


@pytest.fixture
def store_record(golden):
    """A function that stores a changed copy of the golden record in an output folder."""

    def store(folder, started_at="2026-06-01T12:00:00+00:00", path="listing", **changes):
        record = json.loads(golden.read_text())
        record["timings"] |= {"started_at": started_at, "wall_s": 10}
        record["discovery"]["path"] = path
        file = folder / "_runs" / f"{started_at[:19].replace(':', '')}.json"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(record | {"run_id": file.stem} | changes))
        return file

    return store


@pytest.fixture
def invoke():
    """A function that runs the command line in this process."""
    yield lambda *words: CliRunner().invoke(cli, list(map(str, words)), catch_exceptions=False)
    structlog.reset_defaults()
