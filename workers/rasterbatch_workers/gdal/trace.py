"""Counting, checking and blocking the requests that GDAL sends.

rasterio reports no status codes, GDAL's own counters miss requests, and GDAL carries on after some
failures with a raster that lacks its georeferencing or mask. So we parse libcurl's log of each
request and response, which GDAL passes on as debug messages.
"""

import re
import threading
from collections.abc import Callable
from functools import partial
from typing import Self
from urllib.parse import unquote

from rasterbatch_workers.core.errors import (
    BatchError,
    BudgetSpent,
    ObjectError,
    Reason,
    overwritten,
)
from rasterbatch_workers.core.meter import Kind, Meter
from rasterbatch_workers.core.redaction import redact
from rasterbatch_workers.core.uris import is_vrt, is_web, scheme
from rasterbatch_workers.gdal import capi, settings
from rasterbatch_workers.gdal.sources import Sources
from rasterbatch_workers.storage import retry
from rasterbatch_workers.storage.http import classify, total_size, version_of

_DEBUG_OPTIONS = {
    "CPL_DEBUG": "CURL_INFO_HEADER_OUT,CURL_INFO_HEADER_IN,CURL_INFO_DATA_IN,S3,GS,AZURE,VSICURL",
    "CPL_CURL_VERBOSE": "YES",
}
_DEBUG_OPTIONS_WITH_OPENS = _DEBUG_OPTIONS | {"CPL_DEBUG": _DEBUG_OPTIONS["CPL_DEBUG"] + ",GDAL"}
_OPEN = re.compile(r"GDALOpen\((.+), this=\w+\) succeeds as ", re.DOTALL)
_HOST = re.compile(r"^host: *(\S+)", re.IGNORECASE | re.MULTILINE)
_TRANSFER_ERROR = re.compile(r"(\w+)\(.*\): response_code=\d+, (?:curl error )?msg=(.+)", re.DOTALL)
_LISTING = re.compile(r"GET \S*[?&](delimiter|prefix|restype)=")
# GDAL has no way to refuse a request, but libcurl refuses one over 1 MiB before it sends a byte.
_OVERSIZED_COOKIE = "x" * (2**20 + 1)
_LOG_BODIES_OPTION = "CPL_CURL_VERBOSE_DATA_IN"


class _Current(threading.local):
    trace: "Trace | None" = None


current = _Current()


class Trace:
    """Follows GDAL's requests for one raster. Leaving the context raises any request's failure.

    After the first failure, or at the meter's limit, the trace blocks GDAL's further requests.
    So no LIST follows a failed open, and GDAL does not fetch a failed block again by itself.

    `sources` is told of each dataset that GDAL opens, and of each answer.
    """

    def __init__(
        self, uri: str, meter: Meter, cancelled: Callable[[], bool], sources: Sources | None = None
    ) -> None:
        self._sources = sources
        self._asked = "", ""
        """The host and target of the latest request, before any redirect."""
        self._uri, self._meter, self._cancelled = uri, meter, cancelled
        self._etags: dict[str, str] = {}
        self._target = self._own_target = ""
        self._kind: Kind = "get"
        self._status = 0
        self._headers: dict[str, str] = {}
        self._body = ""
        self._failure: BatchError | None = None
        self._blocked = False
        self.responses = 0
        self.etag: str | None = None
        self.condition = ""
        """The header that pins a request to the version of the latest answer, if there is one."""
        self.size = 0

    def __enter__(self) -> Self:
        self._outer, current.trace = current.trace, self
        self._failure, self._status, self._body, self._target = None, 0, "", ""
        capi.set_options(_DEBUG_OPTIONS_WITH_OPENS if self._sources else _DEBUG_OPTIONS)
        self._check_budget()
        return self

    def __exit__(self, *_: object) -> None:
        current.trace = self._outer
        capi.set_options({"CPL_CURL_VERBOSE": "NO"})
        if self._blocked:
            capi.set_options({"GDAL_HTTP_COOKIE": None, _LOG_BODIES_OPTION: "NO"})
            self._blocked = False
        if self._refused():
            raise self._refusal()
        if self._failure:
            raise self._failure

    @property
    def failed(self) -> bool:
        return self._refused() or self._failure is not None

    def on_message(self, message: str) -> None:
        """Update the trace from one of GDAL's debug messages."""
        category, _, text = message.partition(": ")
        if category == "CURL_INFO_HEADER_IN" and self._target:
            self._on_header(text.strip())
        elif category == "CURL_INFO_HEADER_OUT":
            self._on_request(text)
        elif category == "CURL_INFO_DATA_IN":
            self._body += text
        elif self._sources and (opened := _OPEN.match(text)):
            self._sources.on_open(opened[1])
        elif "msg=" in text and (error := _TRANSFER_ERROR.match(text)):
            self._on_transfer_error(error[1], error[2])
        elif text.startswith("Downloading"):
            self._target, self._status = "", self._status if self._refused() else 0

    def _refused(self) -> bool:
        # libcurl follows the redirects of plain URLs. A redirect from S3 means a wrong region.
        return self._status >= (300 if self._uri.startswith("s3://") else 400)

    def _refusal(self) -> ObjectError:
        secrets = settings.secrets_in(partial(capi.path_option, settings.vsi_path(self._uri) or ""))
        error = classify(self._uri, self._status, self._headers, self._body, secrets)
        path, own_path = (target.partition("?")[0] for target in (self._target, self._own_target))
        if error.reason is Reason.MISSING and is_vrt(self._uri) and path != own_path:
            # The VRT itself exists, so the error must not report the VRT as missing.
            detail = f"it needs {unquote(path)}, which is missing"
            return ObjectError(self._uri, Reason.CORRUPT, detail)
        return error

    def _block_requests(self) -> None:
        if not self._blocked:
            self._blocked = True
            capi.set_options({"GDAL_HTTP_COOKIE": _OVERSIZED_COOKIE})

    def _fail(self, failure: BatchError) -> None:
        self._failure = self._failure or failure
        self._block_requests()

    def _check_budget(self) -> None:
        # The budget must allow two requests, since libcurl repeats one on a dead connection.
        if self._cancelled() or not self._meter.affords("get", 2):
            self._block_requests()

    def _on_request(self, text: str) -> None:
        method, _, rest = text.partition(" ")
        if method == "CONNECT":  # The proxy answers this request, and the store never sees it.
            self._target = ""
            return
        self._target = rest.partition(" ")[0]
        if self._sources and not 300 <= self._status < 400 and (host := _HOST.search(text)):
            self._asked = host[1], self._target
        if not self.responses:
            self._own_target = self._target
        self._kind = "head" if method == "HEAD" else "list" if _LISTING.match(text) else "get"
        self._status, self._headers = 0, {}
        self._meter.count(self._kind)
        self._check_budget()

    def _on_header(self, line: str) -> None:
        if line.startswith("HTTP/"):
            self._status = int(line.split()[1])
            # Where a URL allows no HEAD, GDAL goes on to ask for the size with a GET.
            by_url = is_web(self._uri) or not scheme(self._uri)  # A local VRT may name URLs.
            may_get = self._kind == "head" and self._status in (403, 405) and by_url
            if self._refused() and not may_get:
                self._block_requests()
                capi.set_options({_LOG_BODIES_OPTION: "YES"})  # The body holds the error's code.
        elif line:
            name, _, value = line.partition(":")
            self._headers[name.lower()] = value.strip()
        elif self._status in (200, 206):
            self._on_success()

    def _on_success(self) -> None:
        length = int(self._headers.get("content-length", 0))
        self.responses += 1
        if self._sources:
            self._sources.on_answer(*self._asked, self._headers)
        self.size = total_size(self._headers, length)
        self.etag = version_of(self._uri, self._headers)
        self.condition = _condition(self._uri, self._headers)
        if self._kind != "head" and (self._status == 206 or self._uri.startswith("s3://")):
            self._meter.note(bytes_read=length)
        if self._headers.get("x-goog-stored-content-encoding") == "gzip":
            path = unquote(self._target.partition("?")[0])
            detail = (
                f"{path} is stored with gzip, so it cannot be read in parts; upload it without gzip"
            )
            self._fail(ObjectError(self._uri, Reason.UNSUITABLE, detail))
        # A blob stays the same object when its signature is renewed.
        name = self._target.partition("?")[0] if "sig=" in self._target else self._target
        if self.etag and self._etags.setdefault(name, self.etag) != self.etag:
            self._fail(overwritten(self._uri))

    def _on_transfer_error(self, step: str, detail: str) -> None:
        if self._refused():
            return
        if step == "GetFileSize" and self._status == 200 and not self._uri.startswith("s3://"):
            return  # To learn the size behind a presigned URL, GDAL starts a GET and aborts it.
        if self._target:
            self._fail(ObjectError(self._uri, Reason.UNAVAILABLE, redact(detail)))
        else:
            self._fail(BudgetSpent() if self._blocked else retry.unreachable(self._uri, detail))


def _condition(uri: str, headers: dict[str, str]) -> str:
    if uri.startswith("gs://"):
        generation = version_of(uri, headers)
        return f"x-goog-if-generation-match: {generation}" if generation else ""
    # The ETag is repeated as it came, because Azure refuses quotes where it has sent none.
    etag = headers.get("etag", "")
    return f"If-Match: {etag}" if etag and not etag.startswith("W/") else ""
