"""The page's files as the checkout has them, to compare with what a server sends."""

import httpx

from tests.support.models import ROOT

FOLDER = ROOT / "server/tokenway/http/page"


def assert_serves_the_page(client):
    """Every file, byte for byte, and without a key."""
    files = {f"/ui/{f.relative_to(FOLDER)}": f for f in FOLDER.rglob("*") if f.is_file()}
    files["/ui"] = files.pop("/ui/index.html")
    with httpx.Client(base_url=client.url) as http:
        for path, file in files.items():
            assert http.get(path).content == file.read_bytes(), path
