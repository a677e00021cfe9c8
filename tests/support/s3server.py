"""The scripted S3 server's process; `tests.support.bucket` starts and controls it.

It cannot be a thread of the test process: rasterio holds the GIL during some network calls.
It prints its S3 port and its control port, and exits when its standard input closes.
"""

import asyncio
import base64
import json
import re
import socket
import struct
import sys
import time
from dataclasses import fields, replace
from typing import Any
from urllib.parse import parse_qsl, unquote_plus

from aiohttp import web

from tests.support.s3protocol import Answer, BucketState, error, parse_range
from tests.support.s3script import KINDS, Fault, Request

_BUCKET_IN_HOST = re.compile(r"([^.]+)\.(?:bucket\.vpce-[^.]+\.)?s3.*\.amazonaws\.com")


class S3Service:
    """Answers S3 requests that name their bucket in the path, or in one of AWS's host names."""

    def __init__(self, buckets: dict[str, BucketState]) -> None:
        self._buckets = buckets

    async def handle(self, http: web.BaseRequest) -> web.StreamResponse:
        path, _, query = http.raw_path.partition("?")
        # S3 reads a bare + in a path as a space, which catches clients that do not encode it.
        in_host = _BUCKET_IN_HOST.fullmatch(http.headers.get("Host", ""))
        location = in_host[1] + unquote_plus(path) if in_host else unquote_plus(path)[1:]
        name, _, key = location.partition("/")
        if http.headers.get("Expect", "").lower() == "100-continue":
            await http.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            http.writer.output_size = 0  # Otherwise aiohttp thinks that the answer has begun.
        body = await http.content.read()
        if name not in self._buckets:
            return _response(error(404, "NoSuchBucket"))
        if http.method.lower() not in KINDS:
            return _response(error(501, "NotImplemented"))
        bucket = self._buckets[name]
        request = _describe(http, bucket, key, dict(parse_qsl(query, keep_blank_values=True)))
        entry = {field.name: getattr(request, field.name) for field in fields(request)}
        bucket.log.append(entry)

        action = bucket.draw_action(request)
        answer = None if action in ("reset", "stall") else bucket.answer(request, body, action)
        if bucket.settings.latency_s:
            await asyncio.sleep(bucket.settings.latency_s)
        if answer is None:
            return await _abandon(http, stall=action == "stall")
        size = 0 if request.kind == "head" else len(answer.body)
        if action not in ("cut", "stall_body"):
            entry.update(status=answer.status, bytes_sent=size)
            return _response(answer)
        if size == 0:
            # With no body to break, the request takes effect and its whole answer is lost.
            return await _abandon(http, stall=action == "stall_body")
        entry.update(status=answer.status, bytes_sent=size // 2)
        return await _send_half(http, answer, stall=action == "stall_body")


def _describe(
    http: web.BaseRequest, bucket: BucketState, key: str, query: dict[str, str]
) -> Request:
    headers = {name.lower(): value for name, value in http.headers.items()}
    is_listing = http.method == "GET" and not key and "session" not in query
    blob = bucket.objects.get(key)
    return Request(
        kind="list" if is_listing else http.method.lower(),
        key=query.get("prefix", "") if is_listing else key,
        range=parse_range(headers.get("range", ""), len(blob.data) if blob else 0),
        by_gdal="GDAL" in headers.get("user-agent", ""),
        time=time.time(),
        path=http.raw_path.partition("?")[0],
        headers=headers,
        query=query,
    )


def _response(answer: Answer) -> web.Response:
    length = {} if answer.status in (204, 304) else {"Content-Length": str(len(answer.body))}
    return web.Response(
        status=answer.status, body=bytes(answer.body), headers=answer.headers | length
    )


async def _abandon(http: web.BaseRequest, *, stall: bool) -> web.StreamResponse:
    if stall:
        await asyncio.Future()  # Cancelled when the client hangs up.
    if transport := http.transport:
        # Lingering for no time makes the close a TCP reset.
        linger = struct.pack("ii", 1, 0)
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
        transport.abort()
    return web.Response()


async def _send_half(http: web.BaseRequest, answer: Answer, *, stall: bool) -> web.StreamResponse:
    response = web.StreamResponse(status=answer.status, headers=answer.headers)
    response.content_length = len(answer.body)
    await response.prepare(http)
    await response.write(answer.body[: len(answer.body) // 2])
    if stall:
        await asyncio.Future()
    if http.transport:
        http.transport.close()
    return response


class ControlService:
    """Runs the method named by a request's path, with the arguments in its JSON body."""

    def __init__(self, buckets: dict[str, BucketState]) -> None:
        self._buckets = buckets

    async def handle(self, http: web.BaseRequest) -> web.StreamResponse:
        name, method = http.path.strip("/").split("/")
        arguments = json.loads(await http.content.read())
        if arguments.get("data") is not None:
            arguments["data"] = base64.b64decode(arguments["data"])
        try:
            return web.json_response(getattr(self, method)(name, **arguments))
        except KeyError as problem:
            return web.json_response(problem.args[0], status=404)
        except (TypeError, ValueError) as problem:
            return web.json_response(str(problem), status=400)

    def create(self, name: str) -> None:
        self._buckets[name] = BucketState(name)

    def remove(self, name: str) -> None:
        del self._buckets[name]

    def put(self, name: str, key: str, data: bytes) -> None:
        self._buckets[name].objects.put(key, data)

    def put_many(self, name: str, keys: list[str], data: bytes) -> None:
        self._buckets[name].objects.put_many(keys, data)

    def get(self, name: str, key: str) -> dict[str, str]:
        blob = self._buckets[name].objects.get(key)
        if blob is None:
            raise KeyError(key)
        return {"data": base64.b64encode(blob.data).decode(), "etag": blob.etag}

    def delete(self, name: str, key: str) -> None:
        self._buckets[name].objects.delete(key)

    def keys(self, name: str, prefix: str) -> list[str]:
        return self._buckets[name].objects.keys(prefix)

    def log(self, name: str) -> list[dict[str, object]]:
        return self._buckets[name].log

    def counts(self, name: str) -> dict[str, int]:
        kinds = [entry["kind"] for entry in self._buckets[name].log]
        return {kind: kinds.count(kind) for kind in KINDS}

    def clear_log(self, name: str) -> None:
        self._buckets[name].log.clear()

    def fault(self, name: str, **rule: Any) -> None:
        self._buckets[name].faults.append(Fault(**rule))

    def clear_faults(self, name: str) -> None:
        self._buckets[name].faults.clear()

    def configure(self, name: str, changes: dict[str, Any]) -> None:
        self._buckets[name].settings = replace(self._buckets[name].settings, **changes)


async def serve() -> None:
    loop = asyncio.get_running_loop()
    buckets: dict[str, BucketState] = {}
    servers = [
        await loop.create_server(
            web.Server(service.handle, handler_cancellation=True, access_log=None),
            host="127.0.0.1",
            port=0,
            backlog=4096,
        )
        for service in (S3Service(buckets), ControlService(buckets))
    ]
    print(*(server.sockets[0].getsockname()[1] for server in servers), flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(serve())
