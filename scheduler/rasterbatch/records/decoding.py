"""Parsing and validating stored run records."""

import functools
import json
import math
from collections.abc import Iterator
from datetime import datetime
from types import UnionType
from typing import Any, Literal, Union, cast, get_args, get_origin, get_type_hints, is_typeddict

from rasterbatch.records.record import FORMAT_VERSION, RunRecord
from rasterbatch_workers.core.errors import InputError
from rasterbatch_workers.core.redaction import redact

_keys_of = functools.cache(get_type_hints)


def decode(uri: str, data: bytes) -> RunRecord:
    """Return the record in `data`, keeping keys that we do not know, or raise InputError."""
    try:
        document = json.loads(data)
        version = document.get("format_version") if isinstance(document, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise InputError(
                f"{redact(uri)} is a record of format version {version}, and this release reads "
                f"up to {FORMAT_VERSION}; upgrade rasterbatch"
            )
        return _validated(document)
    except (ValueError, OverflowError, RecursionError) as error:
        raise InputError(f"{redact(uri)} is damaged, or no run record: {error}") from error


def started_at(record: RunRecord) -> datetime:
    return datetime.fromisoformat(record["timings"]["started_at"])


def _validated(document: Any) -> RunRecord:
    for problem in _type_errors(document, RunRecord, "record"):
        raise ValueError(problem)
    record = cast("RunRecord", document)
    if len(record["shard"]) != 2 or not 0 <= record["shard"][0] < record["shard"][1]:
        raise ValueError("record.shard is not an index and a count")
    if started_at(record).tzinfo is None:
        raise ValueError("record.timings.started_at has no time zone")
    return record


def _type_errors(value: Any, expected: Any, path: str) -> Iterator[str]:
    """Yield the ways in which a JSON value is not of the type `expected`."""
    origin, arguments = get_origin(expected), get_args(expected)
    if origin in (Union, UnionType):
        if value is not None:  # Every union in a record is some type or None.
            yield from _type_errors(value, arguments[0], path)
    elif not _fits(value, expected):
        yield f"{path} cannot be {json.dumps(value)[:40]}"
    elif is_typeddict(expected):
        for key, kind in _keys_of(expected).items():
            if key in value:
                yield from _type_errors(value[key], kind, f"{path}.{key}")
            elif key in expected.__required_keys__:
                yield f"{path}.{key} is missing"
    elif origin in (list, dict):
        for place, item in value.items() if origin is dict else enumerate(value):
            yield from _type_errors(item, arguments[-1], f"{path}.{place}")


def _fits(value: Any, expected: Any) -> bool:
    if get_origin(expected) is Literal:
        return value in get_args(expected)
    if expected is float:
        return isinstance(value, int | float) and math.isfinite(value)
    kind = dict if is_typeddict(expected) else get_origin(expected) or expected
    return expected is Any or isinstance(value, kind)
