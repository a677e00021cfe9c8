"""MinIO on loopback: an S3 that other people wrote, and one that checks signatures."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

from tests.support.processes import free_port, running


@dataclass(frozen=True, slots=True)
class Minio:
    endpoint: str
    access_key: str = "minio-access-key"
    secret_key: str = "minio-secret-key"


@contextmanager
def minio_server(folder: Path) -> Iterator[Minio]:
    """Run the `minio` on PATH, with no buckets and all of its files in `folder`."""
    port = free_port()
    minio = Minio(f"http://127.0.0.1:{port}")
    command = ["minio", "server", "--address", f"127.0.0.1:{port}"]
    command += ["--certs-dir", str(folder / "certs"), str(folder / "data")]
    env = os.environ | {
        "MINIO_ROOT_USER": minio.access_key,
        "MINIO_ROOT_PASSWORD": minio.secret_key,
        "MINIO_BROWSER": "off",
        "MINIO_UPDATE": "off",  # Otherwise it asks its maker's site for a newer release.
    }
    with running(command, log=folder / "minio.log", is_ready=lambda: _is_ready(port), env=env):
        yield minio


def _is_ready(port: int) -> bool:
    # The port opens before the storage layer can take requests.
    with closing(HTTPConnection("127.0.0.1", port, timeout=5)) as connection:
        try:
            connection.request("GET", "/minio/health/cluster")
            return connection.getresponse().status == 200
        except OSError:
            return False
