import json
import os
from datetime import UTC, datetime

import pytest

from rasterbatch.catalog.discover import discover
from rasterbatch.catalog.selection import Selection
from rasterbatch_workers.core.errors import InputError
from tests.inputs.loading import requests, with_store

JUNE = {"start": datetime(2024, 6, 1, tzinfo=UTC), "stop": datetime(2024, 7, 1, tzinfo=UTC)}


def find(**selection):
    return with_store(discover, Selection(**selection))


def names(discovery):
    return sorted(uri.rpartition("/")[2] for uri in discovery.catalog.objects["uri"].to_pylist())


def test_a_manifest_is_authoritative_and_costs_one_get(bucket):
    bucket.put_many(["p/a.tif", "p/unnamed.tif"])
    manifest = bucket.put("m.json", json.dumps(["p/a.tif", "p/gone.img", "gs://other/b.tif"]))

    found = find(source=bucket.uri("p"), manifest=manifest)

    assert names(found) == ["a.tif", "b.tif", "gone.img"]
    assert (found.path, found.key_reading, found.sidecars) == ("manifest", "key", "unknown")
    assert requests(bucket) == {"get": 1}


def test_a_missing_manifest_falls_back_to_listing_and_says_why(bucket):
    bucket.put_many(["p/a.TIF", "p/notes.txt"])

    found = find(source=bucket.uri("p"), manifest=bucket.uri("m.json"))

    assert (names(found), found.path, found.sidecars) == (["a.TIF"], "listing", "listing")
    assert found.fallback_reason == f"the manifest {bucket.uri('m.json')} does not exist"


def test_a_missing_manifest_is_an_error_when_required_or_alone(bucket):
    for options in ({"source": bucket.uri(), "require_manifest": True}, {}):
        with pytest.raises(InputError, match="does not exist"):
            find(manifest=bucket.uri("m.json"), **options)


def test_a_corrupt_or_denied_manifest_never_falls_back(bucket):
    manifest = bucket.put("m.json", '["a.tif"')
    bucket.fault("denied", key="m.json")

    for cause in ("denied", "not valid JSON"):
        with pytest.raises(InputError, match=cause):
            find(source=bucket.uri(), manifest=manifest)
    assert requests(bucket) == {"get": 2}


def test_finding_nothing_says_where_it_looked(bucket):
    with pytest.raises(InputError, match=f"no .tif, .tiff or .jp2 files under {bucket.uri('p/')}"):
        find(source=bucket.uri("p"))
    with pytest.raises(InputError, match=r"matching '\*.jp2' under s3://b/.*such as s3://b/a.tif"):
        find(source="s3://b", manifest=["a.tif"], glob="*.jp2")
    with pytest.raises(InputError, match="names no rasters"):
        find(manifest=[])
    with pytest.raises(InputError, match="give a SOURCE or --manifest"):
        find()


def test_patterns_and_the_output_folder_filter_a_manifest():
    keys = ["2024-05-31.tif", "2024-06-30.tif", "2024-06-30.jp2", "out/chip.tif"]
    job = {"source": "s3://b", "manifest": keys, "exclude": "s3://b/out"}

    assert names(find(**job, glob="**/*.tif")) == keys[:2]
    assert names(find(**job, template="{date}.tif", **JUNE)) == keys[1:2]


def test_a_date_column_serves_the_half_open_time_range():
    dates = {"a": "2024-05-31", "b": "2024-06-01", "c": "2024-07-01"}
    manifest = [{"uri": f"s3://b/{name}", "Date": date} for name, date in dates.items()]

    assert names(find(manifest=manifest, **JUNE)) == ["b"]


def test_a_time_range_refuses_a_selected_row_that_has_no_date():
    manifest = [{"uri": "s3://b/a.tif", "date": "2024-06-01"}, {"uri": "s3://b/dem.tif"}]

    with pytest.raises(InputError, match=r"date is empty for 1 object.*s3://b/dem\.tif"):
        find(manifest=manifest, **JUNE)
    assert names(find(manifest=manifest, glob="a.*", **JUNE)) == ["a.tif"]


def test_a_wildcard_in_the_source_is_pointed_to_the_glob(tmp_path):
    with pytest.raises(InputError, match="takes no wildcards"):
        find(source=f"{tmp_path}/*.tif")


def test_a_time_range_without_dates_is_refused_before_any_listing(bucket):
    for manifest in (None, ["a.tif"]):
        with pytest.raises(InputError, match="a time range needs dates"):
            find(source=bucket.uri(), manifest=manifest, **JUNE)
    assert requests(bucket) == {}


def test_sidecars_in_a_manifest_are_attached_and_survive_a_glob():
    keys = ["a.tif.aux.xml", "a.tif", "b.tif"]

    found = find(source="s3://b", manifest=[{"key": key, "n": key} for key in keys], glob="*.tif")

    sidecars = found.catalog.objects["sidecars"].to_pylist()
    assert sidecars == [[{"uri": "s3://b/a.tif.aux.xml", "etag": None}], []]
    assert (found.sidecars, found.catalog.extra_columns["n"].to_pylist()) == ("manifest", keys[1:])


def test_a_table_of_assets_is_narrowed_to_the_wanted_ones():
    manifest = [{"uri": f"s3://b/{name}", "scene": 1, "asset": name} for name in ("sr", "udm")]

    assert names(find(manifest=manifest, assets=("sr",))) == ["sr"]
    with pytest.raises(InputError, match="the asset nir; the assets are sr, udm"):
        find(manifest=manifest, assets=("nir",))


def test_a_folder_is_no_manifest_and_no_reason_to_list(tmp_path):
    (tmp_path / "a.tif").touch()

    with pytest.raises(InputError, match="it is a folder"):
        find(source=str(tmp_path), manifest=str(tmp_path))


def test_a_name_that_is_not_utf8_is_refused_only_if_selected(tmp_path):
    for name in (b"a.tif", b"caf\xe9.tif"):
        (tmp_path / os.fsdecode(name)).touch()

    assert names(find(source=str(tmp_path), glob="a*")) == ["a.tif"]
    with pytest.raises(InputError, match=r"not UTF-8, such as .*caf"):
        find(source=str(tmp_path))
