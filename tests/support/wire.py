"""A server on loopback that answers /<name> with exact bytes, valid HTTP or not."""

import asyncio
import contextlib
from collections.abc import Iterator

from tests.support.processes import serving

_OK = b"HTTP/1.1 200 OK\r\n"
_SIZED = _OK + b"Content-Length: 6\r\n\r\npixels"
_STRAY = _OK + b"Content-Length: 5\r\n\r\nstray"
_CHUNKED = _OK + b"Transfer-Encoding: chunked\r\n\r\n3\r\npix\r\n"
_KEEPING_OPEN = {
    "sized": _SIZED,
    "chunked": _CHUNKED + b"3\r\nels\r\n0\r\n\r\n",
    "hinted": b"HTTP/1.1 103 Early Hints\r\n\r\n" + _SIZED,
    "labelled-gzip": _OK + b"Content-Encoding: gzip\r\nContent-Length: 6\r\n\r\npixels",
    "moved": b"HTTP/1.1 302 Found\r\nLocation: /sized\r\nContent-Length: 0\r\n\r\n",
    "twice": _SIZED + _STRAY,
    "stalled": _SIZED[:-3],
    "silent": b"",
    "late-bad-chunk": _CHUNKED,
    "late-twice": _SIZED,
    "misplaced": b"HTTP/1.1 206 Partial Content\r\nContent-Range: bytes 0-5/99\r\n"
    + _SIZED[len(_OK) :],
    "slow": _SIZED[:-6],
}
_AFTERWARDS = {
    "late-bad-chunk": [b"zz\r\n"],
    "late-twice": [_STRAY],
    "slow": [bytes([byte]) for byte in b"pixels"],
}
"""Each is sent after a pause."""
PAUSE_S = 0.1
_CLOSING = {
    "unsized": _OK + b"\r\npixels",
    "last": _OK + b"Connection: close\r\nContent-Length: 6\r\n\r\npixels",
    "cut": _SIZED[:-3],
    "cut-chunks": _CHUNKED,
    "bad-chunks": _CHUNKED + b"zz\r\n",
    "not-http": b"SSH-2.0\r\n\r\n",
    "dropped": b"",
}


@contextlib.contextmanager
def wire_server() -> Iterator[str]:
    """Run the server in a process of its own, and yield its origin."""
    with serving(__name__) as (port,):
        yield f"http://127.0.0.1:{port}"


async def _answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """/port is answered with the client's port, and an unknown name with the request itself."""
    with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.IncompleteReadError):
        while True:
            request = await reader.readuntil(b"\r\n\r\n")
            name = request.split()[1].decode().removeprefix("/")
            if name in _CLOSING:
                return writer.write(_CLOSING[name])
            body = b"%d" % writer.get_extra_info("peername")[1] if name == "port" else request
            told = _OK + b"Content-Length: %d\r\n\r\n%b" % (len(body), body)
            writer.write(_KEEPING_OPEN.get(name, told))
            for data in _AFTERWARDS.get(name, ()):
                await asyncio.sleep(PAUSE_S)
                writer.write(data)


async def _serve() -> None:
    server = await asyncio.start_server(_answer, "127.0.0.1", 0)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(_serve())
