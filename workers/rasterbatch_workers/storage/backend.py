"""The interface of every kind of store. Each call makes one attempt."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from rasterbatch_workers.core.meter import Meter

ABSENT = ""
"""With this value as its `etag`, a write succeeds only if the object does not exist yet."""


class Span(NamedTuple):
    """A half-open range of bytes."""

    start: int
    stop: int


class Entry(NamedTuple):
    """One stored object. It is a tuple because a listing can create millions of entries."""

    uri: str
    size: int | None
    etag: str | None
    """An opaque change token, without quotes. A local file's is made from its size and time."""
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
    """The token for the next page, or None on the last page. Even a short page may have a token."""
    may_end_early: bool = False
    """The page says that it is the last, but the store may have left out later keys."""


class Backend(Protocol):
    """Each call counts its requests on `meter` and raises ObjectError when it fails."""

    async def read(self, uri: str, span: Span | None, etag: str | None, meter: Meter) -> Body: ...

    async def stat(self, uri: str, meter: Meter) -> Entry: ...

    async def write(self, uri: str, data: bytes, etag: str | None, meter: Meter) -> str | None: ...

    async def delete(self, uri: str, meter: Meter) -> None: ...

    async def children(self, folder: str, token: str | None, meter: Meter) -> Page: ...

    async def close(self) -> None: ...
