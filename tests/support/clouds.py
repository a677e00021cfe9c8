"""A test's handle on the scripted server of `tests.support.cloud_server`."""

import base64
import json
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from tests.support.processes import serving

ACCOUNT = "ours"
"""The Azure account of the URIs that name none."""
KINDS = ("list", "head", "get", "put", "delete")


@dataclass(frozen=True, slots=True)
class Clouds:
    proxy: str
    ca_bundle: Path
    control_port: int

    def _order(self, command: str, **details: Any) -> Any:
        with closing(HTTPConnection("127.0.0.1", self.control_port)) as connection:
            connection.request("POST", f"/{command}", json.dumps(details))
            return json.load(connection.getresponse())

    def reset(self) -> None:
        self._order("reset")

    def configure(self, **settings: Any) -> None:
        """Set fields of the server's `State`."""
        self._order("set", **settings)

    def put(self, uri: str, data: bytes) -> int:
        """Store an object without a logged request, and return its generation."""
        return self._order("put", name=_name(uri), data=_text(data))

    def issue_signature(self) -> str:
        """Return a shared access signature that the server accepts."""
        return f"sv=2024-05-04&sp=racwdl&sig={self._order('issue')}"

    def fault(
        self,
        text: str,
        status: int = 0,
        code: str = "",
        message: str = "",
        *,
        after: int = 0,
        times: int = 10**6,
        revoke: bool = False,
        overwrite: Mapping[str, bytes] | None = None,
    ) -> None:
        """Script the requests whose URL holds `text`, once `after` of them have passed.

        They are answered with `status`, or else the server first revokes all tokens or overwrites
        objects.
        """
        objects = {_name(uri): _text(data) for uri, data in (overwrite or {}).items()}
        answer = {"status": status, "code": code, "message": message}
        self._order(
            "fault", text=text, after=after, times=times, revoke=revoke, overwrite=objects, **answer
        )

    def take_log(self) -> list[dict[str, Any]]:
        """Return the `kind`, `url` and `headers` of each request since the last call."""
        return self._order("log")

    def take_counts(self) -> dict[str, int]:
        return counts(self.take_log())


def counts(log: list[dict[str, Any]]) -> dict[str, int]:
    """Return the requests of a log in the form of a run record."""
    kinds = Counter(request["kind"] for request in log)
    return {kind: kinds[kind] for kind in KINDS}


def _name(uri: str) -> str:
    scheme, _, rest = uri.partition("://")
    hosts = {"gs": "storage.googleapis.com/", "az": f"{ACCOUNT}.blob.core.windows.net/"}
    return hosts.get(scheme, "") + rest


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()


@contextmanager
def scripted_clouds(folder: Path) -> Iterator[Clouds]:
    """Run the server in a process of its own, with a certificate from a new authority."""
    ca_bundle = folder / "authority.pem"
    with serving("tests.support.cloud_server", ca_bundle) as (proxy, control):
        yield Clouds(f"http://127.0.0.1:{proxy}", ca_bundle, control)
