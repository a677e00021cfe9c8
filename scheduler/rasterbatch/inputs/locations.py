"""Columns of keys, paths and URLs, made into full URIs."""

from collections.abc import Callable

import pyarrow as pa
import pyarrow.compute as pc

from rasterbatch_workers.errors import InputError
from rasterbatch_workers.storage import uris

_FULL = r"^(/|~/|[A-Za-z][A-Za-z0-9+.-]+://)"
# Anything else may be a spelling that `uris.normalise` changes.
_UNUSUAL = r"^(~/|/vsis3/|(s3a|s3n|gcs|file|\w*[A-Z]\w*)://)|^/(.*/)?\.{0,2}/"


def is_relative(locations: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.invert(pc.match_substring_regex(locations, _FULL))


def full_uris(locations: pa.ChunkedArray, prefix: str | None) -> pa.ChunkedArray:
    """Return full URIs, putting `prefix` before the locations that are relative."""
    chunks = []
    for chunk in locations.chunks:
        relative = is_relative(chunk)
        if pc.any(relative).as_py():
            if prefix is None:
                raise InputError(
                    f"{chunk.filter(relative)[0].as_py()!r} is not a full URI; "
                    "give the SOURCE that it lies in, or write full URIs"
                )
            keys = rewrite(chunk, r"^\./", lambda key: key.removeprefix("./"))
            chunk = pc.if_else(relative, pc.binary_join_element_wise(prefix, keys, ""), chunk)
        chunks.append(rewrite(chunk, _UNUSUAL, uris.normalise))
    return pa.chunked_array(chunks, pa.string())


def rewrite(text: pa.Array, pattern: str, change: Callable[[str], str]) -> pa.Array:
    """Return `text` with `change` applied to just the values that match, which are often none."""
    matches = pc.match_substring_regex(text, pattern).fill_null(False)
    if not pc.any(matches).as_py():
        return text
    changed = [change(value) for value in text.filter(matches).to_pylist()]
    return pc.replace_with_mask(text, matches, pa.array(changed, pa.string()))
