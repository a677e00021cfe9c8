"""A job's options as its record shows them: as JSON values, without secrets."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import fields
from datetime import date
from typing import Any, NamedTuple

import numpy as np

from rasterbatch.options import Options
from rasterbatch_workers.core.redaction import redact
from rasterbatch_workers.tasks.introspection import name_of


class StatedOptions(NamedTuple):
    """The options that a user gave, in the form in which the run record stores them."""

    values: dict[str, Any]
    """The options that are not at their defaults."""
    in_memory: list[str]
    """The names of the options whose values exist only in the caller's memory."""


def stated_options(options: Options) -> StatedOptions:
    stated, in_memory = {}, []
    for field in fields(options):
        value = getattr(options, field.name)
        if value is field.default or (
            type(value) is type(field.default) and value == field.default
        ):
            continue
        if field.name == "task" and callable(value):
            value = name_of(value)
            in_memory += ["task"] if "<" in value or value.startswith("__main__") else []
        if field.name in ("manifest", "fields", "windows", "dask") and not isinstance(value, str):
            in_memory.append(field.name)
        else:
            stated[field.name] = json_value(value)
    return StatedOptions(stated, in_memory)


def json_value(value: Any) -> Any:
    """Return a value in a form that JSON can hold, with secrets redacted from any text."""
    if isinstance(value, str | os.PathLike):
        return redact(os.fspath(value))
    if isinstance(value, np.ndarray | np.number | np.bool_):
        return json_value(value.tolist())
    if isinstance(value, Mapping):
        return {str(name): json_value(each) for name, each in value.items()}
    if isinstance(value, Sequence):
        return [json_value(each) for each in value]
    if isinstance(value, date):
        return value.isoformat()
    # NaN is a nodata value but no JSON number.
    is_number = isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
    return value if is_number or value is None else str(value)
