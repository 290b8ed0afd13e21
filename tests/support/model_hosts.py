"""Stand-ins on loopback for the places that models come from: the hub, and an S3 bucket."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

COMMIT = "a" * 40


def files_in(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def _id(body):
    return hashlib.sha1(b"blob %d\0%b" % (len(body), body)).hexdigest()


@contextmanager
def _serving(answer):
    """`answer` maps a path to a status, headers and a body. Yields the address."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = answer(self.path)
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            """Nothing is logged."""

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class Hub:
    def __init__(self):
        self.repositories = {}
        """For each name, its files by name."""
        self.denial = None
        """A status and an error code, with which every request is then answered."""

    def _answer(self, path):
        if self.denial:
            status, code = self.denial
            return status, {"X-Error-Code": code} if code else {}, b""
        file = re.fullmatch(r"/(.+)/resolve/[^/]+/([^?]+).*", path)
        listing = re.fullmatch(r"/api/models/([^/]+/[^/?]+)(.*)", path)
        if not (found := file or listing) or (files := self.repositories.get(found[1])) is None:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        headers = {"X-Repo-Commit": COMMIT}
        if file and (body := files.get(file[2])) is not None:
            return 200, headers | {"ETag": f'"{_id(body)}"'}, body
        if listing and re.fullmatch(r"/tree/[^/]+", urlsplit(listing[2]).path):
            entries = [
                {"type": "file", "path": name, "size": len(body), "oid": _id(body)}
                for name, body in files.items()
            ]
            return 200, headers, json.dumps(entries).encode()
        if listing and "/tree/" not in listing[2]:
            siblings = [{"rfilename": name} for name in files]
            facts = {"id": found[1], "sha": COMMIT, "siblings": siblings}
            return 200, headers, json.dumps(facts).encode()
        return 404, headers | {"X-Error-Code": "EntryNotFound"}, b""

    @contextmanager
    def serving(self, cache):
        """Yields the variables that lead a process to it."""
        with _serving(self._answer) as url:
            yield {"HF_ENDPOINT": url, "HF_HUB_CACHE": str(cache), "HF_HUB_DISABLE_XET": "1"}


@contextmanager
def bucket(objects, fetched):
    """Serves `s3://models/`, and adds to `fetched`. Yields the variables that lead to it.

    Objects must be under 8 MB, from where the client asks for ranges.
    """

    def answer(path):
        address = urlsplit(path)
        if key := address.path.removeprefix("/models").lstrip("/"):
            fetched.add(key)
            return 200, {"ETag": '"1"'}, objects[key]
        (prefix,) = parse_qs(address.query)["prefix"]
        keys = (key for key in objects if key.startswith(prefix))
        listed = "".join(f"<Contents><Key>{key}</Key></Contents>" for key in keys)
        return 200, {}, f"<ListBucketResult>{listed}</ListBucketResult>".encode()

    with _serving(answer) as url:
        yield {
            "AWS_ENDPOINT_URL": url,
            "AWS_ENDPOINT_URL_S3": url,
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING": "0",
        }
