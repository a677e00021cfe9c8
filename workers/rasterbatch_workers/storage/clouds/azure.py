"""Azure Blob Storage through its REST API. The version of a blob is its ETag without quotes."""

from email.utils import parsedate_to_datetime
from urllib.parse import quote, unquote, urlencode
from xml.etree import ElementTree

from rasterbatch_workers.core.errors import ObjectError, Reason
from rasterbatch_workers.core.meter import Meter
from rasterbatch_workers.storage import http
from rasterbatch_workers.storage.backend import ABSENT, Body, Entry, Page, Span
from rasterbatch_workers.storage.clouds.backend import CloudBackend, broken_answer, present
from rasterbatch_workers.storage.clouds.blobs import locate
from rasterbatch_workers.storage.http import Request
from rasterbatch_workers.storage.transport import Response

# Without a version, Azure answers as it did in 2009: it takes no OAuth token, and it neither sends
# nor accepts the quotes of an ETag.
_API_VERSION = {"x-ms-version": "2021-08-06"}
# A folder is an empty blob with one of these in its metadata. A hierarchical namespace, Hadoop and
# blobfuse set the first, in any letter case, and adlfs knows the second too.
_FOLDER_MARKS = ("hdi_isfolder", "is_directory")


class AzureBackend(CloudBackend):
    """A Backend for Azure's blobs, in which each call is one request."""

    async def read(self, uri: str, span: Span | None, etag: str | None, meter: Meter) -> Body:
        response = await self._send_for_blob(http.read_request(uri, span, etag), meter)
        _refuse_folder(uri, response)
        return http.body_of(uri, span, response)

    async def stat(self, uri: str, meter: Meter) -> Entry:
        response = await self._send_for_blob(Request("head", uri, {}), meter)
        _refuse_folder(uri, response)
        return http.entry_of(uri, response.headers)

    async def write(self, uri: str, data: bytes, etag: str | None, meter: Meter) -> str | None:
        headers = {"x-ms-blob-type": "BlockBlob", "Content-Type": "application/octet-stream"}
        if etag == ABSENT:
            headers["If-None-Match"] = "*"
        elif etag:
            headers["If-Match"] = f'"{etag}"'
        response = await self._send_for_blob(Request("put", uri, headers, data), meter)
        return http.plain_etag(response.headers.get("ETag"))

    async def delete(self, uri: str, meter: Meter) -> None:
        await self._send_for_blob(Request("delete", uri, {}), meter)

    async def list_page(
        self, prefix: str, meter: Meter, *, token: str | None, delimited: bool
    ) -> Page:
        blob = locate(prefix)
        query = {"prefix": blob.key, "delimiter": "/" if delimited else None, "marker": token}
        operation = {"restype": "container", "comp": "list", "include": "metadata"}
        encoded = urlencode(operation | present(query), quote_via=quote)
        request = Request("list", prefix, dict(_API_VERSION))
        response = await self._send(request, "GET", f"/{quote(blob.container)}?{encoded}", meter)
        try:
            return _parse_page(response.data, prefix.removesuffix(blob.key))
        except (ElementTree.ParseError, ValueError) as error:
            raise broken_answer(prefix, error) from error

    async def _send_for_blob(self, request: Request, meter: Meter) -> Response:
        blob = locate(request.uri)
        if not blob.key:
            raise ObjectError(request.uri, Reason.MISSING, "this is a container, not a blob")
        request.headers.update(_API_VERSION)
        target = quote(f"/{blob.container}/{blob.key}")
        return await self._send(request, request.method, target, meter)


def _refuse_folder(uri: str, response: Response) -> None:
    if any(response.headers.get(f"x-ms-meta-{mark}") == "true" for mark in _FOLDER_MARKS):
        raise ObjectError(uri, Reason.MISSING, "this is a folder, not a file")


def _parse_page(xml: bytes, root: str) -> Page:
    """Return the page of a List Blobs answer, whose names are relative to the URI `root`."""
    results = ElementTree.fromstring(xml)
    if results.tag != "EnumerationResults":
        raise ValueError("the answer is not a list of blobs")
    entries = [
        Entry(
            root + _name(blob),
            int(blob.findtext("Properties/Content-Length", "")),
            http.plain_etag(blob.findtext("Properties/Etag")),
            parsedate_to_datetime(blob.findtext("Properties/Last-Modified", "")).isoformat(),
        )
        for blob in results.iterfind("Blobs/Blob")
        if not _is_folder(blob)
    ]
    folders = [root + _name(folder) for folder in results.iterfind("Blobs/BlobPrefix")]
    return Page(entries, folders, results.findtext("NextMarker") or None)


def _is_folder(blob: ElementTree.Element) -> bool:
    return blob.findtext("Properties/ResourceType") == "directory" or any(
        item.tag.lower() in _FOLDER_MARKS and item.text == "true"
        for item in blob.iterfind("Metadata/*")
    )


def _name(item: ElementTree.Element) -> str:
    # Azure percent-encodes a name that has characters which XML cannot hold.
    encoded = item.findtext("Name[@Encoded='true']")
    return unquote(encoded) if encoded else item.findtext("Name", "")
