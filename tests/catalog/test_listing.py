import asyncio
import math
import os
from contextlib import closing
from datetime import UTC, date, datetime, timedelta

import botocore.session
import fsspec
import pyarrow as pa
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from hypothesis import given, settings
from hypothesis import strategies as st

from rasterbatch.catalog.listing import objects
from rasterbatch.catalog.listing.objects import list_catalog
from rasterbatch.catalog.model import Catalog
from rasterbatch.catalog.patterns.pattern import Pattern
from rasterbatch.catalog.selection import Selection
from rasterbatch.catalog.sidecars import attach_sidecars
from rasterbatch_workers.core.errors import BudgetSpent, ObjectError
from rasterbatch_workers.core.meter import Limit
from rasterbatch_workers.storage.backend import Entry, Page
from rasterbatch_workers.storage.s3 import signed_http
from rasterbatch_workers.storage.sidecars import is_sidecar
from tests.inputs.loading import requests, with_store

JUNE = {"start": datetime(2024, 6, 1, tzinfo=UTC), "stop": datetime(2024, 7, 1, tzinfo=UTC)}
ODD_NAMES = ["a b.tif", "a+b.tif", "a#b.tif", "a%20b.tif", "a?b.tif", "a[1].tif", "é/ü.tif"]


class FakeStore:
    """Lists URIs from memory, and counts the requests."""

    def __init__(self, uris, page_size):
        self.uris, self.page_size, self.requests = sorted(uris), page_size, 0

    def names(self, prefix, after, delimited):
        rests = (uri[len(prefix) :] for uri in self.uris if uri.startswith(prefix) and uri > after)
        return sorted({prefix + ("".join(r.partition("/")[:2]) if delimited else r) for r in rests})

    def page(self, names, token=None):
        self.requests += 1
        entries = [Entry(name, 1, "e", None) for name in names if not name.endswith("/")]
        return Page(entries, [name for name in names if name.endswith("/")], token)

    async def list_page(self, prefix, *, start_after, token, delimited):
        await asyncio.sleep(0)
        assert not start_after or start_after.startswith(prefix)  # MinIO insists on it.
        names = [n for n in self.names(prefix, start_after, delimited) if n > (token or "")]
        page = names[: self.page_size]
        return self.page(page, page[-1] if page != names else None)

    async def children(self, folder):
        return self.page(self.names(folder, "", delimited=True))

    async def descendants(self, folder):
        return self.page(self.names(folder, "", delimited=False)).entries


class OffsetStore(FakeStore):
    """Ignores StartAfter, and sends every third page empty."""

    async def list_page(self, prefix, *, start_after, token, delimited):
        start = int(token or 0)
        stop = start + (self.page_size if self.requests % 3 < 2 else 0)
        return self.page(self.uris[start:stop], str(stop) if stop < len(self.uris) else None)


def find(source, store=None, **options):
    pattern = Pattern.of(Selection(source=str(source), **options))
    return asyncio.run(list_catalog(store, pattern)) if store else with_store(list_catalog, pattern)


def uris(catalog):
    return sorted(catalog.objects["uri"].to_pylist())


def sidecars(objects):
    return sorted(
        (row["uri"], sorted(sidecar["uri"] for sidecar in row["sidecars"]))
        for row in objects.to_pylist()
    )


def deliveries(fields, days):
    dates = [date(2024, 1, 1) + timedelta(day) for day in range(days)]
    return [f"p/f{field:03}/{day}_sr.tif" for field in range(fields) for day in dates]


WORDS = ["a", "a.b", "ab", "a_b", "b", "é", "2024", "2023", "6", "7"]
DATES = ["2024-05-31", "2024-06-01", "20240630", "2024_06_15", "2024.07.01", "20250601"]
NAMES = st.builds(
    lambda folders, stem: "/".join([*folders, stem]),
    st.lists(st.sampled_from(WORDS + DATES), max_size=2),
    st.sampled_from(WORDS + DATES + [f"a_{text}" for text in DATES]),
)
PATTERNS = st.sampled_from(
    [{}, {"glob": "a*/**", "template": "**/{id}.tif"}]
    + [{"glob": g} for g in ("*.tif", "a.tif", "a.b.*", "{a,b/a}/*.tif", "*/a?*", "a**/a.tif")]
    + [{"template": t} for t in ("{id}/*.tif", "{id}.tif", "{id}/{id}*", "*/{id}_*.tif")]
    + [{"template": t, "glob": "**/202?[-._0][0-9]*"} for t in ("{date}.tif", "{id}/{date}.tif")]
    + [{"template": "{date}/*.tif", "glob": "202?[-._0][0-9]*/*"}, {"template": "a/{id}/*.tif"}]
    + [{"template": "{year}/{month}/*.tif", "glob": "202?/[67]/*"}]
)


@settings(max_examples=120, derandomize=True, database=None, deadline=None)
@given(
    root=st.sampled_from(["s3://b/p/", "s3://b/p/", "gs://b/p/", "sftp://h/p/"]),
    stems=st.sets(NAMES, min_size=25, max_size=50),
    options=PATTERNS,
    ids=st.none() | st.lists(st.sampled_from(WORDS), unique=True).map(tuple),
    page_size=st.integers(1, 6),
)
def test_pruning_loses_no_match_and_no_sidecar(root, stems, options, ids, page_size):
    files = [root + stem + ending for stem in stems for ending in (".tif", ".TFW", ".tif.msk")]
    options = options | JUNE | {"field_ids": ids, "exclude": root + "ab"}
    store = FakeStore([*files, root[:-1] + "0/a.tif"], page_size)
    rasters = pa.table({"uri": [uri for uri in files if not is_sidecar(uri)]})
    pattern = Pattern.of(Selection(source=root, **options))
    expected = pattern.select(Catalog(rasters, {}), rasters_only=True).objects

    found = find(root, store, **options)

    assert sidecars(found.objects) == sidecars(attach_sidecars(expected, pa.table({"uri": files})))
    if root.startswith("s3"):
        assert store.requests <= 1.6 * math.ceil(len(files) / page_size)


@pytest.mark.parametrize("backwards", [False, True])
def test_a_store_without_start_after_or_order_is_still_listed_whole(backwards):
    files = [f"s3://b/{number:03}.tif" for number in range(100)]
    store = OffsetStore(files, 7)
    store.uris.sort(reverse=backwards)
    assert uris(find("s3://b", store)) == files


def test_a_small_tree_with_odd_keys_costs_one_list(bucket):
    keys = [f"p*[1]/{name}" for name in ODD_NAMES]
    bucket.put_many([*keys, "p*[1]/", "p*[1]/x.tif/", "p*[1]x/a.tif"], b"abc")

    found = find(bucket.uri("p*[1]"), glob="**")

    assert uris(found) == sorted(map(bucket.uri, keys))
    assert requests(bucket) == {"list": 1}
    row = found.objects.to_pylist()[0]
    assert (row["size"], row["etag"], row["sidecars"]) == (3, bucket.etag(keys[0]), [])
    assert abs(row["modified"] - datetime.now(UTC)) < timedelta(hours=1)


def test_a_large_tree_is_listed_in_ranges_and_sifted_in_batches(bucket, monkeypatch):
    monkeypatch.setattr(objects, "_BATCH_ENTRIES", 300)
    keys = [f"p/{n:03}/20240601/{name}" for n in range(300) for name in ODD_NAMES]
    bucket.put_many([*keys, "p/999/20240601T101031/a.tif"])
    bucket.configure(page_size=50)

    found = find(bucket.uri("p"), template="{tile}/{date}/**")

    assert len(set(uris(found))) == len(found) == len(keys) + 1
    assert pa.types.is_timestamp(found.extra_columns["date"].type)
    assert 43 < requests(bucket)["list"] <= 1.6 * 43


def test_the_literal_start_of_a_pattern_is_the_prefix(bucket):
    find(bucket.uri("p"), glob="2024/{T32,T33}*/*.tif")
    assert [request.key for request in bucket.log()] == ["p/2024/T3"]


@pytest.mark.parametrize(
    ("options", "count", "max_lists"),
    [
        ({"field_ids": ("f003", "f011", "f018"), **JUNE}, 90, 10),
        ({"field_ids": ("f003", "f011")}, 730, 20),
        (JUNE, 600, 50),
        ({"field_ids": ()}, 0, 0),
    ],
)
def test_unwanted_ids_and_dates_are_skipped(options, count, max_lists):
    store = FakeStore([f"s3://b/{key}" for key in deliveries(20, 365)], page_size=50)

    assert len(find("s3://b/p", store, template="{id}/{date}_sr.tif", **options)) == count
    assert store.requests <= max_lists  # A plain scan takes 146.


def test_the_output_folder_and_folders_below_the_pattern_are_skipped(bucket):
    bucket.put_many(["a.tif", "z.tif", *deliveries(100, 5)])
    bucket.configure(page_size=10)

    for options, lists in (({"exclude": bucket.uri("p")}, 2), ({"glob": "*.tif"}, 1)):
        bucket.clear_log()
        assert uris(find(bucket.uri(), **options)) == [bucket.uri("a.tif"), bucket.uri("z.tif")]
        assert requests(bucket) == {"list": lists}


@pytest.mark.parametrize("can_list", [True, False])
def test_a_single_object_is_found_with_its_sidecars(bucket, can_list):
    bucket.put_many(["p/a[1].tif", "p/a[1].tfw", "p/a[1].b.tif"])
    bucket.configure(can_list=can_list)

    found = find(bucket.uri("p/a[1].tif"))

    assert sidecars(found.objects) == [(bucket.uri("p/a[1].tif"), [bucket.uri("p/a[1].tfw")])]
    assert requests(bucket)["list"] == 1


def test_a_folder_may_be_named_like_an_object_and_the_reverse(bucket):
    bucket.put_many(["a.tif/b.tif", "c.img"])
    assert uris(find(bucket.uri("a.tif"))) == [bucket.uri("a.tif/b.tif")]
    assert uris(find(bucket.uri("c.img"))) == [bucket.uri("c.img")]


def test_failures_in_a_range_surface_as_plain_errors(bucket):
    bucket.put_many(deliveries(10, 20))
    bucket.configure(page_size=10)

    async def within_budget(store, pattern):
        store.meter.limit = Limit(requests=6)
        return await list_catalog(store, pattern)

    with pytest.raises(BudgetSpent):
        with_store(within_budget, Pattern.of(Selection(source=bucket.uri())))
    bucket.fault("denied", kind="list", skip=6)
    with pytest.raises(ObjectError, match="denied"):
        find(bucket.uri())


def test_a_local_tree_is_walked_and_never_stale(tmp_path):
    (tmp_path / "é").mkdir()
    for name in [*ODD_NAMES, os.fsdecode(b"\xff.txt")]:
        (tmp_path / name).touch()
    assert uris(find(tmp_path)) == sorted(str(tmp_path / name) for name in ODD_NAMES)

    (tmp_path / "é/ü.TFW").touch()
    raster = tmp_path / "é/ü.tif"
    assert sidecars(find(raster).objects) == [(str(raster), [str(tmp_path / "é/ü.TFW")])]
    assert len(find(tmp_path / "nowhere")) == 0


def test_other_object_stores_are_not_listed_folder_by_folder(monkeypatch):
    class Flat(MemoryFileSystem):
        store, pseudo_dirs, cachable = {}, [""], False

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("oss://"))

    monkeypatch.setattr(fsspec, "filesystem", lambda protocol: Flat())
    keys = [f"oss://b/{key}" for key in deliveries(50, 2)]
    Flat().pipe(dict.fromkeys(keys, b"x"))

    async def counted(store, pattern):
        return uris(await list_catalog(store, pattern)), store.meter.usage.requests

    assert with_store(counted, Pattern.of(Selection(source="oss://b"))) == (keys, {"list": 2})


@pytest.mark.parametrize(
    ("options", "folders"),
    [
        ({}, ["a b", "a-b", "a", "b"]),
        ({"field_ids": ("a",)}, ["a"]),
        ({"field_ids": ("a", "b")}, ["a", "b"]),
    ],
)
def test_a_store_that_ends_a_listing_early_loses_no_key(bucket, options, folders):
    def keys(folder):
        return [f"{folder}/{number:03}.tif" for number in range(60)]

    bucket.put_many(key for folder in ("a b", "a-b", "a", "b") for key in keys(folder))
    bucket.configure(page_size=5, ends_listings_early=True, server="nginx")

    found = find(bucket.uri(), template="{id}/*.tif", **options)

    assert uris(found) == [bucket.uri(key) for folder in folders for key in keys(folder)]


def test_checking_the_end_of_a_listing_does_not_list_what_was_skipped(bucket):
    bucket.put_many(deliveries(100, 5))
    bucket.configure(page_size=10, server="Ceph")

    found = find(bucket.uri("p"), template="{id}/{date}_sr.tif", field_ids=("e", "f099"))

    assert len(found) == 5
    assert requests(bucket)["list"] <= 4  # A plain scan takes 50.


def test_minio_lists_the_same_keys_in_ranges(minio, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", minio.endpoint)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", minio.access_key)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", minio.secret_key)
    folders = ["a", "a b", "a+b", "a-b", "a.b", "a0", "é"]
    keys = [f"{folder}/{day}/{name}" for folder in folders for day in DATES for name in ODD_NAMES]
    with closing(botocore.session.get_session().create_client("s3")) as client:
        client.create_bucket(Bucket="ranges")
        for key in keys:
            client.put_object(Bucket="ranges", Key=key, Body=b"")
    # Small pages make for many ranges without many objects.
    monkeypatch.setattr(signed_http, "PAGE_KEYS", 5)

    assert uris(find("s3://ranges")) == sorted(f"s3://ranges/{key}" for key in keys)
    assert len(find("s3://ranges", template="{id}/{date}/**", field_ids=("a", "é"), **JUNE)) == 42
    assert len(find("s3://ranges", template="{id}/{date}/**", field_ids=("a", "zz"))) == 42
    assert len(find("s3://ranges", glob="a/20240630/*")) == 6
