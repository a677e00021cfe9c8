"""The rows of results, built a column at a time from many outcomes."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from rasterbatch.job import Task
from rasterbatch.output.folder import encode_table
from rasterbatch.planning.worklist import WorkList
from rasterbatch_workers.errors import InputError
from rasterbatch_workers.geometry.runs import Ints, ragged_range
from rasterbatch_workers.messages import NO_WINDOW, Product, Statistics
from rasterbatch_workers.tasks import statistic_names
from rasterbatch_workers.tasks.function import OwnRows

_HISTOGRAM = pa.list_(pa.struct([("value", pa.float64()), ("count", pa.float64())]))


def unify(*schemas: pa.Schema) -> pa.Schema:
    """Return the schema that holds all; raise TypeError where a column has two kinds of value."""
    try:
        return pa.unify_schemas(list(schemas), promote_options="permissive")
    except (pa.ArrowTypeError, pa.ArrowInvalid) as error:
        raise TypeError(str(error)) from error


def conform(table: pa.Table, schema: pa.Schema) -> pa.Table:
    if table.schema == schema:
        return table
    columns = [
        table[field.name].cast(field.type, safe=False)
        if field.name in table.column_names
        else pa.nulls(len(table), field.type)
        for field in schema
    ]
    return pa.table(columns, schema=schema)


def size_bytes(rows: list[Statistics] | OwnRows | None) -> int:
    """Return roughly what the rows of one product will take in a table."""
    if isinstance(rows, list):
        return sum(
            each.numbers.nbytes + 100 * (len(each.numbers) + sum(map(len, each.histograms or ())))
            for each in rows
        )
    return 0 if rows is None else 100 * len(rows[0]) + int(rows[1].nbytes)


class RowBuilder:
    """`schema` holds every row admitted so far, and those of the folder's earlier parts."""

    def __init__(
        self, work: WorkList, task: Task, ids: pa.Array | None, earlier: Sequence[pa.Schema]
    ) -> None:
        self._work, self._task, self._ids = work, task, ids
        self._admitted: set[pa.Schema] = set()
        self._earlier_types = {field.name: field.type for schema in earlier for field in schema}
        try:
            self._metadata(np.arange(len(work)) if earlier else np.arange(0))
            self.schema = unify(*earlier, self._build([], []).schema)
        except (TypeError, pa.ArrowException) as error:
            raise InputError(
                f"a column of the manifest does not fit the earlier results ({error}); "
                "give it its former type, or use --overwrite"
            ) from error

    def admit(self, rows: list[Statistics] | OwnRows | None) -> None:
        """Widen the schema for a product's rows, or raise TypeError if it cannot hold them."""
        if rows is None or isinstance(rows, list) or rows[1].schema in self._admitted:
            return
        try:
            encode_table(rows[1].schema.empty_table(), {})
        except pa.ArrowException as error:
            raise TypeError(str(error)) from error
        self.schema = unify(self.schema, rows[1].schema)
        self._admitted.add(rows[1].schema)

    def table(self, numbers: Sequence[int], products: Sequence[Product]) -> pa.Table:
        """Return the rows of the units with these numbers."""
        kept = [index for index, product in enumerate(products) if product.rows is not None]
        return conform(
            self._build([numbers[i] for i in kept], [products[i] for i in kept]), self.schema
        )

    def _build(self, numbers: list[int], products: list[Product]) -> pa.Table:
        build = self._statistics if self._task.kind == "stats" else _own_rows
        counts, windows, columns = build(products)
        unit = np.repeat(np.arange(len(numbers)), counts)
        chosen = np.array(numbers, np.int64)
        metadata = {name: column.take(unit) for name, column in self._metadata(chosen).items()}
        window = pa.array(windows, pa.int64(), mask=windows == NO_WINDOW)
        ids = metadata.pop("id", window) if self._ids is None else self._ids.take(window)
        carried = {name: column for name, column in metadata.items() if name not in columns}
        return pa.table(
            {"uri": self._work.uris(chosen).take(unit), "id": ids, **columns, **carried}
        )

    def _metadata(self, numbers: Ints) -> dict[str, pa.ChunkedArray]:
        taken = {*self._task.statistics, "band"} if self._task.kind == "stats" else set()
        if self._task.kind == "chips":
            taken = {"chip", "size", "col_off", "row_off", "width", "height"}
        columns = {
            f"manifest_{name}" if name in taken else name: column
            for name, column in self._work.metadata(numbers).items()
        }
        for name, column in columns.items():
            if (earlier := self._earlier_types.get(name, pa.null())) != pa.null():
                try:
                    unify(pa.schema({name: earlier}), pa.schema({name: column.type}))
                except TypeError:
                    columns[name] = column.cast(earlier)
        return columns

    def _statistics(self, products: list[Product]) -> tuple[Ints, Ints, dict[str, pa.Array]]:
        names = [name for name in self._task.statistics if name != "histogram"]
        results: list[Statistics] = [each for product in products for each in product.rows]
        numbers = np.concatenate([np.empty((0, len(names))), *(each.numbers for each in results)])
        windows = np.concatenate([np.empty(0, np.int64), *(each.windows for each in results)])
        window_counts = np.array([len(each.windows) for each in results], np.int64)
        band_counts = np.array([len(each.bands) for each in results], np.int64)
        bands, firsts = _band_names(results)
        bands_of_window = np.repeat(band_counts, window_counts)
        band = ragged_range(np.repeat(firsts, window_counts), bands_of_window)
        columns = {"band": bands.take(band)}
        for name, values in zip(names, numbers.T, strict=True):
            counts_pixels = name in statistic_names.COUNTS and self._task.rule != "coverage"
            if counts_pixels or name == "variety":
                columns[name] = pa.array(values.astype(np.int64))
            else:
                columns[name] = pa.array(values, mask=np.isnan(values))
        if "histogram" in self._task.statistics:
            histograms = [histogram for each in results for histogram in each.histograms or ()]
            columns["histogram"] = pa.array(histograms, _HISTOGRAM)
        counts = [sum(len(each.numbers) for each in product.rows) for product in products]
        return np.array(counts, np.int64), np.repeat(windows, bands_of_window), columns


def _band_names(results: list[Statistics]) -> tuple[pa.Array, Ints]:
    """Return each distinct list of band names once, and where each result's list starts."""
    starts: dict[tuple[str, ...], int] = {}
    names: list[str] = []
    for each in results:
        if each.bands not in starts:
            starts[each.bands] = len(names)
            names += each.bands
    firsts = np.array([starts[each.bands] for each in results], np.int64)
    return pa.array(names, pa.string()), firsts


def _own_rows(products: list[Product]) -> tuple[Ints, Ints, dict[str, pa.Array]]:
    counts = np.array([len(product.rows[0]) for product in products], np.int64)
    windows = np.array([window for product in products for window in product.rows[0]], np.int64)
    tables = [pa.Table.from_batches([product.rows[1]]) for product in products]
    # A table without columns has no rows, but its unit's rows must keep their places.
    padded = [
        t.append_column("uri", pa.nulls(n)) if t.num_columns else pa.table({"uri": pa.nulls(n)})
        for t, n in zip(tables, counts, strict=True)
    ]
    schema = unify(pa.schema({"uri": pa.null()}), *{table.schema: None for table in padded})
    table = pa.concat_tables(
        [schema.empty_table(), *(conform(each, schema) for each in padded)]
    ).combine_chunks()
    return counts, windows, {name: table[name] for name in table.column_names if name != "uri"}
