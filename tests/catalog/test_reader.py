import gzip
import re
from datetime import UTC, date, datetime

import geopandas
import pandas as pd
import pyarrow as pa
import pytest
import shapely

from rasterbatch.catalog.manifests.reader import read_manifest
from rasterbatch.catalog.selection import Selection
from rasterbatch_workers.core.errors import InputError
from tests.inputs.loading import saved, with_store

KEYS = ["data/a +b#1.tif", "data/é%20,c.tif"]
URIS = [f"s3://bkt/{key}" for key in KEYS]
BATCH = "bkt,data/a%20%2Bb%231.tif,v1\nbkt,data/%C3%A9%2520%2Cc.tif,v2\n"
FORMS = {
    "json": URIS,
    "wrapped json": {"files": KEYS},
    "text": "\ufeff# June\r\n" + "\r\n\r\n".join(KEYS),
    "gzip": gzip.compress("\n".join(URIS).encode()),
    "json lines": "\n".join(f'{{"href": "{uri}"}}' for uri in URIS),
    "csv": "Delivery\nn;URL\n" + "\n".join(f"1;{uri}" for uri in URIS),
    "csv from pandas": pd.DataFrame({"Key": KEYS, "type": "file"}).to_csv(),
    "csv without a header": "\n".join(f'"{key}"' for key in KEYS),
    "bucket and key": pa.table({"Bucket": ["bkt"] * 2, "Key": KEYS}),
    "landsat path": pa.table({"path": [198, 199], "key": KEYS}),
    "categories": pa.table({"path": pa.array(URIS, pa.large_string()).dictionary_encode()}),
    "batch operations": BATCH,
    "batch operations from a spreadsheet": "sep=;\n" + BATCH.replace(",", ";"),
}


def read(manifest, source="s3://bkt/data"):
    return with_store(read_manifest, Selection(manifest=manifest, source=source))


def uris(manifest):
    return manifest.catalog.objects["uri"].to_pylist()


@pytest.mark.parametrize("form", FORMS)
def test_every_format_gives_the_same_objects_whatever_its_name(tmp_path, form):
    manifest = read(saved(tmp_path / "manifest.json", FORMS[form]))

    assert uris(manifest) == URIS
    assert manifest.catalog.objects.column_names == ["uri"]


@pytest.mark.parametrize(
    "make", [list, iter, pd.Series, pa.array, lambda k: pd.DataFrame({"key": k})]
)
def test_manifests_in_memory_are_accepted(make):
    assert uris(read(make(KEYS))) == URIS


@pytest.mark.parametrize(
    ("keys", "reading", "expected"),
    [
        (["s3://other/a.tif"], "uri", ["s3://other/a.tif"]),
        (["bkt/data/a.tif"], "bucket/key", ["s3://bkt/data/a.tif"]),
        (["data/a.tif", "gs://x/b.tif"], "key", ["s3://bkt/data/a.tif", "gs://x/b.tif"]),
        (["database/a.tif"], "relative", ["s3://bkt/data/database/a.tif"]),
        (["data/a.tif", "b"], "relative", ["s3://bkt/data/data/a.tif", "s3://bkt/data/b"]),
    ],
)
def test_one_reading_holds_for_all_keys(keys, reading, expected):
    manifest = read(keys)

    assert (manifest.key_reading, uris(manifest)) == (reading, expected)


def test_a_lone_row_with_a_list_is_not_taken_for_a_wrapped_list():
    assert uris(read([{"href": URIS[0], "tags": ["dry", "clear"]}])) == URIS[:1]


def test_keys_without_a_source_are_refused():
    with pytest.raises(InputError, match=r"'a\.tif' is not a full URI; give the SOURCE"):
        read(["a.tif"], source=None)


def test_duplicates_count_once_however_they_are_spelled():
    manifest = read([*KEYS, URIS[0], URIS[1].replace("s3:", "s3a:")])

    assert (uris(manifest), manifest.duplicates) == (URIS, 2)


def test_known_columns_are_used_and_the_rest_carried(tmp_path):
    text = (
        "uri,Size,ETag,Last Modified,date,ID,mean,cloud\n"
        'a.tif,12,"""abc""",2024-03-01T10:00:00Z,1 Feb 2024,007,1,0.5\n'
    )

    catalog = read(saved(tmp_path / "m.csv", text)).catalog

    modified = datetime(2024, 3, 1, 10, tzinfo=UTC)
    assert catalog.objects.to_pylist() == [
        {"uri": "s3://bkt/data/a.tif", "size": 12, "etag": "abc", "modified": modified}
    ]
    assert pa.table(catalog.extra_columns).to_pylist() == [
        {"date": date(2024, 2, 1), "manifest_ID": "007", "manifest_mean": 1, "cloud": 0.5}
    ]


def test_footprints_become_degrees_split_at_the_antimeridian(tmp_path):
    across = shapely.box(780_000, 1_000_000, 890_000, 1_100_000)
    frame = geopandas.GeoDataFrame({"uri": URIS}, geometry=[across, None], crs=32660)
    frame.to_parquet(path := tmp_path / "m.parquet")

    split, unknown = shapely.from_wkb(read(str(path)).catalog.objects["geometry"])

    assert split.intersects([shapely.Point(179.9, 9.5), shapely.Point(-179.9, 9.5)]).all()
    assert (split.area < 2, unknown) == (True, None)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('["a.tif", "b.t', "not valid JSON"),
        ("{not json", "not valid JSON"),
        ("<html><body>Sign in</body></html>", "no known format"),
        ("nothing here", "no known format"),
        (b"II*\0\x08\0\0\0", "no known format"),
        ("name,cloud\na.tif,3\n", "no known format"),
        ("plot,image\nnorth,p/a.tif\nsouth,p/b.tif\n", "no known format"),
        ("", "it is empty"),
        (["a.tif", 7], "the entry 7"),
        (["a.tif", ""], "uri is empty in data row 2"),
        ([{"name": "a.tif"}], "its columns are name"),
        ([{"uri": "a.tif", "size": -1}], "size is -1"),
        ({"type": "Collection", "links": []}, "STAC Collection"),
    ],
)
def test_a_corrupt_manifest_is_refused_with_the_cause(tmp_path, content, cause):
    with pytest.raises(InputError, match=f"^manifest .*m.json: .*{re.escape(cause)}"):
        read(saved(tmp_path / "m.json", content))


def test_a_centre_point_is_not_taken_for_a_footprint():
    shapes = [shapely.Point(5, 52), shapely.box(5, 52, 6, 53)]

    catalog = read(geopandas.GeoDataFrame({"uri": URIS}, geometry=shapes, crs=4326)).catalog

    assert catalog.objects["geometry"].is_valid().to_pylist() == [False, True]
