"""JSON and JSON Lines, parsed in batches so that millions of values never exist at once."""

import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from rasterbatch.inputs.files import decode
from rasterbatch_workers.core.errors import InputError

MAX_DEPTH = 64
_BATCH_BYTES = 2**20
_START = re.compile(rb"(?:\xef\xbb\xbf)?\s*([\[{])")
# A text list can also start with a bracket, if its first key is like "[old]/a.tif".
_FILE_NAME = re.compile(rb'[^"\r\n]*\.\w+[ \t]*(?:[\r\n]|$)')
_NEXT_OBJECT = re.compile(rb"\s+\{")
_LONG_MEMBER = re.compile(rb'"(?:features|objects)"\s*:\s*\[')
_FIRST_KEY = re.compile(rb'\s*\{\s*("\w+")')
_ESCAPE = re.compile(rb"\\.")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_CHANGE = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)


def is_json(data: bytes) -> bool:
    return bool(_START.match(data)) and not _FILE_NAME.match(data[:4096])


def json_batches(data: bytes) -> Iterator[list[Any]]:
    """Yield the elements of an array, the lines of JSON Lines, or a lone object, in batches.

    An object with a long `features` or `objects` array is yielded as several copies, each with one
    slice of the array. Only the last copy has the members that follow the array.
    """
    check_depth(data)
    start = _START.match(data)
    if start and start[1] == b"[":
        yield from _pieces(data, start.end(), b"]")
    elif start and _is_json_lines(data, start.start(1)):
        lines_before = 0
        for lines in line_batches(data):
            numbered = enumerate(lines, lines_before)
            yield [parse_json(line, lines_before=n) for n, line in numbered if line.strip()]
            lines_before += len(lines)
    elif member := _LONG_MEMBER.search(data, 0, _BATCH_BYTES):
        yield from ([piece] for piece in _pieces(data, member.end(), b"]}"))
    else:
        yield [parse_json(decode(data))]


def _is_json_lines(data: bytes, start: int) -> bool:
    end = max(data.find(b"\n", start), 0) or data.find(b"\r", start)
    return end > 0 and bool(_NEXT_OBJECT.match(data, end)) and data[:end].rstrip().endswith(b"}")


def line_batches(data: bytes) -> Iterator[list[str]]:
    """Yield the lines of a text in batches, without their endings."""
    start = 0
    while start < len(data):
        stop = data.find(b"\n", start + _BATCH_BYTES) + 1 or len(data)
        # str.splitlines would also cut at characters that a key may hold.
        text = decode(data[start:stop]).replace("\r\n", "\n").replace("\r", "\n")
        yield text.removesuffix("\n").split("\n")
        start = stop


def _pieces(data: bytes, start: int, closing: bytes) -> Iterator[Any]:
    """Yield copies of the document, each with one slice of the array that opens at `start`."""
    opening = data[:start]
    key = _FIRST_KEY.match(data, start)
    between = re.compile(rb"\}\s*(,)\s*\{\s*" + key[1] if key else rb'"\s*(,)\s*"')
    size_bytes = _BATCH_BYTES
    while cut := between.search(data, start + size_bytes):
        try:
            piece = json.loads(decode(opening + data[start : cut.start(1)] + closing))
        except ValueError:
            # The cut fell inside an element, so try again with a longer slice.
            size_bytes *= 2
        else:
            yield piece
            start, size_bytes = cut.end(1), _BATCH_BYTES
    skipped_lines = data.count(b"\n", len(opening), start)
    yield parse_json(decode(opening + data[start:]), lines_before=skipped_lines)


def parse_json(text: str, *, lines_before: int = 0) -> Any:
    """Parse JSON or raise InputError; `lines_before` is added to the reported line number."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        near = text[max(0, error.pos - 20) : error.pos + 20]
        # Show no excerpt if the text may hold a URL: `redact` cannot recognise a fragment of one.
        shown = "" if "://" in text or "?" in text else f", near {near!r}"
        raise InputError(
            f"line {lines_before + error.lineno} is not valid JSON ({error.msg}{shown}); "
            "correct it, or copy the file again if it is cut short"
        ) from None
    except ValueError as error:
        raise InputError(f"it is not usable JSON ({error}); correct it") from None


def check_depth(data: bytes) -> None:
    """Refuse nesting that would overflow the stack of a parser, without parsing."""
    structure = _ESCAPE.sub(b"", data).translate(None, _NOT_STRUCTURE).replace(b'""', b"")
    marks = np.frombuffer(structure, np.uint8)
    in_string = np.logical_xor.accumulate(marks == ord('"'))
    if _DEPTH_CHANGE[marks[~in_string]].cumsum(dtype=np.int32).max(initial=0) > MAX_DEPTH:
        raise InputError(f"its JSON nests deeper than the limit of {MAX_DEPTH} levels; flatten it")
