"""Reading a replica: HTTP in any shape and any pieces, and a reader that falls behind."""

import asyncio
import json
import socket
import ssl
import threading
import time
from contextlib import asynccontextmanager, closing
from dataclasses import replace
from random import Random

import pytest
import uvloop
from yarl import URL

from tests.support.certificates import self_signed
from tests.support.pauses import despite_a_pause
from tokenway.core.errors import Interrupted
from tokenway.core.sampling import Sampling
from tokenway.engines.base import EngineRequest, WeightSpan
from tokenway.engines.inbox import Inbox
from tokenway.engines.replicas import http
from tokenway.engines.replicas.http import HttpClient, NotConnected
from tokenway.engines.replicas.vllm.wire import TokenStream
from tokenway.tokens.encoder import to_ids

OK = b"HTTP/1.1 200 OK\r\n"
REPLIES = {
    "a length": OK + b"Content-Length: 5\r\n\r\nHello",
    "chunks": OK + b"Transfer-Encoding: chunked\r\n\r\n2\r\nHe\r\n3\r\nllo\r\n0\r\n\r\n",
    "early hints": b"HTTP/1.1 103 Early Hints\r\n\r\n" + OK + b"content-length: 5\r\n\r\nHello",
}
REQUEST = EngineRequest("a", to_ids([1]), Sampling())


@asynccontextmanager
async def replica(answer, *, url="http://127.0.0.1", key=None, tls=None):
    """Yields a client, and the heads that came on each connection."""
    connections = []

    async def serve(reader, writer):
        connections.append(heads := [])
        try:
            while True:
                heads.append(await reader.readuntil(b"\r\n\r\n"))
                await answer(writer)
        except (asyncio.IncompleteReadError, OSError):
            writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0, ssl=tls) as server:
        port = server.sockets[0].getsockname()[1]
        client = HttpClient(URL(url).with_port(port), "127.0.0.1", key)
        try:
            yield client, connections
        finally:
            client.close()


def saying(reply, *, closes=False, bytewise=False):
    async def answer(writer):
        for piece in [bytes([byte]) for byte in reply] if bytewise else [reply]:
            writer.write(piece)
            await asyncio.sleep(0.001)
        if closes:
            writer.close()

    return answer


def ask(answer, times=1, **options):
    async def run():
        async with replica(answer, **options) as (client, connections):
            return [await client.request("/route") for _ in range(times)], connections

    return uvloop.run(run())


@pytest.mark.parametrize("bytewise", [False, True])
@pytest.mark.parametrize("shape", REPLIES)
def test_requests_share_a_connection(shape, bytewise):
    replies, connections = ask(saying(REPLIES[shape], bytewise=bytewise), times=3)
    assert replies == [(200, b"Hello")] * 3
    assert list(map(len, connections)) == [3]


def test_a_long_body_may_end_with_its_connection():
    body = bytes(range(256)) * 4000
    replies, connections = ask(saying(OK + b"\r\n" + body, closes=True), times=2)
    assert replies == [(200, body)] * 2
    assert len(connections) == 2


@pytest.mark.parametrize("reply", [REPLIES["a length"][:-1], REPLIES["chunks"][:-5], b"", b"SSH-2"])
def test_half_a_reply_is_an_error(reply):
    with pytest.raises(ConnectionError):
        ask(saying(reply, closes=True))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"key": "secret"}, b"\r\nauthorization: Bearer secret\r\n"),
        ({"url": "http://me:p%40ss@127.0.0.1"}, b"\r\nauthorization: Basic bWU6cEBzcw==\r\n"),
        (
            {"url": "http://replica.test/below/"},
            b"GET /below/route HTTP/1.1\r\nhost: replica.test:",
        ),
    ],
)
def test_the_head_follows_the_url_and_the_key(options, expected):
    _, [[head]] = ask(saying(REPLIES["a length"]), **options)
    assert expected in head


def test_tls_checks_the_certificate_against_the_name(tmp_path, monkeypatch):
    certificate, key = self_signed(tmp_path, "replica.test")
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(certificate, key)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    monkeypatch.setattr(http, "_tls_context", ssl.create_default_context)
    answer = saying(REPLIES["chunks"])
    assert ask(answer, url="https://replica.test", tls=tls)[0] == [(200, b"Hello")]
    with pytest.raises(NotConnected):
        ask(answer, url="https://other.test", tls=tls)


def test_a_server_that_dies_on_a_reused_connection_may_have_got_the_request():
    async def run():
        async def serve(reader, writer):
            await reader.readuntil(b"\r\n\r\n")
            writer.write(REPLIES["a length"])
            await reader.readuntil(b"\r\n\r\n")
            server.close()
            writer.close()

        server = await asyncio.start_server(serve, "127.0.0.1", 0)
        url = URL("http://127.0.0.1").with_port(server.sockets[0].getsockname()[1])
        client = HttpClient(url, "127.0.0.1", None)
        assert await client.request("/route") == (200, b"Hello")
        with pytest.raises(ConnectionResetError):
            await client.request("/route")
        with pytest.raises(NotConnected):
            await client.request("/route")

    uvloop.run(run())


def test_a_pause_of_the_gateway_does_not_fail_a_connection(monkeypatch):
    monkeypatch.setattr(http, "_CONNECT_SECONDS", 0.5)

    async def run():
        async with replica(saying(REPLIES["a length"])) as (client, _):
            return await despite_a_pause(client.request("/route"), 0.7)

    assert uvloop.run(run()) == (200, b"Hello")


@pytest.mark.parametrize("in_pieces", [False, True])
def test_a_new_connection_that_is_closed_in_a_pause_of_the_gateway_is_replaced(
    monkeypatch, in_pieces
):
    monkeypatch.setattr(http, "_KEEP_ALIVE_SECONDS", 0.1)
    was_closed = threading.Event()

    def serve(listener):
        listener.accept()[0].close()
        was_closed.set()
        with listener.accept()[0] as connection:
            while (data := connection.recv(1000)) and b"Hi" not in data:
                pass
            connection.sendall(REPLIES["a length"])
            while connection.recv(1000):
                pass

    async def run(port):
        client = HttpClient(URL(f"http://127.0.0.1:{port}"), "127.0.0.1", None)
        connect = asyncio.get_running_loop().create_connection

        async def connect_and_pause(*arguments, **options):
            made = await connect(*arguments, **options)
            if not pauses:
                pauses.append(was_closed.wait(10))
                time.sleep(0.15)
            return made

        monkeypatch.setattr(asyncio.get_running_loop(), "create_connection", connect_and_pause)
        with closing(client):
            return await client.request("/route", iter([b"Hi"]) if in_pieces else b"Hi")

    pauses = []
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, args=[listener], daemon=True).start()
        assert asyncio.run(run(listener.getsockname()[1])) == (200, b"Hello")


def test_a_handshake_without_an_answer_times_out(monkeypatch):
    monkeypatch.setattr(http, "_CONNECT_SECONDS", 0.2)
    with pytest.raises(NotConnected) as raised:
        ask(saying(b""), url="https://replica.test")
    assert isinstance(raised.value.__cause__, TimeoutError)


def test_a_request_is_sent_again_if_its_idle_connection_turns_out_closed():
    turns = iter([saying(REPLIES["chunks"]), saying(b"", closes=True), saying(REPLIES["chunks"])])
    replies, connections = ask(lambda writer: next(turns)(writer), times=2)
    assert replies == [(200, b"Hello")] * 2
    assert list(map(len, connections)) == [2, 1]


@pytest.mark.parametrize("last_words", [[OK], [b"", b""]], ids=["begun", "twice"])
def test_a_request_that_the_server_may_have_died_of_is_not_sent_again(last_words):
    answers = [saying(words, closes=True) for words in last_words]
    turns = iter([saying(REPLIES["chunks"]), *answers, saying(REPLIES["chunks"])])
    with pytest.raises(ConnectionResetError):
        ask(lambda writer: next(turns)(writer), times=2)


def event(*ids, **fields):
    choice = {"index": 0, "token_ids": ids, **fields}
    return f"data: {json.dumps({'choices': [choice]}, separators=(',', ':'))}\n\n".encode()


class Receiver:
    def __init__(self, pending=None):
        self.ids, self.steps, self.plain, self.pending = [], 0, 0, pending
        self.last = None

    def inbox(self, request):
        return Inbox(replace(request, find_shortcut=lambda: self.take if self.steps else None))

    async def read(self, inbox):
        async for step in inbox:
            self.ids += step.token_ids
            self.steps, self.last = self.steps + 1, step
            if self.pending:
                await self.pending()

    def take(self, token_id):
        self.ids.append(token_id)
        self.plain += 1
        return True


def read(pieces, request=REQUEST):
    async def run():
        receiver = Receiver()
        inbox = receiver.inbox(request)
        stream = TokenStream(request, 1000, inbox, lambda: None)
        delivery = asyncio.create_task(receiver.read(inbox))
        for piece in pieces:
            await asyncio.sleep(0)
            stream.feed(piece)
        stream.end()
        await delivery
        return receiver

    return asyncio.run(run())


def test_ids_are_the_same_however_the_events_are_cut():
    random, plain = Random(1), 0
    for _ in range(100):
        runs = [random.choices(range(1000), k=random.choice([1] * 8 + [0, 2])) for _ in range(20)]
        pieces = [event(*run) for run in runs] + [event(7, finish_reason="stop")]
        for _ in range(random.randrange(6)):
            at = random.randrange(len(pieces) - 1)
            both = pieces[at] + pieces[at + 1]
            cut = random.randrange(len(both))
            pieces[at : at + 2] = filter(None, [both[:cut], both[cut:]])
        receiver = read(pieces)
        assert receiver.ids == [id for run in runs for id in run] + [7]
        plain += receiver.plain
    assert plain > 500


@pytest.mark.parametrize("is_apart", [False, True], ids=["token route", "Rust's completions"])
@pytest.mark.parametrize(
    ("sampling", "reason"), [(Sampling(stop_token_ids=(9,)), "stop"), (Sampling(5), "length")]
)
def test_the_weights_versions_come_with_the_last_token(sampling, reason, is_apart):
    spans = [WeightSpan("old", 0, 2), WeightSpan("new", 2, 5)]
    end = {"finish_reason": reason, "weight_versions": [span._asdict() for span in spans]}
    last = [event(9), event(**end)] if is_apart else [event(9, **end)]
    receiver = read([*map(event, range(4)), *last], EngineRequest("a", to_ids([1]), sampling))
    assert (receiver.ids, receiver.plain) == ([0, 1, 2, 3, 9], 3)
    assert (receiver.last.token_ids, receiver.last.weight_versions) == ([9], spans)


@pytest.mark.parametrize("versions", [None, [], "7", [{"version": "7"}], {"7": [0, 1]}])
def test_versions_in_another_form_are_unknown(versions):
    receiver = read([event(1, finish_reason="stop", weight_versions=versions)])
    assert (receiver.ids, receiver.last.weight_versions) == ([1], None)


@pytest.mark.parametrize("id", [1000, -1, 1.5, True, "7", 10**12])
def test_an_impossible_id_is_refused_among_good_ones(id):
    with pytest.raises(Interrupted, match="does not have"):
        read([event(1), event(2), event(3), event(id), event(4, finish_reason="stop")])


def test_a_reader_that_is_behind_holds_the_replica_back_and_loses_nothing():
    batch, most, written = b"".join(event(id) for id in range(1000)), 150, 0

    async def flood(writer):
        nonlocal written
        writer.write(OK + b"\r\n")
        while written < most:
            writer.write(batch + b":" + b" " * 200_000 + b"\n\n")
            written += 1
            await writer.drain()
        writer.write(event(finish_reason="stop"))
        writer.close()

    async def run():
        may_read = asyncio.Event()
        receiver = Receiver(may_read.wait)
        inbox = receiver.inbox(REQUEST)
        stream = TokenStream(REQUEST, 1000, inbox, lambda: None)
        async with replica(flood) as (client, _):
            socket = await client.send("/", None, lambda _: stream.end(), stream.feed)
            inbox.on_backlog = socket.hold
            delivery = asyncio.create_task(receiver.read(inbox))
            await asyncio.sleep(0.5)
            assert receiver.steps == 1
            assert written < most
            may_read.set()
            await delivery
        assert receiver.ids == [*range(1000)] * most

    uvloop.run(run())
