"""Fixtures for every test. Importing this module cuts the process off from real clouds."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.bucket import Bucket, S3Server, scripted_s3
from tests.support.isolation import isolate
from tests.support.minio import Minio, minio_server

# The imports above load no cloud client, so none has read its settings yet.
isolate()


@pytest.fixture(scope="session")
def s3_server() -> Iterator[S3Server]:
    with scripted_s3() as server:
        yield server


@pytest.fixture
def make_bucket(
    s3_server: S3Server, monkeypatch: pytest.MonkeyPatch
) -> Iterator[Callable[..., Bucket]]:
    """A function that returns a new, empty bucket on the scripted server."""
    # GDAL's own endpoint stays closed, so a read works only if rasterbatch configures GDAL.
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_server.endpoint)
    with ExitStack() as stack:
        yield lambda name=None: stack.enter_context(s3_server.bucket(name))


@pytest.fixture
def bucket(make_bucket: Callable[..., Bucket]) -> Bucket:
    return make_bucket()


@pytest.fixture(scope="session")
def minio(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Minio]:
    if not shutil.which("minio"):
        pytest.skip("minio is not on PATH")
    with minio_server(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture(scope="session")
def shared_data() -> Path:
    """The folder of rasters, fields and manifests that other people made."""
    default = Path(__file__).resolve().parents[2] / "shared" / "data"
    folder = Path(os.environ.get("RASTERBATCH_TEST_DATA", default))
    if not folder.is_dir():
        pytest.skip(f"{folder} does not exist; set RASTERBATCH_TEST_DATA")
    return folder.resolve()
