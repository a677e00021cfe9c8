"""The commands that turn an output folder into a file: export and plot."""

from typing import TYPE_CHECKING, Any

import click

import rasterbatch
from rasterbatch.cli.console import json_flag, report
from rasterbatch.cli.flags import job_command
from rasterbatch.cli.text import size

if TYPE_CHECKING:
    from rasterbatch.commands.results import Exported, Plotted

_EPILOG = "The S3 options can also be set as RASTERBATCH_<NAME> or in a --job file."
_folder = click.argument("folder", metavar="DIR")
_min_valid = click.option(
    "--min-valid",
    metavar="SHARE",
    help="Blank the values of rows with a lower valid_fraction. Counts stay.",
)


@job_command(
    "store",
    "memory",
    out="The file to write, ending in .csv, .parquet, .gpkg or .nc.",
    stats="Which statistics to write. Default: all.",
)
@_folder
@click.option("--wide", is_flag=True, help="One row per field, with a column for each date.")
@_min_valid
@json_flag
def export(
    options: dict[str, Any], folder: str, wide: bool, min_valid: str | None, as_json: bool
) -> None:
    """Write the results in DIR as CSV, Parquet, GeoPackage or NetCDF.

    \b
    rasterbatch export ndvi --out ndvi.csv --wide --min-valid 0.8
    """
    options.setdefault("out", "")
    report(
        lambda: rasterbatch.export(folder, wide=wide, min_valid=min_valid, **options),
        as_json,
        _of_export,
    )


@job_command(
    "store",
    out="The image to write, ending in .png, .svg or .pdf.",
    stats="Which statistics to draw. Default: the mean, else the first that there is.",
)
@_folder
@click.option("--ids", metavar="A,B", help="Which fields. Default: all, summarised if many.")
@_min_valid
@json_flag
def plot(
    options: dict[str, Any], folder: str, ids: str | None, min_valid: str | None, as_json: bool
) -> None:
    """Draw the series in DIR, with their spread.

    \b
    rasterbatch plot ndvi --out ndvi.png --ids north,south
    """
    options.setdefault("out", "")
    report(
        lambda: rasterbatch.plot(folder, ids=ids, min_valid=min_valid, **options), as_json, _of_plot
    )


export.epilog = plot.epilog = _EPILOG


def _of_export(done: "Exported") -> str:
    rows, columns = ("field", "variable") if done["format"] == "NetCDF" else ("row", "column")
    return (
        f"Wrote {done['rows']:,} {rows}(s) of {done['columns']:,} {columns}(s) "
        f"to {done['uri']} ({size(done['size_bytes'])})"
    )


def _of_plot(done: "Plotted") -> str:
    return f"Drew {done['fields']:,} field(s) in {done['uri']} ({size(done['size_bytes'])})"
