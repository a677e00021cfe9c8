"""Reading the XML of a ListObjectsV2 answer.

It is read column by column with regular expressions, because an XML parser takes over twice as
long, and that would bound the speed of a parallel listing.
"""

import re
from urllib.parse import unquote_plus

from rasterbatch_workers.storage.backend import Entry, Page

_ROOT = re.compile(r"<(\w+:)?(\w+)")
_ENTITY = re.compile(r"&(?:#x([0-9A-Fa-f]+)|#([0-9]+)|(amp|lt|gt|quot|apos));")
_CHARACTERS = {"amp": "&", "lt": "<", "gt": ">", "quot": '"', "apos": "'"}


def parse_page(xml: str, bucket_uri: str) -> Page:
    """Return the page that `xml` holds, or raise ValueError if it is not a whole one."""
    xml = _whole_document(xml)
    is_encoded = _first("EncodingType", xml) == "url"

    def uris(keys: list[str]) -> list[str]:
        return [
            bucket_uri + (unquote_plus(key) if is_encoded and ("%" in key or "+" in key) else key)
            for key in keys
        ]

    count = xml.count("<Contents>")
    keys, sizes, etags, times = (
        _column(tag, xml, count) for tag in ("Key", "Size", "ETag", "LastModified")
    )
    entries = [
        Entry(uri, int(size), etag.replace('"', "") or None, time or None)
        for uri, size, etag, time in zip(uris(keys), sizes, etags, times, strict=True)
    ]
    folders = uris([_first("Prefix", item) for item in xml.split("<CommonPrefixes>")[1:]])
    token = _first("NextContinuationToken", xml)
    truncated = _first("IsTruncated", xml) == "true"
    if truncated and not token:
        raise ValueError("the page is cut short and has no continuation token")
    return Page(entries, folders, token if truncated else None)


def _whole_document(xml: str) -> str:
    """Return `xml` without namespace prefixes, having checked its kind and that it ends."""
    root = _ROOT.search(xml)
    if not root or root[2] not in ("ListBucketResult", "ListObjectsV2Response"):
        raise ValueError("the answer is not a list of keys")
    if root[1]:
        xml = re.sub(f"(</?){root[1]}", r"\1", xml)
    if not xml.rstrip().endswith(f"</{root[2]}>"):
        raise ValueError("the answer breaks off")
    return xml


def _column(tag: str, xml: str, count: int) -> list[str]:
    """Return the text of `tag` in each of the `count` objects; empty where one lacks it."""
    texts = re.findall(f"<{tag}>([^<]*)<", xml)
    if len(texts) != count:
        return [_first(tag, item) for item in xml.split("<Contents>")[1:]]
    # XML cannot hold a NUL, so one pass serves the whole column.
    return _unescape("\0".join(texts)).split("\0") if texts else []


def _first(tag: str, xml: str) -> str:
    return _unescape(match[1]) if (match := re.search(f"<{tag}>([^<]*)<", xml)) else ""


def _unescape(text: str) -> str:
    def character(match: re.Match[str]) -> str:
        hexadecimal, decimal, name = match.groups()
        return _CHARACTERS[name] if name else chr(int(decimal) if decimal else int(hexadecimal, 16))

    # Every ETag is in quotes, which makes them worth a shortcut.
    return _ENTITY.sub(character, text.replace("&quot;", '"').replace("&#34;", '"'))
