import asyncio
import contextlib
import re
import socket
import ssl
import subprocess
import sys
import time

import httpx
import psutil
import pytest
import uvloop
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse
from support.commands import ROOT
from support.waiting import eventually

from disagg.config.schema import TlsConfig
from disagg.errors import SettingError
from disagg.net import web
from disagg.net.addresses import bind, reserve
from disagg.net.web_connection import MAX_HEADER_BYTES, ClientTimeouts

SHORT = 0.2
LONG = 600
GET = b"GET / HTTP/1.1\r\nHost: a\r\n\r\n"
UNFINISHED = b"GET / HTTP/1.1\r\nHost: a\r\nX-Slow: "


def post(path, length, headers=b""):
    return b"POST %s HTTP/1.1\r\nHost: a\r\n%sContent-Length: %d\r\n\r\n" % (path, headers, length)


async def app(scope, receive, send):
    """Replies with the size of the body. /slow waits before reading it, and /early does not read it."""
    if scope["path"] == "/slow":
        await asyncio.sleep(2.5 * SHORT)
    with contextlib.suppress(ClientDisconnect):
        body = b"" if scope["path"] == "/early" else await Request(scope, receive).body()
        await PlainTextResponse(f"<{len(body)}>")(scope, receive, send)


@contextlib.asynccontextmanager
async def serving(app=app, **options):
    listener = bind("127.0.0.1:0", "address")
    port = listener.getsockname()[1]
    leave = asyncio.Event()
    server = asyncio.create_task(web.serve(app, listener, leave, **options))
    try:
        async with asyncio.timeout(60):
            yield port
    finally:
        leave.set()
        await server


class Client:
    def __init__(self, reader, writer):
        self._reader = reader
        self.send = writer.write

    async def reply(self):
        return await self._reader.readuntil(b">")

    async def rest(self, drip=b""):
        """What arrives until the server closes the connection, while `drip` is sent again and again."""
        reading = asyncio.create_task(self._reader.read())
        while not reading.done():
            self.send(drip)
            await asyncio.wait([reading], timeout=SHORT / 10)
        with contextlib.suppress(ConnectionError):
            return reading.result()
        return b""


@contextlib.asynccontextmanager
async def connected(stall=LONG, idle=LONG, tls=None):
    async with serving(timeouts=ClientTimeouts(stall, idle), tls=tls) as port:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        with contextlib.closing(writer):
            yield Client(reader, writer)


def test_clients_that_stall_are_dropped():
    async def stall(earlier, start, drip):
        async with connected(stall=SHORT) as client:
            if earlier:
                client.send(earlier)
                await client.reply()
            client.send(start)
            return await client.rest(drip)

    async def check():
        return await asyncio.gather(
            stall(b"", b"", b""),
            stall(b"", UNFINISHED, b""),
            stall(b"", UNFINISHED, b"a"),
            stall(b"", post(b"/", 10) + b"half", b""),
            stall(GET, UNFINISHED, b""),
            stall(GET, UNFINISHED, b"a"),
            stall(GET, b"", b"\r\n"),
            stall(GET + UNFINISHED, b"", b""),
            stall(post(b"/early", 10**9), b"", b"a"),
        )

    assert set(asyncio.run(check())) == set(uvloop.run(check())) == {b""}


def test_a_client_that_waits_for_the_server_or_keeps_sending_is_not_dropped():
    async def ask(request):
        async with connected(stall=SHORT) as client:
            client.send(request)
            return await client.reply()

    async def drip_a_body():
        async with connected(stall=5 * SHORT) as client:
            client.send(post(b"/", 60))
            for _ in range(60):
                await asyncio.sleep(SHORT / 10)
                client.send(b"a")
            return await client.reply()

    async def check():
        large = post(b"/slow", 2**20) + bytes(2**20)
        followed = post(b"/slow", 0) + UNFINISHED
        return await asyncio.gather(ask(post(b"/slow", 1) + b"a"), ask(large), ask(followed), drip_a_body())

    bodies = [reply.rpartition(b"\n")[2] for reply in uvloop.run(check())]
    assert bodies == [b"<1>", b"<1048576>", b"<0>", b"<60>"]


def test_an_idle_connection_outlasts_the_time_for_headers_and_then_closes():
    async def reuse(first, rest_of_first):
        async with connected(stall=SHORT) as client:
            client.send(first)
            await client.reply()
            client.send(rest_of_first)
            await asyncio.sleep(2 * SHORT)
            client.send(GET)
            assert b"200 OK" in await client.reply()

    async def leave_idle():
        async with connected(idle=SHORT) as client:
            client.send(GET)
            await client.reply()
            assert await client.rest() == b""

    async def check():
        await asyncio.gather(reuse(GET, b""), reuse(post(b"/early", 1), b"a"), leave_idle())

    uvloop.run(check())
    assert ClientTimeouts().idle > 60


def test_headers_have_a_limit_that_bodies_do_not_count_towards():
    async def check():
        async with connected() as client:
            cookie = b"Cookie: %s\r\n" % (b"a" * (MAX_HEADER_BYTES - 100))
            for _ in range(2):
                client.send(post(b"/", 2**20, cookie) + bytes(2**20))
                assert (await client.reply()).endswith(b"<1048576>")
            client.send(UNFINISHED.ljust(MAX_HEADER_BYTES, b"a"))
            assert (await client.rest()).endswith(b"The headers are over the limit of 65536 bytes.")

    uvloop.run(check())


def test_a_request_that_offers_http2_keeps_its_body():
    async def check():
        async with connected() as client:
            offer = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAEAAEAA\r\n"
            for _ in range(2):
                client.send(post(b"/", 5, offer) + b"hello")
                assert (await client.reply()).endswith(b"<5>")
            client.send(b"hello\r\n\r\n")
            assert b"400 Bad Request" in await client.rest()

    uvloop.run(check())


def test_a_key_guards_every_path_but_the_open_ones():
    async def statuses(guard, **headers):
        async with httpx.AsyncClient(transport=httpx.ASGITransport(guard), headers=headers) as client:
            return [(await client.get(f"http://a{path}")).status_code for path in ("/health", "/metrics", "/")]

    assert asyncio.run(statuses(web.KeyGuard(app, "key"))) == [200, 401, 401]
    assert asyncio.run(statuses(web.KeyGuard(app, "key", open_paths=["/metrics"]))) == [401, 200, 401]
    assert asyncio.run(statuses(web.KeyGuard(app, "key", open_paths=[]), authorization="Bearer key")) == [200] * 3


def make_certificate(folder):
    command = re.search(r"^openssl .*", (ROOT / "docs/reliability.md").read_text(), re.MULTILINE)[0]
    subprocess.run(command, shell=True, cwd=folder, check=True, capture_output=True)
    return {"certificate": str(folder / "cluster.pem"), "key": str(folder / "cluster.key")}


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    return make_certificate(tmp_path_factory.mktemp("tls"))


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
@pytest.mark.parametrize("mutual", [False, True])
def test_https_keeps_out_plain_clients_and_mutual_tls_other_certificates(ours, tmp_path, mutual, run, caplog):
    async def is_served(port, scheme, shown=None):
        context = ssl.create_default_context(cafile=ours["certificate"])
        if shown:
            context.load_cert_chain(shown["certificate"], shown["key"])
        async with httpx.AsyncClient(verify=context, trust_env=False, timeout=60) as client:
            try:
                reply = await client.get(f"{scheme}://127.0.0.1:{port}", extensions={"sni_hostname": "disagg"})
            except (httpx.TransportError, ssl.SSLError):
                return False
        return reply.text == "<0>"

    async def check():
        async with serving(tls=TlsConfig(**ours, mutual=mutual)) as port:
            assert not await is_served(port, "http")
            assert await is_served(port, "https") is not mutual
            assert await is_served(port, "https", make_certificate(tmp_path)) is not mutual
            assert await is_served(port, "https", ours)

    run(check())
    assert not caplog.records


def test_a_client_that_never_starts_its_handshake_is_dropped(ours):
    async def check():
        async with connected(stall=SHORT, tls=TlsConfig(**ours)) as client:
            assert await client.rest() == b""

    uvloop.run(check())


def test_a_missing_key_file_is_named(ours):
    with bind("127.0.0.1:0", "address") as listener, pytest.raises(SettingError, match=r"security\.tls\.key"):
        asyncio.run(web.serve(app, listener, tls=TlsConfig(**ours | {"key": "missing.key"})))


CROWDED_SERVER = """
import asyncio, os, resource, socket, sys, uvloop
from starlette.responses import PlainTextResponse
from disagg.net import web

resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
taken = [os.eventfd(0) for _ in range(int(sys.argv[3]))]
sys.modules[sys.argv[2]].run(web.serve(PlainTextResponse("ok"), socket.socket(fileno=int(sys.argv[1]))))
"""


@pytest.mark.parametrize(
    ("loop", "taken", "reason"),
    [("uvloop", 0, "64 are connected"), ("uvloop", 64, "too many open files"), ("asyncio", 64, "too many open files")],
)
def test_clients_beyond_the_limit_on_open_files_wait_and_are_served(loop, taken, reason, tmp_path):
    log = tmp_path / "log"
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(bind("127.0.0.1:0", "address"))
        command = [sys.executable, "-c", CROWDED_SERVER, str(listener.fileno()), loop, str(taken)]
        server = psutil.Popen(command, pass_fds=[listener.fileno()], stderr=stack.enter_context(log.open("w")))
        stack.callback(server.wait)
        stack.callback(server.kill)
        clients = [stack.enter_context(socket.create_connection(listener.getsockname(), 60)) for _ in range(80)]
        eventually(log.read_text)

        before = sum(server.cpu_times())
        time.sleep(0.5)
        assert sum(server.cpu_times()) - before < 0.25  # a server that spins would use it all

        for client in clients:
            client.sendall(GET)
        for client in clients:  # none leaves, so the idle ones must be closed
            assert client.recv(15) == b"HTTP/1.1 200 OK"
    [warning] = log.read_text().splitlines()
    assert reason in warning


def test_a_process_raises_its_soft_limit_on_open_files(tmp_path):
    with reserve("127.0.0.1:0", "address") as address:
        config = tmp_path / "cluster.yaml"
        config.write_text(f"model: {{name: 'random:llama'}}\ncoordinator: {{address: '{address}'}}\n")
        command = [sys.executable, "-m", "disagg", "coordinator", str(config)]
        coordinator = psutil.Popen(["sh", "-c", 'ulimit -Sn 200 && exec "$@"', "sh", *command], stderr=subprocess.PIPE)
        try:
            assert address.encode() in coordinator.stderr.readline()
            soft, hard = coordinator.rlimit(psutil.RLIMIT_NOFILE)
        finally:
            coordinator.kill()
            coordinator.communicate()
    assert soft == hard > 200
