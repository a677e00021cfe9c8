"""One aiohttp session that sends each request exactly once."""

import asyncio
import ssl
from collections.abc import Callable, Mapping
from typing import NamedTuple, cast

import aiohttp
from aiohttp.abc import AbstractCookieJar, AbstractStreamWriter
from aiohttp.connector import Connection
from aiohttp.http import StreamWriter
from yarl import URL

from rasterbatch_workers.storage import retry

_MAX_CONNECTIONS = 512
_READ_BUFFER_BYTES = 2**22
_UPLOAD_PIECE_BYTES = 2**18
# S3 closes a connection that has been idle for 20 s, so the pool closes it sooner.
_IDLE_S = 12
_HEADERS = {"User-Agent": "rasterbatch", "Accept-Encoding": "identity"}


class Response(NamedTuple):
    status: int
    headers: Mapping[str, str]
    data: bytes


class ConnectionDropped(aiohttp.ClientError):
    """The connection ended after the request was sent and before its answer began."""


class StrayAnswer(aiohttp.ClientError):
    """The server had sent the answer before it got the request."""


class _Answer(aiohttp.ClientResponse):
    """A response that can close its connection even after the pool has taken that back."""

    _socket: asyncio.Transport | None = None

    async def start(self, connection: Connection) -> aiohttp.ClientResponse:
        self._socket = connection.transport
        try:
            return await super().start(connection)
        except BaseException:
            self.abort_connection()
            raise

    def abort_connection(self) -> None:
        if self._socket:
            self._socket.abort()
        self.close()

    def finish(self) -> None:
        """Return the connection to the pool, or drop it at once if it cannot be used again.

        An ordinary close of TLS waits for the server's goodbye. The session does not wait for that,
        so the socket would stay open if the event loop ended first.
        """
        if not self.content.is_eof() or (self._socket and self._socket.is_closing()):
            self.abort_connection()
        self.release()


class _Upload(aiohttp.Payload):
    """A request's body that is sent in pieces, and raises TimeoutError when a piece stalls.

    aiohttp starts its own timer only after the whole body has been sent.
    """

    _autoclose = True  # The body is in memory, so aiohttp has nothing to close.

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self._size = len(data)

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return str(self._value, encoding, errors)

    async def write(self, writer: AbstractStreamWriter) -> None:
        data = memoryview(self._value)
        for start in range(0, len(data), _UPLOAD_PIECE_BYTES):
            try:
                async with asyncio.timeout(retry.STALL_TIMEOUT_S):
                    await writer.write(data[start : start + _UPLOAD_PIECE_BYTES])
                    await writer.drain()
            except TimeoutError:
                # An ordinary close would keep the socket open until the unsent bytes had left.
                if connection := cast("StreamWriter", writer).transport:
                    connection.abort()
                raise


class Transport:
    """Makes single attempts, which raise aiohttp's ClientError or TimeoutError."""

    def __init__(
        self, cookies: AbstractCookieJar, *, ca_bundle: str | None = None, trust_env: bool = False
    ) -> None:
        trust = ssl.create_default_context(cafile=ca_bundle) if ca_bundle else True
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                limit=_MAX_CONNECTIONS, keepalive_timeout=_IDLE_S, ssl=trust
            ),
            timeout=aiohttp.ClientTimeout(
                sock_connect=retry.CONNECT_TIMEOUT_S, sock_read=retry.STALL_TIMEOUT_S
            ),
            headers=_HEADERS,
            cookie_jar=cookies,
            auto_decompress=False,
            read_bufsize=_READ_BUFFER_BYTES,
            trust_env=trust_env,
            response_class=_Answer,
            middlewares=[_send_once],
        )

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
        """Return the whole answer. Redirects are followed only if `on_redirects` is given."""
        response = await self._session.request(
            method,
            url,
            headers=headers,
            data=_Upload(data) if data else data,
            allow_redirects=bool(on_redirects),
            proxy=proxy,
            # aiohttp would add a Content-Type after signing, and Ceph refuses an unsigned one.
            skip_auto_headers=None if method == "GET" else ["Content-Type"],
        )
        try:
            if on_redirects and response.history:
                on_redirects(len(response.history))
            return Response(response.status, response.headers, await _whole(response.content))
        finally:
            cast("_Answer", response).finish()
            await response.wait_for_close()

    async def close(self) -> None:
        await self._session.close()


async def _send_once(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """Send a request, as a middleware that keeps each request paired with one answer."""
    loop_turns: list[None] = []
    asyncio.get_running_loop().call_soon(loop_turns.append, None)
    try:
        response = await send(request)
    except aiohttp.ClientConnectorError:
        raise
    except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError) as error:
        # After these two errors aiohttp repeats the request by itself, without our counting it.
        raise ConnectionDropped from error
    # A real answer cannot arrive before the event loop has read the socket again. An earlier one
    # was left on the connection while it was idle, and may hold the bytes of another object.
    if not loop_turns:
        # The real answer is still to come, and would go to the next request on this connection.
        cast("_Answer", response).abort_connection()
        raise StrayAnswer
    return response


async def _whole(body: aiohttp.StreamReader) -> bytes:
    """Read a body to its end, or raise TimeoutError when it stalls."""
    parts = []
    while not body.is_eof():
        # After a malformed chunk, aiohttp stops its own timer and would wait for ever.
        async with asyncio.timeout(retry.STALL_TIMEOUT_S):
            parts.append(await body.readany())
    if rest := body.read_nowait():
        parts.append(rest)
    return b"".join(parts)
