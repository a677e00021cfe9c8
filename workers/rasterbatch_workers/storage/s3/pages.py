"""Reading the XML of a ListObjectsV2 answer.

botocore's parser takes many times as long for a page, which would bound a parallel listing.
"""

from urllib.parse import unquote_plus
from xml.etree import ElementTree

from rasterbatch_workers.storage.backend import Entry, Page


def parse_page(xml: bytes, bucket_uri: str) -> Page:
    """Return the page that `xml` holds, or raise ValueError if it is not a whole one."""
    try:
        root = ElementTree.fromstring(xml)
    except ElementTree.ParseError as error:
        raise ValueError(f"the answer is not a whole XML document ({error})") from error
    name = root.tag.rpartition("}")[2]
    if name not in ("ListBucketResult", "ListObjectsV2Response"):
        raise ValueError("the answer is not a list of keys")
    namespace = root.tag.removesuffix(name)
    is_encoded = root.findtext(namespace + "EncodingType") == "url"

    def column(parent: str, tag: str) -> list[str]:
        tag = namespace + tag
        return [element.findtext(tag, "") for element in root.findall(namespace + parent)]

    def uris(keys: list[str]) -> list[str]:
        return [
            bucket_uri + (unquote_plus(key) if is_encoded and ("%" in key or "+" in key) else key)
            for key in keys
        ]

    keys, sizes, etags, times = (
        column("Contents", tag) for tag in ("Key", "Size", "ETag", "LastModified")
    )
    entries = [
        Entry(uri, int(size), etag.replace('"', "") or None, time or None)
        for uri, size, etag, time in zip(uris(keys), sizes, etags, times, strict=True)
    ]
    token = root.findtext(namespace + "NextContinuationToken")
    truncated = root.findtext(namespace + "IsTruncated") == "true"
    if truncated and not token:
        raise ValueError("the page is cut short and has no continuation token")
    return Page(entries, uris(column("CommonPrefixes", "Prefix")), token if truncated else None)
