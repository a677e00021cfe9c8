"""Azurite and gcp-storage-emulator on loopback: stores that other people wrote.

Run as a module, this file is the GCS emulator.
"""

import base64
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tests.support.processes import accepts_connections, free_port, running

_ACCOUNT = "emulated"
_KEY = base64.b64encode(b"azurite-key").decode()


@contextmanager
def azurite(folder: Path) -> Iterator[str]:
    """Run the `azurite-blob` on PATH, and yield its connection string."""
    port = free_port()
    command = ["azurite-blob", "--blobHost", "127.0.0.1", "--blobPort", str(port)]
    command += ["--disableTelemetry", "--skipApiVersionCheck", "--inMemoryPersistence"]
    env = os.environ | {"AZURITE_ACCOUNTS": f"{_ACCOUNT}:{_KEY}"}
    log = folder / "azurite.log"
    with running(command, log=log, is_ready=lambda: accepts_connections(port), env=env):
        yield (
            f"DefaultEndpointsProtocol=http;AccountName={_ACCOUNT};AccountKey={_KEY};"
            f"BlobEndpoint=http://127.0.0.1:{port}/{_ACCOUNT};"
        )


@contextmanager
def gcs_emulator(folder: Path, bucket: str) -> Iterator[str]:
    """Run gcp-storage-emulator with one empty bucket, and yield its endpoint."""
    port = free_port()
    command = [sys.executable, "-m", __name__, str(port), bucket]
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    log = folder / "gcs.log"
    with running(command, log=log, is_ready=lambda: accepts_connections(port), env=env):
        yield f"http://127.0.0.1:{port}"


def _serve_gcs(port: str, bucket: str) -> None:
    """Serve the emulator with one addition: as on GCS, a download names its generation."""
    from gcp_storage_emulator import server
    from gcp_storage_emulator.handlers import objects

    def download(request, response, storage, *args, **kwargs):
        objects.download(request, response, storage, *args, **kwargs)
        if response.status < 300:
            stored = storage.get_file_obj(
                request.params["bucket_name"], request.params["object_id"]
            )
            response["x-goog-generation"] = stored["generation"]

    for _, handlers in server.HANDLERS:
        if handlers.get("GET") is objects.download:
            handlers["GET"] = download
    server.create_server("127.0.0.1", int(port), in_memory=True, default_bucket=bucket).run()


if __name__ == "__main__":
    _serve_gcs(*sys.argv[1:])
