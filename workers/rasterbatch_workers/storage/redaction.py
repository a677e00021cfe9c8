"""Keeping the secrets in URLs out of all that is stored or shown.

Output folders know an object by its redacted URI, so what becomes of one must not change.
"""

import hashlib
import re

_SECRET_NAMES = "sig|token|key|credential|auth|policy|jwt|hmac|secret|passw|session"
_SIGNED_URL = re.compile(
    rf"(?i)(https?://[^\n?]{{0,4096}})\?(\S*?(?:{_SECRET_NAMES})\w{{0,64}}=[^\s\"']*)"
)
# Where the path names a file, or a store has signed it, the query only grants access.
_FILE_NAME = re.compile(r"(?i)[^/]/[^/]+\.(?!php$|as[hp]x?$|jsp$|cgi$)\w+$")
_STORE_SIGNATURE = re.compile(r"(?i)(^|&)(x-amz-signature|x-goog-signature|sig|awsaccesskeyid)=")
_PASSWORD = re.compile(r"(?<=://)[^/\s:@]+:[^/\s@]+@")
_WEB_LOGIN = re.compile(r"(?i)(https?://)[^/\s?]*@")


def redact(text: str) -> str:
    """Return `text` without the signed query strings and logins of the URLs in it."""
    return _WEB_LOGIN.sub(r"\1", _PASSWORD.sub("", _SIGNED_URL.sub(_unsigned, text)))


def _unsigned(url: re.Match[str]) -> str:
    path, query = url.groups()
    if _FILE_NAME.search(path) or _STORE_SIGNATURE.search(query):
        return path
    # It may be the query that tells one object from another.
    return f"{path}?{hashlib.blake2b(query.encode(errors='replace'), digest_size=8).hexdigest()}"
