"""Finding the other objects that GDAL reads for a raster, such as the sources of a VRT.

GDAL opens a source only when it needs its pixels, and logs each open. Following that log finds the
sources of nested and warped VRTs too, and never touches the tiles of a mosaic that were not read.
"""

import contextlib
import html
import posixpath
import re
import weakref
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote

from rasterbatch_workers.core.errors import ObjectError
from rasterbatch_workers.core.redaction import redact
from rasterbatch_workers.core.uris import is_azure, is_vrt, is_web, normalise, scheme, split_bucket
from rasterbatch_workers.gdal import capi, settings
from rasterbatch_workers.storage import sidecars
from rasterbatch_workers.storage.clouds.blobs import account_of_url, locate
from rasterbatch_workers.storage.http import version_of
from rasterbatch_workers.storage.local import stat_file

# A dataset's name may wrap a path: NETCDF:"a.nc":rain, vrt://a.tif?bands=1, /vsizip/a.zip/b.tif.
_WRAPPED = re.compile(
    r'\w+:(?:[^"]*:)?"([^"]+)".*|vrt://([^?]+).*|/vsigzip/(.+)|GTIFF_DIR:\d+:(.+)'
    r"|/vsi(?:zip|tar)/\{?(.+?\.(?:zip|kmz|tar|tgz|tar\.gz))\}?(?:/.*)?"
    r"|[A-Z]\w+:(/(?!/)[^:]+):.*",
    re.IGNORECASE,
)
_IN_BUCKET = re.compile(r"/vsi(s3|gs|az)(?:_streaming)?/(.+)")
_RAW_BAND = re.compile(r"VRTRawRasterBand.*?<SourceFilename([^>]*)>([^<]+)<", re.DOTALL | re.I)
_VERSION_HEADERS = ("etag", "x-goog-generation")
# Another thread may refill the cache between an eviction and the next open.
_MAX_EVICTIONS = 3


@dataclass
class _Seen:
    etag: str | None


# While one of our rasters has a source open, GDAL serves it to the others from its cache.
_IN_USE: weakref.WeakValueDictionary[str, _Seen] = weakref.WeakValueDictionary()


class Sources:
    """The objects that GDAL has read for one raster, each in the first version that was seen."""

    def __init__(self, uri: str) -> None:
        self._uri = uri
        self._etags: dict[str, str | None] = {}
        self._in_use: list[_Seen] = []
        self._answers: list[tuple[str, str, dict[str, str]]] = []
        self._roots = {_root(uri)} if scheme(uri) else set()
        self._stale: set[str] = set()
        self._evictions: Counter[str] = Counter()

    def found(self) -> tuple[tuple[str, str | None], ...]:
        """Return the URI and ETag of each object, except for those whose URL holds a secret.

        The ETag is None where it is unknown.
        """
        self._place_answers()
        pairs = sorted(self._etags.items())
        return tuple(pair for pair in pairs if self._uri != pair[0] == redact(pair[0]))

    def release(self) -> None:
        """Note that the dataset is closed, which removes its sources from GDAL's cache."""
        self._in_use.clear()

    def on_answer(self, host: str, target: str, headers: Mapping[str, str]) -> None:
        versions = {name: headers[name] for name in _VERSION_HEADERS if name in headers}
        if (answer := (host, target, versions)) not in self._answers:
            self._answers.append(answer)

    def on_open(self, name: str) -> None:
        """Note a dataset that GDAL has opened, under the name that GDAL knows it by."""
        while wrapped := _WRAPPED.fullmatch(name):
            name = next(filter(None, wrapped.groups()))
        uri = self._uri_of(name)
        if uri and not scheme(uri):
            self.add_files([uri, *sidecars.overriding(uri), *_raw_files(uri)])
        elif uri and uri != self._uri:
            self._roots.add(_root(uri))
            self._place_answers(uri)
            if uri not in self._etags and (seen := _IN_USE.get(uri)):
                self._etags[uri] = seen.etag
            if uri in self._etags:
                _IN_USE[uri] = seen = _Seen(self._etags[uri])
                self._in_use.append(seen)
            elif "_streaming/" in name or self._evictions[uri] >= _MAX_EVICTIONS:
                self._etags[uri] = None  # GDAL streams a file on a thread that is not traced.
            else:
                self._evictions[uri] += 1
                self._stale.add(settings.vsi_path(name) or name)

    def add_files(self, paths: Iterable[str]) -> None:
        """Note those of some local files that exist."""
        for path in map(normalise, paths):
            if path not in self._etags:
                with contextlib.suppress(ObjectError):
                    self._etags[path] = stat_file(path).etag

    def evict_stale(self) -> bool:
        """Return whether GDAL opened a source from a cache entry of unknown age, and evict those.

        The program that we run in leaves such entries when it reads a source by itself.
        """
        stale, self._stale = self._stale, set()
        for path in stale:
            capi.evict(path)
        return bool(stale)

    def _uri_of(self, path: str) -> str | None:
        """Return the URI of one of GDAL's paths, or None where no store of ours can reach it."""
        if path.startswith("/vsicurl?"):
            path = parse_qs(path.partition("?")[2]).get("url", [""])[0]
        path = re.sub(r"^/vsicurl(_streaming)?/", "", path)
        if is_web(path):
            return _web_uri(path)
        if not (match := _IN_BUCKET.fullmatch(path)):
            return normalise(path) if path and not path.startswith(("/vsi", "<")) else None
        bucket, _, key = match[2].partition("/")
        if match[1] == "az" and account_of_url(self._uri):
            return f"https://{locate(self._uri).host}/{bucket}/{quote(_resolved(key))}"
        if match[1] == "az" and is_azure(self._uri) and locate(self._uri).host:
            bucket += f"@{locate(self._uri).host}"
        return f"{match[1]}://{bucket}/{_resolved(key)}"

    def _place_answers(self, opened: str = "") -> None:
        """Give each answer's version to its object, where its bucket or host is known by now."""
        roots = [_root(opened)] if opened else sorted(self._roots)
        unplaced = []
        for host, target, headers in self._answers:
            uri = next(filter(None, (_requested(root, host, target) for root in roots)), None)
            if uri is None:
                unplaced.append((host, target, headers))
            elif not self._is_own(uri):
                same = opened and unquote(uri) == unquote(opened)
                self._etags.setdefault(opened if same else uri, version_of(uri, headers))
        self._answers = unplaced

    def _is_own(self, uri: str) -> bool:
        return uri == self._uri_of(settings.vsi_path(self._uri) or "")


def _root(uri: str) -> str:
    """Return the start of a URI, up to its bucket, container or host."""
    if is_azure(uri) and (blob := locate(uri)).host:
        return f"az://{blob.container}@{blob.host}"
    if account_of_url(uri) and not locate(uri).query:
        return f"https://{locate(uri).host}/{locate(uri).container}"
    return f"{'az' if is_azure(uri) else scheme(uri)}://{split_bucket(uri)[0]}"


def _requested(root: str, host: str, target: str) -> str | None:
    """Return the URI of the object under `root` that a request was for, if it was for one."""
    if is_web(target):  # A request to a proxy names the whole URL.
        target = "/" + split_bucket(target)[1]
    authority, container = split_bucket(root)
    if is_web(root) and not container:
        named = re.sub(r".*@|:(80|443)$", "", authority).lower()
        return root + target if named == host.lower() else None
    path, bucket = unquote(target.partition("?")[0]), container or authority.partition("@")[0]
    if (
        root.startswith("s3://")
        and host.startswith(f"{bucket}.")
        and "." in host[len(bucket) + 1 :]
    ):
        return root + path
    key = path.partition(f"/{bucket}/")[2]
    return f"{root}/{quote(key) if container else key}" if key else None


def _web_uri(url: str) -> str:
    location, mark, query = url.partition("?")
    host, path = split_bucket(location)
    return f"{scheme(url)}://{host}/{_resolved(path)}{mark}{query}"


def _resolved(key: str) -> str:
    """Return a key without its dot segments, as libcurl asks for it."""
    return posixpath.normpath(key) if re.search(r"(^|/)\.\.?/", key) else key


def _raw_files(path: str) -> list[str]:
    """Return the files of a local VRT's raw bands, which GDAL reads without opening a dataset."""
    try:
        text = Path(path).read_text("utf-8", "surrogateescape") if is_vrt(path) else ""
    except OSError:
        return []
    bands = _RAW_BAND.findall(text) if "VRTRawRasterBand" in text else []
    folder = posixpath.dirname(path)
    return [
        posixpath.join("" if "0" in how else folder, html.unescape(name)) for how, name in bands
    ]
