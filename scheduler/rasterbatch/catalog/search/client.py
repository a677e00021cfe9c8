"""pystac-client's input and output, sent through our store and paged to the true end."""

import copy
import json
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import parse_qsl, urlencode, urljoin, urlsplit

import pystac
import requests
from pystac_client.stac_api_io import StacApiIO

from rasterbatch.inputs.documents import check_depth
from rasterbatch.inputs.files import gunzip
from rasterbatch_workers.core.errors import InputError
from rasterbatch_workers.core.redaction import redact
from rasterbatch_workers.core.uris import is_web
from rasterbatch_workers.storage.http import Request

Document = dict[str, Any]
Send = Callable[[Request], bytes]

MAX_ITEMS = 1_000_000
MAX_PAGES_WITHOUT_NEWS = 200
# Above this count, pgstac reports an estimate of the matches.
_MAX_EXACT_MATCHES = 100_000
_LEFT_TO_TRANSPORT = frozenset({"accept-encoding", "connection", "content-length"})
_INCOMPLETE = "so scenes may be missing; search a shorter time range, or try again later"


def too_many_items() -> InputError:
    return InputError(
        f"it matches more than the limit of {MAX_ITEMS:,} Items; "
        "narrow it with --fields, --collection, --start and --end"
    )


class StoreIO(StacApiIO):  # type: ignore[misc]
    """A StacApiIO whose requests get our retries, timeouts, budget and counts.

    The login and the query of `home` are added to every request to its origin, and to no other.
    `like` is the user's own StacApiIO, whose headers, parameters and request modifier are used.
    """

    def __init__(self, send: Send, *, home: str = "", like: Any = None) -> None:
        super().__init__(max_retries=None)
        self._send, self._home = send, urlsplit(home)
        if like:
            self.session, self._req_modifier = copy.copy(like.session), like._req_modifier
        else:
            self.session.headers["User-Agent"] = "rasterbatch"
        self.session.trust_env = False  # Our transport reads .netrc itself.

    def request(
        self,
        href: str,
        method: str | None = None,
        headers: dict[str, str] | None = None,
        parameters: Document | None = None,
    ) -> str:
        """Return the text of the answer to one request."""
        if not is_web(href):
            raise InputError(f"it links to {redact(href)}, which is no HTTP(S) URL")
        posts = (method or "GET").upper() == "POST"
        url, login = self._with_access(href)
        request = requests.Request("POST" if posts else "GET", url, headers, auth=login)
        if posts:
            request.json = parameters
        else:
            request.params = parameters or {}
        modified = self._req_modifier(request) if self._req_modifier else None
        ready = self.session.prepare_request(modified or request)
        sent = {n: v for n, v in ready.headers.items() if n.lower() not in _LEFT_TO_TRANSPORT}
        sent["Accept-Encoding"] = "gzip"
        data = gunzip(self._send(Request("get", ready.url, sent, ready.body, posts=posts)))
        check_depth(data)
        return data.decode("utf-8-sig")

    def _with_access(self, href: str) -> tuple[str, tuple[str, str] | None]:
        """Return the URL without a login, and the login to send."""
        url, home = urlsplit(href), self._home
        host = url.netloc.rpartition("@")[2]
        login = requests.utils.get_auth_from_url(href)
        if (url.scheme, host.lower()) == (home.scheme, home.netloc.rpartition("@")[2].lower()):
            present = dict(parse_qsl(url.query, keep_blank_values=True))
            added = urlencode([pair for pair in parse_qsl(home.query) if pair[0] not in present])
            url = url._replace(query="&".join(filter(None, (url.query, added))))
            login = login if any(login) else requests.utils.get_auth_from_url(home.geturl())
        return url._replace(netloc=host).geturl(), login if any(login) else None

    def document(self, link: Document, parameters: Document | None = None) -> Document:
        """Return the JSON object at a link, whose body may ask to be merged into `parameters`."""
        try:
            target = pystac.Link.from_dict({"rel": "next", **link})
            return _parsed(self.read_text(target, parameters=parameters), link["href"])
        except (ValueError, TypeError, AttributeError) as error:
            # The error's own text can quote a URL or a header with a secret.
            raise InputError(
                f"its link to {redact(link['href'])} cannot be followed ({type(error).__name__})"
            ) from None

    def get_pages(
        self, url: str, method: str | None = None, parameters: Document | None = None
    ) -> Iterator[Document]:
        """Yield the pages that have Items, or raise InputError if some are evidently missing.

        pystac-client would stop at an empty page, and follow a loop of links for ever.
        """
        page, progress = _parsed(self.request(url, method, None, parameters), url), _Progress()
        while True:
            progress.add(page)
            links = links_of(page, "next", url)
            if page["features"]:
                yield page
            if not (links and progress.may_follow(links[0])):
                break
            page, url = self.document(links[0], parameters), links[0]["href"]
        progress.check_complete()


class _Progress:
    """What the pages of one search have brought so far."""

    def __init__(self) -> None:
        self._ids: set[str] = set()
        self._links: set[str] = set()
        self._received = self._pages_without_news = 0
        self._matched: int | None = None

    def add(self, page: Document) -> None:
        items = page.get("features")
        if not (isinstance(items, list) and all(isinstance(item, dict) for item in items)):
            raise InputError("its answer is no page of STAC Items; check the URL")
        known = len(self._ids)
        self._ids.update(f"{item.get('collection')}/{item.get('id')}" for item in items)
        self._pages_without_news = 0 if len(self._ids) > known else self._pages_without_news + 1
        self._received += len(items)
        context = page.get("context")
        matched = page.get("numberMatched", isinstance(context, dict) and context.get("matched"))
        if type(matched) is int:
            # A catalogue can change between pages, and some servers count only what is left.
            self._matched = matched if self._matched is None else min(matched, self._matched)

    @property
    def _has_all(self) -> bool:
        return self._matched is not None and len(self._ids) >= self._matched

    def may_follow(self, link: Document) -> bool:
        spelled = json.dumps(link, sort_keys=True)
        if spelled in self._links or self._pages_without_news >= MAX_PAGES_WITHOUT_NEWS:
            if self._has_all:
                return False
            raise InputError(f"its next links form a loop, or bring nothing new, {_INCOMPLETE}")
        self._links.add(spelled)
        return True

    def check_complete(self) -> None:
        if self._matched and self._received < self._matched <= _MAX_EXACT_MATCHES:
            raise InputError(
                f"it ended after {self._received:,} of {self._matched:,} Items, {_INCOMPLETE}"
            )


def links_of(document: Document, relation: str, base: str) -> list[Document]:
    """Return a document's links of one relation, with absolute hrefs."""
    links = document.get("links") or []
    try:
        return [
            link | {"href": urljoin(base, link["href"])}
            for link in links
            if link.get("rel") == relation and link["href"] is not None
        ]
    except (KeyError, TypeError, ValueError, AttributeError):
        raise InputError(f"its links are not valid STAC, {_INCOMPLETE}") from None


def _parsed(text: str, url: str) -> Document:
    try:
        document = json.loads(text)
    except ValueError:
        document = None
    if not isinstance(document, dict):
        raise InputError(f"{redact(url)} did not answer with STAC's JSON; check the URL")
    return document
