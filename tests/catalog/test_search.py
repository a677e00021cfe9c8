"""Searching a STAC API finds every scene once, whatever the server's habits."""

import asyncio
import json
import time

import numpy as np
import pyarrow.parquet as pq
import pystac
import pytest
import shapely
from pystac_client import ItemSearch
from pystac_client.stac_api_io import StacApiIO
from rasterio.warp import transform_bounds

import rasterbatch
from rasterbatch import BudgetSpent, InputError
from rasterbatch.catalog.search import client
from rasterbatch_workers.storage import retry
from tests.catalog.selecting import discovered, discovering, scenes
from tests.support import rasters
from tests.support.fixtures import invoke, short_waits  # noqa: F401
from tests.support.stac_server import rustac_server, scripted_stac, stac_item

SECRET = "hunter2hunter2"
OUTLINE = shapely.box(*transform_bounds(rasters.CRS, 4326, *rasters.square(0, 0, 32).bounds))
FIELDS = rasters.fields(a=rasters.square(2, 2, 4))
JUNE = {"start": "2025-06-01", "end": "2025-06-30"}


def item(name, outline=OUTLINE, day=1, href=None, **more):
    when = f"2025-06-{day:02}T10:00:00Z"
    return stac_item(name, outline, when, {"red": href or f"s3://data/{name}.tif"}, **more)


def features(shapes):
    return [{"type": "Feature", "properties": {}, "geometry": s.__geo_interface__} for s in shapes]


MONTH = [item(f"s{day:02}", day=day) for day in range(1, 31)]
NAMES = [each["id"] for each in MONTH]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with scripted_stac(tmp_path_factory.mktemp("stac")) as running:
        yield running


@pytest.fixture
def season(tmp_path):
    """Three Items whose rasters exist, and hold their day in every pixel."""
    items = []
    for day, cloud in ((1, 0), (2, 80), (30, 3.5)):
        file = tmp_path / f"{day}.tif"
        file.write_bytes(rasters.geotiff(np.full((1, 32, 32), day, "uint16")))
        properties = {"eo:cloud_cover": cloud, "platform": "Sentinel-2A"}
        items.append(item(f"s{day}", day=day, href=file.as_uri(), properties=properties))
    return items


def test_a_run_by_search_counts_its_requests_and_saves_a_manifest_with_the_same_rows(
    server, season, tmp_path
):
    api = server.api(season, page=2, faults=[[502, {}]])
    job = FIELDS | JUNE | {"filter": "eo:cloud_cover < 60", "collection": "scenes", "processes": 0}

    record = rasterbatch.run(stac=api.url, keep="eo:cloud_cover", out=tmp_path / "a", **job)
    saved = record["discovery"]["saved_listing"]
    rasterbatch.run(stac=api.url, manifest=saved, keep="eo:cloud_cover", out=tmp_path / "b", **job)

    rows = rasters.rows(tmp_path / "a")
    assert [(row["mean"], row["eo:cloud_cover"]) for row in rows] == [(1, 0), (30, 3.5)]
    assert not {"platform", "tile", "processed"} & rows[0].keys()
    assert rows == rasters.rows(tmp_path / "b")
    assert record["discovery"]["path"] == "search"
    assert record["discovery"]["requests"]["get"] == len(api.requests()) == 4
    other = discovered(manifest=saved, keep="platform").catalog
    assert list(other.extra_columns) == ["datetime", "platform"]


def test_plans_streams_job_files_and_builds_search_too(server, season, tmp_path, invoke):  # noqa: F811
    api = server.api([*season, item("far", shapely.box(0, 0, 1, 1))])
    (tmp_path / "fields.json").write_text(json.dumps(features([OUTLINE.centroid])[0]))
    (job := tmp_path / "job.toml").write_text(
        f'stac = "{api.url}"\ncollection = ["scenes"]\nfields = "fields.json"\n'
        'filter = "eo:cloud_cover < 60"\nmanifest = "m.json"\nprocesses = 0'
    )
    options = rasterbatch.load_job(job)

    plan = rasterbatch.plan(**options)
    windows = list(rasterbatch.iter_windows(**options))
    built = invoke("manifest", "build", "--job", job, "--out", tmp_path / "m.json")

    assert (plan["discovery"]["path"], plan["objects"], len(windows)) == ("search", 2, 2)
    assert built.exit_code == 0
    assert scenes(manifest=tmp_path / "m.json") == ["s1", "s30"]
    assert scenes(manifest=tmp_path / "m.json", filter="eo:cloud_cover > 1") == ["s30"]


def test_tuning_searches_once(server, season):
    api = server.api(season)

    assert rasterbatch.tune(stac=api.url, processes=0, concurrency=1, **FIELDS)["recommended"]
    assert len(api.searches()) == 1


def test_a_real_server_is_paged_to_its_end(tmp_path):
    near = [
        item(f"s{n:03}", day=n % 30 + 1, properties={"eo:cloud_cover": n % 100}) for n in range(230)
    ]
    elsewhere = [item("far", shapely.box(0, 0, 1, 1)), item("other", collection="others")]
    places = features([OUTLINE.centroid, shapely.Point(100, 10)])

    with rustac_server([*near, *elsewhere], tmp_path) as url:
        job = {"stac": url, "collection": "scenes", "fields": places, **JUNE}
        assert scenes(**job) == [each["id"] for each in near]
        assert len(scenes(**job, filter="eo:cloud_cover < 10")) == 30
        assert len(scenes(stac=url, start="2025-06-30", **FIELDS)) == 7
        assert len(scenes(manifest=ItemSearch(f"{url}/search", limit=100))) == 232
        with pytest.raises(InputError, match="no collection scene; it has scenes"):
            scenes(stac=url, collection="scene", allow_empty=True)


@pytest.mark.parametrize(
    "habits",
    [
        {"page": 7},
        {"page": 7, "paging": "body", "gzip": True, "counts": True},
        {"page": 7, "paging": "get", "methods": ["GET"]},
        {"page": 7, "paging": "get", "methods": ["GET"], "advertised": ["POST"]},
        {"page": 7, "empty_pages": [0, 2, 3]},
        {"max_limit": 50},
        {"max_limit": 50, "limit_status": 500},
        {"faults": [[429, {}], [503, {}], "drop"]},
        {"faults": [[301, {"Location": "search"}]]},
        {"paging": "loop", "counts": True},
    ],
    ids=str,
)
def test_every_scene_is_found_once_up_to_the_last_day(server, habits):
    api = server.api([*MONTH, item("other", collection="others")], **habits)

    assert scenes(stac=api.url, collection="scenes", **FIELDS, **JUNE) == NAMES
    assert all(request["body"]["collections"] == ["scenes"] for request in api.searches())


def test_a_next_link_gives_its_headers_and_no_filter_or_order_is_sent(server):
    api = server.api(MONTH, page=10)

    assert scenes(stac=f"{api.url}/search", filter="id == 's07'") == ["s07"]
    assert [request["headers"].get("X-Page") for request in api.searches()] == [None, "1", "2"]
    assert api.searches()[0]["body"] == {"limit": 100}


@pytest.mark.parametrize(
    ("habits", "message"),
    [
        ({"page": 7, "paging": "loop"}, "form a loop"),
        ({"paging": "endless"}, "bring nothing new"),
        ({"page": 7, "paging": "cut", "counts": True}, "ended after 7 of 30 Items"),
        ({"faults": ["html"]}, "did not answer with STAC's JSON"),
        ({"faults": [[503, {}]] * 10}, "throttled"),
        ({"needs_collections": True}, "collection is required"),
        ({"advertised": []}, "offers no search"),
        ({"page": 7, "link_origin": "file://"}, "no HTTP"),
    ],
    ids=str,
)
def test_an_answer_that_may_lack_scenes_is_an_error(server, monkeypatch, habits, message):
    monkeypatch.setattr(client, "MAX_PAGES_WITHOUT_NEWS", 5)

    with pytest.raises(InputError, match=message):
        scenes(stac=server.api(MONTH, **habits).url, allow_empty=True)


def test_too_many_matches_are_refused_after_one_page(server, monkeypatch):
    monkeypatch.setattr(client, "MAX_ITEMS", 20)
    api = server.api(MONTH, page=5, counts=True)

    with pytest.raises(InputError, match="limit of 20 Items"):
        scenes(stac=api.url)
    assert len(api.searches()) == 1


def test_retry_after_is_obeyed_and_a_stalled_request_is_repeated(server, monkeypatch):
    monkeypatch.setattr(retry, "STALL_TIMEOUT_S", 0.5)
    api = server.api(MONTH, faults=[[429, {"Retry-After": "0.3"}], "stall"])

    assert scenes(stac=api.url) == NAMES
    first, second, *_ = api.searches()
    assert second["time"] - first["time"] >= 0.3


@pytest.mark.parametrize(
    ("header", "least_s", "most_s"),
    [("7", 7, 8), ("99999", 120, 121), ("soon", 0, 1), ("nan", 0, 1), (None, 50, 61)],
)
def test_retry_after_is_seconds_or_a_date_within_a_limit(header, least_s, most_s):
    header = header or time.strftime("%a, %d %b %Y %H:%M:%S GMT", time.gmtime(time.time() + 60))
    error = retry.classify("https://stac.test/search", 429, {"retry-after": header}, "")

    assert least_s <= retry.delay_s(error, 1, reached_before=True) <= most_s


def test_a_search_stops_at_the_budget(server):
    api = server.api(MONTH, page=1)

    with pytest.raises(BudgetSpent):
        scenes(stac=api.url, max_requests=5)
    assert len(api.requests()) == 5


def test_cancelling_ends_a_search_that_is_waiting(server):
    api = server.api(MONTH, faults=["stall"])

    async def cancelled():
        task = asyncio.create_task(discovering(stac=api.url))
        while not (api.searches() or task.done()):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled()

    assert asyncio.run(cancelled())
    assert len(api.searches()) == 1


@pytest.mark.parametrize(
    ("habits", "most_bytes"),
    [({}, 30_000), ({"max_bytes": 4000}, 30_000), ({"methods": ["GET"], "paging": "get"}, 4000)],
    ids=str,
)
def test_fields_over_a_continent_make_small_requests_for_their_own_places(
    server, habits, most_bytes
):
    points = shapely.points(np.random.default_rng(0).uniform((-10, 36), (30, 60), (200, 2)))
    wanted = [item(f"p{n:03}", point.buffer(0.1, 1)) for n, point in enumerate(points[::20])]
    everywhere = item("all", shapely.box(-10, 36, 30, 60))
    between = item("between", in_a_gap(points))
    api = server.api([everywhere, between, *wanted], **habits)

    found = discovered(stac=api.url, fields=features(points))

    assert sorted(found.catalog.objects["scene"].to_pylist()) == ["all", *(i["id"] for i in wanted)]
    assert found.duplicates == 0
    assert 1 < len(api.searches()) < 20
    assert max(request["size"] for request in api.searches()) < most_bytes


def in_a_gap(points):
    """Return a small outline that lies between the points, and near none."""
    free = shapely.multipoints(points).convex_hull - shapely.multipoints(points).buffer(1, 2)
    return free.representative_point().buffer(0.01, 1)


@pytest.mark.parametrize("habits", [{}, {"bbox_only": True}], ids=str)
@pytest.mark.parametrize(
    ("crs", "shape"),
    [
        ("EPSG:4326", shapely.box(179.95, -17, -179.95, -16.9)),
        ("EPSG:4326", shapely.box(179.95, -17, 180.05, -16.9)),
        ("EPSG:32760", shapely.box(812_000, 8_118_000, 827_000, 8_128_000)),
    ],
)
def test_a_field_on_the_antimeridian_finds_both_sides_and_nothing_between(
    server, crs, shape, habits
):
    wests = {"east": -180, "middle": 0, "west": 179}
    items = [item(name, shapely.box(west, -18, west + 1, -16)) for name, west in wests.items()]
    api = server.api(items, **habits)

    assert scenes(stac=api.url, fields=features([shape]), fields_crs=crs) == ["east", "west"]


def test_secrets_reach_only_their_own_origin_and_are_never_stored(server, season, tmp_path):
    beside = shapely.box(
        15.005, 45.15, 15.008, 45.16
    )  # The search finds it, but no field needs it.
    signed = item("signed", beside, href=f"{server.origin}/a.tif?sig={SECRET}")
    login = "Basic bWU6aHVudGVyMmh1bnRlcjI="
    api = server.api([*season, signed], page=2, key=SECRET, authorization=login)
    url = api.url.replace("//", f"//me:{SECRET}@") + f"?api_key={SECRET}"

    record = rasterbatch.run(stac=url, out=tmp_path / "out", processes=0, **FIELDS)
    with pytest.raises(InputError, match="denied") as denied:
        scenes(stac=url + "x")

    saved = pq.read_table(record["discovery"]["saved_listing"])
    assert len(saved) == 4
    assert SECRET not in f"{record} {saved.to_pylist()} {denied.value}"

    with scripted_stac(server.folder) as other:
        api = server.api(MONTH, page=20, link_origin=other.origin)
        scenes(stac=api.url.replace("//", f"//me:{SECRET}@") + f"?api_key={SECRET}")
    assert [bool(request["query"]) for request in api.searches()] == [True, False]
    assert ["Authorization" in request["headers"] for request in api.searches()] == [True, False]


def test_an_empty_search_is_an_error_unless_allowed_and_a_wrong_collection_always(server):
    job = {"stac": server.api(MONTH).url, "start": "2026-01-01", "expr": "x=red", "keep": "gsd"}

    assert len(discovered(**job, collection="scenes", allow_empty=True).catalog) == 0
    with pytest.raises(InputError, match=r"found no rasters in scenes from 2026.*--allow-empty"):
        discovered(**job, collection="scenes")
    with pytest.raises(InputError, match="no collection scnes; it has scenes"):
        discovered(**job, collection="scenes,scnes", allow_empty=True)


def test_pystac_objects_are_manifests_as_they_are():
    items = [pystac.Item.from_dict(each) for each in MONTH]

    assert scenes(manifest=items[0]) == NAMES[:1]
    for given in (items, iter(items), pystac.ItemCollection(items)):
        assert scenes(manifest=given) == NAMES
    assert len(discovered(manifest=pystac.ItemCollection([]), allow_empty=True).catalog) == 0


def test_an_item_search_keeps_its_settings_and_gets_our_paging_and_retries(server):
    habits = {"page": 7, "empty_pages": [1], "faults": [[429, {}]]}
    api = server.api(MONTH, key=SECRET, authorization="Bearer x", **habits)
    io = StacApiIO(headers={"Authorization": "Bearer x"}, parameters={"api_key": SECRET})
    search = ItemSearch(f"{api.url}/search", stac_io=io, max_items=20)

    assert scenes(manifest=search) == NAMES[:20]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stac": "items.json"}, "--stac must be the HTTP"),
        ({"stac": "http://[x"}, "--stac must be the HTTP"),
        ({"source": "/data", "collection": "a"}, "--collection goes with"),
        ({"stac": "http://127.0.0.1:1", **FIELDS, "fields_crs": "raster"}, "where on Earth"),
    ],
)
def test_bad_options_are_refused_before_any_request(options, message):
    with pytest.raises(InputError, match=message):
        discovered(**options)
