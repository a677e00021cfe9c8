"""One pool of aiohttp connections, and two ways to send a request over it."""

import asyncio
import functools
import ssl
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import aiohttp
from aiohttp.abc import AbstractCookieJar
from aiohttp.connector import Connection
from aiohttp.http import HttpProcessingError, StreamWriter
from multidict import CIMultiDict
from yarl import URL

from rasterbatch_workers.storage import retry

_MAX_CONNECTIONS = 512
_READ_BUFFER_BYTES = 2**22
_HEADERS = {"User-Agent": "rasterbatch", "Accept-Encoding": "identity"}


class Response(NamedTuple):
    status: int
    headers: Mapping[str, str]
    data: bytes


class _Pool(aiohttp.TCPConnector):
    async def connect(self, req: aiohttp.ClientRequest, *more: Any, **named: Any) -> Connection:
        """aiohttp would take what a connection received while idle for the next answer."""
        connection = await super().connect(req, *more, **named)
        if connection.protocol and connection.protocol.should_close and not connection.closed:
            connection.close()
            raise aiohttp.ClientConnectorError(
                req.connection_key, OSError(0, "it answered unasked")
            )
        return connection


class Transport:
    """Makes single attempts, which raise aiohttp's ClientError or TimeoutError."""

    def __init__(
        self, cookies: AbstractCookieJar, *, ca_bundle: str | None = None, trust_env: bool = False
    ) -> None:
        trust = ssl.create_default_context(cafile=ca_bundle) if ca_bundle else True
        # S3 closes connections that idle for 20 s.
        self._pool = _Pool(limit=_MAX_CONNECTIONS, keepalive_timeout=12, ssl=trust)
        self._timeout = aiohttp.ClientTimeout(
            sock_connect=retry.CONNECT_TIMEOUT_S, sock_read=retry.STALL_TIMEOUT_S
        )
        self._session = aiohttp.ClientSession(
            connector=self._pool,
            timeout=self._timeout,
            headers=_HEADERS,
            cookie_jar=cookies,
            auto_decompress=False,
            read_bufsize=_READ_BUFFER_BYTES,
            trust_env=trust_env,
        )
        # aiohttp would silently repeat a request on a dropped connection, uncounted.
        self._session._retry_connection = False
        self._destination = functools.cache(_destination)

    async def request(
        self,
        method: str,
        url: URL,
        headers: Mapping[str, str],
        data: bytes | None,
        *,
        on_redirects: Callable[[int], None] | None = None,
        proxy: str | None = None,
    ) -> Response:
        """Redirects are followed only if `on_redirects` is there to count them."""
        async with self._session.request(
            method, url, headers=headers, data=data, allow_redirects=bool(on_redirects), proxy=proxy
        ) as response:
            if on_redirects and response.history:
                on_redirects(len(response.history))
            async with asyncio.timeout(None) as stall:
                return Response(
                    response.status, response.headers, await _whole(response.content, stall)
                )

    async def plain_get(self, url: URL, headers: Mapping[str, str]) -> Response:
        """As `request`, for a GET without proxy, cookies or redirects, at less CPU."""
        destination = self._destination(url.scheme, url.raw_authority)
        try:
            connection = await self._pool.connect(destination, [], self._timeout)
        except TimeoutError as error:
            raise aiohttp.ConnectionTimeoutError(f"{url.host} did not answer") from error
        protocol = connection.protocol
        assert protocol is not None
        try:
            protocol.set_response_params(
                read_until_eof=True, auto_decompress=False, read_bufsize=_READ_BUFFER_BYTES
            )
            fields = CIMultiDict(destination.headers)
            fields.update(headers)
            writer = StreamWriter(protocol, destination.loop)
            await writer.write_headers(f"GET {url.raw_path_qs} HTTP/1.1", fields)
            writer.set_eof()
            async with asyncio.timeout(retry.STALL_TIMEOUT_S) as stall:
                message, body = await protocol.read()
                while message.code < 200:
                    message, body = await protocol.read()
                response = Response(message.code, message.headers, await _whole(body, stall))
        except BaseException as error:
            connection.close()  # What is left of this answer must not reach the next request.
            if isinstance(error, HttpProcessingError):
                raise aiohttp.ClientPayloadError("the answer is not HTTP") from error
            raise
        connection.release()
        return response

    async def close(self) -> None:
        await self._session.close()


async def _whole(body: aiohttp.StreamReader, stall: asyncio.Timeout) -> bytes:
    """Read to the end. After a malformed chunk, aiohttp stops its own timer and waits for ever."""
    parts = []
    while not body.is_eof():
        stall.reschedule(asyncio.get_running_loop().time() + retry.STALL_TIMEOUT_S)
        parts.append(await body.readany())
    if rest := body.read_nowait():
        parts.append(rest)
    return b"".join(parts)


def _destination(scheme: str, authority: str) -> aiohttp.ClientRequest:
    """Return what the pool needs to reach a host, with the headers of every request to it."""
    return aiohttp.ClientRequest(
        "GET",
        URL(f"{scheme}://{authority}/", encoded=True),
        headers=_HEADERS,
        loop=asyncio.get_running_loop(),
    )
