"""The commands for users who call GDAL directly: env and doctor."""

import sys
from typing import TYPE_CHECKING

import click

import rasterbatch
from rasterbatch.cli.console import json_flag, report
from rasterbatch.cli.stores import store_command
from rasterbatch.cli.text import counts, dollars, size, table
from rasterbatch.environment.formats import FORMATS, formatted

if TYPE_CHECKING:
    from rasterbatch import S3Options
    from rasterbatch.environment.doctor import Diagnosis
    from rasterbatch.environment.inspection import Structure


@store_command
@click.option(
    "--format", "syntax", type=click.Choice(list(FORMATS)), default="shell", help="Default: shell."
)
@json_flag
def env(s3: "S3Options", syntax: str, as_json: bool) -> None:
    """Print GDAL settings for a whole platform, with what each does and gives up.

    They are for code that calls rasterio or GDAL directly; rasterbatch needs none of them. An
    endpoint other than AWS is included, and credentials never are.

    \b
    eval "$(rasterbatch env)"
    """
    report(
        lambda: rasterbatch.platform_settings(s3=s3),
        as_json,
        lambda settings: formatted(settings, syntax),
    )


@store_command
@click.argument("uri", required=False)
@json_flag
def doctor(s3: "S3Options", uri: str | None, as_json: bool) -> None:
    """Check what plain rasterio code would do in this environment.

    Given the URI of a raster, this also reports its layout and sidecars, and counts the requests of
    one open: as things are, with GDAL's defaults, and with the settings of `rasterbatch env`.
    Exits with 1 if opens would list, or if the raster cannot be opened.
    """
    diagnosis = report(lambda: rasterbatch.check_environment(uri, s3=s3), as_json, _of_diagnosis)
    sys.exit(int(not diagnosis["ok"]))


def _of_diagnosis(diagnosis: "Diagnosis") -> str:
    facts = [
        *diagnosis["versions"].items(),
        *diagnosis["s3"].items(),
        *diagnosis["gdal_options"].items(),
    ]
    opens = [
        (
            name,
            ("at least " if each["cut_short"] else "") + counts(each["requests"], upper=True),
            dollars(each["cost_usd"] * 1e6),
            "failed" if each["error"] else "",
        )
        for name, each in diagnosis["opens"].items()
    ]
    parts = [
        table(facts),
        _of_structure(diagnosis["structure"]) if diagnosis["structure"] else "",
        table([("settings", "one plain open", "a million", ""), *opens]) if opens else "",
        "\n".join(f"{f['level'].capitalize()}: {f['message']}" for f in diagnosis["findings"]),
        "" if diagnosis["opens_list"] else "Plain opens do not list.",
    ]
    return "\n\n".join(filter(None, parts))


def _of_structure(structure: "Structure") -> str:
    bands, rows, columns = structure["shape"]
    height, width = structure["block_shape"]
    blocks = (
        f"tiled, {width} x {height}" if structure["tiled"] else f"striped, {height} row(s) each"
    )
    header_bytes = structure["header_bytes"]
    return table(
        [
            ("format", f"{structure['driver']}, {size(structure['size_bytes'])}"),
            ("pixels", f"{columns:,} x {rows:,}, {bands} band(s) of {structure['dtype']}"),
            ("layout", f"{blocks}, {structure['overviews']} overview(s)"),
            ("compression", structure["compression"]),
            ("header", size(header_bytes) if header_bytes else "unknown"),
            ("block reader", "serves it" if structure["block_reader"] else "leaves it to GDAL"),
            ("sidecars", ", ".join(structure["sidecars"]) or "none"),
        ]
    )
