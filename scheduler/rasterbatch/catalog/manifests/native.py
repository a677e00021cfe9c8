"""Our own manifest format: the catalog's columns and a header, as Parquet or JSON."""

import base64
import json
from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from rasterbatch.catalog.manifests.manifest import Manifest, missing_assets
from rasterbatch.catalog.model import COLUMNS, PROPERTY_PREFIX, Catalog
from rasterbatch.inputs.documents import check_depth, parse_json
from rasterbatch.inputs.files import decode, path_of
from rasterbatch_workers.core.errors import InputError
from rasterbatch_workers.core.redaction import redact

NAME = "rasterbatch-manifest"
FORMAT_VERSION = 1
_METADATA_KEY = b"rasterbatch"
_EXTRA_COLUMN_PREFIX = "carried_"
_BATCH_ROWS = 2**16
# Without a `crs`, GeoParquet means longitude and latitude.
_GEO = {
    "version": "1.1.0",
    "primary_column": "geometry",
    "columns": {"geometry": {"encoding": "WKB", "geometry_types": []}},
}
# Even the smallest manifest keeps what an object's values, its access and its rank depend on.
_KEYS_COLUMNS = (
    *("sidecars", "scale", "offset", "nodata", "band_names", "offset_doubt", "signer"),
    *("platform", "tile", "processed"),
)


def check_manifest_name(uri: str) -> None:
    """Raise InputError unless the name says which encoding to write."""
    if not path_of(uri).lower().endswith((".parquet", ".json")):
        raise InputError(f"cannot write the manifest {redact(uri)}; end it in .parquet or .json")


def encode_manifest(
    catalog: Catalog,
    *,
    uri: str,
    level: str,
    source: str | None,
    glob: str | None,
    template: str | None,
    outputs: bool = False,
) -> bytes:
    """Return the bytes of a manifest, in the encoding that the extension of `uri` names."""
    check_manifest_name(uri)
    header = {
        "format": NAME,
        "format_version": FORMAT_VERSION,
        "level": level,
        "source": source and redact(source),
        "glob": glob,
        "template": template,
        "outputs": outputs,
    }
    if level == "keys":
        # This level stores no sizes, so a missing-asset row would look like a real object.
        catalog = catalog.filter(~missing_assets(catalog))
    optional = _KEYS_COLUMNS if level == "keys" else list(COLUMNS)
    known = [name for name in optional if catalog.column(name) is not None]
    stored = {name: catalog.objects[name].cast(COLUMNS[name]) for name in ["uri", *known]}
    if level != "keys":
        stored |= {PROPERTY_PREFIX + name: column for name, column in catalog.properties.items()}
        stored |= {
            _EXTRA_COLUMN_PREFIX + name: column for name, column in catalog.extra_columns.items()
        }
    encode = _to_json if path_of(uri).lower().endswith(".json") else _to_parquet
    return encode(pa.table(stored), header)


def from_parquet(table: pa.Table) -> Manifest | None:
    """Return the manifest that a Parquet file holds, or None where it is not ours."""
    if not (encoded := (table.schema.metadata or {}).get(_METADATA_KEY)):
        return None
    check_depth(encoded)
    header = parse_json(decode(encoded))
    if not is_native(header):
        return None
    _check_version(header)
    return _manifest(table.replace_schema_metadata(), header)


def is_native(document: Any) -> bool:
    return isinstance(document, Mapping) and document.get("format") == NAME


def from_json(pieces: Iterable[Mapping[str, Any]]) -> Manifest:
    """Return the manifest in a JSON document, given as the pieces that `json_batches` yields."""
    parts = []
    try:
        for piece in pieces:
            _check_version(piece)
            schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(piece["arrow_schema"])))
            rows = piece["objects"]
            values = [_from_json_types([row.get(f.name) for row in rows], f.type) for f in schema]
            parts.append(pa.table(values, schema=schema))
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError, OSError) as error:
        raise InputError(f"it is damaged ({error!r}); build it again") from error
    return _manifest(pa.concat_tables(parts), piece)


def _check_version(header: Mapping[str, Any]) -> None:
    if (version := header.get("format_version")) != FORMAT_VERSION:
        raise InputError(
            f"it has format version {version!r} and this release reads up to {FORMAT_VERSION}; "
            "upgrade rasterbatch, or build the manifest again"
        )


def _manifest(table: pa.Table, header: Mapping[str, Any]) -> Manifest:
    names = table.column_names
    if "uri" not in names or table["uri"].null_count:
        raise InputError("it is damaged (an object has no uri); build it again")
    objects = pa.table(
        {name: table[name].cast(COLUMNS[name]) for name in COLUMNS if name in names}
        | {name: table[name] for name in names if name.startswith(PROPERTY_PREFIX)}
    )
    extra_columns = {
        n.removeprefix(_EXTRA_COLUMN_PREFIX): table[n]
        for n in names
        if n.startswith(_EXTRA_COLUMN_PREFIX)
    }
    return Manifest(
        catalog=Catalog(objects, extra_columns),
        format=NAME,
        level=header.get("level"),
        source=header.get("source"),
        glob=header.get("glob"),
        template=header.get("template"),
        outputs=bool(header.get("outputs")),
    )


def _to_parquet(table: pa.Table, header: Mapping[str, Any]) -> bytes:
    from pyarrow import parquet

    metadata = {_METADATA_KEY: json.dumps(header)}
    if "geometry" in table.column_names:
        metadata[b"geo"] = json.dumps(_GEO)
    sink = pa.BufferOutputStream()
    parquet.write_table(table.replace_schema_metadata(metadata), sink, compression="zstd")
    return bytes(sink.getvalue())


def _to_json(table: pa.Table, header: Mapping[str, Any]) -> bytes:
    # Store the Arrow schema, because JSON alone cannot tell a date from text.
    schema = base64.b64encode(table.schema.serialize()).decode()
    opening = json.dumps({**header, "arrow_schema": schema}).removesuffix("}")
    encoder = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    parts = []
    try:
        for batch in table.to_batches(_BATCH_ROWS):
            rows = pa.table(
                [_to_json_types(c) for c in batch.columns], table.column_names
            ).to_pylist()
            parts.append(",\n".join(map(encoder.encode, rows)).encode())
    except (TypeError, ValueError, pa.ArrowException) as error:
        raise InputError(f"a column does not fit JSON ({error}); write .parquet instead") from error
    return b'%b, "objects": [\n%b\n]}\n' % (opening.encode(), b",\n".join(filter(None, parts)))


def _to_json_types(column: pa.Array) -> pa.Array:
    """Return a column in types that JSON has: base64 for bytes, text for times and NaN."""
    kind = column.type
    if kind in (pa.binary(), pa.large_binary()):
        values = column.to_pylist()
        return pa.array([None if v is None else base64.b64encode(v).decode() for v in values])
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind) or pa.types.is_decimal(kind):
        return column.cast(pa.string())
    listed = pa.types.is_list(kind)
    values = column.flatten() if listed else column
    if pa.types.is_floating(values.type) and pc.all(pc.is_finite(values)).as_py() is False:
        return column.cast(pa.list_(pa.string()) if listed else pa.string())
    return column


def _from_json_types(values: list[Any], kind: pa.DataType) -> pa.Array:
    if kind in (pa.binary(), pa.large_binary()):
        return pa.array([None if v is None else base64.b64decode(v) for v in values], kind)
    try:
        return pa.array(values, kind)
    except (pa.ArrowTypeError, pa.ArrowInvalid):
        # Parse the values that `_to_json_types` wrote as text.
        return pa.array(values).cast(kind)
