"""Calling a user's function and collecting the rows that it returns."""

import traceback
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from rasterbatch_workers.bridge import Abandoned
from rasterbatch_workers.errors import ObjectError, Reason

_MAX_TRACEBACK_CHARACTERS = 8000


class RowCollector:
    """The rows of one unit, each with the window that it belongs to."""

    def __init__(self, uri: str) -> None:
        self._uri = uri
        self._rows: list[Mapping[str, Any]] = []
        self._windows: list[int] = []

    def call(
        self, function: Callable[..., Any], *arguments: Any, about: str = ""
    ) -> list[Mapping[str, Any]]:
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

    def add(self, window: int, rows: list[Mapping[str, Any]]) -> None:
        self._rows += rows
        self._windows += [window] * len(rows)

    def batch(self) -> tuple[list[int], pa.RecordBatch] | None:
        """Return the window of each row and the rows' own columns; None without rows."""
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


def _as_rows(result: Any) -> list[Mapping[str, Any]]:
    if result is None or isinstance(result, Mapping):
        return [] if result is None else [dict(result)]
    if hasattr(result, "to_pylist") or hasattr(result, "to_dict"):
        result = result.to_pylist() if hasattr(result, "to_pylist") else result.to_dict("records")
    rows = (
        [dict(row) if isinstance(row, Mapping) else row for row in result]
        if isinstance(result, Iterable)
        else [result]
    )
    if not all(isinstance(row, dict) for row in rows):
        raise TypeError(f"a task must return a dict, dicts, a table or None, not {result!r:.80}")
    return rows


def _plain(value: Any) -> Any:
    if value is np.ma.masked:
        return None
    return value.tolist() if isinstance(value, np.ndarray | np.number | np.bool_) else value
