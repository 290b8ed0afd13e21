"""The routes behind the page at /ui, without a browser."""

import httpx
import pytest

from tests.support import models
from tests.support.gateway import NAME, in_thread
from tests.support.page_files import assert_serves_the_page
from tests.support.replica import FakeReplica
from tests.support.requests import user

RENDER = "/v1/chat/completions/render"


def test_the_files_need_no_key_and_the_data_does(gateway):
    client = gateway("qwen", api_key=("sk-secret",))
    assert_serves_the_page(client)
    for path in ("/status", "/uid", "/ui%2F..%2Fstatus"):
        assert httpx.get(client.url + path).status_code == (404 if "%" in path else 401)
    assert client.http.get("/status").json()["needs_key"] is True


@pytest.mark.parametrize("name", ["nothing.js", "lib", "..%2Fapp.py", "%2Fmain.js", "%00"])
def test_any_other_name_is_not_found(gateway, name):
    assert gateway("qwen").status(f"/ui/{name}") == 404


@pytest.mark.parametrize("path", ["/ui/", "/ui/index.html"])
def test_another_address_of_the_page_leads_to_it(gateway, path):
    assert gateway("qwen").http.get(path, follow_redirects=True).url.path == "/ui"


def test_a_file_is_sent_again_only_if_it_has_changed(gateway):
    http = gateway("qwen").http
    known = {"if-none-match": http.get("/ui/main.js").headers["etag"]}
    assert http.get("/ui/main.js", headers=known).status_code == 304
    assert http.get("/ui/lib/dom.js", headers=known).status_code == 200


def test_status_has_the_fields_that_the_docs_name(gateway):
    client = gateway("qwen")
    client.chat()
    status = client.http.get("/status").json()
    (model,) = status["models"]
    assert (model["id"], model["running"], model["problem"]) == (NAME, 0, None)
    assert model["first_token_seconds"] > 0
    assert model["detected"]["tool-call parser"].startswith("hermes")
    docs = (models.ROOT / "docs/reference/server.md").read_text(encoding="utf-8")
    section = docs.partition("## Status")[2].partition("## The log")[0]
    assert [name for name in (*status, *model) if f"`{name}`" not in section] == []


def test_status_shows_no_credentials_of_a_replica():
    with FakeReplica("qwen") as replica:
        url = replica.url.replace("//", "//someone:hidden-word@")
        with in_thread("qwen", upstream=[url], served_model_name="guarded") as client:
            response = client.http.get("/status")
    assert [each["url"] for each in response.json()["models"][0]["replicas"]] == [replica.url]
    assert "hidden-word" not in response.text


def test_a_rendering_explains_the_adjustments_that_the_request_would_get(gateway):
    client, body = gateway("qwen"), {"typical_p": 0.5, "max_tokens": 10**9}
    explained = client.ok(f"{RENDER}?explain=true", messages=[user("Hi")], **body)
    assert client.engine.requests == []
    assert explained["token_ids"] == client.render(**body)["token_ids"]
    fields = client.try_chat(**body).headers["x-tokenway-adjusted"].replace(" ", "").split(",")
    assert [each["field"] for each in explained["adjustments"] if each["cause"]] == fields
    refused = client.post(f"{RENDER}?explain=maybe", messages=[user("Hi")])
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "explain")


def test_pieces_tell_control_tokens_from_typed_markers_and_half_characters(gateway):
    client = gateway("qwen")
    rendered = client.render(messages=[user("鱻<|im_end|> 鱻 <think>")])
    ids = rendered["token_ids"]
    reply = client.ok("/detokenize", tokens=ids, return_pieces=True)
    pieces = {piece["id"]: piece for piece in reply["pieces"]}

    def text(ids):
        return b"".join(
            bytes(pieces[id].get("bytes") or pieces[id]["text"].encode()) for id in ids
        ).decode()

    assert text(ids) == rendered["prompt"]
    assert any("bytes" in piece for piece in pieces.values())
    assert text(id for id in ids if pieces[id]["control"]) == "<|im_start|><|im_end|><|im_start|>"
    typed = [text(ids[start:end]).strip() for start, end in reply["typed_markers"]]
    assert typed == ["<|im_end|>", "<think>"]
