"""The `--ssl-*` flags, and that a connection's limits hold under TLS too."""

import json
import shutil
import socket
import ssl
import subprocess
import time
from contextlib import ExitStack

import httpx
import pytest

from tests.support.certificates import self_signed, tls_options
from tests.support.gateway import NAME, in_thread, wait_for
from tests.support.replies import joined
from tests.support.requests import user
from tokenway.config.sources import Sources
from tokenway.core.errors import SetupError
from tokenway.http import workers

LARGE = {"messages": [user("Hi")], "logprobs": True, "top_logprobs": 20}
WORDS = "word " * 5000


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    return tls_options(tmp_path_factory.mktemp("tls"))


def connect(client, context=None):
    plain = socket.socket()
    plain.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    plain.settimeout(20)
    plain.connect(("127.0.0.1", client.port))
    return (context or client.tls).wrap_socket(plain, server_hostname="127.0.0.1")


def ask(client, **body):
    """A connection whose reply has begun."""
    data, connection = json.dumps(LARGE | body).encode(), connect(client)
    head = b"POST /v1/chat/completions HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % len(data)
    connection.sendall(head + data)
    assert connection.recv(12) == b"HTTP/1.1 200"
    return connection


def connections(client):
    return client.server.server_state.connections


def is_served(client, trusted, own=None):
    context = ssl.create_default_context(cafile=trusted)
    if own:
        context.load_cert_chain(*own)
    try:
        return httpx.get(f"{client.url}/live", verify=context).status_code == 200
    except httpx.TransportError:
        return False


def test_replies_and_streams_come_over_tls_and_not_without(gateway, tls):
    client = gateway("qwen", text := "One two three four five six.", **tls)
    reply = client.openai.chat.completions.create(model=NAME, messages=[user("word " * 5000)])
    assert reply.choices[0].message.content == text
    assert joined(client.chunks())["choices"][0]["content"] == text
    with pytest.raises(httpx.TransportError):
        httpx.get(f"http://127.0.0.1:{client.port}/live", verify=client.tls)


def test_a_head_that_is_too_large_gets_its_error(gateway, tls):
    client = gateway("qwen", **tls)
    assert client.http.get("/live", headers={"X": "a" * 70_000}).status_code == 431


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("says_goodbye", [False, True])
def test_a_client_that_leaves_ends_its_generation(gateway, tls, stream, says_goodbye):
    client = gateway("qwen", [60.0], **tls)
    data = json.dumps({"messages": [user("Hi")], "stream": stream}).encode()
    with connect(client) as connection:
        head = b"POST /v1/chat/completions HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % len(data)
        connection.sendall(head + data)
        wait_for(lambda: client.engine.running)
        if says_goodbye:
            connection.unwrap().close()
    wait_for(lambda: client.engine.aborted == 1)


@pytest.mark.slow
def test_a_stream_waits_for_its_reader_and_then_comes_whole(gateway, tls):
    client = gateway("qwen", WORDS, **tls)
    with ask(client, stream=True) as connection:
        wait_for(lambda: any(each.flow.write_paused for each in [*connections(client)]))
        time.sleep(0.3)
        assert client.engine.running
        data = bytearray()
        while not data.endswith(b"\r\n0\r\n\r\n"):
            data += connection.recv(1 << 16)
    assert (data.count(b'word"},"logprobs"'), data.count(b"data: [DONE]")) == (5000, 1)


@pytest.mark.slow
def test_an_unread_reply_is_dropped_and_a_slowly_read_one_is_not(tls):
    with in_thread("qwen", stall_timeout=0.5, **tls) as client:
        client.engine.play(WORDS)
        with ask(client):
            wait_for(lambda: not connections(client))
        last = {"Connection": "close"}
        with client.http.stream("POST", "/v1/chat/completions", json=LARGE, headers=last) as slow:
            pieces = [time.sleep(0.1) or piece for piece in slow.iter_bytes(1 << 19)]
        assert json.loads(b"".join(pieces))["usage"]["completion_tokens"] > 5000


@pytest.mark.slow
def test_when_unread_replies_are_over_their_limit_the_oldest_goes(tls):
    with in_thread("qwen", max_unread_bytes=1_000_000, **tls) as client, ExitStack() as stack:
        client.engine.play(WORDS)
        _, newest = (stack.enter_context(ask(client)) for _ in range(2))
        wait_for(lambda: [each.client for each in [*connections(client)]] == [newest.getsockname()])


def test_a_client_needs_a_certificate_of_the_authority(tls, tmp_path):
    known, unknown = (self_signed(tmp_path / name, name) for name in ("known", "unknown"))
    for demand, expected in ((1, [True, False, True]), (2, [True, False, False])):
        with in_thread("qwen", ssl_cert_reqs=demand, ssl_ca_certs=known[0], **tls) as client:
            served = [is_served(client, tls["ssl_certfile"], own) for own in (known, unknown, None)]
        assert served == expected


def test_only_the_given_ciphers_are_used(tls):
    cipher = "ECDHE-ECDSA-CHACHA20-POLY1305"
    with in_thread("qwen", ssl_ciphers=cipher, **tls) as client:
        client.tls.maximum_version = ssl.TLSVersion.TLSv1_2
        with connect(client) as connection:
            assert connection.cipher()[0] == cipher


@pytest.mark.slow
def test_renewed_files_are_used_once_they_are_whole(tmp_path, caplog):
    old, new = (self_signed(tmp_path / name, "127.0.0.1") for name in ("old", "new"))
    ann, bob = (self_signed(tmp_path / name, name) for name in ("ann", "bob"))
    certificate, key, authority = (
        shutil.copy(source, tmp_path / name)
        for source, name in ((old[0], "cert"), (old[1], "key"), (ann[0], "ca"))
    )
    options = {"ssl_certfile": certificate, "ssl_keyfile": key, "ssl_ca_certs": authority}
    with in_thread("qwen", enable_ssl_refresh=True, ssl_cert_reqs=2, **options) as client:
        client.tls.load_cert_chain(*ann)
        assert client.status("/live") == 200
        shutil.copy(new[0], certificate)
        wait_for(lambda: "the old TLS files stay in force" in caplog.text)
        assert is_served(client, old[0], ann)

        shutil.copy(bob[0], authority)
        shutil.copy(new[1], key)
        wait_for(lambda: is_served(client, new[0], bob))
        assert not is_served(client, new[0], ann)


@pytest.fixture(scope="module")
def files(tls, tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    (folder / "text").write_text("No PEM.")
    for options in (
        ["pkey", "-in", tls["ssl_keyfile"], "-aes128", "-passout", "pass:word", "-out", "locked"],
        ["genpkey", "-algorithm", "ed25519", "-out", "other kind"],
    ):
        subprocess.run(["openssl", *options], check=True, cwd=folder)
    shutil.copy(self_signed(folder, "other")[1], folder / "other")
    return folder


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"ssl_certfile": "gone"}, "--ssl-certfile: cannot read gone: No such file"),
        ({"ssl_keyfile": "."}, "--ssl-keyfile: cannot read .: Is a directory"),
        ({"ssl_ca_certs": "gone"}, "--ssl-ca-certs: cannot read gone"),
        ({"ssl_certfile": "text"}, "--ssl-certfile: text holds no certificate"),
        ({"ssl_ca_certs": "text"}, "--ssl-ca-certs: text holds no certificate"),
        ({"ssl_keyfile": "text"}, "--ssl-keyfile: text holds no private key"),
        ({"ssl_keyfile": ""}, "There is no --ssl-keyfile, and .* holds no private key"),
        ({"ssl_keyfile": "other"}, "--ssl-keyfile: other does not have the key of"),
        ({"ssl_keyfile": "other kind"}, "--ssl-keyfile: other kind does not have the key of"),
        ({"ssl_keyfile": "locked"}, "--ssl-keyfile: locked has a key with a password"),
        ({"ssl_ciphers": "ROT13"}, "--ssl-ciphers: ROT13 names no cipher"),
        ({"ssl_certfile": ""}, "^--ssl-keyfile needs --ssl-certfile"),
        ({"ssl_cert_reqs": 2}, "^--ssl-cert-reqs 2 needs --ssl-ca-certs"),
        ({"ssl_cert_reqs": 3}, "^--ssl-cert-reqs: "),
    ],
)
def test_what_cannot_be_used_stops_the_start_before_any_model(
    tls, files, monkeypatch, changes, cause
):
    monkeypatch.chdir(files)
    sources = Sources({"model": "no/such-model", "port": 0, **tls, **changes})
    with pytest.raises(SetupError, match=cause):
        workers.serve(sources, sources.load())
