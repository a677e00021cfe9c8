import gzip
import json

import pyarrow as pa
import pytest

from rasterbatch.catalog.discover import discover
from rasterbatch.catalog.selection import Selection
from rasterbatch_workers.core.errors import InputError
from tests.inputs.loading import encoded, requests, with_store

SCHEMA = "Bucket, Key, VersionId, IsLatest, IsDeleteMarker, Size, ETag"
NAMES = ["bucket", "key", "version_id", "is_latest", "is_delete_marker", "size", "e_tag"]
ROWS = [
    ("bkt", "p/a b+.tif", "2", True, False, 20, "new"),
    ("bkt", "p/a b+.tif", "1", False, False, 10, "old"),
    ("bkt", "p/deleted.tif", "2", True, True, None, None),
    ("bkt", "p/deleted.tif", "1", False, False, 10, "old"),
    ("bkt", "p/notes.txt", "1", True, False, 1, "x"),
    ("bkt", "p2/outside.tif", "1", True, False, 1, "x"),
    ("bkt", "p/a b+.tif.msk", "1", True, False, 1, "mask"),
]


def as_csv(rows):
    lines = [",".join(f'"{"" if cell is None else cell}"' for cell in row) for row in rows]
    return gzip.compress("\n".join(lines).lower().replace("+", "%2B").replace(" ", "+").encode())


def as_parquet(rows):
    return encoded(pa.Table.from_pylist([dict(zip(NAMES, row, strict=True)) for row in rows]))


def put_inventory(bucket, keys, file_format):
    report = {
        "destinationBucket": f"arn:aws:s3:::{bucket.name}",
        "fileFormat": file_format,
        "fileSchema": SCHEMA,
        "files": [{"key": key} for key in keys],
    }
    return bucket.put("manifest.json", json.dumps(report))


@pytest.mark.parametrize(("file_format", "encode"), [("CSV", as_csv), ("Parquet", as_parquet)])
def test_only_current_rasters_under_the_source_are_found(bucket, file_format, encode):
    for key, rows in {"one": ROWS[:2], "two": ROWS[2:4], "three": ROWS[4:]}.items():
        bucket.put(key, encode(rows))
    manifest = put_inventory(bucket, ["one", "two", "three"], file_format)

    found = with_store(discover, Selection(manifest=manifest, source="s3://bkt/p"))

    sidecars = [{"uri": "s3://bkt/p/a b+.tif.msk", "etag": "mask"}]
    assert found.catalog.objects.to_pylist() == [
        {"uri": "s3://bkt/p/a b+.tif", "size": 20, "etag": "new", "sidecars": sidecars}
    ]
    assert requests(bucket) == {"get": 4}


def test_a_real_inventory_is_read(bucket, shared_data):
    data = shared_data / "s3-inventory/landsat/data_file.csv.gz"
    bucket.put("test/test-inventory-bucket/data/data_file.csv.gz", data)
    report = data.with_name("manifest.json").read_text()
    manifest = bucket.put("m.json", report.replace(":::test-inventory-bucket", f":::{bucket.name}"))

    found = with_store(discover, Selection(manifest=manifest))

    assert len(found.catalog) == gzip.decompress(data.read_bytes()).count(b'.TIF"')
    assert (found.manifest_format, found.sidecars) == ("s3-inventory", "manifest")


def test_a_missing_data_file_is_an_error_and_not_a_fallback(bucket):
    manifest = put_inventory(bucket, ["gone.csv.gz"], "CSV")

    with pytest.raises(InputError, match=r"data file .*gone\.csv\.gz cannot be read: missing"):
        with_store(discover, Selection(manifest=manifest, source=bucket.uri()))
