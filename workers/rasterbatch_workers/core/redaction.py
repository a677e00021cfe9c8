"""Removing the secrets from URLs before they are stored or shown.

The user name and password are removed. A query or fragment is treated as secret unless it is known
to be harmless. It is removed if it only grants access, and is replaced by a hash if it may identify
the object.

Output folders identify an object by its redacted URI, so changing these rules would break resuming.
"""

import hashlib
import re

from rasterbatch_workers.core.steps import file_of

_LOGIN = r"[^/\s:@]+:[^/\s@]+@"
_PASSWORD = re.compile(rf"(?<=://){_LOGIN}")
# A query ends at a space, at punctuation before a space, or at the quote that opened the URL.
_QUERY_TEXT = r"(?:(?![:;,]\s|(?P=quote))\S)*+"
# Every part stops at the next URL, or consumes it, so the time is linear in the length of the text.
_URL = re.compile(
    rf"""(?ix)
    (?: (?P<quote>["']) | )
    (?P<scheme>https?://) (?:{_LOGIN})? (?:[^/\s?]*@)?
    # A path may hold spaces, and a number sign after a space belongs to the path.
    (?P<path> (?: (?!["']?https?://|\s\w+://) (?:[ ]\#|[^\n?\#]) )*+ )
    # The query and the fragment go on after a space if another parameter follows on the line.
    (?P<suffix> [?\#] {_QUERY_TEXT} (?: (?: (?!://|(?P=quote))[^\n] )* &\w+= {_QUERY_TEXT} )? )?
    """
)
_HARMLESS_PARAMETER = r"(versionId=[\w.-]+|(band|generation|v|version)=[\d.]{1,16})"
_DIGEST = r"[0-9a-f]{16}"
_HARMLESS = re.compile(
    rf"""[?\#]|\?({_DIGEST}|{_HARMLESS_PARAMETER}(&{_HARMLESS_PARAMETER})*)[.)\]"']{{0,3}}"""
)
_CREDENTIAL = re.compile(
    r"(?i)(sig|token|key|credential|auth|policy|jwt|hmac|secret|passw|session)\w{0,64}="
)
_FILE_NAME = re.compile(r"(?i)[^/]/[^/]+\.(?!php$|as[hp]x?$|jsp$|cgi$)\w+$")
_STORE_SIGNATURE = re.compile(r"(?i)(^|&)(x-amz-signature|x-goog-signature|sig|awsaccesskeyid)=")


def redact(text: str) -> str:
    """Return `text` without the logins, queries and fragments of the URLs in it.

    Redacting the result again changes nothing.
    """
    # Once a query is removed, the words after it look like part of the path. Hashing in a second
    # pass sees the text as a later call would, which keeps redaction idempotent.
    unsigned = _URL.sub(_without_credentials, text)
    return _PASSWORD.sub("", _URL.sub(_with_digest, unsigned))


def without_login(url: str) -> str:
    """Return a URL without its user name and password, but with its query."""
    return _URL.sub(lambda parts: _location(parts) + (parts["suffix"] or ""), url)


def _location(url: re.Match[str]) -> str:
    return f"{url['quote'] or ''}{url['scheme']}{url['path']}"


def _without_credentials(url: re.Match[str]) -> str:
    """Remove the login, and the query if it is a store's signature or a token for a named file."""
    location, suffix = _location(url), url["suffix"] or ""
    query = suffix.removeprefix("?")
    if _STORE_SIGNATURE.search(query) or (
        _CREDENTIAL.search(query) and _FILE_NAME.search(file_of(location))
    ):
        return location
    return location + suffix


def _with_digest(url: re.Match[str]) -> str:
    location, suffix = _location(url), url["suffix"] or ""
    if not suffix or _HARMLESS.fullmatch(suffix):
        return location + suffix
    query = suffix.removeprefix("?").encode(errors="replace")
    return f"{location}?{hashlib.blake2b(query, digest_size=8).hexdigest()}"
