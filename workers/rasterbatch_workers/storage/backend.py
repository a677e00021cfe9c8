"""What every kind of store can do, in single attempts."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from rasterbatch_workers.core.meter import Meter

ABSENT = ""
"""As the `etag` of a write: succeed only where no object exists yet."""


class Span(NamedTuple):
    """A half-open range of bytes."""

    start: int
    stop: int


class Entry(NamedTuple):
    """One stored object. A tuple, because listings make millions."""

    uri: str
    size: int | None
    etag: str | None
    """An opaque change token, without quotes. Local files get one from size and time."""
    modified: str | None
    """ISO 8601 with a time zone."""


class Body(NamedTuple):
    """Bytes of an object, with the whole object's size and version."""

    data: bytes
    size: int
    etag: str | None


@dataclass(frozen=True, slots=True)
class Page:
    """One answer to a LIST: up to 1,000 entries and folders, in the order of their UTF-8 bytes."""

    entries: list[Entry]
    folders: list[str]
    """Full URIs that end in "/"; empty unless the request was delimited."""
    token: str | None
    """Continues the listing; None on its last page. A page may be short and still have one."""
    end_is_doubtful: bool = False
    """The page says that it is the last, but the store may have left out later keys."""


class Backend(Protocol):
    """Each call counts its requests on `meter` and raises ObjectError when it fails."""

    async def read(self, uri: str, span: Span | None, etag: str | None, meter: Meter) -> Body: ...

    async def stat(self, uri: str, meter: Meter) -> Entry: ...

    async def write(self, uri: str, data: bytes, etag: str | None, meter: Meter) -> str | None: ...

    async def delete(self, uri: str, meter: Meter) -> None: ...

    async def children(self, folder: str, token: str | None, meter: Meter) -> Page: ...

    async def close(self) -> None: ...
