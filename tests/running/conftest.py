import pytest

from rasterbatch_workers.storage import retry


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    """Shorten the retry policy's waits for workers in this process; attempts stay as they are."""
    monkeypatch.setattr(retry, "_FIRST_DELAY_S", 0.002)
    monkeypatch.setattr(retry, "_MAX_DELAY_S", 0.02)
