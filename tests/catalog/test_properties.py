"""--filter, --keep and --allow-empty, and the columns that say where a scene came from."""

import json
from datetime import UTC, datetime

import pyarrow as pa
import pytest
import shapely

import rasterbatch
from rasterbatch import InputError
from rasterbatch.catalog.conditions import Condition
from tests.catalog.selecting import discovered, scenes
from tests.support.stac_server import stac_item


def item(name, properties, day=1):
    when, assets = f"2025-06-{day:02}T10:00:00Z", {"red": f"/data/{name}.tif"}
    return stac_item(name, shapely.box(0, 0, 1, 1), when, assets, properties)


ITEMS = [
    item("a", {"eo:cloud_cover": 0, "platform": "s2a", "row": "029", "pol": ["VV", "VH"]}, 1),
    item("b", {"eo:cloud_cover": 60.5, "platform": "x:y", "row": "030", "pol": ["HH"]}, 2),
    item("c", {"platform": "s2b", "sun-angle": 3, "good": True}, 3),
]


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("eo:cloud_cover < 60", "a"),
        ("not eo:cloud_cover < 60", "b"),
        ("eo:cloud_cover != 0", "b"),
        ("eo:cloud_cover < 60 or platform == 's2b'", "ac"),
        ("(eo:cloud_cover < 60) | (platform == 's2b')", "ac"),
        ("eo:cloud_cover is None or eo:cloud_cover > 1", "bc"),
        ("-1 < eo:cloud_cover <= 60.5", "ab"),
        ("abs(eo:cloud_cover / 100 - 1) < 0.5", "b"),
        ("platform in ('s2a', \"x:y\")", "ab"),
        ("platform not in ['s2a']", "bc"),
        ("platform in ('s2a')", "a"),
        ("row == 29", "a"),
        ("row == '030'", "b"),
        ("'VV' in pol", "a"),
        ("'VV' not in pol", "b"),
        ("'s2' in platform", "ac"),
        ("`sun-angle` == 3 and good == true and good", "c"),
        ("datetime <= '2025-06-02'", "ab"),
        ("datetime > '2025-06-02T11:00+02:00'", "bc"),
        ("id != 'a' and collection == 'scenes'", "bc"),
    ],
)
def test_a_filter_keeps_the_scenes_that_are_known_to_pass(condition, expected):
    assert scenes(manifest=ITEMS, filter=condition) == list(expected)


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("cloud < 1", "names cloud, which no scene has.*eo:cloud_cover, good"),
        ("platform == s2a", "put text in quotes"),
        ("platform > 3", "is used as a number"),
        ("datetime > 'June'", "write it as"),
        ("eo:cloud_cover > 99", "none of the 3 object.*--allow-empty"),
    ],
)
def test_a_filter_that_does_not_fit_the_scenes_says_why(condition, message):
    with pytest.raises(InputError, match=message):
        scenes(manifest=ITEMS, filter=condition)


@pytest.mark.parametrize(
    "text",
    [
        *("", "1 < 2", "a = 1", "a <", "open('x') == a", "a[0]", "a < 1 & b > 2", "a is 1"),
        *("a) or (b", "a == None < b", "a ^ 2", "[a for a in b]", "-" * 200 + "a", "(" * 5000),
    ],
    ids=lambda text: text[:20],
)
def test_bad_grammar_is_refused_before_anything_is_read(text):
    with pytest.raises(InputError, match="bad --filter"):
        Condition.parse(text)


def test_a_filter_applies_to_columns_and_to_captures(tmp_path):
    clouds = pa.array([0.1, float("nan"), 0.2], pa.float32())
    table = pa.table({"uri": ["/a.tif", "/b.tif", "/c.tif"], "cloud cover": clouds})
    for name in ("S2A_32TLS_7.tif", "S2B_32TLS_12.tif"):
        (tmp_path / name).touch()

    by_column = discovered(manifest=table, filter="`cloud cover` != 0.1").catalog
    by_capture = discovered(tmp_path, template="{platform}_{tile}_{n}.tif", filter="n > 8").catalog

    assert by_column.objects["uri"].to_pylist() == ["/c.tif"]
    assert by_capture.objects.select(["platform", "tile"]).to_pylist() == [
        {"platform": "s2b", "tile": "32TLS"}
    ]
    assert by_capture.extra_columns["platform"].to_pylist() == ["S2B"]


def test_kept_properties_have_the_same_type_on_every_day():
    days = [discovered(manifest=each, keep="eo:cloud_cover,id").catalog for each in ITEMS[:2]]

    assert [day.extra_columns["eo:cloud_cover"].type for day in days] == [pa.float64()] * 2
    assert list(days[0].extra_columns) == ["datetime", "eo:cloud_cover", "manifest_id"]


def test_a_property_of_mixed_types_is_text_and_one_with_a_secret_loses_it():
    items = [item(str(n), {"v": n}) for n in range(1024)]
    items.append(item("last", {"v": "https://host.test/a.xml?sig=hunter2"}))

    kept = discovered(manifest=items, keep="v").catalog.extra_columns["v"].to_pylist()

    assert kept[-2:] == ["1023", "https://host.test/a.xml"]


def test_an_unknown_name_to_keep_lists_what_there_is():
    field = {"type": "Feature", "properties": {"crop": "rye"}, "geometry": ITEMS[0]["geometry"]}

    with pytest.raises(InputError, match=r"names crp.*fields have crop.*scenes have .*sun-angle"):
        discovered(manifest=ITEMS, keep="crp", fields=[field])


@pytest.mark.parametrize(
    ("properties", "tile"),
    [
        ({"grid:code": "MGRS-1CCV", "s2:mgrs_tile": "other"}, "MGRS-01CCV"),
        ({"s2:mgrs_tile": "01CCV"}, "MGRS-01CCV"),
        ({"mgrs:utm_zone": 1, "mgrs:latitude_band": "C", "mgrs:grid_square": "CV"}, "MGRS-01CCV"),
        ({"landsat:wrs_path": "028", "landsat:wrs_row": 30}, "WRS2-028030"),
        ({"proj:epsg": 32633, "proj:transform": [10, 0, 5e5, 0, -10, 20]}, "EPSG:32633 500000 20"),
        ({"proj:transform": [10, 0, 5e5, 0, -10, 20]}, None),
    ],
)
def test_a_tile_has_one_name_in_items_and_in_tables(properties, tile):
    table = pa.Table.from_pylist([{"uri": "/a.tif", **properties}])

    for manifest in (item("a", properties), table):
        assert discovered(manifest=manifest).catalog.objects.to_pylist()[0].get("tile") == tile


@pytest.mark.parametrize("name", ["keys.parquet", "stat.json"])
def test_provenance_is_kept_by_manifests_and_not_copied_to_results(tmp_path, name):
    times = {"updated": "2025-08-01T00:00:00Z", "s2:generation_time": "2025-07-01T00:00:00.5Z"}
    items = [
        item("a", {"platform": "Sentinel-2A", "s2:mgrs_tile": "32TLS", **times}),
        item("b", {"updated": times["updated"], "processing:datetime": "unknown"}),
    ]
    rasterbatch.build_manifest(manifest=items, level=name[:4], out=tmp_path / name)

    catalog = discovered(manifest=tmp_path / name).catalog

    assert catalog.objects.select(["platform", "tile", "processed"]).to_pydict() == {
        "platform": ["sentinel-2a", None],
        "tile": ["MGRS-32TLS", None],
        "processed": [
            datetime(2025, 7, 1, 0, 0, 0, 500_000, UTC),
            datetime(2025, 8, 1, tzinfo=UTC),
        ],
    }
    assert catalog.extra_columns.keys() <= {"datetime"}


@pytest.mark.parametrize(
    ("name", "platform", "tile"),
    [
        ("odc-stac/S2A_28QCH_20200714_0_L2A.json", "sentinel-2a", "MGRS-28QCH"),
        ("odc-stac/LC08_L2SP_028030_20200114_20200824_02_T1_SR.json", "landsat_8", "WRS2-028030"),
        ("stac-geoparquet/naip.parquet", None, "EPSG:269"),
    ],
)
def test_real_items_give_their_provenance_and_fit_a_manifest(
    shared_data, tmp_path, name, platform, tile
):
    rasterbatch.build_manifest(manifest=shared_data / name, out=tmp_path / "m.json")

    row = discovered(manifest=tmp_path / "m.json").catalog.objects.to_pylist()[0]

    assert row.get("platform") == platform
    assert row["tile"].startswith(tile)


@pytest.mark.parametrize(
    "text",
    ["", "\n", "[]", "uri,date\n", json.dumps({"type": "FeatureCollection", "features": []})],
)
def test_a_daily_manifest_may_be_empty_only_if_that_is_allowed(tmp_path, text):
    (file := tmp_path / "today.txt").write_text(text)
    job = {"manifest": file, "start": "2025-06-01", "filter": "a > 1", "keep": "b", "assets": "red"}

    assert len(discovered(**job, allow_empty=True).catalog) == 0
    with pytest.raises(InputError):
        discovered(**job)


def test_selecting_nothing_can_be_allowed_but_a_missing_input_cannot(tmp_path, bucket):
    (tmp_path / "2025-06-01.tif").touch()
    bucket.put("in/2025-06-01.tif", b"x")
    late = {"template": "{date}.tif", "start": "2026-01-01", "allow_empty": True}

    for source in (tmp_path, f"s3://{bucket.name}/in"):
        assert len(discovered(source, **late).catalog) == 0
        with pytest.raises(InputError, match="a listing found no"):
            discovered(f"{source}/typo", **late)
    for choice in ({"start": "2026-01-01"}, {"filter": "eo:cloud_cover > 99"}):
        assert len(discovered(manifest=ITEMS, allow_empty=True, **choice).catalog) == 0
    with pytest.raises(InputError, match="does not exist"):
        discovered(manifest=tmp_path / "absent.csv", allow_empty=True)
