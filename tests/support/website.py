"""A folder behind plain URLs on loopback: /<habit>/<file> is served as such a site would."""

import asyncio
import contextlib
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from aiohttp import web

from tests.support.processes import serving

SECRET = "hunter2"
_LOGINS = {"basic": "Basic bWU6aHVudGVyMg==", "bearer": f"Bearer {SECRET}"}
_SIGNATURE = f"X-Amz-Date=20270101T000000Z&X-Amz-Expires=900&X-Amz-Signature={SECRET}"


class Website(NamedTuple):
    origin: str
    folder: Path

    def url(self, habit: str, name: str) -> str:
        return f"{self.origin}/{habit}/{name}"

    def take_counts(self) -> dict[str, int]:
        """Return the requests of each kind since the last call."""
        log = self.folder / "log"
        methods = Counter(log.read_text().split())
        log.write_text("")
        return {kind: methods[kind.upper()] for kind in ("list", "head", "get", "put", "delete")}


@contextlib.contextmanager
def website(folder: Path) -> Iterator[Website]:
    """Run the site in a process of its own."""
    (folder / "log").touch()
    with serving(__name__, folder) as (port,):
        yield Website(f"http://127.0.0.1:{port}", folder)


def _obstacle(request: web.BaseRequest, habit: str, name: str) -> web.Response | None:
    if habit in _LOGINS and request.headers.get("Authorization") != _LOGINS[habit]:
        return web.Response(status=401)
    if request.method == "HEAD" and habit in ("no-head", "signed"):
        return web.Response(status=403 if habit == "signed" else 405)
    if habit == "to-signed":
        return web.Response(status=302, headers={"Location": f"/signed/{name}?{_SIGNATURE}"})
    if habit == "loop" or (habit == "cookie" and "seen" not in request.cookies):
        headers = {"Location": request.path, "Set-Cookie": "seen=1; Path=/"}
        return web.Response(status=302, headers=headers)
    return None


async def _serve(folder: Path) -> None:
    async def handle(request: web.BaseRequest) -> web.StreamResponse:
        with (folder / "log").open("a") as log:
            print(request.method, file=log)
        habit, name = request.path.strip("/").split("/")
        file = folder / request.query.get("key", name)
        return _obstacle(request, habit, name) or web.FileResponse(file)

    server = await asyncio.get_running_loop().create_server(web.Server(handle), "127.0.0.1", 0)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(_serve(Path(sys.argv[1])))
