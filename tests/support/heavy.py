"""Requests that cost far more than their size, each at a usual size and at any multiple of it."""

import base64
import io
import json
import random
import socket
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import PIL.Image
import psutil

from tests.support.requests import assistant, call, result, schema_format, tool, user

OPENINGS = {1: "{", 2: '"', 3: "<"}
"""By seed, a first token that the request's grammar allows."""
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"


def chat(text="Hi", **fields):
    return CHAT, {"messages": [user(text)], "max_tokens": 1, **fields}


def chain(length, link=lambda reference: reference):
    definitions = {f"d{n}": link({"$ref": f"#/$defs/d{n + 1}"}) for n in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{length}": {"type": "integer"}}}


def fan_out(width):
    return {
        "type": "object",
        "properties": {f"p{n}": {"$ref": "#/$defs/wide"} for n in range(width)},
        "$defs": {"wide": {"anyOf": [{"const": n} for n in range(width)]}},
    }


def required(*schemas):
    tools = [{"function": {"name": f"f{n}", "parameters": s}} for n, s in enumerate(schemas)]
    return chat(tools=tools, tool_choice="required")


def mcp_tools(count):
    def one(number):
        return tool(
            f"tool_{number}",
            path="string",
            id={"type": "string", "pattern": f"^t{number}-[a-z0-9]+$"},
            when={"type": "string", "format": "date-time"},
            limit={"type": "integer", "minimum": 1, "maximum": 100 + number},
            order={"enum": ["up", "down"]},
        )

    return list(map(one, range(count)))


def noise(size):
    side, file = int((size / 3) ** 0.5), io.BytesIO()
    picture = PIL.Image.frombytes("RGB", (side, side), random.Random(0).randbytes(3 * side * side))
    picture.save(file, "PNG", compress_level=0)
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    return [{"type": "image_url", "image_url": {"url": url}}]


def past_call(arguments):
    history = [user("Go"), assistant(None, call("f", arguments)), result("ok")]
    return CHAT, {"messages": history, "max_tokens": 1}


def echo(ids, **fields):
    return TEXT, {
        "prompt": list(range(100, 1100)) * (ids // 1000),
        "echo": True,
        "max_tokens": 1,
        **fields,
    }


REQUESTS = {
    "nested groups in a pattern": lambda x: chat(
        **schema_format({"pattern": "(" * 100_000 * x + ")" * 100_000 * x})
    ),
    "a chain of references": lambda x: chat(**schema_format(chain(10_000 * x))),
    "references to a wide union": lambda x: required(fan_out(int(400 * x**0.5))),
    "many optional properties": lambda x: chat(
        seed=1,
        **schema_format({"properties": {f"p{n}": {"type": "string"} for n in range(800 * x)}}),
    ),
    "a long enum": lambda x: chat(
        seed=2, **schema_format({"enum": [f"v{n}" for n in range(1200 * x)]})
    ),
    "tools, one of them required": lambda x: chat(
        seed=3, tools=mcp_tools(30 * x), tool_choice="required"
    ),
    "truncating the middle": lambda x: chat("1 " * 500_000 * x, truncation="middle"),
    "truncating a raw prompt": lambda x: (
        TEXT,
        {"prompt": "1 " * 1_500_000 * x, "truncation": "middle", "max_tokens": 1},
    ),
    "tokenising one long word": lambda x: ("/tokenize", {"prompt": "a" * 3_000_000 * x}),
    "tokenising control tokens": lambda x: ("/tokenize", {"prompt": "<think>1" * 400_000 * x}),
    "typed control strings": lambda x: chat("<think>" * 400_000 * x, truncation="auto"),
    "stop ids for 2,048 prompts": lambda x: (
        TEXT,
        {"prompt": [[5]] * 2048, "stop_token_ids": [7] * 150_000 * x, "max_tokens": 1},
    ),
    "an echo for 128 choices": lambda x: echo(
        min(100_000 * x, 160_000), n=128, return_token_ids=x > 1
    ),
    "a streamed echo for 128 choices": lambda x: echo(16_000 * x, n=128, stream=True),
    "a scored prompt": lambda x: echo(7000 * x, logprobs=20),
    "logprobs for 128 choices": lambda x: chat(
        n=128, logprobs=True, top_logprobs=20, max_tokens=110 * x, ignore_eos=True
    ),
    "bad logit_bias values": lambda x: chat(logit_bias=dict.fromkeys(range(200_000 * x), "x")),
    "content parts": lambda x: chat([{"type": "text", "text": "a"}] * 13_000 * x),
    "lists in past arguments": lambda x: past_call('{"a": [' + "[]," * 1_000_000 * x + "[]]}"),
    "token ids to detokenise": lambda x: ("/detokenize", {"tokens": [671] * 290_000 * x}),
}
IMAGE_REQUESTS = {
    "an image for 128 choices": lambda x: chat(noise(1_900_000 * x), n=128),
    "an image for 8 choices": lambda x: chat(noise(1_900_000 * x), n=8),
}


def send(port, path, body):
    """Returns the outcome in a few words. The reply is not kept."""
    with httpx.stream(
        "POST", f"http://127.0.0.1:{port}{path}", content=body, timeout=None
    ) as reply:
        if reply.status_code == 200:
            return f"200, {sum(map(len, reply.iter_raw())) / 1e6:.1f} MB"
        message = json.loads(reply.read())["error"]["message"]
        flags = [word.strip("().") for word in message.split() if word.startswith("(--")]
        return " ".join(
            [str(reply.status_code), *(flags or [message.rpartition(", ")[2].rpartition(". ")[2]])]
        )


def flood(port, count, start, piece, pieces):
    """Opens connections that each send a start and pieces, and read nothing."""
    with ExitStack() as stack:
        for _ in range(count):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", port), 10))
            with suppress(OSError):
                connection.sendall(start)
                for _ in range(pieces):
                    connection.sendall(piece)
        time.sleep(1)
    return "closed by the client"


def post_head(length):
    return b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % length


def unread_replies(port, times):
    body = json.dumps(echo(50_000, n=128)[1]).encode()
    with ExitStack() as stack:
        for _ in range(3 * times):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", port), 120))
            connection.sendall(post_head(len(body)) + body)
            connection.recv(12)
    return "closed by the client"


FLOODS = {
    "endless headers": lambda port, x: flood(
        port, 1, b"GET / HTTP/1.1\r\nX: ", b"a" * 10**6, 100 * x
    ),
    "unfinished 30 MB bodies": lambda port, x: flood(
        port, 10 * x, post_head(31 * 10**6), b" " * 10**6, 30
    ),
    "unread 30 MB replies": unread_replies,
}


class Watch:
    """Notes a server's peak memory and its slowest answer to /live, and kills it past the caps."""

    def __init__(self, server, most_bytes, most_seconds):
        self._server, self._process = server, psutil.Process(server.popen.pid)
        self._most_bytes, self._most_seconds = most_bytes, most_seconds
        self._is_over = threading.Event()
        self._threads = [threading.Thread(target=work) for work in (self._cap, self._ask)]
        self.peak, self.stall, self.seconds = 0, 0.0, 0.0

    def _cap(self):
        while not self._is_over.wait(0.05) and self._server.popen.poll() is None:
            is_late = time.monotonic() - self._started > self._most_seconds
            if is_late or self._process.memory_info().rss > self._most_bytes:
                self._server.kill()

    def _ask(self):
        with httpx.Client(base_url=self._server.client.url, timeout=None) as http:
            while not self._is_over.wait(0.01):
                asked = time.monotonic()
                with suppress(httpx.TransportError):
                    http.get("/live")
                self.stall = max(self.stall, time.monotonic() - asked)

    def __enter__(self):
        Path(f"/proc/{self._process.pid}/clear_refs").write_text("5")  # Resets VmHWM.
        self._started = time.monotonic()
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self.seconds = time.monotonic() - self._started
        self._is_over.set()
        for thread in self._threads:
            thread.join()
        self.peak = self._most_bytes
        if self._server.popen.poll() is None:
            status = Path(f"/proc/{self._process.pid}/status").read_text()
            self.peak = int(status.partition("VmHWM:")[2].split()[0]) << 10
