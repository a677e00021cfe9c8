"""Building the results table, a column at a time, from the outputs of many units."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from rasterbatch.catalog.model import RESULT_COLUMNS
from rasterbatch.output.folder import encode
from rasterbatch.planning.matching import column_conflict
from rasterbatch.planning.requested import RequestedWork
from rasterbatch.planning.worklist import WorkList
from rasterbatch_workers.core.arrays import Ints
from rasterbatch_workers.core.units import TaskOutput
from rasterbatch_workers.core.windows import NO_WINDOW
from rasterbatch_workers.tasks.schemas import conform, fitted, unify, widen


class RowBuilder:
    """Builds results tables. `schema` fits the earlier parts and every row admitted so far."""

    def __init__(
        self,
        work: WorkList,
        requested: RequestedWork,
        earlier: pa.Schema,
    ) -> None:
        self._work, self._task, self._ids = work, requested.task, requested.windows.ids
        self._admitted: set[pa.Schema] = set()
        self._earlier_types = {field.name: field.type for field in earlier}
        taken = {*RESULT_COLUMNS, *self._task.columns, *work.labels.columns, "scenes"}
        try:
            self._kept = self._in_earlier_types(
                {
                    f"field_{name}" if name.lower() in taken else name: column.combine_chunks()
                    for name, column in requested.kept.items()
                }
            )
            if earlier:
                # Whether a column fits an earlier type depends on all of its values.
                labels = self._metadata(np.arange(len(work))) | self._kept_of_scenes()
                today = pa.schema({name: column.type for name, column in labels.items()})
                self._earlier_types = {field.name: field.type for field in widen(earlier, today)}
            self.schema = widen(earlier, self._build([], []).schema)
        except (TypeError, pa.ArrowException) as error:
            raise column_conflict(error) from error

    @property
    def file_column(self) -> str | None:
        """The column that names the files which the task writes."""
        return self._task.files and self._task.files.column

    def size_bytes(self, rows: Any) -> int:
        """Return the approximate size of one unit's rows in a table."""
        return 0 if rows is None else self._task.size_bytes(rows)

    def admit(self, rows: Any) -> None:
        """Widen the schema to fit one unit's rows, or raise TypeError if that is impossible."""
        schema = None if rows is None else self._task.schema_of(rows)
        if schema is None or schema in self._admitted:
            return
        try:
            encode([], schema)
        except pa.ArrowException as error:
            raise TypeError(str(error)) from error
        self.schema = unify(self.schema, schema)
        self._admitted.add(schema)

    def table(self, numbers: Sequence[int], outputs: Sequence[TaskOutput[Any]]) -> pa.Table:
        """Return the rows of the units with these numbers."""
        kept = [index for index, output in enumerate(outputs) if output.rows is not None]
        return conform(
            self._build([numbers[i] for i in kept], [outputs[i] for i in kept]), self.schema
        )

    def _build(self, numbers: list[int], outputs: list[TaskOutput[Any]]) -> pa.Table:
        counts, windows, columns = self._task.tabulate([output.rows for output in outputs])
        unit = np.repeat(np.arange(len(numbers)), counts)
        chosen = np.array(numbers, np.int64)
        metadata = {name: column.take(unit) for name, column in self._metadata(chosen).items()}
        window = pa.array(windows, pa.int64(), mask=windows == NO_WINDOW)
        ids = metadata.pop("id", window) if self._ids is None else self._ids.take(window)
        metadata |= {name: column.take(window) for name, column in self._kept.items()}
        extra_columns = {name: column for name, column in metadata.items() if name not in columns}
        if self._work.mosaics is None:
            names = self._work.names(chosen).take(unit)
            return pa.table({"uri": names, "id": ids, **columns, **extra_columns})
        of_scenes = self._of_scenes(chosen, outputs, unit, windows)
        # The date of the period says which unit a row belongs to, so no task may replace it.
        own = {
            f"task_{n}" if n in ("date", "scenes") else n: column for n, column in columns.items()
        }
        of_scenes = {name: column for name, column in of_scenes.items() if name not in own}
        return pa.table({"id": ids, "date": metadata["date"], **own, **extra_columns, **of_scenes})

    def _of_scenes(
        self, numbers: Ints, outputs: list[TaskOutput[Any]], unit: Ints, windows: Ints
    ) -> dict[str, Any]:
        """Return the scenes that supplied each row's pixels, and the first one's properties."""
        mosaics = self._work.mosaics
        assert mosaics
        scenes, sizes = [np.zeros(0, np.int64)], [np.zeros(0, np.int32)]
        edges = np.searchsorted(unit, np.arange(len(outputs) + 1))
        for position, (row, output) in enumerate(
            zip(self._work.label[numbers], outputs, strict=True)
        ):
            assert output.scenes is not None
            order = np.argsort(output.windows)
            own = windows[edges[position] : edges[position + 1]]
            supplied = output.scenes.take(order[np.searchsorted(output.windows, own, sorter=order)])
            in_table = np.array([scene for _, scene, _ in mosaics.in_order(row)])
            scenes.append(in_table[supplied.flat()])
            sizes.append(supplied.sizes)
        flat, offsets = np.concatenate(scenes), np.concatenate([[0], *sizes]).cumsum()
        best = pa.array(np.append(flat, 0)[offsets[:-1]], mask=np.diff(offsets) == 0)
        kept = {name: column.take(best) for name, column in self._kept_of_scenes().items()}
        names = pa.ListArray.from_arrays(offsets.astype(np.int32), mosaics.table.names.take(flat))
        return kept | {"scenes": names}

    def _metadata(self, numbers: Ints) -> dict[str, pa.ChunkedArray]:
        return self._as_columns(self._work.metadata(numbers))

    def _kept_of_scenes(self) -> dict[str, pa.ChunkedArray]:
        return self._as_columns(self._work.mosaics.table.kept if self._work.mosaics else {})

    def _as_columns(self, labels: dict[str, pa.ChunkedArray]) -> dict[str, pa.ChunkedArray]:
        own = self._task.columns
        return self._in_earlier_types(
            {f"manifest_{name}" if name in own else name: each for name, each in labels.items()}
        )

    def _in_earlier_types(self, columns: dict[str, Any]) -> dict[str, Any]:
        """Return the columns, with those whose types clash with earlier results converted."""
        types = self._earlier_types
        return {name: fitted(each, types.get(name, pa.null())) for name, each in columns.items()}
