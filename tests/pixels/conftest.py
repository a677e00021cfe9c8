import pytest


@pytest.fixture(autouse=True)
def no_boto3_sessions(monkeypatch):
    """Spare the oracle the session that rasterio builds in nearly every call."""
    monkeypatch.setattr("rasterio.session.boto3", None)
