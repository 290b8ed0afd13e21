"""`--uds`, and the server's own address in its log, its store's name and `tokenway export`."""

import socket
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.certificates import self_signed, tls_options
from tests.support.gateway import Client, in_thread, serve, wait_for
from tests.support.replica import FakeReplica
from tests.support.replies import joined
from tests.support.sessions import Episode
from tokenway.cli.main import main
from tokenway.config.server_settings import ServerSettings
from tokenway.config.sources import Sources
from tokenway.core.errors import SetupError
from tokenway.http import workers
from tokenway.http.listening import listening, name_of, url_of


@pytest.fixture
def path():
    """A socket's path may have only about 100 bytes."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder, "tokenway.sock")


def test_a_stale_socket_is_replaced_and_ours_is_removed_at_the_end(path):
    with socket.socket(socket.AF_UNIX) as killed:
        killed.bind(str(path))
    with listening(ServerSettings(uds=path)) as listener, socket.socket(socket.AF_UNIX) as client:
        listener.listen()
        client.connect(str(path))
    assert not path.exists()


@pytest.mark.parametrize("has_loaded", [False, True])
def test_another_servers_socket_stops_the_start_and_stays_its_own(path, has_loaded):
    settings = ServerSettings(uds=path)
    with listening(settings) as other, socket.socket(socket.AF_UNIX) as client:
        if has_loaded:
            other.listen()
        with pytest.raises(SetupError, match=f"{path}: Address already in use"):
            listening(settings).__enter__()
        other.listen()
        client.connect(str(path))


@pytest.mark.parametrize(
    ("name", "cause"),
    [("notes", "it is no socket"), ("gone/a", "there is no folder"), ("a" * 200, "too long")],
)
def test_a_path_that_cannot_be_a_socket_stops_the_start(path, name, cause):
    (notes := path.with_name("notes")).write_text("Mine.")
    with pytest.raises(SetupError, match=cause):
        listening(ServerSettings(uds=path.parent / name)).__enter__()
    assert notes.read_text() == "Mine."


def test_each_socket_has_a_store_of_its_own_however_its_path_is_written(path, monkeypatch):
    def name(uds):
        with listening(ServerSettings(uds=uds)) as listener:
            return name_of(listener)

    monkeypatch.chdir(path.parent)
    Path("other").mkdir()
    assert name(path) == name(path.name) != name(f"other/{path.name}")


def test_the_logged_address_is_one_that_a_client_can_use(tmp_path):
    settings = ServerSettings(port=0, root_path="llm", **tls_options(tmp_path))
    with listening(settings) as listener:
        assert url_of(listener, settings) == f"https://127.0.0.1:{listener.getsockname()[1]}/llm"


def test_on_a_socket_engine_control_needs_no_key_whatever_the_host(path, monkeypatch, caplog):
    families = []
    monkeypatch.setattr(workers, "run", lambda *given: families.append(given[2].family))
    sources = Sources({"model": "m", "host": "0.0.0.0", "uds": path, "engine_control": True})
    workers.serve(sources, sources.load())
    assert families == [socket.AF_UNIX]
    assert "without an API key" not in caplog.text


@pytest.mark.slow
def test_workers_share_a_socket_with_tls_and_a_root_path(path, tmp_path):
    tls, text = tls_options(tmp_path), "One two three."
    flags = ["--uds", path, "--root-path", "/llm", "--workers", 2]
    flags += ["--ssl-certfile", tls["ssl_certfile"], "--ssl-keyfile", tls["ssl_keyfile"]]
    with (
        FakeReplica("qwen", text) as replica,
        serve("qwen", "--upstream", replica.url, *flags) as process,
    ):
        process.client = Client(443, certificate=tls["ssl_certfile"], uds=path)
        process.wait("/llm/health")
        wait_for(lambda: process.log.count(f"https://localhost/llm through the socket {path}") == 2)
        assert joined(process.client.chunks())["choices"][0]["content"] == text
        assert f"tokenway/{path.name}-" in process.log
        assert not process.listeners()
        process.popen.terminate()
        assert process.popen.wait(20) == 0
        assert '"error"' not in process.log, process.log
    assert not path.exists()


@pytest.fixture
def export(monkeypatch, tmp_path):
    """Returns the number of rows, or the error."""

    def run(*words):
        words = ["tokenway", "export", target := tmp_path / "rows.jsonl", *words]
        monkeypatch.setattr(sys, "argv", list(map(str, words)))
        with pytest.raises(SystemExit) as end:
            main()
        return end.value.code or len(target.read_text().splitlines())

    return run


def test_sessions_are_exported_through_a_socket(path, export):
    with in_thread("qwen", uds=path, record="sessions") as client:
        Episode(client).ask("One")
        assert export("--uds", path) == 1


def test_sessions_are_exported_over_tls_and_under_a_root_path(tmp_path, export):
    tls, (certificate, key) = tls_options(tmp_path / "server"), self_signed(tmp_path / "ann", "ann")
    options = {"ssl_ca_certs": certificate, "ssl_cert_reqs": 2, "root_path": "/llm", **tls}
    with in_thread("qwen", record="sessions", **options) as client:
        client.tls.load_cert_chain(certificate, key)
        Episode(client).ask("One")
        flags = ["--url", f"{client.url}/llm/v1", "--ssl-certfile", certificate]
        assert "Cannot use --ssl-certfile and --ssl-keyfile" in export(*flags)
        assert "is not trusted" in export(*flags, "--ssl-keyfile", key)
        assert export(*flags, "--ssl-keyfile", key, "--ssl-ca-certs", tls["ssl_certfile"]) == 1
