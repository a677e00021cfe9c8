"""A test's handle on the scripted S3 server. Nothing done through it is logged or faulted."""

import base64
import json
import subprocess
import sys
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from tests.support.s3script import Request

__all__ = ["Bucket", "Request", "S3Server", "scripted_s3"]

Data = bytes | str | Path


@dataclass(frozen=True, slots=True)
class Bucket:
    """One bucket. It can be used from any thread, and pickled for another process."""

    name: str
    endpoint: str
    control_port: int

    def uri(self, key: str = "") -> str:
        return f"s3://{self.name}/{key}"

    def put(self, key: str, data: Data) -> str:
        """Store bytes, text or a file's contents, and return the object's URI."""
        self._call("put", key=key, data=_encode(data))
        return self.uri(key)

    def put_many(self, keys: Iterable[str], data: Data = b"") -> None:
        """Store one body under every key."""
        self._call("put_many", keys=list(keys), data=_encode(data))

    def get(self, key: str) -> bytes:
        """Return an object's body, or raise KeyError."""
        return base64.b64decode(self._call("get", key=key)["data"])

    def etag(self, key: str) -> str:
        """Return an object's ETag without its quotes, or raise KeyError."""
        return self._call("get", key=key)["etag"]

    def delete(self, key: str) -> None:
        self._call("delete", key=key)

    def keys(self, prefix: str = "") -> list[str]:
        """Return the keys that start with `prefix`, in listing order."""
        return self._call("keys", prefix=prefix)

    def log(self) -> list[Request]:
        """Return every request in order of arrival, answered or not."""
        return [
            Request(**entry | {"range": entry["range"] and tuple(entry["range"])})
            for entry in self._call("log")
        ]

    def counts(self) -> dict[str, int]:
        """Return the number of logged requests of each kind: list, head, get, put and delete."""
        return self._call("counts")

    def clear_log(self) -> None:
        self._call("clear_log")

    def fault(
        self,
        action: str | Sequence[str],
        *,
        key: str = "*",
        kind: str | None = "get",
        times: int | None = 1,
        skip: int = 0,
        by_gdal: bool | None = None,
        min_offset: int | None = None,
        share: float | None = None,
        seed: int = 0,
        data: Data | None = None,
    ) -> None:
        """Make some requests go wrong.

        A request matches by its key (an fnmatch pattern; a listing's key is its prefix), its kind,
        its client and the first byte that it asks for. After `skip` matches, the next `times` are
        faulted, or all if that is None. With `share`, each match is faulted with that probability,
        without end unless `times` is above 1.

        `action` is one of these, or a list to draw from:

            slowdown, 400, 429, 500, denied, missing, archived, expired    S3's error answers
            reset, stall        no answer: the connection is reset, or left open
            cut, stall_body     half of the body, then the connection is closed, or left open;
                                a request with no body to answer takes effect and gets no answer
            broken_xml          status 200 and half of a listing
            overwrite           the object is replaced with `data`, then served as usual
        """
        self._call(
            "fault",
            actions=[action] if isinstance(action, str) else list(action),
            key=key,
            kind=kind,
            times=None if share is not None and times == 1 else times,
            skip=skip,
            by_gdal=by_gdal,
            min_offset=min_offset,
            share=share,
            seed=seed,
            data=None if data is None else _encode(data),
        )

    def clear_faults(self) -> None:
        self._call("clear_faults")

    def configure(self, **changes: Any) -> None:
        """Change the named fields of `s3script.Settings`, and keep the others."""
        self._call("configure", changes=changes)

    def _call(self, method: str, **arguments: Any) -> Any:
        with closing(HTTPConnection("127.0.0.1", self.control_port, timeout=60)) as connection:
            body = json.dumps(arguments, default=list)
            connection.request("POST", f"/{self.name}/{method}", body)
            response = connection.getresponse()
            result = json.load(response)
        if response.status != 200:
            raise KeyError(result) if response.status == 404 else ValueError(result)
        return result


@dataclass(frozen=True, slots=True)
class S3Server:
    endpoint: str
    control_port: int

    @contextmanager
    def bucket(self, name: str | None = None) -> Iterator[Bucket]:
        """Create a bucket, and remove it afterwards."""
        # A name is never reused, because GDAL and s3fs cache by name for the life of a process.
        bucket = Bucket(name or f"bucket-{uuid.uuid4().hex[:12]}", self.endpoint, self.control_port)
        bucket._call("create")
        try:
            yield bucket
        finally:
            bucket._call("remove")


@contextmanager
def scripted_s3() -> Iterator[S3Server]:
    """Run the server in a process of its own, which ends with this one at the latest."""
    with subprocess.Popen(
        [sys.executable, "-m", "tests.support.s3server"],
        cwd=Path(__file__).parents[2],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,  # Out of reach of the signals that tests send to process groups.
    ) as process:
        try:
            ports = process.stdout.readline().split()
            if not ports:
                raise RuntimeError("the scripted S3 server did not start; see its standard error")
            yield S3Server(f"http://127.0.0.1:{int(ports[0])}", int(ports[1]))
        finally:
            process.kill()


def _encode(data: Data) -> str:
    if isinstance(data, Path):
        data = data.read_bytes()
    return base64.b64encode(data.encode() if isinstance(data, str) else data).decode()
