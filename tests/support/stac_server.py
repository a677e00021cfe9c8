"""STAC APIs on loopback: a scripted one with the habits of real services, and rustac's."""

import asyncio
import contextlib
import gzip
import json
import sys
import time
import uuid
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import shapely
from aiohttp import web
from yarl import URL

from tests.support.processes import accepts_connections, free_port, running, serving


class Api(NamedTuple):
    """One catalogue on the scripted server."""

    url: str
    folder: Path

    def requests(self) -> list[dict[str, Any]]:
        """Return each request so far: its method, path, query, headers, body, size and time."""
        return [json.loads(line) for line in (self.folder / "log").read_text().splitlines()]

    def searches(self) -> list[dict[str, Any]]:
        return [request for request in self.requests() if request["path"] == "search"]


class StacServer(NamedTuple):
    origin: str
    folder: Path

    def api(self, items: list[dict[str, Any]], **habits: Any) -> Api:
        """Return a new catalogue of these Items. It ignores every `filter` and `query`.

        | Habit | Effect |
        |---|---|
        | `page` | At most this many Items a page, whatever the limit |
        | `paging` | Next links are `merge` (the default), `body`, `get` or `loop` |
        | | With `endless`, empty pages have new tokens, and with `cut` there are no next links |
        | `empty_pages` | The numbers, from 0, of the pages that have a next link and no Items |
        | `max_limit`, `limit_status` | A larger limit gets this status, by default 400 |
        | `max_bytes` | A larger body gets 413 |
        | `methods`, `advertised` | The methods that work, and those that the landing page names |
        | `faults` | The first answers, each a status with headers, `drop`, `stall` or `html` |
        | `key`, `authorization` | The `api_key` parameter or header that every request needs |
        | `needs_collections`, `bbox_only`, `gzip` | Switches |
        | `counts` | A switch that adds `numberMatched` |
        | `link_origin` | Next links lead to this origin |
        """
        folder = self.folder / uuid.uuid4().hex
        folder.mkdir()
        (folder / "log").touch()
        (folder / "script").write_text(json.dumps({"items": items, **habits}))
        return Api(f"{self.origin}/{folder.name}", folder)


@contextlib.contextmanager
def scripted_stac(folder: Path) -> Iterator[StacServer]:
    """Run the scripted server in a process of its own."""
    with serving(__name__, folder) as (port,):
        yield StacServer(f"http://127.0.0.1:{port}", folder)


@contextlib.contextmanager
def rustac_server(items: list[dict[str, Any]], folder: Path) -> Iterator[str]:
    """Serve the Items with `rustac serve`, and yield its URL."""
    file, port = folder / "items.json", free_port()
    file.write_text(json.dumps({"type": "FeatureCollection", "features": items}))
    program = str(Path(sys.executable).with_name("rustac"))
    command = [program, "serve", "--create-collections", "--addr", f"127.0.0.1:{port}", str(file)]
    with running(command, log=folder / "rustac.log", is_ready=lambda: accepts_connections(port)):
        yield f"http://127.0.0.1:{port}"


def stac_item(
    name: str,
    outline: shapely.Geometry,
    when: str,
    assets: dict[str, Any],
    properties: dict[str, Any] | None = None,
    collection: str = "scenes",
) -> dict[str, Any]:
    """Return an Item with an outline in degrees, and GeoTIFF assets at the given locations."""
    return {
        "type": "Feature",
        "stac_version": "1.1.0",
        "id": name,
        "collection": collection,
        "geometry": json.loads(shapely.to_geojson(outline)),
        "bbox": list(outline.bounds),
        "properties": {"datetime": when, **(properties or {})},
        "assets": {key: {"href": str(href), "type": "image/tiff"} for key, href in assets.items()},
        "links": [],
    }


def _error(status: int, description: str) -> web.Response:
    return web.json_response({"code": "Error", "description": description}, status=status)


def _moment(text: str) -> datetime:
    # A bare date is midnight, as on Planetary Computer.
    return datetime.fromisoformat(text).replace(tzinfo=UTC)


def _matches(items: list[dict[str, Any]], search: dict[str, Any]) -> list[dict[str, Any]]:
    area = shapely.box(*search["bbox"]) if "bbox" in search else None
    if "intersects" in search:
        area = shapely.geometry.shape(search["intersects"])
    start, end = search.get("datetime", "../..").split("/")
    return [
        item
        for item in items
        if item["collection"] in search.get("collections", [item["collection"]])
        and (area is None or area.intersects(shapely.geometry.shape(item["geometry"])))
        and (start == ".." or _moment(item["properties"]["datetime"]) >= _moment(start))
        and (end == ".." or _moment(item["properties"]["datetime"]) <= _moment(end))
    ]


def _from_query(query: dict[str, str]) -> dict[str, Any]:
    parsers = {
        "search": json.loads,
        "intersects": json.loads,
        "limit": int,
        "bbox": lambda text: json.loads(f"[{text}]"),
        "collections": lambda text: text.split(","),
    }
    search = {name: parsers.get(name, str)(text) for name, text in query.items()}
    return search.get("search", search)


def _refusal(script: dict[str, Any], search: dict[str, Any]) -> web.Response | None:
    if "intersects" in search:
        area = shapely.geometry.shape(search["intersects"])
        inside = shapely.box(-180, -90, 180, 90).covers(area)
        if "bbox" in search or script.get("bbox_only") or not (area.is_valid and inside):
            return _error(400, "intersects is not allowed")
    if script.get("needs_collections") and not search.get("collections"):
        return _error(422, "collection is required")
    if search.get("limit", 10) > script.get("max_limit", 10_000):
        return _error(script.get("limit_status", 400), "the limit is too large")
    return None


def _page(script: dict[str, Any], search: dict[str, Any], url: URL) -> dict[str, Any]:
    found = _matches(script["items"], search)
    number, start = search.get("token", (0, 0))
    paging = script.get("paging", "merge")
    size = min(search.get("limit", 10), script.get("page", 10_000))
    stop = start if number in script.get("empty_pages", ()) else start + size
    token = {"token": [1, stop] if paging == "loop" else [number + 1, stop]}
    if paging == "loop" and number:
        token = {"token": [number, start]}
    href = script.get("link_origin", str(url.origin())) + url.path
    link = {"rel": "next", "href": href, "method": "POST", "body": search | token}
    if paging == "merge":
        link |= {"body": token, "merge": True, "headers": {"X-Page": str(number + 1)}}
    if paging == "get":
        query = url.with_query(search=json.dumps(search | token)).raw_query_string
        link = {"rel": "next", "href": f"search?{query}"}
    goes_on = paging in ("loop", "endless") or (stop < len(found) and paging != "cut")
    page = {"type": "FeatureCollection", "features": found[start:stop], "links": [link] * goes_on}
    return page | ({"numberMatched": len(found)} if script.get("counts") else {})


def _description(script: dict[str, Any], root: str, path: str) -> web.Response:
    names = sorted({item["collection"] for item in script["items"]})
    if path == "collections":
        return web.json_response({"collections": [{"id": name} for name in names], "links": []})
    if path:
        name = path.removeprefix("collections/")
        return web.json_response({"id": name}) if name in names else _error(404, "not found")
    methods = script.get("advertised", script.get("methods", ["GET", "POST"]))
    links = [{"rel": "search", "href": f"{root}/search", "method": each} for each in methods]
    links.append({"rel": "data", "href": f"{root}/collections"})
    return web.json_response({"type": "Catalog", "id": "scripted", "links": links})


async def _fault(request: web.BaseRequest, fault: Any) -> web.Response:
    if fault == "stall":
        await asyncio.sleep(60)
    if fault == "drop":
        request.transport.abort()
    if isinstance(fault, str):
        return web.Response(text="<html>Sign in</html>")
    return web.Response(status=fault[0], headers=fault[1])


async def _answer(request: web.BaseRequest, folder: Path) -> web.Response:
    name, _, path = request.path.strip("/").partition("/")
    api, data = Api(f"{request.url.origin()}/{name}", folder / name), await request.read()
    script, query = json.loads((api.folder / "script").read_text()), dict(request.query)
    body = json.loads(data) if data else _from_query(query)
    faults = script.get("faults") and script["faults"][len(api.searches()) :]
    entry = {"method": request.method, "path": path, "query": query, "body": body}
    entry |= {"headers": dict(request.headers), "size": len(data) + len(request.raw_path)}
    with (api.folder / "log").open("a") as log:
        print(json.dumps(entry | {"time": time.monotonic()}), file=log)
    given = query.get("api_key"), request.headers.get("Authorization")
    if given != (script.get("key", given[0]), script.get("authorization", given[1])):
        return _error(403, f"the key {given[0]} is wrong")
    if path != "search":
        return _description(script, api.url, path)
    if faults:
        return await _fault(request, faults[0])
    if request.method not in script.get("methods", [request.method]):
        return _error(405, "the method is not allowed")
    if len(data) > script.get("max_bytes", 2**20):
        return _error(413, "the body is too large")
    if (refusal := _refusal(script, body)) is not None:
        return refusal
    page = json.dumps(_page(script, body, request.url)).encode()
    if script.get("gzip"):
        return web.Response(body=gzip.compress(page), headers={"Content-Encoding": "gzip"})
    return web.Response(body=page, content_type="application/geo+json")


async def _serve(folder: Path) -> None:
    handler = web.Server(lambda request: _answer(request, folder))
    server = await asyncio.get_running_loop().create_server(handler, "127.0.0.1", 0)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(_serve(Path(sys.argv[1])))
