import json
from pathlib import Path

import pytest
import structlog
from click.testing import CliRunner

from rasterbatch.cli import cli


@pytest.fixture
def golden():
    """The path of a real run's record, which every later release must open. Never rewrite it."""
    return Path(__file__).with_name("golden") / "version-1.json"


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
