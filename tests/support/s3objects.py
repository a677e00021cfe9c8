"""The scripted server's objects, and S3's rules for listing them."""

import base64
import bisect
import functools
import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from urllib.parse import quote_plus
from xml.sax.saxutils import escape

XML_DECLARATION = '<?xml version="1.0" encoding="UTF-8"?>\n'


class Blob:
    """An object's body and metadata. Many keys may share one."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.etag = hashlib.md5(data, usedforsecurity=False).hexdigest()
        self.modified = datetime.now(UTC)
        self.xml = (
            f"<LastModified>{self.modified:%Y-%m-%dT%H:%M:%S}.000Z</LastModified>"
            f"<ETag>&quot;{self.etag}&quot;</ETag><Size>{len(data)}</Size>"
            "<StorageClass>STANDARD</StorageClass>"
        )


@dataclass(frozen=True, slots=True)
class Page:
    keys: list[str]
    folders: list[str]
    resume_after: str | None


class Objects:
    """A bucket's contents. Python orders text by code point, which is UTF-8 byte order too."""

    def __init__(self) -> None:
        self._blobs: dict[str, Blob] = {}
        self._sorted: list[str] = []

    def get(self, key: str) -> Blob | None:
        return self._blobs.get(key)

    def put(self, key: str, data: bytes) -> Blob:
        if key not in self._blobs:
            bisect.insort(self._sorted, key)
        self._blobs[key] = Blob(data)
        return self._blobs[key]

    def put_many(self, keys: Iterable[str], data: bytes) -> None:
        self._blobs.update(dict.fromkeys(keys, Blob(data)))
        self._sorted = sorted(self._blobs)

    def delete(self, key: str) -> None:
        if self._blobs.pop(key, None):
            del self._sorted[bisect.bisect_left(self._sorted, key)]

    def keys(self, prefix: str) -> list[str]:
        return self._sorted[bisect.bisect_left(self._sorted, prefix) : self._end_of(prefix)]

    def listing(self, query: Mapping[str, str], page_size: int, *, ends_early: bool) -> bytes:
        """Return the answer to a ListObjects request of either version."""
        prefix, delimiter = query.get("prefix", ""), query.get("delimiter", "")
        version_2 = query.get("list-type") == "2"
        after = query.get("start-after" if version_2 else "marker", "")
        if token := query.get("continuation-token"):
            after = base64.b64decode(token, validate=True).decode()
        limit = min(int(query.get("max-keys", page_size)), page_size)
        page = self._page(prefix, delimiter, after, limit)
        if ends_early and not token and (wasted := self._siblings_before(after)):
            page = self._page(prefix, delimiter, after, max(0, limit - wasted))
            page = Page(page.keys, page.folders, None)

        encoded = query.get("encoding-type") == "url"
        text = _url_encode if encoded else escape
        fields = {
            "Prefix": text(prefix),
            "MaxKeys": limit,
            "IsTruncated": "false" if page.resume_after is None else "true",
        }
        if encoded:
            fields["EncodingType"] = "url"
        if delimiter:
            fields["Delimiter"] = text(delimiter)
        if version_2:
            fields["KeyCount"] = len(page.keys) + len(page.folders)
        if page.resume_after and version_2:
            fields["NextContinuationToken"] = base64.b64encode(page.resume_after.encode()).decode()
        elif page.resume_after and delimiter:
            fields["NextMarker"] = text(page.resume_after)
        parts = [
            XML_DECLARATION,
            '<ListBucketResult xmlns="http://s3.amazonaws.com/doc/2006-03-01/">',
            *(f"<{name}>{value}</{name}>" for name, value in fields.items()),
            *(f"<Contents><Key>{text(k)}</Key>{self._blobs[k].xml}</Contents>" for k in page.keys),
            *(f"<CommonPrefixes><Prefix>{text(f)}</Prefix></CommonPrefixes>" for f in page.folders),
            "</ListBucketResult>",
        ]
        return "".join(parts).encode()

    def _page(self, prefix: str, delimiter: str, after: str, limit: int) -> Page:
        at = max(bisect.bisect_left(self._sorted, prefix), bisect.bisect_right(self._sorted, after))
        end = self._end_of(prefix)
        keys: list[str] = []
        folders: list[str] = []
        while at < end and len(keys) + len(folders) < limit:
            key = self._sorted[at]
            cut = key.find(delimiter, len(prefix)) if delimiter else -1
            if cut < 0:
                keys.append(key)
                at += 1
                continue
            folder = key[: cut + len(delimiter)]
            # S3 leaves out a common prefix that does not sort after the starting point.
            if folder > after:
                folders.append(folder)
            at = self._end_of(folder)
        return Page(keys, folders, max(keys[-1:] + folders[-1:]) if at < end and limit else None)

    def _siblings_before(self, key: str) -> int:
        """Return how many keys are in folders like `a-b/`, where `key` is inside `a/`."""
        folder, slash, _ = key.partition("/")
        return sum(other < folder + slash for other in self.keys(folder)) if slash else 0

    def _end_of(self, prefix: str) -> int:
        return bisect.bisect_right(self._sorted, prefix, key=lambda key: key[: len(prefix)])


# Encoding is most of the cost of a page, and benchmarks list the same keys again and again.
@functools.lru_cache(maxsize=500_000)
def _url_encode(text: str) -> str:
    return quote_plus(text, safe="/")
