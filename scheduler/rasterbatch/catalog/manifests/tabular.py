"""Manifests that are tables or plain lists."""

import re
from urllib.parse import unquote_plus

import pyarrow as pa
import pyarrow.compute as pc

from rasterbatch.catalog.acquisition import DATE_COLUMNS
from rasterbatch.catalog.model import COLUMNS, Catalog, rename_reserved
from rasterbatch.catalog.patterns.pattern import has_raster_extension
from rasterbatch.inputs import columns, tables
from rasterbatch.inputs.delimited import SEPARATORS, TableHeader, first_lines
from rasterbatch.inputs.documents import line_batches
from rasterbatch.inputs.locations import redacted, rewrite
from rasterbatch.inputs.times import times

LOCATION_COLUMNS = (
    *("uri", "url", "href", "s3_uri", "s3_url", "s3_path", "path", "key", "s3_key", "object_key"),
    *("file_path", "file", "file_name", "location"),
)
_COLUMN_ALIASES = {
    "size": ("size", "size_bytes", "file_size", "content_length"),
    "etag": ("etag",),
    "modified": ("modified", "last_modified", "last_modified_date", "mtime"),
    "scene": ("scene",),
    "asset": ("asset",),
}
_BUCKET = r"[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]"
# No bucket is named like a raster, and an encoded key has no space, quote or separator.
_BATCH_ROW = re.compile(
    rf'"?{_BUCKET}(?<!\.tif)(?<!\.tiff)(?<!\.jp2)"? *(?P<separator>[{SEPARATORS}]) *'
    rf'"?(?=\S*[./])[^\s"{SEPARATORS}]+"? *(?P<version>(?P=separator) *[^\s{SEPARATORS}]*)?'
)
_NAMES_ROW = re.compile(rf'"?\w+"?( *[{SEPARATORS}] *"?\w+"?)+')


def from_table(table: tables.Table) -> Catalog:
    """Return a table as a catalog; keys stay as written unless a column gives their bucket."""
    arrow = table.arrow
    if not arrow.num_rows:
        return Catalog.empty()
    for name in arrow.column_names:
        columns.check_encoding(arrow[name], name)
    locations, used = _locations(arrow)
    objects = {"uri": locations}
    for name, spellings in _COLUMN_ALIASES.items():
        found = columns.find_column(arrow.column_names, *spellings)
        if found and arrow[found].null_count < arrow.num_rows:
            objects[name] = _parse_column(name, arrow[found], found).cast(COLUMNS[name], safe=False)
        used.append(found)
    if b"geo" in (arrow.schema.metadata or {}):
        used += _add_footprints(arrow, objects)
    extra_columns = {name: redacted(column) for name, column in table.others(used).items()}
    if dated := columns.find_column(extra_columns, *DATE_COLUMNS):
        extra_columns[dated] = times(arrow[dated], dated)
    return Catalog(pa.table(objects), rename_reserved(extra_columns))


def _locations(table: pa.Table) -> tuple[pa.ChunkedArray, list[str | None]]:
    # Skip numeric columns: in Landsat tables, `path` is the WRS path number.
    non_numeric = [n for n in table.column_names if not str(table[n][0]).isdigit()]
    name = columns.find_column(non_numeric, *LOCATION_COLUMNS)
    name = name or columns.require_column(table, *LOCATION_COLUMNS)
    bucket = columns.find_column(table.column_names, "bucket", "bucket_name", "s3_bucket")
    fix = "name an object there, or remove the row"
    locations = columns.as_text(table[name])
    columns.refuse_rows(columns.flags(locations.is_null()), locations, name, fix)
    if not (bucket and columns.normalised_name(name).endswith("key")):
        return locations, [name]
    buckets = columns.as_text(table[bucket])
    columns.refuse_rows(columns.flags(buckets.is_null()), buckets, bucket, fix)
    return pc.binary_join_element_wise("s3:/", buckets, locations, "/"), [name, bucket]


def _parse_column(name: str, column: pa.ChunkedArray, source_name: str) -> pa.ChunkedArray:
    if name == "size":
        sizes = columns.whole_numbers(column, source_name)
        columns.refuse_rows(
            (sizes < 0) | (sizes >= 2**63), column, source_name, "write a size in bytes"
        )
        return pa.array(sizes, from_pandas=True)
    if name == "modified":
        return times(column, source_name)
    text = columns.as_text(column)
    return pc.utf8_trim(text, '"') if name == "etag" else text


def _add_footprints(table: pa.Table, objects: dict[str, pa.ChunkedArray]) -> list[str]:
    from rasterbatch.catalog.footprints import footprints
    from rasterbatch.inputs.geometry import declared_geometry, decode_geometries

    column = declared_geometry(table.schema)
    if column and column.crs:
        shapes = decode_geometries(table[column.name], column.encoding)
        objects["geometry"] = footprints(shapes, column.crs)
    return [column.name] if column else []


def text_list(data: bytes) -> tables.Table:
    """Return the lines of a text as keys, without blank lines, comments and enclosing quotes."""
    chunks = []
    for lines in line_batches(data):
        keys = pc.utf8_trim_whitespace(pa.array(lines, pa.string()))
        keys = keys.filter(pc.invert(pc.match_substring_regex(keys, r"^(#+(\s.*)?)?$")))
        chunks.append(rewrite(keys, r'^".+"$', lambda key: key[1:-1].replace('""', '"')))
    return tables.Table(pa.table({tables.BARE: pa.chunked_array(chunks, pa.string())}))


def batch_operations(data: bytes) -> tables.Table | None:
    """Return the buckets and keys of an S3 Batch Operations CSV, or None for other text."""
    lines = [line.strip(" ") for line in first_lines(data)]
    rows = {n: row for n, line in enumerate(lines) if (row := _BATCH_ROW.fullmatch(line))}
    if not rows or 2 * len(rows) < sum("." in line or "/" in line for line in lines):
        return None
    above = min(rows)
    # A title may precede the rows, but a key or a header there means another format.
    if any(has_raster_extension(line) or _NAMES_ROW.fullmatch(line) for line in lines[:above]):
        return None
    # The version column gets no name, so it is dropped: only current versions can be read.
    names = ["bucket", "key", ""] if rows[above]["version"] else ["bucket", "key"]
    table = tables.from_delimited(data, TableHeader(names, rows[above]["separator"], above))
    buckets = table.arrow["bucket"]
    unfit = columns.flags(pc.invert(pc.match_substring_regex(buckets, f"^{_BUCKET}$")))
    columns.refuse_rows(unfit, buckets, "the bucket", "write each row as bucket,key")
    return with_decoded_keys(table)


def with_decoded_keys(table: tables.Table) -> tables.Table:
    """Return the table with its `key` column decoded, since S3 URL-encodes keys in its CSVs."""
    name = columns.require_column(table.arrow, "key")
    keys = [rewrite(chunk, "[%+]", unquote_plus) for chunk in table.arrow[name].chunks]
    position = table.arrow.schema.get_field_index(name)
    decoded = table.arrow.set_column(position, name, pa.chunked_array(keys, pa.string()))
    return tables.Table(decoded, untyped=table.untyped)
