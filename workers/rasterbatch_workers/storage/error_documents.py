"""Reading a server's explanation of an error, without the secrets that it may repeat."""

import contextlib
import json
import re
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import unquote
from xml.etree import ElementTree

from rasterbatch_workers.core.redaction import redact
from rasterbatch_workers.core.uris import is_web

_MAX_DOCUMENT_CHARACTERS = 2**16
_MAX_TEXT_CHARACTERS = 500
# A shorter value is no secret, and removing it would damage ordinary words.
_MIN_SECRET_CHARACTERS = 4
_LOOKS_SECRET = re.compile(
    r"\b(?:AKIA|ASIA)[A-Z0-9]{16}\b"  # The id of an AWS access key.
    r"|(?i:\b(?:credential|signature|sig|token)=)[^\s,&'\"]+"
    r"|[A-Za-z0-9+/=%]{40,}"  # A secret key, a session token or a signature.
)
_REMOVED = "[removed]"


class ErrorDocument(NamedTuple):
    """Each field is empty where the document lacks it."""

    code: str
    message: str
    region: str


def parse_error(body: str, uri: str, secrets: Iterable[str | None]) -> ErrorDocument:
    """Return what the body of a failed request for `uri` says, as far as the body is readable."""
    # Only three elements are read, since the others repeat the request with its keys and token.
    texts = _texts(body) or (_json_message(body) if is_web(uri) else {})
    query = uri.partition("?")[2] if is_web(uri) else ""
    in_url = [parameter.partition("=")[2] for parameter in query.split("&")]
    message = without_secrets(texts.get("Message", ""), (*secrets, *in_url, *map(unquote, in_url)))
    code, region = (texts.get(name, "")[:_MAX_TEXT_CHARACTERS] for name in ("Code", "Region"))
    return ErrorDocument(code, message, region)


def without_secrets(text: str, secrets: Iterable[str | None] = ()) -> str:
    """Return `text` as one short line, without `secrets` or anything that looks like a secret."""
    for secret in secrets:
        if secret and len(secret) >= _MIN_SECRET_CHARACTERS:
            text = text.replace(secret, _REMOVED)
    line = " ".join(_LOOKS_SECRET.sub(_REMOVED, redact(text[:_MAX_DOCUMENT_CHARACTERS])).split())
    return line[:_MAX_TEXT_CHARACTERS]


def _json_message(body: str) -> dict[str, str]:
    """Return the explanation in an API's error, under the name that it has in a store's XML."""
    with contextlib.suppress(ValueError, RecursionError, AttributeError):
        document = json.loads(body[:_MAX_DOCUMENT_CHARACTERS])
        for name in ("description", "detail", "message"):
            if isinstance(text := document.get(name), str):
                return {"Message": text}
    return {}


def _texts(body: str) -> dict[str, str]:
    """Return the text of each element by its name, up to where the XML ends or breaks."""
    # libcurl reports the bodies that GDAL receives with their chunk sizes, before and after.
    _, start, rest = body[:_MAX_DOCUMENT_CHARACTERS].partition("<Error")
    parser: ElementTree.XMLPullParser[ElementTree.Element] = ElementTree.XMLPullParser()
    texts = {}
    with contextlib.suppress(ElementTree.ParseError, ValueError):
        parser.feed(start + rest)
        for *_, element in parser.read_events():
            if isinstance(element, ElementTree.Element):
                texts[element.tag.rpartition("}")[2]] = element.text or ""
    return texts
