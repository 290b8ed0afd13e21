"""Limits on headers, on bodies in flight, and on replies that nobody reads."""

import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest

from tests.support.gateway import in_thread, wait_for
from tests.support.requests import user

HEAD = b"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\n"
LARGE_REPLY = json.dumps(
    {"messages": [user("Hi")], "logprobs": True, "top_logprobs": 20, "max_tokens": 6000}
).encode()


def connect(client, data=b""):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(20)
    connection.connect(("127.0.0.1", client.port))
    connection.sendall(data)
    return connection


def post(body, length=None):
    return HEAD + b"Content-Length: %d\r\n\r\n%s" % (length or len(body), body)


def read_all(connection):
    data = b""
    with suppress(ConnectionError):
        while piece := connection.recv(1 << 16):
            data += piece
    return data


def connections(client):
    return len(client.server.server_state.connections)


@pytest.mark.parametrize(
    "data",
    [
        HEAD + b"X: " + b"a" * 70_000 + b"\r\n\r\n",
        HEAD + b"X: " + b"a" * 1_000_000,
        HEAD + b"X: a\r\n" * 20_000,
        b"GET /" + b"a" * 70_000,
    ],
    ids=["whole", "endless value", "endless headers", "endless path"],
)
def test_headers_over_the_limit_are_refused_before_any_key_is_needed(gateway, data):
    with connect(gateway("qwen", api_key=["k"]), data) as connection:
        head, _, body = read_all(connection).partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 431")
    assert "--max-header-bytes" in json.loads(body)["error"]["message"]


def test_large_headers_within_the_limit_pass_again_and_again(gateway):
    client = gateway("qwen")
    for _ in range(3):
        assert client.http.get("/v1/models", headers={"Cookie": "a" * 60_000}).status_code == 200


def test_endless_trailers_end_the_connection(gateway):
    chunked = HEAD + b"Transfer-Encoding: chunked\r\n\r\n1\r\n{\r\n0\r\n"
    with connect(gateway("qwen"), chunked) as connection, pytest.raises(ConnectionError):
        for _ in range(200):
            connection.sendall(b"X: a\r\n" * 20_000)


@pytest.mark.parametrize("flag", ["header_timeout", "stall_timeout"])
@pytest.mark.parametrize("earlier", [b"", b"GET /live HTTP/1.1\r\n\r\n"], ids=["first", "second"])
def test_a_head_that_trickles_in_is_given_up(gateway, flag, earlier):
    with connect(gateway("qwen", **{flag: 0.4}), earlier) as connection:
        for byte in HEAD[:8]:
            time.sleep(0.1)
            connection.sendall(bytes([byte]))
        reply = read_all(connection)
    assert b"HTTP/1.1 408" in reply
    assert b"--header-timeout" in reply


@pytest.mark.parametrize(
    "data",
    [b"", b"\r\n", post(b"{", 99).replace(b"/chat", b"/none")],
    ids=["idle", "blank", "body"],
)
def test_a_connection_that_brings_no_request_is_closed(data):
    with in_thread("qwen", header_timeout=0.3) as client, connect(client, data) as connection:
        time.sleep(0.1)
        connection.sendall(b"\r\n" * bool(data))
        read_all(connection)
        wait_for(lambda: connections(client) == 0)


def test_the_header_timeout_does_not_cut_a_slow_reply(gateway):
    client = gateway("qwen", ["Hi", 1.0], header_timeout=0.4)
    assert client.chat()["choices"][0]["message"]["content"] == "Hi"


@pytest.mark.slow
def test_an_unread_reply_is_dropped_and_a_slowly_read_one_is_not():
    with in_thread("qwen", stall_timeout=0.5) as client:
        client.engine.play("word " * 6000)
        with connect(client, post(LARGE_REPLY)) as unread:
            assert unread.recv(12) == b"HTTP/1.1 200"
            wait_for(lambda: connections(client) == 0)
        with client.http.stream("POST", "/v1/chat/completions", content=LARGE_REPLY) as slow:
            pieces = [time.sleep(0.1) or piece for piece in slow.iter_bytes(1 << 19)]
        assert json.loads(b"".join(pieces))["usage"]["completion_tokens"] == 6000


@pytest.mark.slow
def test_when_unread_replies_are_over_their_limit_the_oldest_goes():
    with in_thread("qwen", max_unread_bytes=1_000_000) as client, ExitStack() as stack:
        client.engine.play("word " * 6000)
        for _ in range(3):
            newest = stack.enter_context(connect(client, post(LARGE_REPLY)))
            assert newest.recv(12) == b"HTTP/1.1 200"
        wait_for(lambda: connections(client) == 1)
        assert newest.getsockname() == next(iter(client.server.server_state.connections)).client


def test_large_bodies_in_flight_are_limited_and_small_ones_still_pass():
    limits = {"max_body_bytes": 1_000_000, "max_pending_body_bytes": 2_000_000}
    large = json.dumps({"messages": [user("Hi")]}).encode().ljust(900_000)
    with in_thread("qwen", **limits) as client:

        def send():
            return client.http.post("/v1/chat/completions", content=large)

        with connect(client, post(large, 999_999)), connect(client, post(large, 999_999)):
            time.sleep(0.3)
            refused = send()
            assert refused.status_code == 429
            assert "--max-pending-body-bytes" in refused.text
            assert client.try_chat().status_code == 200
        wait_for(lambda: send().status_code == 200)


def test_a_body_stops_counting_once_it_is_a_prompt(gateway):
    client = gateway("qwen", [1.0], max_body_bytes=1_000_000, max_pending_body_bytes=1_000_000)
    large = json.dumps({"messages": [user("Hi")]}).encode().ljust(900_000)
    with ThreadPoolExecutor() as threads:
        first = threads.submit(client.http.post, "/v1/chat/completions", content=large)
        wait_for(lambda: client.engine.running)
        second = client.http.post("/v1/chat/completions", content=large)
        assert (first.result().status_code, second.status_code) == (200, 200)


def test_a_small_request_does_not_wait_behind_large_ones(monkeypatch):
    with in_thread("qwen") as client, ThreadPoolExecutor(8) as threads:
        model, release = client.engine.model_format, threading.Event()
        write = model.write

        def held_up(conversation):
            if len(conversation.messages[0].text()) > 200_000:
                release.wait(30)
            return write(conversation)

        monkeypatch.setattr(model, "write", held_up)
        large = [
            threads.submit(client.try_chat, messages=[user("a " * size)])
            for size in (150_000, 500_000, 2_000_000) * 2
        ]
        wait_for(lambda: client.metric("tokenway_requests_in_flight") == 6)
        try:
            assert client.try_chat(messages=[user("word " * 8000)]).status_code == 200
            assert not any(request.done() for request in large)
        finally:
            release.set()
