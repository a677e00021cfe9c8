"""Columns of keys, paths and URLs, made into full URIs."""

import os
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from rasterbatch.inputs.columns import any_match
from rasterbatch.inputs.files import path_of
from rasterbatch_workers.core import uris
from rasterbatch_workers.core.errors import InputError
from rasterbatch_workers.core.redaction import redact

_FULL = r"^(/|~/|[A-Za-z][A-Za-z0-9+.-]+://)"
# Locations that `normalise` may change. All others skip that per-value Python call.
_UNUSUAL = r"^(~/|/vsis3/|(s3a|s3n|gcs|file|\w*[A-Z]\w*)://)|^/(.*/)?\.{0,2}/|^http.*\?.* "
_MAYBE_SECRET = r"(?is)https?://.*[?#@]|://[^/]*:[^/]*@"


def normalise(location: str | os.PathLike[str]) -> str:
    """Return the full URI of a path or URL, with the spaces in a URL's query encoded.

    `redact` takes a space for the end of a URL, and would leave the rest of the query visible.
    """
    uri = uris.normalise(location)
    path = path_of(uri) if "?" in uri else uri
    return path + uri.removeprefix(path).replace(" ", "%20")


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
        chunks.append(rewrite(chunk, _UNUSUAL, normalise))
    return pa.chunked_array(chunks, pa.string())


def redacted(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return a column without the secrets of its URLs, even those inside lists and structs."""
    if not any(any_match(text, _MAYBE_SECRET) for text in _texts(column)):
        return column
    return pa.chunked_array([pa.array(map(_redacted_value, column.to_pylist()), column.type)])


def _texts(column: pa.ChunkedArray) -> Iterator[pa.ChunkedArray]:
    """Yield all the text that a column holds, at any depth."""
    kind = column.type
    if pa.types.is_struct(kind):
        for member in column.flatten():
            yield from _texts(member)
    elif pa.types.is_map(kind):
        entries = pa.list_(pa.struct([kind.key_field, kind.item_field]))
        yield from _texts(column.cast(entries))
    elif pa.types.is_dictionary(kind):
        yield from _texts(column.cast(kind.value_type))
    elif hasattr(kind, "value_field"):
        yield from _texts(pc.list_flatten(column))
    elif kind in (pa.string(), pa.large_string(), pa.string_view(), pa.json_()):
        yield column.cast(pa.string())


def _redacted_value(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _redacted_value(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_redacted_value, value))
    return redact(value) if isinstance(value, str) else value


def rewrite(text: pa.Array, pattern: str, change: Callable[[str], str]) -> pa.Array:
    """Return `text` with `change` applied to just the values that match, which are often none."""
    matches = pc.match_substring_regex(text, pattern).fill_null(False)
    if not pc.any(matches).as_py():
        return text
    changed = [change(value) for value in text.filter(matches).to_pylist()]
    return pc.replace_with_mask(text, matches, pa.array(changed, pa.string()))
