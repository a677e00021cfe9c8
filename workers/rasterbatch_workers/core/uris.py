"""Full URIs: `scheme://...` for remote objects and absolute paths for local ones.

Keys are kept as they are stored. They never pass through a URL parser, which would cut them at
`#` or `?` and decode `%`.
"""

import os
import re

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")
_ALIASES = {"s3a": "s3", "s3n": "s3", "gcs": "gs"}


def scheme(uri: str) -> str:
    """Return the scheme in lower case, or "" for a path."""
    # A fast path, since this function is called several times for every request.
    if uri.startswith("s3://"):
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


def in_directory_bucket(uri: str) -> bool:
    """Return whether `uri` is in an S3 directory bucket, or behind an access point of one."""
    return uri.startswith("s3://") and split_bucket(uri)[0].endswith(("--x-s3", "--xa-s3"))


def is_vrt(uri: str) -> bool:
    return uri.lower().endswith(".vrt")


def is_web(uri: str) -> bool:
    return scheme(uri) in ("http", "https")


def is_azure(uri: str) -> bool:
    return scheme(uri) in ("az", "abfs", "abfss")


def is_cloud(uri: str) -> bool:
    """Return whether the scheme of `uri` is that of Google Cloud Storage or of Azure."""
    return scheme(uri) == "gs" or is_azure(uri)
