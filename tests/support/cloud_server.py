"""A scripted server that plays Google Cloud Storage, Azure and Planetary Computer.

The server is an HTTPS proxy on loopback that answers every request itself, so clients use the real
host names. It plays what the emulators lack: credentials, preconditions, pages and failures.
"""

import asyncio
import base64
import gzip
import hashlib
import itertools
import json
import ssl
import sys
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, NamedTuple
from urllib.parse import quote, unquote
from xml.sax.saxutils import escape

import trustme
from aiohttp import web

from tests.support.relay import _copy

_HOSTS = (
    *("storage.googleapis.com", "oauth2.googleapis.com", "*.blob.core.windows.net"),
    *("planetarycomputer.microsoft.com", "login.microsoftonline.com"),
)
_MODIFIED = "Mon, 01 Jan 2024 00:00:00 GMT"
_generations = itertools.count(1_700_000_000_000_000)


class Stored(NamedTuple):
    data: bytes
    generation: int

    @property
    def azure_etag(self) -> str:
        return f"0x{self.generation:X}"


@dataclass
class State:
    """What one test has set up. An object's name is `HOST/BUCKET/KEY`."""

    objects: dict[str, Stored] = field(default_factory=dict)
    public: bool = False
    page_size: int = 1000
    gzipped: str = ""
    """How GCS serves its objects if all are stored with gzip: `transcoded` or `no-transform`."""
    metadata: dict[str, dict[str, str]] = field(default_factory=dict)
    """The metadata of Azure's blobs, by key."""
    token_lifetime_s: float = 3600
    tokens: dict[str, float] = field(default_factory=dict)
    """When each token or signature that the server accepts will expire."""
    faults: list[dict[str, Any]] = field(default_factory=list)
    log: list[dict[str, Any]] = field(default_factory=list)

    def issue(self) -> str:
        token = f"secret-{next(_generations)}"
        self.tokens[token] = time.time() + self.token_lifetime_s
        return token

    def accepts(self, token: str) -> bool:
        return time.time() < self.tokens.get(token, 0)

    def put(self, name: str, data: bytes) -> Stored:
        self.objects[name] = Stored(data, next(_generations))
        return self.objects[name]

    def page(self, root: str, query: Any, marker: str) -> tuple[list[str], list[str], str]:
        """Return the keys and the folders of one page, and the marker of the next page."""
        prefix, names = query.get("prefix", ""), set()
        for name in self.objects:
            if name.startswith(root + prefix):
                rest = name.removeprefix(root + prefix)
                names.add(
                    prefix + ("".join(rest.partition("/")[:2]) if "delimiter" in query else rest)
                )
        following = sorted(name for name in names if name > marker)
        page = following[: self.page_size]
        folders = [name for name in page if name.endswith("/")]
        keys = [name for name in page if not name.endswith("/")]
        return keys, folders, page[-1] if page != following else ""


def _download(request: web.BaseRequest, data: bytes, headers: dict[str, str]) -> web.Response:
    if "Range" not in request.headers:
        return web.Response(body=data, headers=headers)
    start, stop = request.http_range.start, min(request.http_range.stop, len(data))
    headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
    return web.Response(status=206, body=data[start:stop], headers=headers)


def _error(request: web.BaseRequest, status: int, code: str, message: str) -> web.Response:
    if request.path.startswith("/download/"):
        return web.Response(status=status, text=message)
    if "/storage/v1/" in request.path:
        error = {"code": status, "message": message, "errors": [{"reason": code}]}
        return web.json_response({"error": error}, status=status)
    headers = {}
    if "blob" in request.host:
        message += "\nRequestId:1\nTime:2024-01-01T00:00:00Z"
        headers = {"x-ms-request-id": "1", "x-ms-error-code": code}
    xml = f"<Error><Code>{code}</Code><Message>{escape(message)}</Message></Error>"
    return web.Response(status=status, text=xml, headers=headers)


def _bearer(request: web.BaseRequest) -> str:
    return request.headers.get("Authorization", "").removeprefix("Bearer ")


def _google_resource(key: str, stored: Stored) -> dict[str, str]:
    # The JSON API's ETag has nothing in common with the XML API's.
    etag = base64.b64encode(stored.generation.to_bytes(8)).decode()
    described = {"size": str(len(stored.data)), "generation": str(stored.generation)}
    return described | {"name": key, "etag": etag, "updated": "2024-01-01T00:00:00.000Z"}


def _google(state: State, request: web.BaseRequest, body: bytes) -> web.Response:
    is_signed = _bearer(request).startswith("GOOG1 ") or state.accepts(_bearer(request))
    if not is_signed and (_bearer(request) or not state.public):
        return _error(request, 401, "required", "Anonymous caller or invalid credentials.")
    path, query = request.rel_url.raw_path, request.query
    _, is_json, rest = path.partition("/storage/v1/b/")
    bucket, _, key = (
        rest.replace("/o", "", 1).partition("/") if is_json else path[1:].partition("/")
    )
    root, key = f"{request.host}/{bucket}/", query.get("name") or unquote(key)
    if not key:
        keys, folders, marker = state.page(root, query, query.get("pageToken", ""))
        items = [_google_resource(key, state.objects[root + key]) for key in keys]
        return web.json_response({"items": items, "prefixes": folders, "nextPageToken": marker})
    stored = state.objects.get(root + key)
    if stored is None and request.method != "POST":
        return _error(request, 404, "notFound", "No such object.")
    wanted = query.get("ifGenerationMatch") or request.headers.get("x-goog-if-generation-match")
    if wanted and int(wanted) != (stored.generation if stored else 0):
        return _error(request, 412, "conditionNotMet", "A precondition did not hold.")
    if request.method == "POST":
        return web.json_response(_google_resource(key, state.put(root + key, body)))
    if request.method == "DELETE":
        del state.objects[root + key]
        return web.Response(status=204)
    if is_json and "alt" not in query:
        return web.json_response(_google_resource(key, stored))
    etag = (
        _google_resource(key, stored)["etag"] if is_json else hashlib.md5(stored.data).hexdigest()
    )
    headers = {"ETag": f'"{etag}"', "x-goog-generation": str(stored.generation)}
    if state.gzipped:
        headers["x-goog-stored-content-encoding"] = "gzip"
        if state.gzipped == "no-transform" or "gzip" in request.headers.get("Accept-Encoding", ""):
            return _download(request, stored.data, headers | {"Content-Encoding": "gzip"})
        # When GCS decompresses an object, it ignores the range and states no length.
        response = web.Response(body=gzip.decompress(stored.data), headers=headers)
        response.enable_chunked_encoding()
        return response
    return _download(request, stored.data, headers)


def _azure_refusal(state: State, request: web.BaseRequest) -> web.Response | None:
    token = request.query.get("sig") or _bearer(request)
    if not token and not state.public:
        message = "Public access is not permitted on this storage account."
        return _error(request, 409, "PublicAccessNotPermitted", message)
    if token and not state.accepts(token):
        return _error(request, 403, "AuthenticationFailed", f"Server failed to accept {token}.")
    return None


def _azure_page(state: State, root: str, query: Any) -> web.Response:
    keys, folders, marker = state.page(root, query, query.get("marker", ""))

    def metadata(key: str) -> str:
        pairs = state.metadata.get(key, {}) if query.get("include") == "metadata" else {}
        return "".join(f"<{name}>{value}</{name}>" for name, value in pairs.items())

    blobs = [
        f"<Blob><Name>{escape(key)}</Name><Properties><Last-Modified>{_MODIFIED}</Last-Modified>"
        f"<Etag>{stored.azure_etag}</Etag><Content-Length>{len(stored.data)}</Content-Length>"
        f"<ResourceType>{'file' if stored.data or key in state.metadata else 'directory'}"
        f"</ResourceType></Properties><Metadata>{metadata(key)}</Metadata></Blob>"
        for key, stored in ((key, state.objects[root + key]) for key in keys)
    ]
    blobs += [f"<BlobPrefix><Name>{escape(name)}</Name></BlobPrefix>" for name in folders]
    listed = f"<Blobs>{''.join(blobs)}</Blobs><NextMarker>{escape(marker)}</NextMarker>"
    return web.Response(text=f"\ufeff<EnumerationResults>{listed}</EnumerationResults>")


def _azure(state: State, request: web.BaseRequest, body: bytes) -> web.Response:
    if (refusal := _azure_refusal(state, request)) is not None:
        return refusal
    name = request.host + request.path
    if "restype" in request.query:
        return _azure_page(state, name + "/", request.query)
    stored = state.objects.get(name)
    if stored is None and request.method != "PUT":
        return _error(request, 404, "BlobNotFound", "The specified blob does not exist.")
    # Azure quotes an ETag only for a request that names a version of its API.
    form = '"{}"' if "x-ms-version" in request.headers or "sv" in request.query else "{}"
    if request.headers.get("If-Match") not in (None, stored and form.format(stored.azure_etag)):
        return _error(request, 412, "ConditionNotMet", "The condition is not met.")
    if stored and request.headers.get("If-None-Match") == "*":
        return _error(request, 409, "BlobAlreadyExists", "The specified blob already exists.")
    if request.method == "PUT":
        etag = form.format(state.put(name, body).azure_etag)
        return web.Response(status=201, headers={"ETag": etag})
    if request.method == "DELETE":
        del state.objects[name]
        return web.Response(status=202)
    headers = {"ETag": form.format(stored.azure_etag), "Last-Modified": _MODIFIED}
    metadata = state.metadata.get(name.split("/", 2)[2], {})
    headers |= {f"x-ms-meta-{label}": value for label, value in metadata.items()}
    return _download(request, stored.data, headers | {"Accept-Ranges": "bytes"})


def _token_service(state: State, request: web.BaseRequest) -> web.Response:
    if request.path.endswith("openid-configuration"):
        tenant = f"https://{request.host}/{request.path.split('/')[1]}"
        endpoints = {f"{name}_endpoint": f"{tenant}/{name}" for name in ("authorization", "token")}
        return web.json_response(endpoints | {"issuer": f"{tenant}/v2.0"})
    token = state.issue()
    if "planetarycomputer" not in request.host:
        lifetime = {"expires_in": int(state.token_lifetime_s), "token_type": "Bearer"}
        return web.json_response({"access_token": token, **lifetime})
    expiry = datetime.fromtimestamp(state.tokens[token], UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    sas = f"se={quote(expiry)}&sp=rl&sv=2024-05-04&sr=c&sig={token}"
    return web.json_response({"msft:expiry": expiry, "token": sas})


def _kind(request: web.BaseRequest) -> str:
    """Return the name under which a run record counts the request, or `login` if it does not."""
    if request.host.startswith(("oauth2.", "login.")):
        return "login"
    if request.method != "GET":
        return request.method.lower().replace("post", "put")
    if "restype" in request.query or request.path.endswith("/o"):
        return "list"
    return "head" if request.path.startswith("/storage/v1/") else "get"


def _play_faults(state: State, request: web.BaseRequest) -> web.Response | None:
    for fault in state.faults:
        if fault["text"] not in request.host + unquote(request.raw_path) or not fault["times"]:
            continue
        if fault["after"]:
            fault["after"] -= 1
            continue
        fault["times"] -= 1
        if 300 <= fault["status"] < 400:
            return web.Response(status=fault["status"], headers={"Location": fault["message"]})
        if fault["status"]:
            return _error(request, fault["status"], fault["code"], fault["message"])
        if fault["revoke"]:
            state.tokens.clear()
        for name, data in fault["overwrite"].items():
            state.put(name, base64.b64decode(data))
    return None


class Server:
    def __init__(self) -> None:
        self.state = State()

    async def answer(self, request: web.BaseRequest) -> web.Response:
        state, body = self.state, await request.read()
        headers = {name.lower(): value for name, value in request.headers.items()}
        state.log.append({"kind": _kind(request), "url": str(request.url), "headers": headers})
        if (fault := _play_faults(state, request)) is not None:
            return fault
        if request.host == "storage.googleapis.com":
            return _google(state, request, body)
        if request.host.endswith(".blob.core.windows.net"):
            return _azure(state, request, body)
        return _token_service(state, request)

    async def control(self, request: web.BaseRequest) -> web.Response:
        """Carry out the order of a test, which `tests.support.clouds` sends."""
        order, result = json.loads(await request.content.read()), None
        match request.path:
            case "/reset":
                self.state = State()
            case "/set":
                vars(self.state).update(order)
            case "/put":
                result = self.state.put(order["name"], base64.b64decode(order["data"])).generation
            case "/fault":
                self.state.faults.append(order)
            case "/issue":
                result = self.state.issue()
            case "/log":
                result, self.state.log = self.state.log, []
        return web.json_response(result)


async def _serve(ca_bundle: str) -> None:
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(*_HOSTS).configure_cert(context)
    authority.cert_pem.write_to_path(ca_bundle)
    loop, server = asyncio.get_running_loop(), Server()

    def any_size(message: Any, *parts: Any) -> web.BaseRequest:
        return web.BaseRequest(message, *parts, loop, client_max_size=2**30)

    handler = web.Server(server.answer, request_factory=any_size)
    secure = await loop.create_server(handler, "127.0.0.1", 0, ssl=context)
    control = await loop.create_server(web.Server(server.control), "127.0.0.1", 0)

    async def tunnel(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
        answers, requests = await asyncio.open_connection(*secure.sockets[0].getsockname())
        await asyncio.gather(_copy(reader, requests), _copy(answers, writer))

    proxy = await asyncio.start_server(tunnel, "127.0.0.1", 0)
    print(*(each.sockets[0].getsockname()[1] for each in (proxy, control)), flush=True)
    await proxy.serve_forever()


if __name__ == "__main__":
    asyncio.run(_serve(sys.argv[1]))
