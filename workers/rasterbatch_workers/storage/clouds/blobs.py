"""The ways in which a URI names an Azure blob."""

import re
from typing import NamedTuple
from urllib.parse import unquote

from rasterbatch_workers.core.uris import is_web, split_bucket

_BLOB_URL = re.compile(r"https://([a-z0-9]+)\.blob\.core\.windows\.net/[^/?]+/")


class Blob(NamedTuple):
    host: str
    """The host or the bare account that the URI names; empty where it names no account."""
    container: str
    key: str
    query: str = ""

    @property
    def account(self) -> str:
        return self.host.partition(".")[0]


def locate(uri: str) -> Blob:
    """Return the parts of an az://, abfs:// or abfss:// URI, or of a blob's URL."""
    authority, path = split_bucket(uri)
    if is_web(uri):
        path, _, query = path.partition("?")
        container, _, key = path.partition("/")
        return Blob(authority, container, unquote(key), query)
    container, _, host = authority.partition("@")
    if not host and "." in container:  # A container's name has no dot, so this is a host.
        host = container
        container, _, path = path.partition("/")
    return Blob(host.lower(), container, path)


def account_of_url(url: str) -> str | None:
    """Return the account of an `https://ACCOUNT.blob.core.windows.net/CONTAINER/...` URL."""
    match = _BLOB_URL.match(url)
    return match[1] if match else None


def as_azure_uri(url: str) -> str:
    """Return the az:// URI of the blob at `url`, without any signature."""
    blob = locate(url)
    return f"az://{blob.container}@{blob.host}/{blob.key}"


def signatures_in(sas: str) -> tuple[str, str]:
    """Return the secret part of a shared access signature, both encoded and decoded."""
    signature = sas.partition("sig=")[2].partition("&")[0]
    return signature, unquote(signature)
