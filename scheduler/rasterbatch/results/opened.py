"""The results of a folder in memory."""

from typing import TYPE_CHECKING

import pyarrow as pa

from rasterbatch.results.arrays import to_dataset
from rasterbatch.results.extras import require
from rasterbatch.results.pivot import Pivot
from rasterbatch.results.rows import Rows
from rasterbatch.results.spill import sort

if TYPE_CHECKING:
    import pandas
    import xarray


class Results:
    """The rows that an output folder held when it was opened, each of them once."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows

    def __repr__(self) -> str:
        count = sum(table.num_rows for table in self._rows)
        return f"<Results: {count:,} row(s) of {', '.join(self._rows.schema.names)}>"

    def to_arrow(self) -> pa.Table:
        """Return a table ordered by `id`, `date` and `band`."""
        rows = self._rows
        return sort(pa.concat_tables([rows.schema.empty_table(), *rows]), rows.order)

    def to_pandas(self) -> "pandas.DataFrame":
        """Return the table of `to_arrow` as a data frame, in which `date` is a datetime64."""
        require("pandas", extra="xarray", purpose="to_pandas")
        frame: pandas.DataFrame = self.to_arrow().to_pandas(date_as_object=False)
        return frame

    def to_xarray(self) -> "xarray.Dataset":
        """Return a variable per statistic on `id`, `date` and `band`, with NaN for no row.

        Raises InputError if a field has several rows for one day and band.
        """
        require("xarray", extra="xarray", purpose="to_xarray")
        rows = self._rows.by_asset()
        return to_dataset(Pivot.of(rows, [Results(rows).to_arrow()], []))
