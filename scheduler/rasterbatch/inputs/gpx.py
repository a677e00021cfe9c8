"""Reading GPX extension attributes exactly, without OGR's type guessing."""

import pyarrow as pa

from rasterbatch.inputs import columns, tables
from rasterbatch.inputs.markup import parse_xml, text_of

VERTEX_LAYERS = ("route_points", "track_points")
"""The layers in which OGR shows the vertices of routes and tracks a second time."""

_TAGS = {
    "waypoints": "wpt",
    "routes": "rte",
    "tracks": "trk",
    "route_points": "rtept",
    "track_points": "trkpt",
}


def with_written_extensions(table: pa.Table, data: bytes, layer: str) -> tables.Table:
    """Return a layer with the text of its extensions in place of the numbers that OGR guessed.

    OGR reads 1.10 as 1.1, and cuts integers off at 32 bits.
    """
    # OGR calls the column of the tag `ogr:plot` by the name `ogr_plot`.
    rows = [
        {item.tag.replace(":", "_"): text_of(item) for item in feature.iterfind("extensions/*")}
        for feature in parse_xml(data).iter(_TAGS[layer])
    ]
    written = tables.from_records(rows)
    untyped = set()
    for position, name in enumerate(table.column_names):
        if name in written.column_names and not columns.is_text(table[name]):
            table = table.set_column(position, name, written[name].cast(pa.string()))
            untyped.add(name)
    return tables.Table(table, untyped)
