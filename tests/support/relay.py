"""HTTPS in front of a plain server on loopback: directly on one port, as a proxy on another."""

import asyncio
import contextlib
import ssl
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import trustme

from tests.support.processes import serving


class Relay(NamedTuple):
    endpoint: str
    proxy: str
    """Answers every CONNECT with the same server, whichever address it names."""
    ca_bundle: Path


@contextlib.contextmanager
def https_relay(upstream: str, folder: Path, *hosts: str) -> Iterator[Relay]:
    """Run the relay in a process of its own, with a certificate for 127.0.0.1 and `hosts`."""
    ca_bundle, port = folder / "authority.pem", upstream.rpartition(":")[2]
    with serving(__name__, port, ca_bundle, *hosts) as (direct, proxy):
        yield Relay(f"https://127.0.0.1:{direct}", f"http://127.0.0.1:{proxy}", ca_bundle)


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while data := await reader.read(2**16):
            writer.write(data)
            await writer.drain()


async def _serve(port: int, ca_bundle: str, *hosts: str) -> None:
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1", *hosts).configure_cert(context)
    authority.cert_pem.write_to_path(ca_bundle)

    async def forward(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        answers, requests = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(_copy(reader, requests), _copy(answers, writer))

    async def tunnel(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
        await writer.start_tls(context)
        await forward(reader, writer)

    direct = await asyncio.start_server(forward, "127.0.0.1", 0, ssl=context)
    proxy = await asyncio.start_server(tunnel, "127.0.0.1", 0)
    print(*(server.sockets[0].getsockname()[1] for server in (direct, proxy)), flush=True)
    await direct.serve_forever()


if __name__ == "__main__":
    asyncio.run(_serve(int(sys.argv[1]), *sys.argv[2:]))
