"""The transport pairs each request with one whole answer, whatever a server sends."""

import asyncio
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import pytest
import trustme
import uvloop
from yarl import URL

from rasterbatch_workers.core.errors import ObjectError
from rasterbatch_workers.core.meter import Meter
from rasterbatch_workers.storage import retry
from rasterbatch_workers.storage.backend import Span
from rasterbatch_workers.storage.transport import StrayAnswer, Transport
from rasterbatch_workers.storage.web import WebBackend
from tests.support.wire import PAUSE_S, wire_server


@pytest.fixture(scope="module")
def origin():
    with wire_server() as started:
        yield started


@pytest.fixture(
    params=[asyncio.Runner, lambda: asyncio.Runner(loop_factory=uvloop.new_event_loop)],
    ids=["asyncio", "uvloop"],
)
def runner(request):
    with request.param() as started:
        yield started


@pytest.fixture
def get(runner, origin, monkeypatch):
    """A function that makes one GET; all of a test's share a pool."""
    monkeypatch.setattr(retry, "STALL_TIMEOUT_S", 0.5)

    async def connect():
        return Transport(aiohttp.DummyCookieJar())

    async def send(target, headers, patience_s):
        url = URL(f"{origin}/{target}", encoded=True)
        async with asyncio.timeout(patience_s):
            return await transport.request("GET", url, headers, None)

    transport = runner.run(connect())
    yield lambda target, patience_s=None, **headers: runner.run(send(target, headers, patience_s))
    runner.run(transport.close())


@pytest.mark.parametrize(
    "framing", ["sized", "chunked", "hinted", "labelled-gzip", "unsized", "last", "twice"]
)
def test_the_body_is_the_bytes_sent_and_nothing_reaches_the_next_request(get, framing):
    assert [(r.status, r.data) for r in (get(framing), get(framing))] == [(200, b"pixels")] * 2


@pytest.mark.parametrize(
    "fault",
    [
        "cut",
        "cut-chunks",
        "bad-chunks",
        "not-http",
        "dropped",
        "stalled",
        "silent",
        "late-bad-chunk",
    ],
)
def test_a_broken_answer_is_an_error_and_its_connection_is_not_used_again(get, fault):
    port = get("port").data

    with pytest.raises((aiohttp.ClientError, TimeoutError)):
        get(fault)

    assert get("port").data != port


def test_a_slow_body_may_take_longer_than_a_stall(get):
    assert len("pixels") * PAUSE_S > retry.STALL_TIMEOUT_S
    assert get("slow").data == b"pixels"


async def upload(listener, data):
    transport = Transport(aiohttp.DummyCookieJar())
    url = URL(f"http://127.0.0.1:{listener.getsockname()[1]}/a")
    try:
        return await transport.request("PUT", url, {}, data)
    finally:
        await transport.close()


def test_an_upload_that_the_server_stops_reading_times_out(runner, monkeypatch):
    monkeypatch.setattr(retry, "STALL_TIMEOUT_S", 0.3)

    async def outcome(listener):
        task = asyncio.create_task(upload(listener, bytes(2**25)))
        await asyncio.wait([task], timeout=10)
        assert task.done(), "the upload still waits"
        return task.exception()

    # The kernel accepts the connection, and nothing ever reads from it.
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert isinstance(runner.run(outcome(listener)), TimeoutError)


def test_a_slow_upload_may_take_longer_than_a_stall(runner, monkeypatch):
    monkeypatch.setattr(retry, "STALL_TIMEOUT_S", 1)
    piece, pieces = bytes(2**22), 15

    async def read_slowly(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        for _ in range(pieces):
            await asyncio.sleep(PAUSE_S)
            await reader.readexactly(len(piece))
        writer.write(b"HTTP/1.1 204 No Content\r\n\r\n")
        writer.close()

    async def status():
        async with await asyncio.start_server(read_slowly, "127.0.0.1", 0) as server:
            return (await upload(server.sockets[0], piece * pieces)).status

    assert pieces * PAUSE_S > retry.STALL_TIMEOUT_S
    assert runner.run(status()) == 204


def test_an_answer_that_nobody_asked_for_goes_to_no_request(get, runner):
    assert get("late-twice").data == b"pixels"
    runner.run(asyncio.sleep(PAUSE_S * 5))

    with pytest.raises(StrayAnswer):
        get("sized")

    assert get("sized").data == b"pixels"


def test_the_answer_that_follows_a_stray_one_goes_to_no_later_request(get, runner):
    get("late-twice")
    runner.run(asyncio.sleep(PAUSE_S * 5))
    with pytest.raises(StrayAnswer):
        get("port")
    runner.run(asyncio.sleep(PAUSE_S))

    assert get("sized").data == b"pixels"


def test_another_range_of_the_same_length_is_refused(origin):
    async def read(span):
        backend = WebBackend()
        try:
            return await backend.read(f"{origin}/misplaced", span, None, Meter())
        finally:
            await backend.close()

    assert asyncio.run(read(Span(0, 6))).data == b"pixels"
    with pytest.raises(ObjectError, match="did not hold the range"):
        asyncio.run(read(Span(6, 12)))


def test_a_cancelled_request_gives_up_its_connection(get):
    port = get("port").data

    with pytest.raises(TimeoutError):
        get("stalled", patience_s=0.05)

    assert get("port").data != port


def test_a_connection_is_kept_after_a_refusal_and_while_idle(get, runner):
    port = get("port").data

    assert get("moved").status == 302
    runner.run(asyncio.sleep(retry.STALL_TIMEOUT_S * 1.2))

    assert get("port").data == port


def test_the_request_is_sent_as_it_was_signed(get, origin):
    line, *fields = get("a%20b/../c%2B?x=%2F&y=", range="bytes=0-5").data.decode().splitlines()

    assert line == "GET /a%20b/../c%2B?x=%2F&y= HTTP/1.1"
    assert {field.lower() for field in fields if field} == {
        f"host: {origin.removeprefix('http://')}",
        "user-agent: rasterbatch",
        "accept: */*",
        "accept-encoding: identity",
        "range: bytes=0-5",
    }


def test_a_header_cannot_smuggle_in_another(get):
    with pytest.raises(ValueError, match="injection"):
        get("sized", etag='"a"\r\nRange: bytes=0-0')

    assert get("sized").data == b"pixels"


@pytest.mark.parametrize("answer", [b"HTTP/1.1 200 OK\r\nConnection: close\r\n", b"SSH-2.0\r\n"])
def test_no_socket_outlives_the_transport_waiting_for_a_tls_goodbye(runner, tmp_path, answer):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")

    def answer_once(listener):
        with context.wrap_socket(listener.accept()[0], server_side=True) as secure:
            secure.recv(2**16)
            secure.sendall(answer + b"Content-Length: 0\r\n\r\n")
            return socket.socket(fileno=secure.detach())

    async def ask(port):
        transport = Transport(aiohttp.DummyCookieJar(), ca_bundle=str(tmp_path / "ca.pem"))
        request = transport.request("GET", URL(f"https://127.0.0.1:{port}/"), {}, None)
        await asyncio.gather(request, return_exceptions=True)
        await transport.close()

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as threads:
        served = threads.submit(answer_once, listener)
        runner.run(ask(listener.getsockname()[1]))
        with served.result() as connection:
            connection.settimeout(2)
            connection.recv(2**16)  # This is the client's goodbye, if it sent one.
            assert connection.recv(2**16) == b""
