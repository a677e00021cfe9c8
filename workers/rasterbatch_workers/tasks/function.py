"""Calling a user's function and collecting the rows that it returns."""

import contextlib
import dataclasses
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from rasterbatch_workers.bridge import Abandoned
from rasterbatch_workers.errors import ObjectError, Reason

Row = dict[str, Any]
OwnRows = tuple[list[int], pa.RecordBatch]
"""The window of each row, and the rows' own columns."""
_MAX_TRACEBACK_CHARACTERS = 8000


class RowCollector:
    """The rows of one unit, each with the window that it belongs to."""

    def __init__(self, uri: str) -> None:
        self._uri = uri
        self._rows: list[Row] = []
        self._windows: list[int] = []

    def call(self, function: Callable[..., Any], *arguments: Any, about: str = "") -> list[Row]:
        """Return the rows that `function` gives; whatever it raises becomes a task error."""
        try:
            return _as_rows(function(*arguments))
        except Abandoned:
            raise
        except (Exception, SystemExit) as error:
            # The first frame is this one.
            frames = error.__traceback__ and error.__traceback__.tb_next
            text = "".join(traceback.format_exception(type(error), error, frames))
            detail = f"{about}{error!r:.300}\n{text[-_MAX_TRACEBACK_CHARACTERS:]}"
            raise ObjectError(self._uri, Reason.TASK_ERROR, detail) from None
        finally:
            _flush_unfinished_lines()

    def add(self, window: int, rows: list[Row]) -> None:
        self._rows += rows
        self._windows += [window] * len(rows)

    def batch(self) -> OwnRows | None:
        """Return all the rows, or None where there are none."""
        names = dict.fromkeys(
            name for row in self._rows for name in row if name not in ("uri", "id")
        )
        columns = {}
        for name in names:
            try:
                columns[str(name)] = pa.array([_plain(row.get(name)) for row in self._rows])
            except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
                detail = f"the values returned for {name!r} do not fit one Parquet column: {error}"
                raise ObjectError(self._uri, Reason.TASK_ERROR, detail) from error
        return (self._windows, pa.RecordBatch.from_pydict(columns)) if self._rows else None


def _flush_unfinished_lines() -> None:
    """Write out what a function printed without a newline, before its process can be killed."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):  # It is absent or closed.
            stream.flush()


def _as_rows(result: Any) -> list[Row]:
    if result is None:
        return []
    if (row := _as_row(result)) is not None:
        return [row]
    items = result
    if hasattr(result, "to_pylist"):
        items = result.to_pylist()
    elif hasattr(result, "to_dicts"):
        items = result.to_dicts()
    elif hasattr(result, "columns") and hasattr(result, "to_dict"):
        items = result.to_dict("records")
    if isinstance(items, Iterable) and not isinstance(items, str | bytes):
        rows = [_as_row(item) for item in items]
        if None not in rows:
            return [row for row in rows if row is not None]
    raise TypeError(f"a task must return a dict, dicts, a table or None, not {result!r:.80}")


def _as_row(value: Any) -> Row | None:
    """Return a copy, since a function may fill the same dict again; None for what is no row."""
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "_asdict"):
        return dict(value._asdict())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    return None


def _plain(value: Any) -> Any:
    if value is np.ma.masked:
        return None
    return value.tolist() if isinstance(value, np.ndarray | np.number | np.bool_) else value
