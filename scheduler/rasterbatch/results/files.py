"""Writing rows as a local file in any format, long or wide."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from rasterbatch.output.window_files import Outlines
from rasterbatch.results import geopackage
from rasterbatch.results.arrays import write_netcdf
from rasterbatch.results.delimited import write_csv
from rasterbatch.results.pivot import Pivot
from rasterbatch.results.rows import Rows
from rasterbatch.results.spill import Spill, sorted_tables
from rasterbatch.results.wide import wide_schema, wide_tables
from rasterbatch_workers.core.errors import InputError

FORMATS = {".csv": "CSV", ".parquet": "Parquet", ".gpkg": "GeoPackage", ".nc": "NetCDF"}
MAX_COLUMNS = 16_384
"""The most that a spreadsheet opens."""


@dataclass(frozen=True, slots=True, kw_only=True)
class TableFile:
    """How to write a file. Memory holds a few tables of `table_bytes` at once."""

    format: str
    wide: bool
    table_bytes: int
    outlines: Outlines | None

    def write(self, path: Path, rows: Rows, stored: Spill) -> tuple[int, int]:
        """Write the rows, which come from `stored`, and return the file's rows and columns."""
        if self.wide or self.format == "NetCDF":
            rows = rows.by_asset()
        ordered = sorted_tables(
            rows, rows.order, total_bytes=stored.size_bytes, table_bytes=self.table_bytes
        )
        with contextlib.closing(ordered), Spill() as storage:
            if not self.wide and self.format != "NetCDF":
                self._check_width(len(rows.schema))
                self._write(path, rows.schema, ordered, stored.rows)
                return stored.rows, len(rows.schema)
            pivot, most_values = Pivot.of(rows, ordered, storage), self.table_bytes // 16
            if self.format == "NetCDF":
                if pivot.values_per_field > 2 * most_values:
                    raise InputError(
                        f"each field would have {pivot.values_per_field:,} values, too many to "
                        "hold in memory; choose fewer with --stats, or export to .parquet"
                    )
                write_netcdf(path, pivot, most_values)
                return pivot.fields, len(pivot.constant) + len(pivot.varying)
            self._check_width(pivot.values_per_field)
            schema = wide_schema(pivot)
            self._write(path, schema, wide_tables(pivot, schema, most_values), pivot.fields)
            return pivot.fields, len(schema)

    def _check_width(self, columns: int) -> None:
        most = geopackage.MAX_COLUMNS if self.format == "GeoPackage" else MAX_COLUMNS
        if columns > most:
            raise InputError(
                f"the table would have {columns:,} columns, more than the limit of {most:,} for "
                f"{self.format}; choose fewer with --stats, leave out --wide, or export to .nc"
            )

    def _write(self, path: Path, schema: pa.Schema, tables: Iterable[pa.Table], rows: int) -> None:
        if self.format == "CSV":
            write_csv(path, schema, tables)
        elif self.format == "GeoPackage":
            assert self.outlines
            geopackage.write_geopackage(
                path,
                schema,
                tables,
                outlines=self.outlines,
                rows=rows,
                table_bytes=self.table_bytes,
            )
        else:
            repetitive = [field.name for field in schema if not pa.types.is_floating(field.type)]
            with pq.ParquetWriter(path, schema, use_dictionary=repetitive) as writer:
                for table in filter(len, tables):
                    writer.write_table(table)
