import gzip
import json
import logging
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.gateway import events_of, in_thread, wait_for
from tests.support.requests import THINK, assistant, call, tool, user
from tokenway.config.sources import Sources
from tokenway.core.errors import SetupError, Unauthorized
from tokenway.core.logs import JsonFormatter
from tokenway.gateway.callers import Callers

CHAT = "/v1/chat/completions"
KEYS = {"api_key": ["first-key", "second-key"]}


def test_every_route_but_the_probes_and_the_page_needs_a_key():
    with in_thread("qwen", **KEYS) as client:
        app = client.server.config.app
        app.get("/added/later")(lambda: "secret")
        routes = {
            (method, route.path.replace("{id:path}", "x"))
            for route in app.routes
            for method in route.methods
        }
        assert {
            ("POST", CHAT),
            ("GET", "/metrics"),
            ("GET", "/docs"),
            ("GET", "/added/later"),
        } < routes
        with httpx.Client(base_url=client.url) as anonymous:
            answered = {
                path
                for method, path in routes
                if anonymous.request(method, path).status_code != 401
            }
            assert answered == {"/health", "/live", "/ui", "/ui/{name:path}"}
            for path in (
                "/health/",
                "/health/%2e%2e/v1/models",
                "//v1/models",
                "/inference/v1/generate",
            ):
                assert anonymous.get(client.url + path).status_code == 401
        assert client.status("/added/later") == 200


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Authorization": "Bearer second-key"}, 200),
        ({"Authorization": "bearer first-key"}, 200),
        ({"x-api-key": "first-key"}, 200),
        ({"x-api-key": "first-key", "Authorization": "Bearer other"}, 200),
        ({"Authorization": "Bearer first"}, 401),
        ({"Authorization": "first-key"}, 401),
        ({"x-api-key": "größe".encode()}, 401),
    ],
)
def test_a_key_may_come_in_either_header(gateway, headers, status):
    assert (
        httpx.get(f"{gateway('qwen', **KEYS).url}/v1/models", headers=headers).status_code == status
    )


def callers_with(key_file):
    return Callers(Sources({"model": "m", "api_key_file": key_file}).load().keys)


def test_keys_come_from_flags_the_variable_and_a_file_as_people_save_it(tmp_path, monkeypatch):
    path = tmp_path / "keys"
    path.write_bytes(b"\xef\xbb\xbfone\r\n\r\n# a comment\r\n two \r\n")
    monkeypatch.setenv("TOKENWAY_API_KEY", "three, four")
    keys = callers_with(path)
    assert len({keys.identify([key]) for key in (b"one", b"two", b"three", b"four")}) == 4
    for wrong in (b"", b"# a comment"):
        with pytest.raises(Unauthorized):
            keys.identify([wrong])


@pytest.mark.parametrize("between", [b"\n", b"\r\n", b""])
def test_no_comment_in_a_key_file_is_a_key_or_part_of_one(tmp_path, between):
    path, mark = tmp_path / "keys", b"\xef\xbb\xbf"
    path.write_bytes(mark + b"sk-a#1" + between + mark + b"# second file\nsk-c # carol\n")
    keys = callers_with(path)
    assert keys.identify([b"sk-a#1"]) != keys.identify([b"sk-c"])
    for wrong in (mark + b"# second file", b"# second file", b"sk-c # carol"):
        with pytest.raises(Unauthorized):
            keys.identify([wrong])


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_a_key_file_in_another_encoding_is_refused(tmp_path, encoding):
    (tmp_path / "keys").write_text("# Zoë\nsk-a\n", encoding)
    with pytest.raises(SetupError, match="Save it as UTF-8"):
        callers_with(tmp_path / "keys")


def test_an_empty_key_file_does_not_open_the_server(tmp_path):
    (tmp_path / "keys").write_text("\n")
    with pytest.raises(SetupError, match="holds no API key"):
        callers_with(tmp_path / "keys")


def test_cors_is_off_unless_configured(gateway):
    def allowed(client, origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        return httpx.options(client.url + CHAT, headers=headers).headers.get(
            "access-control-allow-origin"
        )

    configured = gateway("qwen", cors_origin=["https://app.example"], **KEYS)
    assert allowed(gateway("qwen"), "https://app.example") is None
    assert allowed(configured, "https://app.example") == "https://app.example"
    assert allowed(configured, "https://other.example") is None


def padded(size):
    body = json.dumps({"messages": [user("Hi")]}).encode()
    return body + b" " * (size - len(body))


@pytest.mark.parametrize(
    "send",
    [
        lambda body: {"content": body},
        lambda body: {"content": iter([body[:500], body[500:]])},
        lambda body: {"content": gzip.compress(body), "headers": {"Content-Encoding": "gzip"}},
    ],
    ids=["plain", "chunked", "compressed"],
)
def test_a_body_one_byte_over_the_limit_is_a_413(gateway, send):
    client = gateway("qwen", max_body_bytes=1000)
    assert client.http.post(CHAT, **send(padded(1000))).status_code == 200
    response = client.http.post(CHAT, **send(padded(1001)))
    assert (response.status_code, response.json()["error"]["code"]) == (413, "request_too_large")


@pytest.mark.parametrize(("encoding", "status"), [("gzip", 400), ("br", 415)])
def test_an_encoding_that_cannot_be_read_is_refused(gateway, encoding, status):
    response = gateway("qwen").http.post(
        CHAT, content=padded(99), headers={"Content-Encoding": encoding}
    )
    assert response.status_code == status


def test_a_history_of_three_megabytes_passes_by_default(gateway):
    messages = [user("def f(a, b): return {a: [b]}, " * 100)] * 1100
    assert gateway("qwen").ok("/tokenize", messages=messages)["count"] > 1_000_000


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("body", "flag"),
    [
        ({"messages": [user("a")] * 10_001}, "--max-messages"),
        ({"tools": [tool(f"f{n}") for n in range(1025)]}, "--max-tools"),
        ({"n": 129}, "--max-n"),
        ({"stop": list(map(str, range(65)))}, "--max-stop-strings"),
        ({"stop": "x" * 1025}, "--max-stop-length"),
        ({"tools": [tool("f", x=nested(64))]}, "--max-json-depth"),
        ({"metadata": nested(400)}, "--max-json-depth"),
        ({"metadata": [[]] * 1_500_001}, "--max-json-values"),
        ({"metadata": [[]] * 400_001}, "--max-json-fields"),
        ({"tools": [tool("f", x={"enum": [1] * 400_001})]}, "--max-json-fields"),
        ({"messages": [assistant(None, call("f", {"a": [1] * 400_001}))]}, "--max-json-fields"),
        ({"stop_token_ids": [1] * 65_537}, "--max-listed-ids"),
        ({"logit_bias": dict.fromkeys(range(65_537), "x")}, "--max-listed-ids"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_request_over_a_limit_is_told_which(gateway, body, flag):
    response = gateway("qwen").try_chat(**body)
    assert response.status_code == 400
    assert flag in response.json()["error"]["message"]


@pytest.mark.parametrize("shift", range(4))
def test_strings_are_told_from_structure_wherever_a_slice_of_the_body_ends(gateway, shift):
    text = "x" * shift + '\\"[:' * 400_000
    client = gateway("qwen", max_json_values=100)
    assert client.post("/tokenize", prompt="a", note=text).status_code == 200
    assert client.post("/tokenize", prompt="a", note=text, more=[1] * 100).status_code == 400


def test_commas_inside_strings_are_not_values(gateway):
    assert (
        gateway("qwen", max_json_values=100).try_chat(messages=[user('",[{' * 200)]).status_code
        == 200
    )


def test_a_full_server_answers_429_and_recovers(gateway):
    client = gateway("qwen", [1.0], max_concurrent_requests=2)
    with ThreadPoolExecutor() as pool:
        admitted = [pool.submit(client.try_chat) for _ in range(2)]
        wait_for(lambda: client.engine.running == 2)
        refused = client.try_chat()
        assert (refused.status_code, refused.headers["retry-after"], client.status("/health")) == (
            429,
            "1",
            200,
        )
        assert [future.result().status_code for future in admitted] == [200, 200]
    assert client.try_chat().status_code == 200


def raw_request(client, body, length=None):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect(("127.0.0.1", client.port))
    connection.sendall(
        b"POST %s HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%s"
        % (CHAT.encode(), length or len(body), body)
    )
    return connection


def test_a_reader_that_stalls_holds_the_engine_back_and_is_dropped(gateway):
    client = gateway("qwen", "word " * 30_000, stall_timeout=0.3, heartbeat_interval=0.2)
    before = client.metric("tokenway_output_tokens_total")
    body = {"messages": [user("Hi")], "stream": True, "logprobs": True, "top_logprobs": 20}
    with raw_request(client, json.dumps(body).encode()):
        wait_for(lambda: client.engine.aborted == 1, 30)
    assert 0 < client.metric("tokenway_output_tokens_total") - before < 10_000


def test_a_body_that_never_arrives_gives_up_its_slot(gateway):
    with raw_request(
        gateway("qwen", stall_timeout=0.3, heartbeat_interval=0.2), b"{", 99
    ) as connection:
        assert connection.recv(99).startswith(b"HTTP/1.1 408")


@pytest.mark.parametrize(("drain_timeout", "ending"), [(30, "choices"), (0.2, "error")])
def test_a_drain_fails_readiness_and_lets_streams_run_until_its_deadline(drain_timeout, ending):
    with in_thread("qwen", drain_timeout=drain_timeout) as client, ThreadPoolExecutor() as pool:
        client.engine.play(["Hi", 1.5, " there"])
        stream = pool.submit(client.try_chat, stream=True)
        wait_for(lambda: client.engine.running)
        client.stop()
        wait_for(lambda: client.status("/health") != 200)
        if ending == "choices":
            assert (
                client.status("/health"),
                client.status("/live"),
                client.try_chat().status_code,
            ) == (503, 200, 503)
        assert ending in events_of(stream.result())[-1]
        wait_for(lambda: client.status("/live") is None)


def test_the_log_is_json_with_the_request_id_and_without_prompt_or_key(gateway, caplog):
    client, lines = gateway("llama", [RuntimeError("my secret")], **KEYS), []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(JsonFormatter().format(record))
    caplog.set_level(logging.DEBUG, "tokenway")
    logging.getLogger("tokenway").addHandler(handler)
    try:
        responses = [
            client.try_chat(messages=[user("my secret")]),
            client.try_chat(messages=[{"role": "my secret"}]),
            client.http.get("/my secret?key=first-key", headers={"x-request-id": "mine-1"}),
            client.http.get("/v1/models/my secret", headers={"x-request-id": "no spaces"}),
        ]
        wait_for(lambda: len(lines) == 5)
    finally:
        logging.getLogger("tokenway").removeHandler(handler)
    ids = [response.headers["x-request-id"] for response in responses]
    access = [
        (entry["request_id"], entry["status"])
        for entry in map(json.loads, lines)
        if "status" in entry
    ]
    assert access == list(zip(ids, [500, 400, 404, 404], strict=True))
    assert (ids[2], ids[3][:4]) == ("mine-1", "req_")
    assert "secret" not in "".join(lines)
    assert "first-key" not in "".join(lines)


def test_metrics_count_what_was_served(gateway):
    client = gateway("v32", "a b c")
    series = {
        f'tokenway_requests_total{{route="{CHAT}",status="200"}}': 1,
        f'tokenway_requests_total{{route="{CHAT}",status="400"}}': 1,
        "tokenway_prompt_tokens_total": len(client.render(**THINK)["token_ids"]),
        "tokenway_output_tokens_total": 4,
        "tokenway_reasoning_tokens_total": 3,
        'tokenway_malformed_outputs_total{kind="unclosed_reasoning"}': 1,
        "tokenway_time_to_first_token_seconds_count": 1,
        "tokenway_inter_token_latency_seconds_count": 3,
    }
    before = {name: client.metric(name) for name in series}
    client.chunks(**THINK)
    client.try_chat(n=0)
    assert {name: client.metric(name) - before[name] for name in series} == series


def test_a_request_becomes_a_span_of_the_callers_trace():
    exports = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            exports.append((self.path, self.rfile.read(int(self.headers["content-length"]))))
            self.send_response(200)
            self.end_headers()

    trace_id = "0af7651916cd43dd8448eb211c80319c"
    with HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.handle_request, daemon=True).start()
        with in_thread("qwen", otlp_endpoint=f"http://127.0.0.1:{collector.server_port}") as client:
            client.http.headers["traceparent"] = f"00-{trace_id}-b7ad6b7169203331-01"
            client.chat(messages=[user("my secret")])
        ((path, data),) = wait_for(lambda: exports)
    (span,) = ExportTraceServiceRequest.FromString(data).resource_spans[0].scope_spans[0].spans
    assert (path, span.name, span.trace_id.hex()) == ("/v1/traces", f"POST {CHAT}", trace_id)
    assert b"secret" not in data
