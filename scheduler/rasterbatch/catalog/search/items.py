"""The Items that a STAC API has for a selection, or for a user's own ItemSearch."""

import copy
import difflib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any
from urllib.parse import quote, urlsplit

from pystac_client import ItemSearch
from pystac_client.exceptions import APIError
from pystac_client.stac_api_io import StacApiIO

from rasterbatch.catalog.search import client
from rasterbatch.catalog.search.areas import Boxes, areas, boxes_around
from rasterbatch.catalog.search.client import Document, Send, StoreIO, links_of
from rasterbatch.catalog.selection import Selection
from rasterbatch.inputs.files import path_of
from rasterbatch_workers.core.errors import InputError, ObjectError, Reason
from rasterbatch_workers.storage.error_documents import without_secrets
from rasterbatch_workers.storage.retry import Rejected

# Copernicus Data Space allows 200 Items a page, and Earth Search fails above about 267.
_PAGE_ITEMS = 100
_SMALL_PAGE_ITEMS = 10
# These keep a body under about 30 kB, and a URL under about 4 kB.
_BOXES_PER_POST = 128
_BOXES_PER_GET = 16
_NO_POST = frozenset({301, 302, 303, 307, 308, 405})
_TOO_LARGE = frozenset({413, 414})
_INVALID = frozenset({400, 422})


@dataclass(frozen=True, slots=True)
class _Form:
    """How requests are made."""

    method: str
    boxes: int
    limit: int = _PAGE_ITEMS

    def after(self, error: ObjectError) -> "_Form":
        """Return a form that the server may accept after this error, or raise the error."""
        status = error.status if isinstance(error, Rejected) else None
        if status in _NO_POST and self.method == "POST":
            return replace(self, method="GET", boxes=min(self.boxes, _BOXES_PER_GET))
        failed = error.reason is Reason.UNAVAILABLE
        if (failed or status in _INVALID) and self.limit > _SMALL_PAGE_ITEMS:
            return replace(self, limit=_SMALL_PAGE_ITEMS)
        if status in _TOO_LARGE and self.boxes > 1:
            return replace(self, boxes=max(1, self.boxes // 4))
        if status in _INVALID and self.boxes > 1:
            # Some servers take no MultiPolygon, but every one takes a bbox.
            return replace(self, boxes=1)
        raise error


def search_items(send: Send, selection: Selection) -> Iterator[Document]:
    """Yield each Item in the selection's collections, time range and area once.

    The filter is not sent, because some servers ignore one and others answer it with no Items.
    """
    assert selection.stac
    fields = selection.windows
    boxes = boxes_around(fields) if fields and fields.are_fields else None
    io, given = StoreIO(send, home=selection.stac), urlsplit(selection.stac)
    path = given.path.removesuffix("/search")
    root = given._replace(netloc=given.netloc.rpartition("@")[2], path=path, query="").geturl()
    landing = io.document({"href": root})
    url, form = _endpoint(landing, root)
    seen: set[int] = set()
    unseen = set(selection.collections)
    for page in _pages(io, url, form, selection, boxes):
        matched = page.get("numberMatched")
        if len(seen) > client.MAX_ITEMS or (type(matched) is int and matched > client.MAX_ITEMS):
            raise client.too_many_items()
        for item in page["features"]:
            if (identity := _identity(item)) not in seen:
                seen.add(identity)
                unseen.discard(str(item.get("collection")))
                yield item
    for link in links_of(landing, "data", root)[:1]:
        for collection in sorted(unseen):
            _check_exists(io, link["href"], collection)


def items_of_search(send: Send, search: Any) -> Iterator[Document]:
    """Yield the Items of a user's ItemSearch, with its headers, modifiers and `max_items`."""
    # ItemSearch has no public way to get or to replace its StacApiIO.
    own = search._stac_io
    # Our transport cannot stand in for a subclass, or for a session with its own certificates.
    if type(own) is StacApiIO and own.session.verify is True and not own.session.cert:
        search = copy.copy(search)
        search._stac_io = StoreIO(send, like=own)
    try:
        yield from search.items_as_dicts()
    except APIError as error:
        raise InputError(f"its search failed: {without_secrets(str(error))}") from None


def _endpoint(landing: Document, root: str) -> tuple[str, _Form]:
    links = [link for link in links_of(landing, "search", root) if "html" not in _type(link)]
    posts = [link for link in links if str(link.get("method")).upper() == "POST"]
    if links and not posts:
        return links[0]["href"], _Form("GET", _BOXES_PER_GET)
    if not (posts or "item-search" in str(landing.get("conformsTo"))):
        raise InputError(
            "it offers no search; give the root of a STAC API, or a file of Items as --manifest"
        )
    url = posts[0]["href"] if posts else root.removesuffix("/") + "/search"
    return url, _Form("POST", _BOXES_PER_POST)


def _type(link: Document) -> str:
    return str(link.get("type"))


def _pages(
    io: StoreIO, url: str, form: _Form, selection: Selection, boxes: Boxes | None
) -> Iterator[Document]:
    """Yield the pages of every area. After a refusal, an area begins again in a simpler form."""
    while True:
        try:
            for area in areas(boxes, form.boxes):
                yield from ItemSearch(
                    url,
                    method=form.method,
                    stac_io=io,
                    limit=form.limit,
                    collections=list(selection.collections) or None,
                    datetime=_interval(selection),
                    **area,
                ).pages_as_dicts()
                boxes = None if boxes is None else boxes[form.boxes :]
        except ObjectError as error:
            left = 1 if boxes is None else len(boxes)
            form = replace(form, boxes=min(form.boxes, left)).after(error)
        else:
            return


def _interval(selection: Selection) -> str | None:
    """Return the time range in whole seconds, rounded outwards.

    Planetary Computer takes a bare end date as midnight, which would lose the last day.
    """
    start, stop = selection.start, selection.stop
    if stop and stop.microsecond:
        stop += timedelta(seconds=1)
    ends = [t.isoformat(timespec="seconds")[:19] + "Z" if t else ".." for t in (start, stop)]
    return "/".join(ends) if start or stop else None


def _identity(item: Document) -> int:
    """Return what tells Items apart. Ids can repeat, and signatures differ between answers."""
    assets = item["assets"].values() if isinstance(item.get("assets"), dict) else ()
    hrefs = frozenset(path_of(str(a.get("href"))) for a in assets if isinstance(a, dict))
    return hash((str(item.get("collection")), str(item.get("id")), hrefs))


def _check_exists(io: StoreIO, collections_url: str, collection: str) -> None:
    """Raise InputError for a mistyped collection, which a search answers with no Items."""
    url = f"{path_of(collections_url).removesuffix('/')}/{quote(collection, safe='')}"
    if _document_if_any(io, url) is not None:
        return
    listed = (_document_if_any(io, collections_url) or {}).get("collections")
    if not isinstance(listed, list):
        return
    names = [str(each.get("id")) for each in listed if isinstance(each, dict)]
    if collection not in names:
        nearest = ", ".join(difflib.get_close_matches(collection, names, 10, 0))
        raise InputError(f"it has no collection {collection}; it has {nearest or 'none'}")


def _document_if_any(io: StoreIO, url: str) -> Document | None:
    try:
        return io.document({"href": url})
    except ObjectError as error:
        if error.reason in (Reason.MISSING, Reason.DENIED):
            return None
        raise
