"""Full URIs: `scheme://...` for remote objects and absolute paths for local ones.

Keys are kept as they are stored. They never pass through a URL parser, which would cut them at
`#` or `?` and decode `%`.
"""

import os
import re

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")
_ALIASES = {"s3a": "s3", "s3n": "s3", "gcs": "gs"}
SIGNED_QUERY = r"(?i)(https?://[^\s?]*)\?\S*?(sig|token|key|credential|auth|policy)\w*=[^\s\"']*"
_SIGNED_QUERY = re.compile(SIGNED_QUERY)
_PASSWORD = re.compile(r"(?<=://)[^/\s:@]+:[^/\s@]+@")


def scheme(uri: str) -> str:
    """Return the scheme in lower case, or "" for a path."""
    if uri.startswith("s3://"):  # Asked several times for every request.
        return "s3"
    match = _SCHEME.match(uri)
    return match[1].lower() if match else ""


def normalise(location: str | os.PathLike[str]) -> str:
    """Return the full URI of a path or URL as a user would type it."""
    text = os.fspath(location)
    if text.startswith("/vsis3/"):
        return "s3://" + text.removeprefix("/vsis3/")
    name = scheme(text)
    rest = text.partition("://")[2] if name else text
    if name in ("", "file"):
        return os.path.abspath(os.path.expanduser(rest))  # noqa: PTH100, PTH111 (keeps symlinks)
    return f"{_ALIASES.get(name, name)}://{rest}"


def join(folder: str, *names: str) -> str:
    """Return the URI of `names` under `folder`."""
    return "/".join([folder.removesuffix("/"), *names])


def split_bucket(uri: str) -> tuple[str, str]:
    """Return the bucket and the key of a remote URI."""
    bucket, _, key = uri.partition("://")[2].partition("/")
    return bucket, key


def redact(text: str) -> str:
    """Return `text` without the signed query strings and passwords of the URLs in it."""
    return _PASSWORD.sub("", _SIGNED_QUERY.sub(r"\1", text))
