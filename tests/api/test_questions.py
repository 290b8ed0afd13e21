"""What the model cannot be given is refused in the question, and is a note anywhere else."""

import base64
import json
import re

import pytest

import tokenway
from tests.support import models, vision
from tests.support.gateway import run_batch
from tests.support.pdfs import pdf
from tests.support.requests import assistant, call, result, system, user
from tokenway.cli.main import parse_arguments

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
EACH_PROTOCOL = pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
ADJUSTED = "x-tokenway-adjusted"
ASK = {"type": "text", "text": "What is the total on this invoice?"}
PICTURE = vision.picture("red")
SCANNED_PAGE = b"BI /W 1 /H 1 /BPC 8 /CS /G ID \x00 EI"
STEP = [user("Look."), assistant(None, call("look", {}, "1"))]


def url(data, kind):
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def file(source):
    return {"type": "file", "file": {"file_data": source}}


IMAGE = {"type": "image_url", "image_url": {"url": url(PICTURE, "image/png")}}
ARCHIVE = file(url(b"PK\0\1", "application/zip"))
UNUSABLE = {
    "image": IMAGE,
    "image block": {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"},
    },
    "untyped image": {"image_url": IMAGE["image_url"]},
    "Gemini's image": {"inlineData": {"mimeType": "image/png", "data": "AAAA"}},
    "image by id": {"type": "input_image", "file_id": "file-1"},
    "assistant's image": {"type": "image_file", "image_file": {"file_id": "file-1"}},
    "audio": {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}},
    "video": {"type": "video_url", "video_url": {"url": "data:video/mp4;base64,AAAA"}},
    "file by id": {"type": "file", "file": {"file_id": "file-1"}},
    "file by URL": {"type": "document", "source": {"type": "url", "url": "https://a.test/b.pdf"}},
    "upload": {"type": "container_upload", "file_id": "file-1"},
    "unknown data": {"type": "blob", "bytes": "A" * 3000},
    "archive": ARCHIVE,
    "bad base64": file("data:text/plain;base64,R2F0ZSA0Lg="),
    "other encoding": file(url("Итого 9".encode("cp1251"), "text/plain")),
    "scan": file(url(pdf(SCANNED_PAGE), "application/pdf")),
    "scanned page": file(url(pdf("Invoice", SCANNED_PAGE), "application/pdf")),
    "long PDF": file(url(pdf("Invoice " * 9), "application/pdf")),
}


@pytest.fixture
def client(gateway):
    return gateway("qwen", max_pdf_characters=50)


def send(client, path, *messages, **fields):
    history = {"input" if path.startswith(RESPONSES) else "messages": list(messages)}
    return client.post(path, **history, max_tokens=9, **fields)


@EACH_PROTOCOL
@pytest.mark.parametrize("kind", UNUSABLE)
def test_a_question_that_would_lose_a_part_is_refused_and_the_next_is_not(client, path, kind):
    question = user([ASK, UNUSABLE[kind]])
    refusal = send(client, path, system("Be brief."), question)
    assert (refusal.status_code, client.engine.requests) == (400, [])
    place = "input[1]" if path == RESPONSES else "messages[1].content"
    assert f"`{place}`" in refusal.json()["error"]["message"]
    for later in ([user("Never mind.")], [assistant("No."), user("Never mind.")]):
        assert ADJUSTED in send(client, path, question, *later).headers
        assert "Never mind." in client.engine.prompts[-1]


@EACH_PROTOCOL
@pytest.mark.parametrize(
    ("messages", "status"),
    [
        ([user([ASK, IMAGE]), system("Be brief.")], 400),
        ([user("Hi"), user([IMAGE])], 400),
        ([user("What is the total?") | {"images": ["AAAA"]}], 400),
        ([*STEP, result("Fog", "1"), assistant("Fog."), user([IMAGE])], 400),
        ([{"role": "user", "parts": ["Hi"]}], 400),
        ([{"role": "user", "parts": ["Hi"]}, user("Hi")], 200),
        ([user([ASK, IMAGE]), STEP[1], result("Fog", "1")], 200),
        ([*STEP, result([IMAGE], "1")], 200),
        ([*STEP, result("Attached.", "1"), user([IMAGE]), user([IMAGE])], 200),
        (
            [*STEP, user([{"type": "tool_result", "tool_use_id": "1", "content": "See."}, IMAGE])],
            200,
        ),
        ([system([IMAGE]), user("Hi")], 200),
        ([user([ASK, {"type": "citation", "quote": "Nine."}])], 200),
    ],
)
def test_the_question_is_the_last_user_message_unless_a_tool_has_spoken(
    client, path, messages, status
):
    assert send(client, path, *messages).status_code == status


@EACH_PROTOCOL
def test_a_prefill_does_not_put_its_question_in_the_past(client, path):
    history = user([ASK, IMAGE]), assistant("The total is")
    assert send(client, path, *history, continue_final_message=True).status_code == 400


def test_an_answer_that_the_template_cannot_continue_is_not_begun_again(gateway):
    template = "{% for m in messages if m.role != 'assistant' %}{{ m.content }}{% endfor %}"
    client = gateway("qwen", chat_template=template)
    refusal = send(client, MESSAGES, user("Count."), assistant("One,"))
    assert (refusal.status_code, "continued" in refusal.text) == (400, True)


def test_a_question_that_is_no_longer_stored_is_refused(client):
    first = client.ok(RESPONSES, input="What is the total?")["id"]
    (item,) = client.http.get(f"{RESPONSES}/{first}/input_items").json()["data"]
    reference = {"type": "item_reference", "id": item["id"]}
    assert send(client, RESPONSES, user("Hi"), reference).status_code == 200
    client.http.delete(f"{RESPONSES}/{first}")
    assert send(client, RESPONSES, user("Hi"), reference).json()["error"]["param"] == "input[1]"
    assert send(client, RESPONSES, reference, user("Hi")).headers[ADJUSTED] == "input[0]"


@pytest.mark.parametrize(
    ("family", "part", "lead"),
    [
        ("qwen", IMAGE, "image"),
        (None, vision.image(b"damaged"), "image"),
        ("qwen", UNUSABLE["scan"], "PDF"),
    ],
)
def test_every_way_in_refuses_and_adjusts_alike(gateway, tmp_path, family, part, lead):
    family = family or vision.folder()
    client, chat = gateway(family), models.chat_format(family)
    asked, past = {"messages": [user([part])]}, {"messages": [user([part]), user("So?")]}
    error = client.post(CHAT, **asked).json()["error"]
    assert error["message"].startswith(f"Could not process {lead}. ")  # Claude Code acts on this.
    assert client.post(f"{CHAT}/render", **asked).json()["error"] == error
    with pytest.raises(tokenway.InvalidRequest, match=re.escape(error["message"])):
        chat.render(asked)
    assert chat.render(past).token_ids == client.render(**past)["token_ids"]

    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text(json.dumps({"custom_id": "1", "url": CHAT, "body": asked}))
    run_batch(client.engine, source, target)
    assert json.loads(target.read_text())["response"]["body"]["error"] == error

    source.write_text(json.dumps(asked))
    command = parse_arguments(["render", str(models.folder(family)), str(source)])
    with pytest.raises(tokenway.InvalidRequest, match=re.escape(error["message"])):
        command.run(command)


@EACH_PROTOCOL
@pytest.mark.parametrize(
    "source",
    [
        "data:text/plain;base64,R2F0ZSA0Lg",
        "R2F0ZSA0Lg",
        "data:;base64,R2F0\fZSA0\r\nLg= =",
        "data:text/plain;base64,R2F0ZSA0Lg%3D%3D",
        " Data:text/plain ;charset=utf-8; BASE64 ,R2F0ZSA0Lg==#top ",
        "data:,Gate%204.",
        url("Gate 4.".encode("utf-16-le"), "text/plain;charset=UTF-16LE"),
        url(b"Gate 4.", "text/plain;charset=punycode"),
    ],
)
def test_a_file_may_be_in_any_standard_form_of_data_url(gateway, path, source):
    response = send(gateway("qwen", strict=True), f"{path}/render", user([file(source)]))
    assert "<document>\nGate 4.\n</document>" in response.json()["prompt"]


def test_a_file_is_read_in_the_encoding_that_it_names(gateway):
    part = file(url("Итого 9".encode("cp1251"), "text/csv;charset=windows-1251"))
    assert "Итого 9" in gateway("qwen", strict=True).render(messages=[user([part])])["prompt"]


def test_a_blank_page_is_no_loss_and_a_scanned_one_leaves_a_note(client):
    blank = file(url(pdf("Invoice", "", "Total"), "application/pdf"))
    assert "Invoice\n\nTotal" in client.render(messages=[user([blank])])["prompt"]
    prompt = client.render(messages=[user([UNUSABLE["scanned page"]]), user("So?")])["prompt"]
    assert "Invoice\n\n[Left out: a page. It is only a picture.]" in prompt
