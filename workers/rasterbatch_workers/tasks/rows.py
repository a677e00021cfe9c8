"""Tasks that give their rows one at a time, as dicts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rasterbatch_workers.core.errors import ObjectError, Reason
from rasterbatch_workers.core.startup import import_arrow
from rasterbatch_workers.tasks.base import Columns, WindowTask

if TYPE_CHECKING:
    import pyarrow as pa

Row = dict[str, Any]
# Roughly the bytes that the URI, the id and the input's extra columns add to each row.
_ROW_BYTES = 100


class RowBatch(NamedTuple):
    """The rows of one unit, and the window of each."""

    windows: list[int]
    columns: "pa.RecordBatch"


class RowCollector:
    """Gathers the rows of one unit into a RowBatch."""

    def __init__(self, uri: str) -> None:
        self._uri = uri
        self._rows: list[Row] = []
        self._windows: list[int] = []

    def add(self, window: int, *rows: Row) -> None:
        self._rows += rows
        self._windows += [window] * len(rows)

    def batch(self) -> RowBatch | None:
        """Return all the rows, or None where there are none. The scheduler adds `uri` and `id`."""
        import pyarrow as pa

        names = (name for row in self._rows for name in row if name not in ("uri", "id"))
        columns = {}
        for name in dict.fromkeys(names):
            try:
                columns[str(name)] = pa.array([_plain(row.get(name)) for row in self._rows])
            except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
                detail = f"the values returned for {name!r} do not fit one Parquet column: {error}"
                raise ObjectError(self._uri, Reason.TASK_ERROR, detail) from error
        return RowBatch(self._windows, pa.RecordBatch.from_pydict(columns)) if self._rows else None


@dataclass(frozen=True, kw_only=True)
class RowTask(WindowTask[RowBatch]):
    """A task whose `compute` fills a RowCollector. Most new tasks can start from here."""

    def load(self) -> None:
        import_arrow()

    def size_bytes(self, rows: RowBatch) -> int:
        return _ROW_BYTES * len(rows.windows) + int(rows.columns.nbytes)

    def schema_of(self, rows: RowBatch) -> "pa.Schema":
        return rows.columns.schema

    def tabulate(self, units: Sequence[RowBatch]) -> Columns:
        import pyarrow as pa

        from rasterbatch_workers.tasks.schemas import conform, unify

        # An Arrow table without columns has no rows, so add a placeholder column. It is named "uri"
        # because RowCollector never produces that name.
        tables = [
            pa.table([pa.nulls(len(windows)), *columns.columns], ["uri", *columns.schema.names])
            for windows, columns in units
        ]
        schema = unify(pa.schema({"uri": pa.null()}), *{table.schema: None for table in tables})
        joined = pa.concat_tables([schema.empty_table(), *(conform(t, schema) for t in tables)])
        joined = joined.drop_columns("uri").combine_chunks()
        return Columns(
            np.array([len(rows.windows) for rows in units], np.int64),
            np.array([window for rows in units for window in rows.windows], np.int64),
            {name: joined[name] for name in joined.column_names},
        )


def _plain(value: Any) -> Any:
    if value is np.ma.masked:
        return None
    return value.tolist() if isinstance(value, np.ndarray | np.number | np.bool_) else value
